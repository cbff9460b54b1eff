"""Gets the examples that the flags of `prune` name."""

import sys
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import files, listing
from morphtools.cli import config, data_source, image_decoding, image_folders, npz_files, text_files
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model
from morphtools.training.arrays import Reader, Rows

_BATCH_SIZE = 32


class Labelled(NamedTuple):
    """What `evaluate` takes, and the reader that must live for as long as that is used."""

    data: Any = None
    reader: Reader | None = None


def unlabelled(flag: str, model: Model, rescale: float) -> Any:
    """Returns the examples of `--data`: its training split, if it has splits."""
    source = _source("--data", flag, rescale)
    if isinstance(source, config.Function):
        return data_source.from_function(source)[0]
    if files.is_folder(source):
        tree = listing.read_tree(source)
        paths, notes = image_folders.unlabelled(tree)
        _say(notes)
        return image_decoding.images(paths, image_decoding.input_shape(model), rescale)
    if _is_text(source):
        return text_files.read(source)[0]
    (x,), _, notes = npz_files.read(source, "x")
    _say(notes)
    return data_source.rescaled(x, rescale)


def labelled(flag: str, model: Model, rescale: float) -> Labelled:
    """Returns the examples of `--validation_data`: its held-out split, if it has one."""
    source = _source("--validation_data", flag, rescale)
    if isinstance(source, config.Function):
        train, held_out = data_source.from_function(source)
        return Labelled(train if held_out is None else held_out)
    if not files.is_folder(source) and _is_text(source):
        texts, labels = text_files.read(source)
        if labels is None:
            raise MorphtoolsError(
                f"--validation_data needs labels: each line of {source} must end in a tab and the "
                "number of its class."
            )
        return Labelled(tf.data.Dataset.from_tensor_slices((texts, labels)).batch(_BATCH_SIZE))
    train, held_out = data_source.from_files(source, model, rescale, needs_training=False)
    x, y = held_out or train
    reader = Reader((x, Rows.of(_as_the_loss_takes(y, model))))
    return Labelled(reader.gather(tf.data.Dataset.range(len(x)).batch(_BATCH_SIZE)), reader)


def _as_the_loss_takes(labels: np.ndarray, model: Any) -> np.ndarray:
    loss = str(getattr(model.loss, "name", model.loss))
    if labels.ndim == 1 and loss.startswith("categorical"):
        return keras.utils.to_categorical(labels, model.outputs[0].shape[-1])
    return labels


def _source(name: str, flag: str, rescale: float) -> Any:
    try:
        source = config.read_source(flag)
    except ValueError as error:
        raise MorphtoolsError(f"{name}: {error}.") from error
    if rescale != 1 and (isinstance(source, config.Function) or _is_text(source)):
        raise MorphtoolsError(f"--rescale is for images and arrays, and {name} is {flag}.")
    return source


def _is_text(path: files.Location) -> bool:
    return str(path).lower().endswith(text_files.SUFFIXES)


def _say(notes: list[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
