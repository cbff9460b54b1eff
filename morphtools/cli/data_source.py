"""Gets the training and validation data that a run config names."""

import io
import zipfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._files import Location, join
from morphtools.cli import functions
from morphtools.cli.config import Function, RunConfig
from morphtools.errors import MorphtoolsError, abridge

_HELD_OUT = ("validation", "val", "valid", "test")
_COLOR_MODES = {1: "grayscale", 3: "rgb", 4: "rgba"}


def load_data(config: RunConfig, model: keras.Model) -> tuple[Any, Any]:
    """Returns the training data and the validation data, or None for it, as `shrink` takes them."""
    if isinstance(config.data, Function):
        if config.rescale != 1:
            raise MorphtoolsError(f"rescale is for files. Scale the data in {config.data} itself.")
        train, validation = _from_function(config.data)
    elif tf.io.gfile.isdir(config.data):
        return _from_images(config.data, config, model)
    else:
        train, validation = _from_npz(config.data, config, model)
    if config.validation_split:
        _check_nothing_held_out(validation, config)
        return _split(train, config)
    return train, validation


def _from_function(function: Function) -> tuple[Any, Any]:
    data = functions.call(function)
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if is_pair and isinstance(data[0], tuple | tf.data.Dataset):
        return data[0], data[1]
    return data, None


def _from_npz(path: Location, config: RunConfig, model: keras.Model) -> tuple[Any, Any]:
    try:
        with tf.io.gfile.GFile(path, "rb") as source:
            content = io.BytesIO(source.read())
    except tf.errors.OpError as error:
        raise MorphtoolsError(f"Cannot read {path}: {error.message}.") from error
    if not zipfile.is_zipfile(content):
        raise MorphtoolsError(
            f"Expected an .npz file, a folder of images or module:function as data, found {path}, "
            "which is no whole .npz file. Write one with numpy.savez."
        )
    try:
        content.seek(0)
        with np.load(content, allow_pickle=False) as file:
            arrays = {name.lower(): file[name] for name in file.files}
    except (ValueError, zipfile.BadZipFile) as error:
        raise MorphtoolsError(f"Cannot read the arrays of {path}: {error}") from error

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
                return x, _convert_labels(y, model)
        return None

    train = pair("train", "")
    if train is None:
        raise MorphtoolsError(
            f"Expected arrays named x_train and y_train, or x and y, in {path}. "
            f"Found: {abridge(arrays, 10)}."
        )
    return train, pair(*_HELD_OUT)


def _label_mode(model: keras.Model) -> str:
    """Returns the form of labels that the model's loss wants: "categorical", "binary" or "int"."""
    loss = model.loss
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    if name.lower().startswith("categorical"):
        return "categorical"
    return "binary" if name.lower().startswith("binary") else "int"


def _convert_labels(y: np.ndarray, model: keras.Model) -> np.ndarray:
    classes = model.outputs[0].shape[-1]
    is_flat = y.ndim == 1 or y.shape[1:] == (1,)
    if _label_mode(model) == "categorical" and is_flat and classes > 1:
        if not np.isin(y, np.arange(classes)).all():
            raise MorphtoolsError(
                f"The model has {classes} classes, but labels run from {y.min()} to {y.max()}."
            )
        return keras.utils.to_categorical(y, classes)
    return y


def _split(data: Any, config: RunConfig) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list):
        raise MorphtoolsError(
            f"validation_split needs arrays. Have {config.data} return (train, validation)."
        )
    count = len(keras.tree.flatten(data)[0])
    order = np.random.default_rng(config.seed).permutation(count)
    held_out, rest = np.split(order, [max(1, round(count * config.validation_split))])

    def select(indices: np.ndarray) -> Any:
        return keras.tree.map_structure(lambda array: np.asarray(array)[indices], data)

    return select(rest), select(held_out)


def _check_nothing_held_out(validation: Any, config: RunConfig) -> None:
    if validation is not None:
        raise MorphtoolsError(
            f"{config.data} has validation data of its own. Remove validation_split."
        )


def _from_images(folder: Location, config: RunConfig, model: keras.Model) -> tuple[Any, Any]:
    shape = tuple(model.inputs[0].shape[1:])
    if len(model.inputs) > 1 or len(shape) != 3 or None in shape or shape[2] not in _COLOR_MODES:
        raise MorphtoolsError(
            "A folder of images needs a model with one input of shape (height, width, 1, 3 or 4), "
            f"found {[each.shape[1:] for each in model.inputs]}. Give data as module:function."
        )
    splits = {name.lower(): join(folder, name) for name in _subfolders(folder)}
    train, validation = folder, None
    if "train" in splits:
        train = splits["train"]
        validation = next((splits[name] for name in _HELD_OUT if name in splits), None)
    classes = _class_names(train, model)
    if validation is not None and (found := _class_names(validation, model)) != classes:
        raise MorphtoolsError(
            f"{train} and {validation} must hold the same classes. They differ in: "
            f"{abridge(sorted(set(found) ^ set(classes)))}."
        )

    def read(path: Location, **options: Any) -> tf.data.Dataset:
        try:
            dataset = keras.utils.image_dataset_from_directory(
                str(path),
                label_mode=_label_mode(model),
                class_names=classes,
                color_mode=_COLOR_MODES[shape[2]],
                batch_size=config.batch_size,
                image_size=shape[:2],
                seed=config.seed,
                verbose=False,
                **options,
            )
        except ValueError as error:
            raise MorphtoolsError(f"Cannot read the images in {path}: {error}") from error
        return dataset.map(lambda x, y: (x * config.rescale, y))

    if not config.validation_split:
        return read(train), None if validation is None else read(validation)
    _check_nothing_held_out(validation, config)
    return (
        read(train, validation_split=config.validation_split, subset="training"),
        read(train, validation_split=config.validation_split, subset="validation"),
    )


def _subfolders(folder: Location) -> list[str]:
    names = sorted(each.strip("/") for each in tf.io.gfile.listdir(folder))
    return [name for name in names if name[0] != "." and tf.io.gfile.isdir(join(folder, name))]


def _class_names(folder: Location, model: keras.Model) -> list[str]:
    names = _subfolders(folder)
    expected = max(2, model.outputs[0].shape[-1])
    if len(names) != expected:
        raise MorphtoolsError(
            f"The model tells {expected} classes apart, so {folder} needs {expected} subfolders "
            f"of images. Found {len(names)}: {abridge(names) or 'none'}."
        )
    return names
