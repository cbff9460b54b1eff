"""Reads whatever `predict` takes into pools of equally shaped examples, without any labels."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Nest

MOST_EXAMPLES = 2**14
# A stream has to be held in memory, and may never end.
_MOST_BYTES, _READ_FOR_EACH_KEPT = 2**29, 8


class Pool(NamedTuple):
    """A nest of arrays of one length, and the rows of them that are in use."""

    columns: Nest
    rows: np.ndarray

    def take(self, rows: np.ndarray) -> Nest:
        """Returns a batch."""
        return keras.tree.map_structure(lambda column: column[rows], self.columns)


def read(data: Any, input_count: int, rng: np.random.Generator) -> list[Pool]:
    """Returns the examples in `data`, or a random part of them if there are very many."""
    if isinstance(data, str | bytes) or (not hasattr(data, "__len__") and not _is_stream(data)):
        raise MorphtoolsError(
            "data must be what predict takes: arrays, a list of texts, a batched dataset or a "
            f"generator. Found {type(data).__name__}."
        )
    if _is_stream(data):
        pools = _sample(_batches(data, rng), input_count, rng)
    else:
        columns = _columns(_without_labels(data, input_count), input_count)
        pools = [Pool(columns, rng.permutation(_length(columns))[:MOST_EXAMPLES])]
    if not any(len(pool.rows) for pool in pools):
        raise MorphtoolsError("data is empty. Pass some examples, at best a few hundred.")
    return pools


def _is_stream(data: Any) -> bool:
    return isinstance(data, tf.data.Dataset | Iterator) or hasattr(data, "on_epoch_end")


def _batches(data: Any, rng: np.random.Generator) -> Iterable[Any]:
    if isinstance(data, tf.data.Dataset | Iterator):
        return data
    try:
        order: Iterable[int] = rng.permutation(len(data)).tolist()
    except (NotImplementedError, TypeError):  # A PyDataset without an end.
        order = itertools.count()
    return (data[index] for index in order)


def _without_labels(data: Any, input_count: int) -> Any:
    if not isinstance(data, tuple) or not 1 <= len(data) <= 3:
        return data
    first = _columns(data[0], input_count)
    is_one_of_several = len(keras.tree.flatten(first)) == 1 < len(data) == input_count
    return data if is_one_of_several else first


def _columns(inputs: Any, input_count: int) -> Nest:
    """Tells a list of examples from a list of inputs, and makes each input an array."""
    if isinstance(inputs, Mapping):
        return {key: _columns(value, 1) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple) and inputs:
        is_nest = hasattr(inputs[0], "__len__") and not isinstance(inputs[0], str | bytes)
        is_array = is_nest and not isinstance(inputs[0], list | tuple)
        if is_nest and (len(inputs) == input_count > 1 or (is_array and len(inputs) <= 3)):
            return type(inputs)(_columns(each, 1) for each in inputs)
    if isinstance(inputs, tf.RaggedTensor | tf.SparseTensor):
        raise MorphtoolsError("data holds a ragged or sparse tensor. Make it dense, with padding.")
    if hasattr(inputs, "spans") or isinstance(inputs, np.ndarray):
        return inputs  # It may be read from files, a batch at a time.
    try:
        return np.asarray(inputs)
    except ValueError as error:
        raise MorphtoolsError(
            "The examples in data differ in shape. Pad them, or pass a dataset of batches."
        ) from error


def _length(columns: Nest) -> int:
    shapes = [column.shape for column in keras.tree.flatten(columns)]
    if not all(shapes):
        raise MorphtoolsError("data gives single values, not batches. Call batch on the dataset.")
    lengths = sorted({shape[0] for shape in shapes})
    if len(lengths) > 1:
        raise MorphtoolsError(f"The inputs in data differ in their number of examples: {lengths}.")
    return lengths[0] if lengths else 0


def _sample(batches: Iterable[Any], input_count: int, rng: np.random.Generator) -> list[Pool]:
    """Keeps a random part of a stream, by reservoir sampling."""
    kept: list[Sequence[np.ndarray]] = []
    seen, room, columns = 0, MOST_EXAMPLES, None
    for batch in batches:
        columns = _columns(_without_labels(batch, input_count), input_count)
        leaves = keras.tree.flatten(columns)
        for row in range(_length(columns)):
            if not seen:
                size = sum(leaf[:1].nbytes for leaf in leaves)
                room = min(room, max(2, _MOST_BYTES // max(size, 1)))
            place = seen if seen < room else rng.integers(seen + 1)
            if place < room:
                kept[place : place + 1] = [[leaf[row : row + 1].copy() for leaf in leaves]]
            seen += 1
        if seen >= _READ_FOR_EACH_KEPT * room:
            break
    by_shape = collections.defaultdict(list)
    for example in kept:
        by_shape[tuple(leaf.shape for leaf in example)].append(example)
    return [
        Pool(
            keras.tree.pack_sequence_as(
                columns, [np.concatenate(leaf) for leaf in zip(*examples, strict=True)]
            ),
            rng.permutation(len(examples)),
        )
        for examples in by_shape.values()
    ]
