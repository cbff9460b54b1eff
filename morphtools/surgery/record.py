"""The record of a cut that a class carries in its config, from which loading repeats the cut.

A class works its widths out in `__init__` or `build`, so its config describes the original. The
record holds the edits, and the way back from the saved config to the original's.
"""

import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import pydantic

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery.editor import Editor
from morphtools.surgery.edits import Edit

# The stock loader fails on this argument, and shows it in its message.
KEY = "cut_by_morphtools__open_with_morphtools_load"

_Path = list[str | int]


class Record(pydantic.BaseModel, extra="forbid"):
    """One cut of a layer or model.

    Attributes:
        edits: By the names that `addresses` gives.
        restored: Entries of the saved config, each with the original's value.
        removed: Entries of the saved config that the original's lacks.
    """

    version: Literal[1]
    edits: dict[str, Edit]
    restored: list[tuple[_Path, Any]] = []
    removed: list[_Path] = []


class _ConfigWithRecord:
    """Stands in for a layer's `get_config`."""

    def __init__(self, layer: Layer, record: str) -> None:
        self.layer, self.record = layer, record
        # If a class has no method of its own, Keras writes the arguments of its __init__.
        self._is_default = getattr(type(layer).get_config, "_is_default", False)

    def __call__(self) -> dict[str, Any]:
        if libraries.of(self.layer).COPYING.is_saving_h5():
            raise NotImplementedError(
                f"An .h5 file cannot hold the cut of {self.layer.name!r}. Save it as .keras."
            )
        return {**type(self.layer).get_config(self.layer), KEY: self.record}


def is_recorded(model: Layer) -> bool:
    """Returns whether only `morphtools.load` can load a model."""
    return any(_has_record(layer) for layer in libraries.sublayers(model))


def _has_record(layer: Layer) -> bool:
    return isinstance(vars(layer).get("get_config"), _ConfigWithRecord)


def addresses(root: Layer) -> dict[str, Layer]:
    """Names each layer by its class and count, since its own name may differ in another process."""
    found: dict[str, Layer] = {}
    counts: dict[str, int] = {}
    for layer in libraries.members(root):
        kind = type(layer).__name__
        counts[kind] = counts.get(kind, -1) + 1
        found[f"{kind}:{counts[kind]}"] = layer
    return found


def write(root: Layer, edits: Mapping[int, Edit], editor: Editor) -> None:
    """Gives a record to each class in a new copy that its config no longer describes."""
    layers = [each for each in libraries.sublayers(root) if id(each) in edits]
    # Inner ones first, so that the outer ones know how to take their records out again.
    units = [each for each in dict.fromkeys(reversed(layers)) if _needs_record(each, edits)]
    if root not in units and _share_layers(root, units):
        units.append(root)
    for layer in sorted(units, key=lambda each: len(libraries.sublayers(each))):
        twin = editor.copy(layer)
        own = {key: edits[id(each)] for key, each in addresses(layer).items() if id(each) in edits}
        record = Record(version=1, edits=own)
        vars(twin).pop("get_config", None)
        try:
            old, new = _entry(layer), _entry(twin)
        except Exception:  # The user's get_config may fail in any way, and then so does saving.
            continue
        for path, *value in _differences(old, new, []):
            if value:
                record.restored.append((path, value[0]))
            else:
                record.removed.append(path)
        vars(twin)["get_config"] = _ConfigWithRecord(
            twin, record.model_dump_json(exclude_defaults=True)
        )


def _needs_record(layer: Layer, edits: Mapping[int, Edit]) -> bool:
    edit = edits[id(layer)]
    if _has_record(layer):
        return True
    if libraries.is_layer_graph(layer):
        return layer_kinds.is_users(layer) and not _saves_its_graph(layer)
    if edit.call is None:
        return False
    has_own_build = not getattr(inspect.getattr_static(type(layer), "build"), "_is_default", False)
    has_parts = len(libraries.sublayers(layer)) > 1
    return bool(edit.weights or edit.attributes or has_own_build) or (
        has_parts and any(id(each) in edits for each in libraries.sublayers(layer)[1:])
    )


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


def _entry(layer: Layer) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of lambdas, which saving will warn of.
        entry = libraries.of(layer).LIBRARY.saving.serialize_keras_object(layer)
    return json.loads(json.dumps({key: entry.get(key) for key in ("config", "build_config")}))


def _differences(old: Any, new: Any, path: _Path) -> Iterator[tuple[Any, ...]]:
    """Yields each path at which two configs differ, with the old value if there is one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            if key in old and key in new:
                yield from _differences(old[key], new[key], [*path, key])
            else:
                yield ([*path, key], old[key]) if key in old else ([*path, key],)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, [*path, index])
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

    def holder(path: _Path) -> Any:
        found: Any = entry
        for key in path[:-1]:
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
