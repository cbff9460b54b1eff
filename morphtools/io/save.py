"""Writes a Keras model, whole or not at all."""

import os

from morphtools._util import files
from morphtools.errors import MorphtoolsError, first_line
from morphtools.keras_compat.protocols import Model

SUFFIXES = (".keras", ".h5")


def save(model: Model, path: files.Location) -> None:
    """Writes a model of either library in the format that the path's suffix names."""
    suffix = os.path.splitext(path)[1]
    with files.replacing(path) as draft:
        try:
            model.save(draft)
        except (NotImplementedError, TypeError, ValueError) as error:
            other = next(each for each in SUFFIXES if each != suffix)
            raise MorphtoolsError(
                f"Keras cannot write this model as {suffix}. Try {other}. It says: "
                f"{first_line(error)}"
            ) from error
