"""The structure file: what each layer kept, as JSON."""

from typing import Any

from morphtools.channels.structure import Structure

VERSION = 1


def encode(structure: Structure) -> dict[str, Any]:
    """Returns the content of a structure file."""
    layers = {
        name: {
            "width": width,
            "original_width": structure.original[name],
            "kept": list(structure.kept[name]),
        }
        for name, width in structure.items()
    }
    return {"format": "morphtools.structure", "version": VERSION, "layers": layers}
