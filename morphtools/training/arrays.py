"""Reads arrays a batch at a time, so that no converted copy of a whole one is ever made."""

import atexit
import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError

_BLOCK_BYTES = 2**22
_QUIET_SECONDS = 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """An array whose rows are worked out when they are read. Index it as NumPy's first axis.

    Attributes:
        source: What is held in memory, such as bytes, labels or paths.
        convert: Makes some rows from their part of `source`.
        chosen: The indices of `source` that are in use, or None for all.
        label: Says what `convert` does, where the same source could be read in another way.
        digest: Makes a checksum of each row, where `source` only names the files to read.
    """

    source: np.ndarray
    convert: Callable[[np.ndarray], np.ndarray] | None = None
    chosen: np.ndarray | None = None
    label: str = ""
    digest: Callable[[np.ndarray], np.ndarray] | None = None

    @staticmethod
    def of(array: Any) -> "Rows":
        """Wraps anything that NumPy can make an array of."""
        return array if isinstance(array, Rows) else Rows(np.asarray(array))

    def __len__(self) -> int:
        return len(self.source if self.chosen is None else self.chosen)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        held = self.source[rows if self.chosen is None else self.chosen[rows]]
        batch = held if self.convert is None else self.convert(held)
        is_double = batch.dtype.kind == "f" and batch.dtype.itemsize > 4
        dtype = keras.config.floatx() if is_double else batch.dtype.newbyteorder("=")
        return batch.astype(dtype, copy=False)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """That of the array which it stands for."""
        return (len(self), *self[:1].shape[1:])

    @property
    def is_streamed(self) -> bool:
        """Whether the rows come from files."""
        return self.digest is not None

    def then(self, convert: Callable[[np.ndarray], np.ndarray]) -> "Rows":
        """Returns these rows after one more conversion."""
        first = self.convert or np.asarray
        return dataclasses.replace(self, convert=lambda rows: convert(first(rows)))

    def select(self, rows: np.ndarray) -> "Rows":
        """Returns some of the rows, without a copy."""
        return dataclasses.replace(self, chosen=rows if self.chosen is None else self.chosen[rows])

    def spans(self) -> Iterator[slice]:
        """Yields slices that cover the rows, a few megabytes at a time."""
        size = max(1, _BLOCK_BYTES // (4 * max(1, math.prod(self.shape[1:]))))
        return (slice(start, start + size) for start in range(0, len(self), size))

    def contents(self) -> Iterator[bytes]:
        """Yields bytes that differ whenever the rows do, without converting any."""
        rows = Rows(self.source, self.digest, self.chosen)
        yield f"{self.label} {self.source.dtype.kind} {rows.shape}".encode()
        yield from (to_bytes(rows[span]) for span in rows.spans())


class _Fetches:
    """Lets tf.data's threads come to rest before Python ends.

    One that calls Python later is stopped for good, and the process hangs on waiting for it.
    """

    def __init__(self) -> None:
        self.are_over, self._running, self._change = False, 0, threading.Condition()
        atexit.register(self._end)

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, step: int) -> None:
        with self._change:
            self._running += step
            self._change.notify_all()

    def _end(self) -> None:
        self.are_over = True
        with self._change:
            # They rest once their buffers are full.
            while self._change.wait(_QUIET_SECONDS) or self._running:
                pass


FETCHES = _Fetches()


class Reader:
    """Makes datasets that fetch each batch from Python, so that their graphs hold no data.

    They run only in this process, and only for as long as this object lives.
    """

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts
        self._leaves: list[Rows] = keras.tree.flatten(parts)
        self.count = len(self._leaves[0])

    def select(self, rows: np.ndarray) -> "Reader":
        """Returns a reader of some of the examples."""
        return Reader(keras.tree.map_structure(lambda each: each.select(rows), self.parts))

    def gather(self, indices: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the batch of examples for each vector of indices."""
        examples = [tf.convert_to_tensor(each[:1]) for each in self._leaves]
        # TensorFlow keeps the function for ever, which must not keep the arrays too.
        reader = weakref.proxy(self)

        def fetch(rows: np.ndarray) -> list[np.ndarray]:
            with FETCHES.one():
                return [each[rows[:1] if FETCHES.are_over else rows] for each in reader._leaves]

        def batch(rows: tf.Tensor) -> Any:
            dtypes = [each.dtype for each in examples]
            found = tf.nest.flatten(tf.numpy_function(fetch, [rows], dtypes))
            for tensor, example in zip(found, examples, strict=True):
                tensor.set_shape([rows.shape[0], *example.shape[1:]])
            return keras.utils.pack_x_y_sample_weight(
                *keras.tree.pack_sequence_as(self.parts, found)
            )

        quiet = tf.autograph.experimental.do_not_convert(batch)
        # Only decoding is worth threads, each of which holds a batch.
        if any(each.is_streamed for each in self._leaves):
            return shared_by_workers(indices.map(quiet, tf.data.AUTOTUNE))
        options = tf.data.Options()
        # Closing a tuned iterator can block until the tuner next wakes, for up to a minute.
        options.autotune.enabled = False
        return shared_by_workers(indices.map(quiet).with_options(options))


def shared_by_workers(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Says that each worker makes the same batches, and is to take its own part of each."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.prefetch(1).with_options(options)


def as_rows(data: Any, argument: str, inputs: int = 1) -> tuple[Any, ...]:
    """Returns (x,), (x, y) or (x, y, sample_weight), with `Rows` for each array.

    A list is taken for those parts too, unless it holds examples, or an array for each of a model's
    several `inputs`.
    """
    is_parts = isinstance(data, tuple)
    if isinstance(data, list) and len(data) in (2, 3):
        are_inputs = len(data) == inputs and all(getattr(each, "shape", ()) for each in data)
        is_parts = not are_inputs and not isinstance(data[0], str | bytes)
    given = list(data) if is_parts else [data]
    while given and given[-1] is None:
        given.pop()
    parts = tuple(map(_to_arrays, given))
    leaves = keras.tree.flatten(parts)
    if not 0 < len(parts) <= 3 or not leaves or not leaves[0].source.ndim:
        raise MorphtoolsError(
            f"{argument} must be arrays x, (x, y) or (x, y, sample_weight), or a tf.data.Dataset, "
            f"a PyDataset or a generator of such batches. Found {type(data).__name__}."
        )
    lengths = [len(rows) if rows.source.ndim else 0 for rows in leaves]
    if len(set(lengths)) > 1:
        raise MorphtoolsError(f"The arrays of {argument} must be equally long, found {lengths}.")
    if not lengths[0]:
        raise MorphtoolsError(f"{argument} holds no examples.")
    return parts


def _to_arrays(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _to_arrays(value) for key, value in part.items()}
    # As in Keras, a list of arrays is several inputs or outputs.
    if isinstance(part, list | tuple) and part and all(getattr(each, "shape", ()) for each in part):
        return tuple(_to_arrays(each) for each in part)
    return Rows.of(part)


def to_bytes(array: np.ndarray) -> bytes:
    """Returns an array's values. Those of strings would otherwise be addresses."""
    return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
