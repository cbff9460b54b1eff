"""Loads the classes that carry the record of a cut: builds each original, and cuts it again."""

import json
import pathlib
import shutil
import warnings
import zipfile
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import KerasLibrary, Layer
from morphtools.surgery import record
from morphtools.surgery.editor import Editor
from morphtools.surgery.edits import TENSOR, Edit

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
    original = json.loads(json.dumps({k: v for k, v in entry.items() if k not in _OUTER}))
    cut = record.undo(original).model_dump_json()
    config = {"original": unfolded(original), "record": cut}
    outer = {key: value for key, value in entry.items() if key in _OUTER}
    return outer | {"class_name": NAME, "registered_name": NAME, "module": None, "config": config}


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


def loader(internals: KerasLibrary) -> type:
    """Returns the class that Keras is to find under `NAME`."""

    class Cut:
        @staticmethod
        def from_config(config: dict[str, Any]) -> Layer:
            with internals.COPYING.building_at_once(), warnings.catch_warnings():
                # Any sublayers that are not built yet are about to be.
                warnings.filterwarnings("ignore", ".*(unbuilt state|cannot be built automatically)")
                original = internals.LIBRARY.saving.deserialize_keras_object(config["original"])
            return _cut_again(original, record.Record.model_validate_json(config["record"]))

    return Cut


def _cut_again(original: Layer, cut: record.Record) -> Layer:
    call = cut.edits[next(iter(record.addresses(original)))].call
    if call is not None:
        args, kwargs = json.loads(json.dumps(call), object_hook=_zeros)
        original(*args, **kwargs)
    layers = record.addresses(original)
    for key, edit in cut.edits.items():
        if key not in layers or not _fits(layers[key], edit):
            raise MorphtoolsError(
                f"The class {type(original).__name__} now builds other layers than those that "
                f"were cut: its {key.partition(':')[0]} is missing, or has other weights. Its "
                "get_config must hold all the arguments that settle its widths."
            )
    edits = {id(layers[key]): edit for key, edit in cut.edits.items()}

    def values(weight: Any, shape: Any) -> np.ndarray:
        """The weights are read next. State that is in no file, such as a seed, stays."""
        own = weight.numpy()
        return own if own.shape == shape else np.zeros(shape, own.dtype)

    editor = Editor(original, edits, values)
    record.write(original, edits, editor)
    return editor.result


def _zeros(entry: dict[str, Any]) -> Any:
    if TENSOR not in entry:
        return entry
    shape, dtype = entry[TENSOR]
    return tf.zeros([size or 1 for size in shape or ()], dtype)


def _fits(layer: Layer, edit: Edit) -> bool:
    shapes = dict(enumerate(tuple(weight.shape) for weight in libraries.own_weights(layer)))
    return all(shapes.get(index) == old for index, (old, _) in edit.weights.items())
