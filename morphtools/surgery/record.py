"""The record of a cut that a class carries in its config, from which loading repeats the cut.

A class works its widths out in `__init__` or `build`, so its config describes the original. The
record holds the edits, and the way back from the saved config to the original's.
"""

import collections
import functools
import inspect
import json
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import pydantic

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery import handing_on
from morphtools.surgery.editor import Editor
from morphtools.surgery.plan import Edit, Frozen, Value, addresses

# The stock loader fails on this argument, and shows it in its message.
KEY = "cut_by_morphtools__open_with_morphtools_load"

Path = list[str | int]
# These need calibration data to be built again.
_CALIBRATED = ("awq", "gptq")


class Quantized(Value):
    """The arguments of a layer's `quantize`, with the config serialized."""

    mode: str
    config: Any = None


class Record(Value):
    """One cut of a layer or model.

    Attributes:
        edits: Those of its `Plan`. The weights are in the file, so it needs no indices.
        restored: Entries of the saved config, each with the original's value.
        removed: Entries of the saved config that the original's lacks.
        quantized: By address, the layers that were quantized when the config was asked for. The
            edits are of float weights, so loading quantizes these after it has cut.
    """

    version: Literal[1]
    edits: Frozen[str, Edit]
    restored: tuple[tuple[Path, Any], ...] = ()
    removed: tuple[Path, ...] = ()
    quantized: Frozen[str, Quantized] = pydantic.Field(default={})


class _ConfigWithRecord:
    """Stands in for a layer's `get_config`."""

    def __init__(self, layer: Layer, record: str) -> None:
        self.layer, self.record = layer, record
        libraries.mark_like(self, type(layer).get_config)

    def __call__(self) -> dict[str, Any]:
        handing_on.check_caller(self.layer)
        record = self.record
        if quantized := dict(_quantized(self.layer)):
            whole = Record.model_validate_json(record).changed(quantized=quantized)
            record = whole.model_dump_json(exclude_defaults=True)
        return {**type(self.layer).get_config(self.layer), KEY: record}


def _quantized(root: Layer) -> Iterator[tuple[str, Quantized]]:
    for address, layer in addresses(root).items():
        mode = getattr(layer, "quantization_mode", None)
        if mode is None or not libraries.own_weights(layer):
            continue
        if mode in _CALIBRATED:
            raise MorphtoolsError(
                f"{layer.name!r} is quantized by {mode} inside a class that morphtools cut, and "
                "could not be loaded again. Save the model before quantizing it, quantize to int8 "
                "or int4, or prune with uniform=True."
            )
        saving = libraries.of(layer).LIBRARY.saving
        config = saving.serialize_keras_object(getattr(layer, "quantization_config", None))
        yield address, Quantized(mode=mode, config=config)


def _has_record(layer: Layer) -> bool:
    return isinstance(vars(layer).get("get_config"), _ConfigWithRecord)


def write(root: Layer, editor: Editor) -> None:
    """Gives a record to each class in a new copy that its config no longer describes."""
    edits = editor.edits
    layers = [each for each in libraries.sublayers(root) if id(each) in edits]
    # Inner ones first, so that the outer ones know how to take their records out again.
    units = [each for each in dict.fromkeys(reversed(layers)) if _needs_record(each, edits)]
    if root not in units and _share_layers(root, units):
        units.append(root)
    for layer in sorted(units, key=lambda each: len(libraries.sublayers(each))):
        twin = editor.copy(layer)
        own = {key: edits[id(each)] for key, each in addresses(layer).items() if id(each) in edits}
        vars(twin).pop("get_config", None)
        try:
            old, new = entry_of(layer), entry_of(twin)
        except Exception:  # The user's get_config may fail in any way, and then so does saving.
            continue
        found = list(differences(old, new, []))
        restored = tuple(each for each in found if len(each) > 1)
        removed = tuple(path for path, *value in found if not value)
        record = Record(version=1, edits=own, restored=restored, removed=removed)
        vars(twin)["get_config"] = _ConfigWithRecord(
            twin, record.model_dump_json(exclude_defaults=True)
        )
    guard(editor.result)


