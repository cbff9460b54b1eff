"""Loads the classes that carry the record of a cut: builds each original, and cuts it again."""

import json
import math
import pathlib
import shutil
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from morphtools._util import size_limits
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import Shape
from morphtools.io import formats, record_checks
from morphtools.keras_compat import libraries
from morphtools.keras_compat.keras_internals import KerasLibrary
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.surgery import record, surgery
from morphtools.surgery.plan import TENSOR, Plan, addresses

NAME = "morphtools>Cut"
# The entries by which a layer is known to the model around it.
_OUTER = ("compile_config", "inbound_nodes", "name", "shared_object_id")


def unfolded(entry: Any) -> Any:
    """Returns a config in which each class that was cut is an entry that holds its original."""
    if isinstance(entry, list):
        return list(map(unfolded, entry))
    if not isinstance(entry, dict):
        return entry
    if not isinstance(entry.get("config"), dict) or record.KEY not in entry["config"]:
        return {key: unfolded(value) for key, value in entry.items()}
    formats.check_depth(entry["config"][record.KEY], "The record of a cut")
    saved = {key: value for key, value in entry.items() if key not in _OUTER}
    cut = record.undo(original := json.loads(json.dumps(saved)))
    paths = (path for path, *_ in record.differences(saved, original, []))
    changes = [(path, *(record.value_at(c, path) for c in (saved, original))) for path in paths]
    original = json.loads(json.dumps(original), object_hook=_without_lora)
    if cut.quantized:
        original = json.loads(json.dumps(original), object_hook=_in_float)
    config = {
        "original": unfolded(original),
        "record": cut.model_dump(mode="json"),
        # As text, since nothing in it is to be built.
        "changes": json.dumps(changes),
    }
    outer = {key: value for key, value in entry.items() if key in _OUTER}
    return outer | {"class_name": NAME, "registered_name": NAME, "module": None, "config": config}


def _without_lora(entry: dict[str, Any]) -> dict[str, Any]:
    """A file holds a kernel with its LoRA weights merged in, and the edits know of no others."""
    if entry.get("module") == "keras.layers" and isinstance(entry.get("config"), dict):
        for name in ("lora_alpha", "lora_rank"):
            entry["config"].pop(name, None)
    return entry


def _in_float(entry: dict[str, Any]) -> Any:
    kind, config = str(entry.get("class_name")), entry.get("config")
    if kind == "DTypePolicyMap" and isinstance(config, dict):
        return config.get("default_policy")
    if kind.endswith("DTypePolicy") and isinstance(config, dict) and "mode" in config:
        return config.get("source_name")
    return entry | {"quantization_config": None} if "quantization_config" in entry else entry


def with_config(path: pathlib.Path, config: Any, spare: pathlib.Path) -> pathlib.Path:
    """Copies a .keras file or folder, with another config."""
    if path.is_dir():
        shutil.copytree(path, folder := spare.with_suffix(""), copy_function=shutil.copyfile)
        (folder / "config.json").write_text(json.dumps(config))
        return folder
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(spare, "w") as target:
        target.writestr("config.json", json.dumps(config))
        for name in set(source.namelist()) - {"config.json"}:
            with source.open(name) as read, target.open(name, "w", force_zip64=True) as written:
                shutil.copyfileobj(read, written)
    return spare


def loader(internals: KerasLibrary, trust: bool) -> type:
    """Returns the class that Keras is to find under `NAME`."""

    class Cut:
        @staticmethod
        def from_config(config: dict[str, Any]) -> Layer:
            cut = record.Record.model_validate(config["record"])
            _check_shapes(cut, trust)
            with internals.COPYING.building_at_once(), warnings.catch_warnings():
                # Any sublayers that are not built yet are about to be.
                warnings.filterwarnings("ignore", ".*(unbuilt state|cannot be built automatically)")
                original = internals.LIBRARY.saving.deserialize_keras_object(config["original"])
            layer = _cut_again(original, cut, trust)
            if not trust:
                record_checks.check_config(layer, json.loads(config["changes"]))
            parts: Any = addresses(layer)
            for address, how in cut.quantized.items():
                if parts[address].quantization_mode is None:
                    given = internals.LIBRARY.saving.deserialize_keras_object(how.config)
                    options = {} if given is None else {"config": given}
                    parts[address].quantize(how.mode, type_check=False, **options)
            return layer

    return Cut


def _cut_again(original: Model, cut: record.Record, trust: bool) -> Layer:
    call = cut.edits[next(iter(addresses(original)))].call
    if call is not None:
        # A model that fixes a large batch builds the same sublayers on one example.
        is_large = sum(_size(shape) for shape in _shapes_in(call)) > size_limits.RECORD_VALUES
        args, kwargs = _with_tensors(call, lambda shape, dtype: _zeros(shape, dtype, is_large))
        original(*args, **kwargs)
    # The weights are read next. State that is in no file, such as a seed, stays.
    edits = cut.edits if trust else record_checks.checked_edits(original, cut.edits)
    done = surgery.apply(Plan(edits=edits), original)
    record_checks.check_attributes(cut.edits, done.plan.edits)
    return done.model


def _check_shapes(cut: record.Record, trust: bool) -> None:
    """Raises if repeating a cut would make weights that grow, or tensors past the limit."""
    for address, edit in cut.edits.items():
        where = f"The record of the cut of {address.partition(':')[0]!r}"
        for old, new in (*edit.weights.values(), *edit.inputs, *edit.outputs):
            pairs = zip(old, new, strict=False)
            if len(old) != len(new) or not all(0 <= (b or 0) <= (a or 0) for a, b in pairs):
                raise MorphtoolsError(
                    f"{where} is damaged: it turns the shape {old!s:.80} into {new!s:.80}, and the "
                    "limit of a new shape is the old one."
                )
        shapes = _shapes_in(edit.call)
        if edit.follower is not None and not edit.follower.is_step:
            shapes += [new for _, new in edit.outputs[:1]]
        if not trust and sum(_size(_example(each)) for each in shapes) > size_limits.RECORD_VALUES:
            raise MorphtoolsError(
                f"{where} names tensors past the limit of {size_limits.RECORD_VALUES:,} values for "
                f"one example, in batches of up to {size_limits.RECORD_BATCH:,}. If you trust the "
                "file, pass trust=True, or to the command --trust."
            )


def _with_tensors(call: Any, make: Callable[[Shape, str], object]) -> Any:
    """Returns the arguments of a call, with what `make` gives for each tensor's shape and type."""

    def replaced(entry: dict[str, Any]) -> object:
        return make(entry[TENSOR][0] or (), entry[TENSOR][1]) if TENSOR in entry else entry

    return json.loads(json.dumps(call), object_hook=replaced)


def _shapes_in(call: Any) -> list[Shape]:
    shapes: list[Shape] = []
    _with_tensors(call, lambda shape, _: shapes.append(shape))
    return shapes


def _example(shape: Shape) -> Shape:
    """Returns a shape at batch 1. A first axis that is too long for a batch stays."""
    return (1, *shape[1:]) if shape and (shape[0] or 1) <= size_limits.RECORD_BATCH else shape


def _size(shape: Shape) -> float:
    # In floats, which overflow to infinity and do not grow without end.
    return math.prod(abs(float(size or 1)) for size in shape)


def _zeros(shape: Shape, dtype: str, is_large: bool) -> tf.Tensor:
    return libraries.zeros([size or 1 for size in (_example(shape) if is_large else shape)], dtype)
