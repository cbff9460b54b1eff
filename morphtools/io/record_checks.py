"""Holds a stored record to what a cut does. It changes sizes, and adds or folds gates."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import class_attributes, layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery import record
from morphtools.surgery.plan import Edit, addresses

_ABSENT = object()


def checked_edits(original: Layer, edits: Mapping[str, Edit]) -> dict[str, Edit]:
    """Returns the edits without the attributes that a class can work out for itself."""
    layers, found = addresses(original), dict(edits)
    for address in layers.keys() & edits.keys():
        layer, edit = layers[address], edits[address]
        adds_gate = edit.follower is not None and edit.follower.kind == "Gate"
        folds_gate = edit.is_dropped or (edit.follower is not None and not adds_gate)
        if folds_gate and not (edit.is_dropped and layer_kinds.kind(layer) == "Gate"):
            _refuse(address, "drops or rescales a layer that is no gate")
        # The command's `precision` does this, and only to a graph of layers.
        may_mix = libraries.is_layer_graph(original) and str(edit.policy).startswith("mixed_")
        if edit.policy not in (None, "float32") and not may_mix:
            _refuse(address, f"sets the dtype policy {edit.policy!r}")
        if class_attributes.find(layer) is not None:
            found[address] = edit.changed(attributes=None)
            continue
        for name, value in (edit.attributes or {}).items():
            if not layer_kinds.is_users(layer) or not _shrinks(vars(layer).get(name), value):
                _refuse(address, f"sets {name} to {value!r:.80}")
    return found


def check_attributes(edits: Mapping[str, Edit], made: Mapping[str, Edit]) -> None:
    """Raises unless the classes have worked out the attributes that were stored."""
    for address, edit in edits.items():
        own = json.loads(made[address].model_dump_json())["attributes"] or {}
        for name, value in (edit.attributes or {}).items():
            if own.get(name, _ABSENT) != value:
                _refuse(address, f"sets {name} to {value!r:.80}, which its class does not")


def check_config(cut: Layer, changes: list[tuple[record.Path, Any, Any]]) -> None:
    """Raises if the way back to the original's config changed more than the cut changes again.

    Args:
        changes: Each place with its value in the saved config, and that in the original's.
    """
    others = [each for each in changes if not _are_sizes(each[1:]) and record.KEY not in each[0]]
    config = record.entry_of(cut) if others else {}
    for path, saved, original in others:
        found = record.value_at(config, path)
        is_nest = isinstance(saved, dict | list) or isinstance(original, dict | list)
        # Nests hold names and ids, which differ from one process to the next.
        if found == original if is_nest else found != saved:
            name = getattr(cut, "name", "")
            _refuse(name, f"turns {path[-1]} from {saved!r:.80} into {original!r:.80}")


def _are_sizes(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_are_sizes, value))
    return value is None or type(value) is int


def _shrinks(old: Any, new: Any) -> bool:
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_shrinks, old, new))
    return old == new or (type(old) is type(new) is int and 0 < new <= old)


def _refuse(address: str, change: str) -> NoReturn:
    raise MorphtoolsError(
        f"The record of the cut of {address.partition(':')[0]!r} {change}, and may change only "
        "sizes. If morphtools.extend.register_attributes was called for that class before the "
        "cut, call it before loading too. If you trust the file, pass trust=True, or to the "
        "command --trust."
    )
