"""Draws from the whole of the training data, and mixes a stream whose examples come sorted.

A run settles much on a few batches: the ranking, the teacher, the rate, the batch-norm statistics.
The first batches of a sorted stream would show it one class.
"""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from morphtools._util import tf_dataset_internals
from morphtools.data import batch_order, client_batches, datasets, python_batches
from morphtools.data.arrays import ArraySource
from morphtools.data.batch_order import Order
from morphtools.data.datasets import TrainingData
from morphtools.data.python_batches import PythonBatches
from morphtools.data.sources import DataSource
from morphtools.keras_compat.protocols import Nest

_DRAWN_BATCHES, _DRAWN_EXAMPLES, _MOST_BYTES = 50, 4096, 2**29
# The look at a pass ends at either. Only the batches of a longer epoch are all read.
_MOST_READ_BYTES, _MOST_READ_BATCHES = 2**33, 20_000
_MOST_SUMMARIES, _LOOKED_UP = 256, 128


def for_training(
    source: DataSource, batch_size: int, steps: int | None, shuffle: bool, may_mix: bool
) -> TrainingData:
    """Returns `datasets.for_training`, with a preview that stands for all of the data."""
    if isinstance(source, PythonBatches) and steps is None:
        steps = source.measure()
    training = datasets.for_training(source, batch_size, steps, shuffle)
    if isinstance(source, ArraySource):
        if shuffle:
            return training
        sample = datasets.for_training(source, batch_size, steps).preview()
        return dataclasses.replace(training, sample=sample)

    spec, (read, length) = training.preview().element_spec, _one_pass(source, training)
    look = _Look(read())
    if not (order := look.order).is_grouped:  # Then any batches stand for all.
        return training
    has_labels = isinstance(spec, tuple) and len(spec) > 1
    by_example = look.is_even and (order.is_sorted or not has_labels)
    if not (drawn := (_draw_examples if by_example else _draw_batches)(read(), look)):
        return training
    sample = python_batches.as_dataset(lambda: itertools.cycle(drawn), spec)
    training = dataclasses.replace(training, sample=sample)
    if not shuffle or not may_mix or not order.is_sorted:
        return training
    window = min(length or look.batches, look.room)
    is_shuffled = isinstance(source, PythonBatches) and source.is_indexed
    if look.is_even and not is_shuffled and 2 * window < (length or look.batches):
        _warn("is too large to be mixed in memory")
    if not look.is_even:
        if not is_shuffled and look.are_labels_sorted:
            _warn("cannot be mixed, since its batches differ in shape")
        return training
    if isinstance(source, PythonBatches):
        batches = functools.partial(source.for_training, shuffle, window=window)
    else:
        batches = functools.partial(_mixed, training.batches, look.size, window)
    return dataclasses.replace(training, batches=batches)


def _warn(why: str) -> None:
    warnings.warn(
        f"The examples of train come sorted, and it {why}. Training in that order forgets the "
        "first of them. Shuffle the examples before they are read and batched, or pass "
        "shuffle=False if the order is meant.",
        stacklevel=9,
    )


def _one_pass(
    source: tf.data.Dataset | PythonBatches, training: TrainingData
) -> tuple[Callable[[], Iterable[Nest]], int | None]:
    """Returns what reads a pass and leaves the source as it was, and its length if it is known."""
    steps = training.steps_per_epoch
    if isinstance(source, PythonBatches):
        return functools.partial(source.survey, steps, _LOOKED_UP, _MOST_BYTES), source.count
    with client_batches.beside(source):
        twin, length = tf_dataset_internals.with_own_order(source), int(source.cardinality())
    count = min(length, max(steps, _MOST_READ_BATCHES)) if length > 0 else steps
    endless = datasets.for_training(source if twin is None else twin, 0, count).preview()

    def read() -> Iterator[Nest]:
        for batch in itertools.islice(datasets.each_batch(endless), count):
            yield tf.nest.map_structure(_on_host, batch)

    return read, count


def _on_host(leaf: object) -> object:
    return np.asarray(leaf) if isinstance(leaf, tf.Tensor) else leaf


