"""Gets the training and validation data that a run config names."""

import zipfile
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import files, size_limits
from morphtools._util.files import Location
from morphtools.cli import image_folders, user_functions
from morphtools.cli.config import Function, RunConfig
from morphtools.errors import MorphtoolsError, abridge
from morphtools.keras_compat.protocols import Model


def load_data(config: RunConfig, model: Model) -> tuple[Any, Any]:
    """Returns the training data and the validation data, or None for it, as `shrink` takes them."""
    if isinstance(config.data, Function):
        if config.rescale != 1:
            raise MorphtoolsError(f"rescale is for files. Scale the data in {config.data} itself.")
        return _split(*_from_function(config.data), config)
    if not tf.io.gfile.isdir(config.data):
        return _split(*_from_npz(config.data, config), config)
    train, held_out = _split(*image_folders.list_images(config.data, model), config)
    return (
        image_folders.batches(train, model, config),
        held_out and image_folders.batches(held_out, model, config),
    )


def _from_function(function: Function) -> tuple[Any, Any]:
    data = user_functions.call(function)
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if is_pair and isinstance(data[0], tuple | tf.data.Dataset):
        return data[0], data[1]
    return data, None


def _read_arrays(path: Location) -> dict[str, np.ndarray]:
    try:
        with files.reworded(f"Cannot read {path}"), files.open_to_read(path) as source:
            if not zipfile.is_zipfile(source):
                raise MorphtoolsError(
                    "Expected an .npz file, a folder of images or module:function as data, found "
                    f"{path}, which is no whole .npz file. Write one with numpy.savez."
                )
            source.seek(0)
            with np.load(source, allow_pickle=False) as file:
                size_limits.check_archive(path, file.zip)
                return {name.lower(): np.asarray(file[name]) for name in file.files}
    except MorphtoolsError:
        raise
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise MorphtoolsError(f"Cannot read the arrays of {path}: {error}") from error


def _from_npz(path: Location, config: RunConfig) -> tuple[Any, Any]:
    arrays = _read_arrays(path)

    def pair(*splits: str) -> tuple[np.ndarray, np.ndarray] | None:
        for split in splits:
            names = [f"{part}_{split}".rstrip("_") for part in "xy"]
            missing = [name for name in names if name not in arrays]
            if len(missing) == 1:
                raise MorphtoolsError(f"{path} has no {missing[0]}. It has: {', '.join(arrays)}.")
            if not missing:
                x, y = (arrays[name] for name in names)
                if x.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
                    raise MorphtoolsError(f"{' and '.join(names)} in {path} must hold numbers.")
                x = x if config.rescale == 1 else x.astype("float32") * config.rescale
                return x, y
        return None

    train = pair("train", "")
    if train is None:
        raise MorphtoolsError(
            f"Expected arrays named x_train and y_train, or x and y, in {path}. "
            f"Found: {abridge(arrays, 10)}."
        )
    return train, pair(*image_folders.HELD_OUT)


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
    lengths = [len(array) for array in keras.tree.flatten(data)]
    if len(set(lengths)) > 1:
        raise MorphtoolsError(f"The arrays of {config.data} must be equally long, found {lengths}.")
    order = np.random.default_rng(config.seed).permutation(lengths[0])
    held_out, rest = np.split(order, [max(1, round(len(order) * config.validation_split))])

    def select(indices: np.ndarray) -> Any:
        return keras.tree.map_structure(lambda array: np.asarray(array)[indices], data)

    return select(rest), select(held_out)
