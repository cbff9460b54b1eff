"""Refuses a Keras 3 backend other than TensorFlow and JAX."""

import json
import os
import pathlib
import sys

from morphtools.errors import MorphtoolsError

_SERVED = ("tensorflow", "jax")


def check() -> str:
    """Imports Keras, and returns its backend if that is served."""
    try:
        import keras
    except ImportError:
        # Keras does not import at all on a backend that is not installed.
        if (backend := _configured()) in _SERVED:
            raise
    else:
        backend = keras.backend.backend()
    if backend not in _SERVED:
        raise MorphtoolsError(
            f"morphtools needs Keras's jax or tensorflow backend, found {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported. What it saves loads under any."
        )
    return backend


def only_tensorflow(what: str, instead: str) -> None:
    """Refuses something under the JAX backend."""
    if check() == "jax":
        raise MorphtoolsError(f"{what} does not work under the JAX backend. {instead}")


def wants_jax() -> bool:
    """Returns whether Keras is yet to be imported, and would then run on JAX."""
    return "keras" not in sys.modules and _configured() == "jax"


def _configured() -> str:
    file = pathlib.Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    return os.environ.get("KERAS_BACKEND") or settings.get("backend", "tensorflow")
