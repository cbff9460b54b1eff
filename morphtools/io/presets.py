"""Reads the folder of a KerasHub preset, whose weights are in several files."""

import pathlib
from typing import Any

import keras

from morphtools.errors import MorphtoolsError
from morphtools.io import formats
from morphtools.keras_compat.protocols import Model

_WHOLE, _SHARDS, _TASK = "model.weights.h5", "model.weights.json", "task.weights.h5"


def weight_files(folder: pathlib.Path, shown: str) -> list[pathlib.Path]:
    """Returns all that loading will open."""
    names = [_WHOLE]
    if not (folder / _WHOLE).exists() and (folder / _SHARDS).exists():
        index = formats.parse_json(formats.read_part(folder, _SHARDS, shown), shown)
        names = sorted(set(keras.tree.flatten(index["weight_map"])))
    for name in names:
        if not (folder / name).is_file():
            raise MorphtoolsError(f"The preset {shown} lacks its weights {name}. Copy it again.")
    return [folder / name for name in (*names, _TASK) if (folder / name).exists()]


def load(folder: pathlib.Path, shown: str, config: Any, trust: bool) -> Model:
    """Returns the task or the backbone that `config` describes, with its weights and assets."""
    weight_files(folder, shown)
    model = keras.saving.deserialize_keras_object(config, safe_mode=not trust)
    backbone = model
    if hasattr(model, "load_task_weights"):
        backbone = model.backbone
        if hasattr(model.preprocessor, "load_preset_assets"):
            model.preprocessor.load_preset_assets(str(folder.absolute()))
        if model.has_task_weights():
            if not (folder / _TASK).exists():
                raise MorphtoolsError(
                    f"The preset {shown} lacks {_TASK}, so its head would be random. Copy it "
                    "again, or remove its task.json to load the backbone alone."
                )
            model.load_task_weights(str(folder / _TASK))
    backbone.load_weights(str(folder / (_WHOLE if (folder / _WHOLE).exists() else _SHARDS)))
    return model
