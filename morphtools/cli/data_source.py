"""Gets the training and validation data that a run config names."""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import files, listing
from morphtools._util.files import Location
from morphtools.cli import image_decoding, image_folders, npz_files, user_functions
from morphtools.cli.config import Function, RunConfig
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model
from morphtools.training.arrays import Rows, as_rows


def load_data(config: RunConfig, model: Model) -> tuple[Any, Any]:
    """Returns the training data and the validation data, or None for it, as `shrink` takes them.

    It says on standard error what it found, and what it passed over.
    """
    if isinstance(config.data, Function):
        if config.rescale != 1:
            raise MorphtoolsError(f"rescale is for files. Scale the data in {config.data} itself.")
        return _split(*from_function(config.data), config)
    return _split(*from_files(config.data, model, config.rescale), config)


def from_files(
    path: Location, model: Model, rescale: float, needs_training: bool = True
) -> tuple[Any, Any]:
    """Returns the training pair of a folder or an .npz file, and its held-out pair or None."""
    if files.is_folder(path):
        train, held_out, notes = _from_folder(path, model, rescale)
    else:
        train, held_out, notes = _from_npz(path, rescale, needs_training)
    for note in notes:
        print(note, file=sys.stderr)
    return train, held_out


def rescaled(array: np.ndarray, factor: float) -> Rows:
    """Returns an array that is multiplied a batch at a time."""
    if factor == 1:
        return Rows(array)
    return Rows(array, lambda rows: rows.astype("float32") * factor, label=f"times {factor}")


def from_function(function: Function) -> tuple[Any, Any]:
    """Returns a function's training data, and its held-out data or None."""
    data = user_functions.call(function)
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if is_pair and isinstance(data[0], tuple | tf.data.Dataset):
        return data[0], data[1]
    return data, None


def _from_folder(folder: Location, model: Model, rescale: float) -> tuple[Any, Any, list[str]]:
    shape, classes = image_decoding.input_shape(model), max(2, model.outputs[0].shape[-1])
    train, held_out, notes = image_folders.by_class(listing.read_tree(folder), classes)

    def pair(split: image_folders.Labelled) -> tuple[Rows, np.ndarray]:
        return image_decoding.images(split.paths, shape, rescale), split.labels

    return pair(train), held_out and pair(held_out), notes


def _from_npz(path: Location, rescale: float, needs_training: bool) -> tuple[Any, Any, list[str]]:
    train, held_out, notes = npz_files.read(path, needs_training=needs_training)

    def pair(split: npz_files.Arrays) -> tuple[Rows, np.ndarray]:
        return rescaled(split[0], rescale), split[1]

    return pair(train), held_out and pair(held_out), notes


def _split(data: Any, validation: Any, config: RunConfig) -> tuple[Any, Any]:
    """Holds out the share that the config asks for, if it does."""
    if not config.validation_split:
        return data, validation
    if validation is not None:
        raise MorphtoolsError(
            f"{config.data} has validation data of its own. Remove validation_split."
        )
    if not isinstance(data, tuple | list):
        raise MorphtoolsError(
            f"validation_split needs arrays. Have {config.data} return (train, validation)."
        )
    data = as_rows(data, str(config.data))
    order = np.random.default_rng(config.seed).permutation(len(keras.tree.flatten(data)[0]))
    held_out, rest = np.split(order, [max(1, round(len(order) * config.validation_split))])

    def select(indices: np.ndarray) -> Any:
        return keras.tree.map_structure(lambda rows: rows.select(indices), data)

    return select(rest), select(held_out)
