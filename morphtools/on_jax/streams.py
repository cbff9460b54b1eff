"""Lets the child read a dataset, a loader or a generator, which stays in the parent."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from morphtools.data import python_batches
from morphtools.keras_compat.protocols import Nest
from morphtools.on_jax import child, server


def is_stream(data: object) -> bool:
    """Returns whether data comes in batches, and not as arrays."""
    return isinstance(data, tf.data.Dataset) or python_batches.is_source(data)


def batches_of(source: Any) -> Iterator[Nest]:
    """Returns one pass, in the stream's own order."""
    if isinstance(source, tf.data.Dataset):
        return source.as_numpy_iterator()
    if isinstance(source, keras.utils.PyDataset):
        count = source.num_batches
        return map(source.__getitem__, itertools.count() if count is None else range(count))
    return iter(source)


def length_of(source: Any) -> int | None:
    """Returns the number of batches in a pass, or None if there may be no end."""
    if isinstance(source, keras.utils.PyDataset):
        return source.num_batches
    if is_endless(source):
        return None
    if isinstance(source, tf.data.Dataset) and source.cardinality() >= 0:
        return int(source.cardinality())
    try:
        return len(source)
    except TypeError:
        return sum(1 for _ in batches_of(source))


def is_endless(source: Any) -> bool:
    """Returns whether a stream cannot be read to its end and then again."""
    if isinstance(source, tf.data.Dataset):
        return bool(source.cardinality() == tf.data.INFINITE_CARDINALITY)
    if isinstance(source, keras.utils.PyDataset):
        return source.num_batches is None
    return isinstance(source, Iterator)


class Served:
    """A stream in the parent, for as long as this lives. It is pickled as the child's reader."""

    def __init__(self, source: Any, steps: int | None = None) -> None:
        self._source, self._steps, self._key = source, steps, child.new_key()
        self._passes: dict[int, Iterator[Nest]] = {}
        child.ANSWERERS[self._key] = self

    def answer(self, which: int | None) -> Any:
        """Returns the next batch of a pass, or None at its end. With None it starts a pass."""
        if which is not None:
            return next(self._passes[which], None)
        which = child.new_key()
        self._passes[which] = itertools.islice(batches_of(self._source), self._steps)
        return which

    def __reduce__(self) -> tuple[Any, ...]:
        is_read_once = self._steps is None and is_endless(self._source)
        return _one_pass if is_read_once else _Loader, (self._key,)


class _Loader:
    def __init__(self, key: int) -> None:
        self._key = key

    def __iter__(self) -> Iterator[Nest]:
        return _one_pass(self._key)


def _one_pass(key: int) -> Iterator[Nest]:
    which = server.ask(key, None)
    while (batch := server.ask(key, which)) is not None:
        yield batch
