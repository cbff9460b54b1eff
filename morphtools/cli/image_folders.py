"""Streams a folder that has a subfolder of images for each class."""

import os

import numpy as np
import tensorflow as tf

from morphtools._util import files
from morphtools._util.files import Location, join
from morphtools.cli.config import RunConfig
from morphtools.errors import MorphtoolsError, abridge
from morphtools.keras_compat.protocols import Model
from morphtools.training.data_checks import label_form

HELD_OUT = ("validation", "val", "valid", "test")

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp")
_SIGNATURES = (b"BM", b"GIF8", b"\xff\xd8\xff", b"\x89PNG", b"RIFF")

# Paths, and the class of each.
Listing = tuple[np.ndarray, np.ndarray]


def list_images(folder: Location, model: Model) -> tuple[Listing, Listing | None]:
    """Returns the training images, and the held-out ones if the folder has such a split."""
    shape = tuple(model.inputs[0].shape[1:])
    if len(model.inputs) > 1 or len(shape) != 3 or None in shape or shape[2] not in (1, 3, 4):
        raise MorphtoolsError(
            "A folder of images needs a model with one input of shape (height, width, 1, 3 or 4), "
            f"found {[each.shape[1:] for each in model.inputs]}. Give data as module:function."
        )
    splits = {name.lower(): join(folder, name) for name in _subfolders(folder)}
    train = splits.get("train", folder)
    classes = _class_names(train, model)
    held_out = next((splits[name] for name in HELD_OUT if name in splits), None)
    if "train" not in splits or held_out is None:
        return _listing(train, classes), None
    if (found := _class_names(held_out, model)) != classes:
        raise MorphtoolsError(
            f"{train} and {held_out} must hold the same classes. They differ in: "
            f"{abridge(sorted(set(found) ^ set(classes)))}."
        )
    return _listing(train, classes), _listing(held_out, classes)


def batches(listing: Listing, model: Model, config: RunConfig) -> tf.data.Dataset:
    """Returns the images at the model's size, shuffled, with labels in the form of its loss."""
    *size, channels = model.inputs[0].shape[1:]
    classes = model.outputs[0].shape[-1]
    is_one_hot = classes > 1 and label_form(model) in ("categorical", "binary")

    def read(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Not every format can be decoded straight to grey.
        colours = max(channels, 3)
        image = tf.io.decode_image(tf.io.read_file(path), colours, expand_animations=False)
        image = tf.image.resize(tf.ensure_shape(image, [None, None, colours]), size)
        image = tf.image.rgb_to_grayscale(image) if channels == 1 else image
        return image * config.rescale, tf.one_hot(label, classes) if is_one_hot else label

    shuffled = tf.data.Dataset.from_tensor_slices(listing).shuffle(len(listing[0]), config.seed)
    return shuffled.map(read, tf.data.AUTOTUNE).batch(config.batch_size)


def _is_stray(name: str) -> bool:
    """Returns whether a name is of the kinds that file managers, notebooks and archives leave."""
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir"))


def _subfolders(folder: Location) -> list[str]:
    names = sorted(each.strip("/") for each in tf.io.gfile.listdir(folder))
    return [name for name in names if not _is_stray(name) and tf.io.gfile.isdir(join(folder, name))]


def _class_names(folder: Location, model: Model) -> list[str]:
    names = _subfolders(folder)
    expected = max(2, model.outputs[0].shape[-1])
    if len(names) != expected:
        raise MorphtoolsError(
            f"The model tells {expected} classes apart, so {folder} needs {expected} subfolders "
            f"of images. Found {len(names)}: {abridge(names) or 'none'}."
        )
    return names


def _listing(folder: Location, classes: list[str]) -> Listing:
    found = [_images_in(str(join(folder, name))) for name in classes]
    for name, paths in zip(classes, found, strict=True):
        if not paths:
            raise MorphtoolsError(f"{join(folder, name)} holds no {', '.join(_SUFFIXES)} file.")
    encoded = np.array([os.fsencode(path) for each in found for path in each], object)
    return encoded, np.repeat(np.arange(len(classes)), list(map(len, found)))


def _images_in(folder: str) -> list[str]:
    paths = sorted(
        tf.io.gfile.join(parent, name)
        for parent, _, names in tf.io.gfile.walk(folder)
        if not any(map(_is_stray, parent.removeprefix(folder).split("/")))
        for name in names
        if name.lower().endswith(_SUFFIXES) and not _is_stray(name)
    )
    # In a bucket each look would be a request.
    for path in () if files.is_remote(folder) else paths:
        with open(path, "rb") as file:
            if not file.read(4).startswith(_SIGNATURES):
                raise MorphtoolsError(f"{path} is no image, despite its name. Remove it.")
    return paths