def guard(root: Layer) -> None:
    """Prepares each part of a model that holds a record for being pickled, copied or exported."""
    layers = libraries.sublayers(root)
    for layer in layers if any(map(_has_record, layers)) else ():
        if any(map(_has_record, libraries.sublayers(layer))):
            handing_on.guard(layer)


def _needs_record(layer: Layer, edits: Mapping[int, Edit]) -> bool:
    edit = edits[id(layer)]
    if _has_record(layer):
        return True
    if libraries.is_layer_graph(layer):
        return not is_plain_graph(layer)
    if edit.call is None:
        return False
    has_own_build = not libraries.is_default(inspect.getattr_static(type(layer), "build"))
    has_parts = len(libraries.sublayers(layer)) > 1
    return bool(edit.weights or edit.attributes or has_own_build) or (
        has_parts and any(id(each) in edits for each in libraries.sublayers(layer)[1:])
    )


def is_plain_graph(layer: Layer) -> bool:
    """Returns whether a layer is a graph of others, which its config lists as they are."""
    is_graph = libraries.is_layer_graph(layer)
    return is_graph and (not layer_kinds.is_users(layer) or _saves_its_graph(layer))


def _saves_its_graph(model: Layer) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return "layers" in model.get_config()
    except Exception:  # As above.
        return False


def _share_layers(root: Layer, units: list[Layer]) -> bool:
    """Returns whether a class holds a layer that another part of the model holds too."""
    inside = {id(each) for unit in units for each in libraries.sublayers(unit)[1:]}
    owners: dict[int, int] = {}
    for parent in libraries.sublayers(root):
        if id(parent) not in inside:
            parts = libraries.sublayers(parent, recursive=parent in units)[1:]
            for part in (each for each in parts if id(each) in inside):
                if owners.setdefault(id(part), id(parent)) != id(parent):
                    return True
    return False


def entry_of(layer: Layer) -> dict[str, Any]:
    """Returns the parts of a layer's saved entry that a cut changes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of lambdas, which saving will warn of.
        entry = libraries.of(layer).LIBRARY.saving.serialize_keras_object(layer)
    return json.loads(json.dumps({key: entry.get(key) for key in ("config", "build_config")}))


def value_at(config: Any, path: Path) -> Any:
    """Returns an entry of a config, or None if there is none."""
    try:
        return functools.reduce(operator.getitem, path, config)
    except (IndexError, KeyError, TypeError):
        return None


def differences(old: Any, new: Any, path: Path) -> Iterator[tuple[Any, ...]]:
    """Yields each path at which two configs differ, with the old value if there is one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            if key in old and key in new:
                yield from differences(old[key], new[key], [*path, key])
            else:
                yield ([*path, key], old[key]) if key in old else ([*path, key],)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, [*path, index])
    elif old != new:
        yield path, old


def undo(entry: dict[str, Any]) -> Record:
    """Takes the record out of a saved entry, and turns the entry into the original's."""
    name = entry["config"].get("name")
    try:
        record = Record.model_validate_json(entry["config"].pop(KEY))
    except pydantic.ValidationError as error:
        raise MorphtoolsError(
            f"The record of the cut of {name!r} is damaged, or from a newer morphtools. Expected "
            f"version 1. At {'.'.join(map(str, error.errors()[0]['loc']))}: "
            f"{error.errors()[0]['msg']}."
        ) from error

    def holder(path: Path) -> Any:
        found: Any = entry
        for key in path[:-1]:
            if key in ("build_config", "compile_config") and key not in found:
                return collections.defaultdict()  # A preset leaves these out.
            found = found[key]
        return found

    try:
        for path, value in record.restored:
            holder(path)[path[-1]] = value
        for path in record.removed:
            holder(path).pop(path[-1], None)
    except (IndexError, KeyError, TypeError) as error:
        raise MorphtoolsError(
            f"The layers of {name!r} were rearranged after its cut, which therefore cannot be "
            f"repeated: its config has no entry {error}."
        ) from error
    return record
