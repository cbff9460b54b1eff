"""Holds examples out of a stream that may come in another order each time."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.data import client_batches, contents, datasets
from morphtools.data.python_batches import PythonBatches
from morphtools.errors import MorphtoolsError

# One example in so many is held out, up to a number.
STRIDE, MOST = 10, 256
TOO_FEW = (
    "With no labels, shrink holds some examples out, and train has no two that differ. Pass more "
    "examples, or validation_data."
)


def split(training: datasets.TrainingData) -> tuple[datasets.TrainingData, tf.data.Dataset]:
    """Returns the training data without some of its examples, known by their content, and those."""
    held: list[Any] = []
    held_keys: list[np.int64] = []
    all_keys: list[np.int64] = []
    batches = datasets.each_batch(training.preview())
    for _, batch in zip(range(training.steps_per_epoch), batches, strict=False):
        rows, keys = slice(-len(all_keys) % STRIDE, None, STRIDE), _keys(batch).numpy()
        all_keys += list(keys)
        if len(keys[rows]):
            held_keys += list(keys[rows])
            held.append(tf.nest.map_structure(lambda a, rows=rows: a.numpy()[rows], batch))
        if len(held_keys) >= MOST:
            break
    if np.isin(all_keys, held_keys).all():
        raise MorphtoolsError(TOO_FEW)

    def free_rows(batch: Any) -> tf.Tensor:
        return tf.where(tf.reduce_all(_keys(batch)[:, None] != np.array(held_keys), 1))[:, 0]

    def filled(*parts: Any) -> Any:
        """Other examples of the batch take their places, so that its shape stays."""
        free, count = free_rows(parts), tf.shape(tf.nest.flatten(parts)[0], tf.int64)[0]
        rows = tf.gather(free, tf.range(count) % tf.size(free, tf.int64))
        taken = tf.nest.map_structure(lambda a: tf.ensure_shape(tf.gather(a, rows), a.shape), parts)
        return keras.utils.pack_x_y_sample_weight(*taken)

    def without(dataset: tf.data.Dataset) -> tf.data.Dataset:
        with client_batches.beside(dataset):
            return dataset.filter(lambda *parts: tf.size(free_rows(parts)) > 0).map(filled)

    return training.then(without), PythonBatches(iter(held), "train").for_validation(len(held))


def _keys(batch: Any) -> tf.Tensor:
    return contents.joined(contents.keys(batch))
