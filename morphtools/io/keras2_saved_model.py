"""Loads a SavedModel that Keras 2 or tf_keras wrote, as a tf_keras model."""

import json
import pathlib
import tempfile
from collections.abc import Container
from typing import Any

import tf_keras

from morphtools.io import formats, unsafe_configs
from morphtools.keras_compat import larq, tf_keras_internals
from morphtools.keras_compat.protocols import Model

_METADATA = "keras_metadata.pb"


def load(
    folder: pathlib.Path, shown: str, known: Container[str], trust: bool, compile: bool
) -> Model:
    """Unless the file is trusted, a layer that would run its code comes back as its traced ops."""
    metadata = tf_keras_internals.SavedMetadata.FromString(
        formats.read_part(folder, _METADATA, shown)
    )
    if not metadata.nodes:
        raise ValueError(f"{_METADATA} is empty")
    is_changed = False
    for node in metadata.nodes:
        content = formats.parse_json(node.metadata, shown)
        if content.get("class_name") in larq.LAYERS and content["class_name"] not in known:
            # Its config is never built, and holds the bit widths.
            content = {key: content[key] for key in content.keys() - {"config"}}
        risky = [entry for entry, _ in unsafe_configs.risks(content, known, folder) if not trust]
        for entry in risky:
            # With no config, the layer is revived from its traced call.
            entry.update(config={"name": _name(entry)}, class_name="Traced", module=None)
        if risky:
            if node.identifier not in ("_tf_keras_network", "_tf_keras_sequential"):
                content.update(config=None, must_restore_from_config=False)
            node.metadata, is_changed = json.dumps(content), True
    if not is_changed:
        return tf_keras.models.load_model(folder, compile=compile)
    with tempfile.TemporaryDirectory() as stand_in:
        for part in folder.iterdir():
            if part.name != _METADATA:
                formats.linked(part, pathlib.Path(stand_in, part.name))
        pathlib.Path(stand_in, _METADATA).write_bytes(metadata.SerializeToString())
        return tf_keras.models.load_model(stand_in, compile=compile)


def _name(entry: dict[str, Any]) -> Any:
    return entry["config"].get("name") if isinstance(entry.get("config"), dict) else None
