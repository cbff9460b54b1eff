"""Reads the splits of an .npz file."""

import zipfile
import zlib

import numpy as np

from morphtools._util import files, size_limits
from morphtools._util.files import Location
from morphtools.cli import split_names
from morphtools.errors import MorphtoolsError, abridge

_SPELLINGS = {"x": ("x", "images", "inputs", "features"), "y": ("y", "labels", "targets")}

Arrays = list[np.ndarray]


def read(
    path: Location, parts: str = "xy", needs_training: bool = True
) -> tuple[Arrays, Arrays | None, list[str]]:
    """Returns the training arrays, the held-out ones if any, and a sentence on any others.

    Args:
        parts: "xy", or "x" where labels are not needed.
        needs_training: If not, a held-out split that is alone is returned in its place.
    """
    try:
        with files.reworded(f"Cannot read {path}"), files.open_to_read(path) as source:
            if not zipfile.is_zipfile(source):
                raise MorphtoolsError(
                    "Expected an .npz file, a folder of images or module:function as data, found "
                    f"{path}, which is no whole .npz file. Write one with numpy.savez."
                )
            source.seek(0)
            with np.load(source, allow_pickle=False) as file:
                size_limits.check_archive(path, file.zip)
                names = file.files
                train = _split(path, names, (*split_names.TRAIN, ""), parts)
                held_out = _split(path, names, split_names.HELD_OUT, parts)
                if not train and not needs_training:
                    train, held_out = held_out, []
                if parts == "x" and len(names) == 1:
                    train, held_out = names, []
                arrays = {name: np.asarray(file[name]) for name in train + held_out}
    except MorphtoolsError:
        raise
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise MorphtoolsError(f"Cannot read the arrays of {path}: {error}") from error
    if not train:
        expected = ", or ".join(" and ".join(f"{p}{end}" for p in parts) for end in ("_train", ""))
        raise MorphtoolsError(
            f"Expected arrays named {expected}, in {path}. Found: {abridge(names, 10)}."
        )
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise MorphtoolsError(
                f"{name} in {path} must hold numbers for each example, found {array.dtype} of "
                f"shape {array.shape}."
            )
    unused = [name for name in names if name not in arrays]
    note = f"Read {', '.join(arrays)} from {path}. Not used: {abridge(unused, 20)}."
    held = [arrays[name] for name in held_out]
    return [arrays[name] for name in train], held or None, [note] if unused else []


def _split(path: Location, names: list[str], words: tuple[str, ...], parts: str) -> list[str]:
    """Returns the names of the first of these splits that is whole."""
    for word in words:
        usual = [f"{part}_{word}".rstrip("_") for part in parts]
        found = []
        for part, wanted in zip(parts, usual, strict=True):
            spellings = [(word, each) for each in _SPELLINGS[part]]
            matches = [name for name in names if name.lower() == wanted]
            found.append(matches or [n for n in names if split_names.parse(n) in spellings])
        if all(found):
            if rivals := next((each for each in found if len(each) > 1), None):
                raise MorphtoolsError(f"{path} has both {' and '.join(rivals)}. Keep one of them.")
            return [each[0] for each in found]
        if any(name.lower() in usual for name in names):
            missing = usual[found.index([])]
            raise MorphtoolsError(f"{path} has no {missing}. It has: {', '.join(names)}.")
    return []
