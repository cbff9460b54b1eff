"""Unlabelled examples, as checked batches of the tensors that a model is called with."""

import collections
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client, tf_dataset_internals, tf_errors
from morphtools.data import arrays, contents, datasets, model_inputs, sources, whole_batches
from morphtools.data.arrays import ArraySource
from morphtools.data.python_batches import PythonBatches
from morphtools.errors import MorphtoolsError, cause_of
from morphtools.frontend import input_shapes
from morphtools.keras_compat.protocols import Model, Nest

MOST_EXAMPLES = 2**14
# A stream has to be held in memory, and may never end. Preprocessed examples are held up to this.
_MOST_BYTES = 2**29
# A stream of known length is read up to so many bytes. Any other, up to these bytes or batches.
_FINITE_BYTES, _OPEN_BYTES, _OPEN_BATCHES, _OPEN_EXAMPLES = 2**35, 2**32, 2**15, 2**22
_MOST_HELD_OUT, _CHECKED_AT_ONCE = 64, 64


class Pool(NamedTuple):
    """Equally shaped examples: a nest of arrays, and the rows of them that are in use."""

    columns: Nest
    rows: np.ndarray
    # Makes what the model is called with from some rows of the columns.
    prepare: Callable[[Nest], Nest] | None = None
    # Whether each row is a batch of its own, such as a graph.
    is_whole: bool = False

    def take(self, rows: np.ndarray) -> Nest:
        """Returns a batch."""
        given = keras.tree.map_structure(lambda column: _to_tensor(column[rows]), self.columns)
        return self.prepare(given) if self.prepare else given


