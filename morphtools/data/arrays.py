"""Reads arrays a batch at a time, so that no converted copy of a whole one is ever made."""

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import sparse

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Nest

_BLOCK_BYTES = 2**22
_QUIET_SECONDS = 0.2

# (x,), (x, y) or (x, y, sample_weight), each a nest of `LazyArray`s.
Parts = tuple[Nest, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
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
    def of(array: object) -> "LazyArray":
        """Wraps anything that NumPy can make an array of."""
        if isinstance(array, tf.RaggedTensor):
            raise MorphtoolsError("The data holds a ragged tensor. Pad it to a dense one.")
        if isinstance(array, tf.SparseTensor) or sparse.issparse(array):
            return _densified(array)
        try:
            return array if isinstance(array, LazyArray) else LazyArray(np.asarray(array))
        except ValueError as error:
            raise MorphtoolsError(
                "The examples differ in shape. Pad them, or pass a dataset of batches."
            ) from error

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

    def then(self, convert: Callable[[np.ndarray], np.ndarray]) -> "LazyArray":
        """Returns these rows after one more conversion."""
        first = self.convert or np.asarray
        return dataclasses.replace(self, convert=lambda rows: convert(first(rows)))

    def select(self, rows: np.ndarray) -> "LazyArray":
        """Returns some of the rows, without a copy."""
        return dataclasses.replace(self, chosen=rows if self.chosen is None else self.chosen[rows])

    def spans(self) -> Iterator[slice]:
        """Yields slices that cover the rows, a few megabytes at a time."""
        size = max(1, _BLOCK_BYTES // (4 * max(1, math.prod(self.shape[1:]))))
        return (slice(start, start + size) for start in range(0, len(self), size))

    def contents(self) -> Iterator[bytes]:
        """Yields bytes that differ whenever the rows do, without converting any."""
        rows = LazyArray(self.source, self.digest, self.chosen)
        yield f"{self.label} {self.source.dtype.kind} {rows.shape}".encode()
        yield from (to_bytes(rows[span]) for span in rows.spans())


def _densified(array: Any) -> LazyArray:
    """Makes rows dense only as they are read, since the whole may not fit in memory."""
    shape = tuple(array.shape)
    if isinstance(array, tf.SparseTensor):
        if array.dtype == tf.string:
            return LazyArray(tf.sparse.to_dense(tf.sparse.reorder(array)).numpy())
        indices, width = array.indices.numpy(), math.prod(shape[1:])
        places = np.divmod(np.ravel_multi_index(indices.T, shape), width)
        array = sparse.coo_matrix((array.values.numpy(), places), (shape[0], width))
    matrix = sparse.csr_matrix(array.reshape(shape[0], -1))
    hashed = hashlib.sha256()
    for part in (matrix.indptr, matrix.indices, matrix.data):
        hashed.update(part.tobytes())

    def convert(rows: np.ndarray) -> np.ndarray:
        return matrix[rows].toarray().reshape(len(rows), *shape[1:])

    return LazyArray(np.arange(shape[0]), convert, label=f"sparse {shape} {hashed.hexdigest()}")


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


class ArraySource:
    """Makes datasets that fetch each batch from Python, so that their graphs hold no data.

    They run only in this process, and only for as long as this object lives.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.leaves: list[LazyArray] = keras.tree.flatten(parts)
        self.count = len(self.leaves[0])

    def select(self, rows: np.ndarray) -> "ArraySource":
        """Returns a reader of some of the examples."""
        return ArraySource(keras.tree.map_structure(lambda each: each.select(rows), self.parts))

    def gather(self, indices: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the batch of examples for each vector of indices."""
        examples = [tf.convert_to_tensor(each[:1]) for each in self.leaves]
        # TensorFlow keeps the function for ever, which must not keep the arrays too.
        reader = weakref.proxy(self)

        def fetch(rows: np.ndarray) -> list[np.ndarray]:
            with FETCHES.one():
                return [each[rows[:1] if FETCHES.are_over else rows] for each in reader.leaves]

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
        if any(each.is_streamed for each in self.leaves):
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


def as_parts(
    data: object, argument: str, inputs: int = 1, as_predict: bool = False, may_differ: bool = False
) -> Parts:
    """Reads arrays as `fit` takes them, for a model with this many `inputs`.

    A list is taken for the parts too, unless it holds examples, or an array for each input.

    Args:
        as_predict: Whether only x is wanted. A list then always is x, and so is a tuple with an
            array for each of several inputs.
        may_differ: Whether the arrays may differ in length.
    """
    given = list(data) if isinstance(data, tuple) else [data]
    if as_predict:
        x = _to_arrays(given[0] if 0 < len(given) <= 3 else given, inputs)
        are_inputs = len(keras.tree.flatten(x)) == 1 < len(given) == inputs
        parts = (_to_arrays(given, inputs) if are_inputs else x,)
    else:
        if isinstance(data, list) and len(data) in (2, 3) and not isinstance(data[0], str | bytes):
            given = given if len(data) == inputs and all(map(_is_array, data)) else list(data)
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
    if len(set(lengths)) > 1 and not may_differ:
        advice = " For a graph, pass a dataset or a generator that yields it." * as_predict
        raise MorphtoolsError(
            f"The arrays of {argument} must be equally long, found {lengths}.{advice}"
        )
    return parts


def _to_arrays(part: object, inputs: int | None = None) -> Nest:
    """As in Keras, a list of arrays is several inputs or outputs, unless `inputs` rules it out."""
    if isinstance(part, Mapping) and not sparse.issparse(part):
        return {key: _to_arrays(value, inputs and 1) for key, value in part.items()}
    if isinstance(part, list | tuple) and part:
        are_arrays = all(map(_is_array, part)) and (inputs is None or len(part) <= 3)
        is_sized = isinstance(part[0], Sized) and not isinstance(part[0], str | bytes)
        if are_arrays or (is_sized and len(part) == inputs != 1):
            return tuple(_to_arrays(each, inputs and 1) for each in part)
    return LazyArray.of(part)


def _is_array(thing: object) -> bool:
    return len(getattr(thing, "shape", ())) > 0


def empty(argument: str) -> MorphtoolsError:
    """Returns the error for data with no examples."""
    return MorphtoolsError(f"{argument} is empty: it holds no examples.")


def to_bytes(array: np.ndarray) -> bytes:
    """Returns an array's values. Those of strings would otherwise be addresses."""
    return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
