"""Refuses a Keras 3 backend other than TensorFlow."""

import json
import os
import pathlib

from morphtools.errors import MorphtoolsError


def check() -> None:
    """Imports Keras, and raises unless it runs on TensorFlow."""
    try:
        import keras
    except ImportError:
        # Keras does not import at all on a backend that is not installed.
        if (backend := _configured()) == "tensorflow":
            raise
    else:
        backend = keras.backend.backend()
    if backend != "tensorflow":
        raise MorphtoolsError(
            f"morphtools needs Keras's tensorflow backend, found {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )


def _configured() -> str:
    file = pathlib.Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    return os.environ.get("KERAS_BACKEND") or settings.get("backend", "tensorflow")