class Minibatch(NamedTuple):
    """Rows of one pool. After the first `size` they repeat, so that all batches are as large."""

    pool: Pool
    rows: np.ndarray
    size: int
    is_held_out: bool

    def tensors(self) -> list[tf.Tensor]:
        """Returns the model's inputs."""
        return keras.tree.flatten(self.pool.take(self.rows))


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples for one model.

    Attributes:
        dtypes: Those of the model's inputs, nested as it takes them.
        shapes: Each combination of shapes that an example has.
        fixed_batch_size: The only batch size that the model takes, if there is one.
        keys: A hash of each example as it was given, in the order of the pools' rows.
        set_aside: How many others were taken out of these, to measure fidelity on.
    """

    pools: Sequence[Pool]
    dtypes: Nest
    shapes: frozenset[tuple[tuple[int, ...], ...]]
    fixed_batch_size: int | None
    keys: np.ndarray
    set_aside: int = 0

    @property
    def count(self) -> int:
        """How many there are."""
        return sum(len(pool.rows) for pool in self.pools)

    @property
    def held_out(self) -> int:
        """How many examples are never fitted, so that they can tell how good a fit is."""
        if self.count == 1 and self.pools[0].is_whole:
            return 0
        return min(_MOST_HELD_OUT, a_tenth(self.count + self.set_aside), max(self.count // 3, 1))

    def only(self, mask: np.ndarray) -> "Examples":
        """Returns those of a mask over `keys`."""
        parts = zip(self.pools, self._by_pool(mask), strict=True)
        pools = [pool._replace(rows=pool.rows[part]) for pool, part in parts if part.any()]
        return dataclasses.replace(self, pools=pools, keys=self.keys[mask], set_aside=0)

    def distinct(self) -> "Examples":
        """Returns each example once, so that none that is held out has a twin that is fitted."""
        firsts = np.unique(self.keys, axis=0, return_index=True)[1]
        return self.only(np.isin(np.arange(self.count), firsts))

    def split(self, count: int) -> tuple["Examples", "Examples"]:
        """Returns the rest, and so many at random."""
        mask = np.random.default_rng(1).permutation(self.count) < count
        return dataclasses.replace(self.only(~mask), set_aside=count), self.only(mask)

    def specs(self, batch_size: int, leaves_open: bool = False) -> Nest:
        """Returns the specs of a batch. A size that varies is left open, or is the largest."""

        def spec(dtype: tf.DType, *shapes: tuple[int, ...]) -> tf.TensorSpec:
            sizes = zip(*shapes, strict=True)
            shape = [None if leaves_open and len(set(each)) > 1 else max(each) for each in sizes]
            return tf.TensorSpec(shape if self.pools[0].is_whole else [batch_size, *shape], dtype)

        specs = map(spec, keras.tree.flatten(self.dtypes), *self.shapes)
        return keras.tree.pack_sequence_as(self.dtypes, list(specs))

    def batches(self, size: int) -> list[Minibatch]:
        """Returns the batches, those that are held out first."""
        if not self.held_out:  # A single graph has to judge its own fit.
            return [*self.in_order(size, is_held_out=True), *self.in_order(size)]
        is_held_out = np.random.default_rng(0).permutation(self.count) < self.held_out
        held_out = self.only(is_held_out).in_order(size, is_held_out=True)
        return [*held_out, *self.only(~is_held_out).in_order(size)]

    def in_order(self, size: int, is_held_out: bool = False) -> list[Minibatch]:
        """Returns all examples as batches."""
        return [
            Minibatch(pool, np.resize(part, size), len(part), is_held_out)
            for pool in self.pools
            for part in np.split(pool.rows, range(size, len(pool.rows), size))
        ]

    def _by_pool(self, mask: np.ndarray) -> list[np.ndarray]:
        return np.split(mask, np.cumsum([len(pool.rows) for pool in self.pools])[:-1])


def a_tenth(count: int) -> int:
    """Returns how many examples to hold out of so many. Of few it is up to a quarter."""
    return max(count // 10, min(count // 4, 8), 1)


def in_half(keys: tf.Tensor | np.ndarray, which: int) -> tf.Tensor:
    """Splits examples in two by their content, and returns the mask of one half."""
    return tf.equal(contents.joined(keys) % 2, which)


def input_count(model: Model, data: object) -> int:
    """Returns how many arrays make an example. A preprocessor takes one, or a pair of texts."""
    if model_inputs.preprocessor(model) is None:
        declared = model_inputs.declared(model)
        return (
            input_shapes.input_count(model)
            if declared is None
            else len(keras.tree.flatten(declared))
        )
    if isinstance(data, tf.data.Dataset):
        data = data.element_spec
    elif isinstance(data, ArraySource | PythonBatches):
        data = data.parts if isinstance(data, ArraySource) else data.first[0]
    for parts in (data, data[0]) if isinstance(data, tuple) and data else ():
        if isinstance(parts, tuple) and parts and all(map(_are_texts, parts)):
            return len(parts)
    return 1


def read(
    model: Model, data: object, is_preprocessed: bool = False, argument: str = "data"
) -> Examples:
    """Reads what `predict` takes, or a random part of it if there is very much, and checks it.

    Raises:
        MorphtoolsError: The data is empty, is not finite, or does not fit the model's inputs.
    """
    declared = model_inputs.declared(model)
    inputs = [] if declared is None else keras.tree.flatten(declared)
    preprocess = None if is_preprocessed else model_inputs.preprocessor(model)

    def prepare(x: Nest) -> Nest:
        x = whole_batches.as_batch(x) if drawn[0].is_whole else x
        is_keyed = isinstance(x, Mapping) and isinstance(declared, Mapping)
        if preprocess and not (is_keyed and set(declared) <= set(x)):
            try:
                x = datasets.unpacked(preprocess(x))[0]
            except (TypeError, ValueError, tf.errors.OpError) as error:
                raise MorphtoolsError(
                    f"The model's preprocessor does not take {argument}: {cause_of(error)}"
                ) from error
        return x if declared is None else model_inputs.fitted(declared, x, argument)

    with tf_errors.data_errors():
        count = input_count(model, data) if preprocess else len(inputs) or input_count(model, None)
        is_read = isinstance(data, ArraySource | PythonBatches)
        source = data if is_read else sources.read(data, argument, count, as_predict=True)
        drawn = _draw(model, source, count, bool(preprocess), argument)
    keys: list[np.ndarray] = []
    pools, shapes, room = [], set(), _MOST_BYTES
    for pool in drawn:
        is_costly = preprocess or any(a.is_streamed for a in keras.tree.flatten(pool.columns))
        chunks: list[list[np.ndarray]] = []
        at_once = 1 if pool.is_whole else _CHECKED_AT_ONCE
        for rows in np.array_split(pool.rows, math.ceil(len(pool.rows) / at_once)):
            given = pool.take(rows)
            _check_finite(given, rows, argument)  # Before a cast to integers hides it.
            sample = prepare(given)
            if not pool.is_whole:
                _check_finite(sample, rows, argument)
            with client.scope():
                keys.append(contents.keys(given).numpy())
            tensors = keras.tree.flatten(sample)
            shapes.add(tuple(tuple(each.shape[0 if pool.is_whole else 1 :]) for each in tensors))
            if is_costly and room > 0:
                chunks.append([each.numpy() for each in tensors])
                room -= sum(each.nbytes for each in chunks[-1])
        if chunks and room > 0 and len({tuple(a.shape[1:] for a in c) for c in chunks}) == 1:
            pools.append(Pool(_stacked(sample, chunks), np.arange(len(pool.rows))))
        else:
            pools.append(pool._replace(prepare=prepare))
    if len({tuple(map(len, each)) for each in shapes}) > 1:
        raise MorphtoolsError(f"The examples in {argument} differ in rank: {sorted(shapes)}.")
    fixed = next((x.shape[0] for x in inputs if x.shape and x.shape[0]), None)
    fixed = 1 if drawn[0].is_whole else fixed
    dtypes = keras.tree.map_structure(lambda each: each.dtype, sample)
    return Examples(pools, dtypes, frozenset(shapes), fixed, np.concatenate(keys))


def _are_texts(part: object) -> bool:
    if isinstance(part, tf.Tensor | tf.TensorSpec):
        return part.dtype == tf.string
    is_listed = isinstance(part, Sized) and not isinstance(part, str | bytes | Mapping | tuple)
    return is_listed and isinstance(next(iter(part[:1]), None), str | bytes)  # type: ignore[index]


def _draw(
    model: Model, source: sources.DataSource, inputs: int, takes_texts: bool, argument: str
) -> list[Pool]:
    rng = np.random.default_rng(0)
    if isinstance(source, ArraySource):
        return [Pool(source.parts[0], rng.permutation(source.count)[:MOST_EXAMPLES])]
    if isinstance(source, PythonBatches):
        batches, is_sorted = source.once(rng), False
    else:
        batches = datasets.each_batch(source)
        is_sorted = source.cardinality() >= 0 and not tf_dataset_internals.is_shuffled(source)

    def inputs_of(batch: Nest, may_differ: bool = False) -> Nest:
        is_pair = takes_texts and isinstance(batch, tuple) and all(map(_are_texts, batch))
        count = len(batch) if is_pair else inputs
        return arrays.as_parts(batch, f"a batch of {argument}", count, True, may_differ)[0]

    first = list(itertools.islice(batches, 1))
    is_whole = not takes_texts and any(
        whole_batches.is_whole(model, inputs_of(b, True)) for b in first
    )
    found = (inputs_of(each, is_whole) for each in itertools.chain(first, batches))
    found = (whole_batches.as_example(x) if is_whole else x for x in found)

    is_endless = isinstance(source, tf.data.Dataset) and (
        source.cardinality() == tf.data.INFINITE_CARDINALITY
    )
    pools = _reservoir(_bounded(found, is_sorted, is_endless, argument), rng, argument)
    return [pool._replace(is_whole=is_whole) for pool in pools]


def _bounded(
    batches: Iterable[Nest], is_sorted: bool, is_endless: bool, argument: str
) -> Iterator[Nest]:
    """Reads a stream to its end if it can, since its start may hold only some kinds of example."""
    size, count, first = 0, 0, None
    for index, batch in enumerate(batches):
        x = keras.tree.map_structure(lambda each: each[:], batch)
        leaves = keras.tree.flatten(x)
        if first is None:
            first = leaves
        elif is_endless and all(map(np.array_equal, leaves, first)):
            return  # It has come round.
        yield x
        size, count = size + sum(each.nbytes for each in leaves), count + len(leaves[0])
        if is_sorted and size >= _FINITE_BYTES:
            warnings.warn(
                f"Only the first {count:,} examples of {argument} were read. Shuffle it, or pass a "
                "sample of the whole.",
                stacklevel=2,
            )
            return
        if not is_sorted and (
            size >= _OPEN_BYTES or index >= _OPEN_BATCHES or count >= _OPEN_EXAMPLES
        ):
            return


def _reservoir(batches: Iterable[Nest], rng: np.random.Generator, argument: str) -> list[Pool]:
    """Keeps a random part of a stream, by reservoir sampling."""
    kept: list[list[np.ndarray]] = []
    seen, room = 0, MOST_EXAMPLES
    for x in batches:
        leaves = keras.tree.flatten(x)
        if not seen:
            size = sum(leaf[:1].nbytes for leaf in leaves)
            room = min(room, max(2, _MOST_BYTES // max(size, 1)))
        places = np.arange(seen, seen := seen + len(leaves[0]))
        places[places >= room] = rng.integers(places[places >= room] + 1)
        for row in np.flatnonzero(places < room):
            kept[places[row] : places[row] + 1] = [[leaf[row : row + 1].copy() for leaf in leaves]]
    if not kept:
        raise arrays.empty(argument)
    by_shape = collections.defaultdict(list)
    for example in kept:
        by_shape[tuple(leaf.shape for leaf in example)].append(example)
    return [Pool(_stacked(x, each), rng.permutation(len(each))) for each in by_shape.values()]


def _stacked(like: Nest, parts: Sequence[Sequence[np.ndarray]]) -> Nest:
    columns = [arrays.LazyArray(np.concatenate(each)) for each in zip(*parts, strict=True)]
    return keras.tree.pack_sequence_as(like, columns)


def _check_finite(tensors: Nest, rows: np.ndarray, argument: str) -> None:
    for tensor in keras.tree.flatten(tensors):
        if tensor.dtype.is_floating and not (is_finite := tf.math.is_finite(tensor).numpy()).all():
            raise MorphtoolsError(
                f"{argument} holds NaN or infinity, as in example "
                f"{rows[np.argwhere(~is_finite)[0, 0]]}. Remove or fill in such values."
            )


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(array)
    except (TypeError, ValueError) as error:
        raise MorphtoolsError(f"data must hold numbers or texts: {cause_of(error)}") from error
