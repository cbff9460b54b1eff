"""Reads batches that Python code makes: a `PyDataset`, a `Sequence`, a loader or a generator."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence, Set
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client
from morphtools.data import arrays
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Nest

# So many batches of a generator are held, for all that looks at data outside the training.
_HELD = 10


def is_source(data: object) -> bool:
    """Returns whether `data` is of these kinds."""
    return isinstance(data, Iterator) or _is_indexed(data) or _is_loader(data)


def _is_indexed(data: object) -> bool:
    return hasattr(data, "on_epoch_end") and hasattr(data, "__getitem__")


def _is_loader(data: object) -> bool:
    """It is read by iterating, again and again, as Torch's and Grain's are."""
    # Grain's datasets can also be indexed, like an array of examples.
    if any(each.__module__.startswith("grain.") for each in type(data).__mro__):
        return isinstance(data, Iterable)
    is_array = hasattr(data, "__getitem__") or hasattr(data, "shape")
    return isinstance(data, Iterable) and not is_array and not isinstance(data, Set | MappingView)


class PythonBatches:
    """Makes datasets that run only in this process.

    Attributes:
        count: The number of batches in a pass, if it is known.
        is_indexed: Whether batches can be read in any order. If not, and it is no generator, it is
            a loader.
    """

    def __init__(self, source: Any, argument: str) -> None:
        self._source, self._argument = source, argument
        self.is_generator = isinstance(source, Iterator)
        self.is_indexed = not self.is_generator and _is_indexed(source)
        self.count = None if self.is_generator else _length(source)
        self._ahead: list[Nest] = []

    @functools.cached_property
    def first(self) -> list[Nest]:
        """Some batches that are always the same ones."""
        if not self.is_indexed:
            found = list(map(self._plain, itertools.islice(self._source, _HELD)))
        else:
            last = 1 if self.count is None else self.count - 1
            found = list(map(self._at, sorted({0, min(1, last), last}) if last >= 0 else []))
        if not found:
            raise arrays.empty(self._argument)
        return found

    def once(self, rng: np.random.Generator) -> Iterator[Nest]:
        """Yields one pass of batches as they were given, in a random order where there is one."""
        if self.is_generator:
            return self._source
        if not self.is_indexed:
            return map(self._plain, self._source)
        order = itertools.count() if self.count is None else rng.permutation(self.count).tolist()
        return (self._source[index] for index in order)

    def in_order(self) -> Iterable[Nest]:
        """Returns a pass that uses nothing up: of a generator, the batches that are held."""
        if self.is_generator:
            return self.first
        if not self.is_indexed:
            return map(self._plain, self._source)
        return self._read(itertools.count() if self.count is None else range(self.count))

    def measure(self) -> int | None:
        """Returns `count`, for which a loader with no length is read to its end."""
        if self.count is None and not self.is_generator and not self.is_indexed:
            self.count = sum(1 for _ in self._source)
        return self.count

    def survey(self, steps: int, looked_up: int, room: int) -> Iterable[Nest]:
        """Returns batches from all over a pass, in their order, and uses nothing up.

        Args:
            steps: The length of a pass, if it has none of its own.
            looked_up: How many to read, where any can be.
            room: The bytes of a generator's batches that may be held until they are trained on.
        """
        if self.is_generator:
            count = min(steps, room // bytes_of(self.first[0])) - len(self.first) - len(self._ahead)
            self._ahead += map(self._plain, itertools.islice(self._source, max(count, 0)))
            return [*self.first, *self._ahead]
        if not self.is_indexed:
            return itertools.islice(self.in_order(), self.count or steps)
        others = 1 + np.random.default_rng(0).permutation((self.count or steps) - 1)[:looked_up]
        return self._read([0, *np.sort(others).tolist()])

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        """Tells a `PyDataset` that the pass in this block is an epoch."""
        if self.is_indexed and hasattr(self._source, "on_epoch_begin"):
            self._source.on_epoch_begin()
        yield
        if self.is_indexed:
            self._source.on_epoch_end()

    def holdings(self) -> list[list[np.ndarray]]:
        """Returns the arrays and lists of arrays or file names in a `PyDataset`'s attributes."""
        values = getattr(self._source, "__dict__", {}).values() if self.is_indexed else ()
        lists = [each if isinstance(each, list | tuple) and each else [each] for each in values]
        return [
            [np.array(each)] if isinstance(each[0], str) else list(map(np.asarray, each))
            for each in lists
            if all(isinstance(a, str) for a in each)
            or all(isinstance(a, np.ndarray | tf.Tensor) and a.shape != () for a in each)
        ]

    def for_training(self, shuffle: bool, seed: int, step: int, window: int = 1) -> tf.data.Dataset:
        """Returns the batches from `step` on. Only one such dataset may be read.

        Args:
            window: The examples of so many batches at a time are mixed.
        """
        start = step - step % window

        def batches() -> Iterator[Nest]:
            if self.is_generator:
                given: Iterator[Nest] = itertools.islice(self._whole(), start, None)
            else:
                given = self._passes(shuffle, seed, start, True)
            if window == 1:
                yield from given
            for index in itertools.count(start // window):
                if not (held := list(itertools.islice(given, window))):
                    return
                sizes = [len(tf.nest.flatten(each)[0]) for each in held]
                yield from mixed(held, sizes, np.random.default_rng([seed, index, window]))

        return self._dataset(lambda: itertools.islice(batches(), step - start, None))

    def preview(self, shuffle: bool) -> tf.data.Dataset:
        """Returns endless batches, whose reading neither uses any up nor counts as an epoch."""
        if self.is_generator:
            return self._dataset(lambda: itertools.cycle(self.first))
        return self._dataset(functools.partial(self._passes, shuffle, 0, 0, False))

    def for_validation(self, steps: int | None) -> tf.data.Dataset:
        """Returns the same batches at each reading. Those of a generator are held for that."""
        if steps is None and self.measure() is None:
            raise MorphtoolsError(
                f"The length of {self._argument} is unknown. Pass validation_steps."
            )
        if self.is_generator:
            held = list(itertools.islice(self._whole(), steps))
            return self._dataset(lambda: held)
        count = min(each for each in (self.count, steps) if each is not None)
        if not self.is_indexed:
            return self._dataset(lambda: itertools.islice(self.in_order(), count))
        return self._dataset(lambda: self._read(range(count)), count)

    def _whole(self) -> Iterator[Nest]:
        return itertools.chain(self.first, self._ahead, map(self._plain, self._source))

    def _passes(self, shuffle: bool, seed: int, step: int, are_epochs: bool) -> Iterator[Nest]:
        if not self.is_indexed:
            skipped = step % self.count if self.count else step
            yield from itertools.islice(self._again_and_again(), skipped, None)
            return
        if self.count is None:
            yield from self._read(itertools.count(step))
            return
        for index in itertools.count(step // self.count):
            with self.epoch() if are_epochs else contextlib.nullcontext():
                order = np.arange(_length(self._source) or 0)
                if shuffle:
                    np.random.default_rng([seed, index]).shuffle(order)
                yield from self._read(order[max(step - index * self.count, 0) :].tolist())

    def _again_and_again(self) -> Iterator[Nest]:
        """Ends only if a pass is empty, as that of a loader which can be read once is."""
        while (first := next(batches := iter(self.in_order()), None)) is not None:
            yield first
            yield from batches

    def _read(self, indices: Iterable[int]) -> Iterator[Nest]:
        if (workers := getattr(self._source, "workers", 1)) <= 1:
            yield from map(self._at, indices)
            return
        with concurrent.futures.ThreadPoolExecutor(workers) as pool:
            waiting: collections.deque[concurrent.futures.Future[Nest]] = collections.deque()
            for index in indices:
                waiting.append(pool.submit(self._at, index))
                if len(waiting) > workers:
                    yield waiting.popleft().result()
            yield from (each.result() for each in waiting)

    def _at(self, index: int) -> Nest:
        return self._plain(self._source[index])

    def _plain(self, batch: Nest) -> Nest:
        is_packed = isinstance(batch, tuple | list)
        parts = arrays.as_parts(
            tuple(batch) if is_packed else batch, f"a batch of {self._argument}"
        )
        values = tf.nest.map_structure(lambda rows: rows[:], parts)
        return values if is_packed else values[0]

    def _dataset(self, make: Callable[[], Iterable[Nest]], count: int = 0) -> tf.data.Dataset:
        return as_dataset(make, tf.nest.map_structure(_common_spec, *self.first), count)


def as_dataset(make: Callable[[], Iterable[Nest]], spec: Nest, count: int = 0) -> tf.data.Dataset:
    """Returns the batches that `make` gives, as a dataset that runs only in this process."""

    def generate() -> Iterator[Nest]:
        batches = iter(make())
        while True:
            with arrays.FETCHES.one():
                if arrays.FETCHES.are_over or (batch := next(batches, None)) is None:
                    return
            yield batch

    with client.scope():
        dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)
        if count:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
        return arrays.shared_by_workers(dataset)


def mixed(batches: Sequence[Nest], sizes: Sequence[int], rng: np.random.Generator) -> list[Nest]:
    """Deals the examples of some batches out at random, and again if there are too few."""
    whole = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
    order = np.resize(rng.permutation(len(tf.nest.flatten(whole)[0])), sum(sizes))
    parts = np.split(order, np.cumsum(sizes)[:-1])
    return [tf.nest.map_structure(lambda a, rows=rows: a[rows], whole) for rows in parts]


def bytes_of(batch: Nest) -> int:
    """Returns about how much memory a batch takes, and at least 1."""
    total = 1
    for each in map(np.asarray, tf.nest.flatten(batch, expand_composites=True)):
        total += sum(map(sys.getsizeof, each.flat)) if each.dtype == object else each.nbytes
    return total


def _length(source: Any) -> int | None:
    with contextlib.suppress(NotImplementedError, TypeError):  # It has no end.
        return source.num_batches if isinstance(source, keras.utils.PyDataset) else len(source)
    return None


def _common_spec(*seen: np.ndarray) -> tf.TensorSpec:
    """Leaves open the batch size, and any other that differs between the batches."""
    sizes = zip(*(each.shape[1:] for each in seen), strict=False)
    shape = [None, *(each[0] if len(set(each)) == 1 else None for each in sizes)]
    return tf.TensorSpec(shape, tf.convert_to_tensor(seen[0][:1]).dtype)
