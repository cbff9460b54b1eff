"""Reads a saved model."""

import os

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.graph import gates  # noqa: F401 - registers Gate with Keras


def load(path: str | os.PathLike[str]) -> keras.Model:
    """Loads a Keras 3 model from a `.keras` or `.h5` file, in Keras's safe mode.

    Raises:
        MorphtoolsError: The file is missing, or is not a whole Keras 3 model.
    """
    path = os.path.expanduser(path)
    if not tf.io.gfile.exists(path):
        raise MorphtoolsError(f"There is no model at {path}.")
    if not path.endswith((".keras", ".h5", ".hdf5")):
        raise MorphtoolsError(
            f"Expected a .keras or .h5 file, found {path}. Write one with model.save."
        )
    try:
        return keras.saving.load_model(path)
    except Exception as error:  # A damaged file surfaces as almost any type.
        raise MorphtoolsError(
            f"Keras 3 could not load {path}. It may be damaged, hold only weights, or need "
            f"custom classes. Keras says: {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    # Keras appends the whole model config to its messages, and puts the cause innermost.
    while isinstance(error.__context__, Exception) and isinstance(error, TypeError):
        error = error.__context__
    return str(error).strip().partition("\n")[0][:300]