class _Look:
    """What one reading of some batches shows.

    Attributes:
        wanted: How many batches to draw.
        size: The number of examples in the first.
        room: How many batches may be held in memory.
        is_even: Whether all are dense, with examples of one shape, so that they can be mixed.
    """

    def __init__(self, batches: Iterable[Nest]) -> None:
        self.batches = self.examples = self.size = self.room = 0
        stride, weight, wanted = 1, 1, 0
        shapes: set[tuple[tuple[int, ...], ...] | None] = set()
        summaries, labels = [], []
        for index, batch in enumerate(batches):
            shapes.add(shape := _example_shapes(batch))
            size = len(tf.nest.flatten(batch)[0]) if shape else 1
            if not index:
                self.size, weight = max(size, 1), python_batches.bytes_of(batch)
                self.room = max(2, _MOST_BYTES // weight)
                wanted = min(self.room, max(_DRAWN_BATCHES, -(-_DRAWN_EXAMPLES // self.size)))
            if index % stride == 0:
                summaries.append(batch_order.summary(batch))
                labels.append(batch_order.summary(batch[1:2] if isinstance(batch, tuple) else ()))
            if len(summaries) == _MOST_SUMMARIES:
                summaries, labels, stride = summaries[::2], labels[::2], 2 * stride
            self.batches, self.examples = index + 1, self.examples + size
            if self.batches * weight > _MOST_READ_BYTES:
                break
        self.wanted = min(wanted, self.batches)
        self.is_even = len(shapes) == 1 and None not in shapes
        self.order: Order = batch_order.of(summaries)
        self.are_labels_sorted = batch_order.of(labels).is_sorted


def _example_shapes(batch: Nest) -> tuple[tuple[int, ...], ...] | None:
    leaves = tf.nest.flatten(batch)
    is_dense = all(isinstance(each, np.ndarray) and each.ndim for each in leaves)
    if not is_dense or len(set(map(len, leaves))) != 1:
        return None
    return tuple(each.shape[1:] for each in leaves)


def _draw_batches(batches: Iterable[Nest], look: _Look) -> list[Nest]:
    """Returns the first batch, and a random choice of the others."""
    chosen = [0, *(1 + np.random.default_rng(0).permutation(look.batches - 1))][: look.wanted]
    read = enumerate(itertools.islice(batches, look.batches))
    found = {index: batch for index, batch in read if index in chosen}
    return [found[index] for index in chosen if index in found]


def _draw_examples(batches: Iterable[Nest], look: _Look) -> list[Nest]:
    """Returns batches of examples from anywhere in the pass."""
    rng, start, found = np.random.default_rng(0), 0, []
    is_drawn = rng.permutation(look.examples) < look.wanted * look.size
    for batch in itertools.islice(batches, look.batches):
        rows = np.flatnonzero(is_drawn[start : (start := start + len(tf.nest.flatten(batch)[0]))])
        found.append(tf.nest.map_structure(lambda a, rows=rows: a[rows], batch))
    return python_batches.mixed(found, [look.size] * look.wanted, rng) if found else []


def _mixed(
    batches: Callable[[int, int], tf.data.Dataset], size: int, window: int, seed: int, step: int
) -> tf.data.Dataset:
    """Shuffles the examples of each `window` batches, in a way that a resumed run repeats."""

    def shuffled(index: tf.Tensor, examples: Nest) -> tf.data.Dataset:
        key = tf.stack([tf.constant(seed, tf.int64), index])
        order = tf.random.experimental.stateless_shuffle(tf.range(window * size), key)
        rows = tf.data.Dataset.from_tensor_slices(tf.reshape(order, [window, size]))
        return rows.map(lambda at: tf.nest.map_structure(lambda a: tf.gather(a, at), examples))

    dataset = batches(seed, step - step % window)
    with client_batches.beside(dataset):
        windows = dataset.rebatch(window * size, drop_remainder=True).enumerate(step // window)
        return windows.flat_map(shuffled).skip(step % window).prefetch(1)
