"""Knows examples by their content, whatever their order and their source."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from morphtools._util import client, tf_dataset_internals
from morphtools.data import client_batches, datasets
from morphtools.data.arrays import ArraySource
from morphtools.data.python_batches import PythonBatches
from morphtools.data.sources import DataSource
from morphtools.keras_compat.protocols import Nest

# One reading of a stream ends at either of these.
_MOST_BATCHES, _MOST_VALUES = 512, 2**27
_ROWS_AT_ONCE = 256
# Separate sets of data share a few duplicates, and a pass may leave a few examples out.
_DUPLICATES, _LEFT_OUT = 0.05, 0.1


def keys(batch: Nest) -> tf.Tensor:
    """Returns a hash for each example and each dense tensor of a batch."""
    values = (_comparable(tf.convert_to_tensor(each)) for each in _dense(batch))
    return tf.stack([joined(each) for each in values], 1)


def joined(columns: tf.Tensor | np.ndarray) -> tf.Tensor:
    """Returns one hash for each row, as of `keys`."""
    return tf.bitcast(tf.fingerprint(columns), tf.int64)


def reading(batches: Iterable[Nest], is_bounded: bool = True) -> tuple[np.ndarray, bool]:
    """Returns the keys of some batches, and whether those were all of them."""
    found, values = list[np.ndarray](), 0
    for batch in batches:
        if is_bounded and (len(found) == _MOST_BATCHES or values >= _MOST_VALUES):
            return np.concatenate(found), False
        try:
            with client.scope():
                found.append(keys(batch).numpy())
        except (ValueError, tf.errors.InvalidArgumentError):  # It has no rows of examples.
            return np.zeros((0, 1), np.int64), False
        values += sum(math.prod(each.shape) for each in _dense(batch))
    return np.concatenate(found or [np.zeros((0, 1), np.int64)]), True


def passes(source: DataSource) -> Iterator[Iterable[Nest]]:
    """Yields passes over a source, which use nothing up and do not change its later order."""
    if isinstance(source, tf.data.Dataset):
        with client_batches.beside(source):
            twin = tf_dataset_internals.with_own_order(source)
        yield from (() if twin is None else datasets.each_batch(twin) for _ in itertools.count())
    elif isinstance(source, PythonBatches):
        yield from (source.in_order() for _ in itertools.count())
    else:
        yield from (_blocks(source) for _ in itertools.count())


def is_repeatable(source: DataSource) -> bool:
    """Returns whether each pass is known to give the same examples, with no augmentation."""
    if isinstance(source, PythonBatches) and source.is_generator:
        return False
    is_dataset = isinstance(source, tf.data.Dataset)
    if is_dataset and tf_dataset_internals.has_random_maps(source):
        return False
    (first, is_whole), (again, _) = map(reading, itertools.islice(passes(source), 2))
    if not is_whole and is_dataset and tf_dataset_internals.is_shuffled(source):
        return not tf_dataset_internals.has_python_maps(source)
    return _share(first, again) >= 1 - _LEFT_OUT


def inputs_of(source: DataSource) -> np.ndarray:
    """Returns the keys of the inputs: of all that are in memory, or of a stream's first."""
    is_held = isinstance(source, ArraySource) and not any(
        each.is_streamed for each in tf.nest.flatten(source.parts)
    )
    return reading((datasets.unpacked(each)[0] for each in next(passes(source))), not is_held)[0]


def overlap(evaluated: np.ndarray, fitted: np.ndarray) -> bool:
    """Returns whether more of the first keys are among the second than duplicates explain."""
    return _share(evaluated, fitted) > _DUPLICATES


def _share(these: np.ndarray, those: np.ndarray) -> float:
    if not len(these) or not len(those):
        return 0.0
    with client.scope():
        return float(np.isin(joined(these), joined(those)).mean())


def _blocks(source: ArraySource) -> Iterator[Nest]:
    for start in range(0, source.count, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        yield tf.nest.map_structure(lambda each, rows=rows: each[rows], tuple(source.parts))


def _comparable(values: tf.Tensor) -> tf.Tensor:
    """The same pixels come as bytes or as floats, and the same ids in either width."""
    is_id = values.dtype in (tf.int32, tf.int64)
    return values if values.dtype == tf.string else tf.cast(values, "int64" if is_id else "float32")


def _dense(batch: Nest) -> list[tf.Tensor | np.ndarray]:
    leaves = tf.nest.flatten(batch)
    return [a for a in leaves if isinstance(a, tf.Tensor | np.ndarray) and a.shape != ()]
