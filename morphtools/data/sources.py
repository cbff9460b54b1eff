"""Tells the kinds of data apart. Every argument that holds data is read here."""

from typing import TypeAlias

import tensorflow as tf

from morphtools.data import arrays, client_batches, python_batches
from morphtools.data.arrays import ArraySource
from morphtools.data.python_batches import PythonBatches
from morphtools.errors import MorphtoolsError

DataSource: TypeAlias = tf.data.Dataset | ArraySource | PythonBatches


def read(given: object, argument: str, inputs: int = 1, as_predict: bool = False) -> DataSource:
    """Returns what a user has passed as one of three kinds. The rest is as for `as_parts`."""
    if isinstance(given, tf.data.Dataset):
        if isinstance(spec := given.element_spec, tuple) and len(spec) > 3 and not as_predict:
            raise MorphtoolsError(
                f"{argument} must yield x, (x, y) or (x, y, sample_weight), found {spec}."
            )
        return _densified(given)
    if python_batches.is_source(given):
        return PythonBatches(given, argument)
    source = ArraySource(arrays.as_parts(given, argument, inputs, as_predict))
    if not source.count:
        raise arrays.empty(argument)
    return source


def _densified(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """A model is analysed on dense tensors."""
    specs = tf.nest.flatten(dataset.element_spec)
    if not any(isinstance(each, tf.SparseTensorSpec) for each in specs):
        return dataset

    def dense(leaf: object) -> object:
        if not isinstance(leaf, tf.SparseTensor):
            return leaf
        return tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(leaf)), leaf.shape)

    def convert(*parts: object) -> object:
        is_tuple = type(dataset.element_spec) is tuple
        return tf.nest.map_structure(dense, parts if is_tuple else parts[0])

    with client_batches.beside(dataset):
        return dataset.map(convert)
