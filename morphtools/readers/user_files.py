"""Reads the data that a path names: a folder of images, a table, texts or arrays."""

import functools
import sys
from collections.abc import Sequence

import keras
import numpy as np

from morphtools._util import files, listing
from morphtools._util.files import Location
from morphtools.data.arrays import LazyArray, Parts
from morphtools.errors import MorphtoolsError, printable
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.readers import (
    image_decoding,
    image_folders,
    npz_files,
    number_tables,
    tables,
    text_files,
)
from morphtools.readers.model_ends import Ends

_Found = tuple[Parts | None, Parts | None, list[str]]


def read(
    path: Location,
    model: Model,
    rescale: float,
    labelled: bool | None = True,
    needs_training: bool = True,
) -> tuple[Parts, Parts | None]:
    """Returns the training split, and the held-out one or None, as (x,) or (x, y).

    It says on standard error what it found, and what it passed over.

    Args:
        labelled: Whether images and an .npz file need labels. Others have them if their file does,
            and so do these with None, which is for validation data.
        needs_training: If not, a held-out split that is alone is returned in its place.
    """
    if files.is_folder(path):
        train, held_out, notes = _images(path, model, rescale, labelled)
    else:
        if str(path).lower().endswith(tables.SUFFIXES):
            found, notes = _table(path, Ends.of(model))
            splits: list[Sequence[Nest] | None] = [found, None]
        else:
            parts = "x?" if labelled is None else "xy" if labelled else "x"
            *splits, notes = npz_files.read(path, parts, needs_training, Ends.of(model))
        train, held_out = (_scaled(path, each, rescale) if each else None for each in splits)
    for note in notes:
        print(printable(note), file=sys.stderr)
    return train or (), held_out


def _images(path: Location, model: Model, rescale: float, labelled: bool | None) -> _Found:
    shape, resize = image_decoding.input_shape(model), image_decoding.resizing(model)
    images = functools.partial(image_decoding.images, shape=shape, rescale=rescale, resize=resize)
    root = listing.read_tree(path)
    if labelled is None:
        judged = image_folders.held_out(root)
        labelled = bool(judged.folders) and getattr(model, "loss", None) is not None
        root = root if labelled else judged
    if not labelled:
        paths, notes = image_folders.unlabelled(root)
        return (images(paths),), None, notes
    count = max(2, model.outputs[0].shape[-1])
    train, held_out, notes = image_folders.by_class(root, count)
    held = (images(held_out.paths), held_out.labels) if held_out else None
    return (images(train.paths), train.labels), held, notes


def _table(path: Location, ends: Ends) -> tuple[Parts, list[str]]:
    table = tables.read(path, of_texts=ends.takes_texts is not False)
    # Code that declares no inputs is given whichever the file holds.
    is_open = ends.takes_texts is None and not ends.is_preprocessed
    if is_open and table.ends_in_numbers():
        return number_tables.read(tables.read(path, of_texts=False), ends)
    if ends.takes_texts is False or number_tables.names_inputs(table, ends):
        return number_tables.read(table, ends)
    return text_files.read(table)


def _scaled(path: Location, parts: Sequence[Nest], factor: float) -> Parts:
    inputs = keras.tree.flatten(parts[0])
    if factor != 1 and (len(inputs) > 1 or inputs[0].dtype.kind not in "biuf"):
        raise MorphtoolsError(
            f"rescale is for one input of numbers. Leave it out, or scale {path} itself."
        )
    return keras.tree.map_structure(lambda each: rescaled(each, factor), parts[0]), *parts[1:]


def rescaled(array: np.ndarray, factor: float) -> LazyArray:
    """Returns an array that is multiplied a batch at a time."""
    if factor == 1:
        return LazyArray(array)
    return LazyArray(array, lambda rows: rows.astype("float32") * factor, label=f"times {factor}")
