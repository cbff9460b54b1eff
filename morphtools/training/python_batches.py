"""Reads batches that Python code makes: a `PyDataset`, a tf_keras `Sequence` or a generator."""

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client
from morphtools.errors import MorphtoolsError
from morphtools.training import arrays

# So many batches of a generator are held, for all that looks at data outside the training.
_HELD = 10


def is_source(data: Any) -> bool:
    """Returns whether `data` is of these kinds."""
    return isinstance(data, Iterator) or (
        hasattr(data, "on_epoch_end") and hasattr(data, "__getitem__")
    )


class PythonBatches:
    """Makes datasets that run only in this process.

    Attributes:
        count: The number of batches in a pass, if it is known.
        first: Some batches that are always the same ones.
    """

    def __init__(self, source: Any, argument: str) -> None:
        self._source, self._argument = source, argument
        self.is_generator = isinstance(source, Iterator)
        self.count = None if self.is_generator else _length(source)
        if self.is_generator:
            self.first = list(map(self._plain, itertools.islice(source, _HELD)))
        else:
            last = 1 if self.count is None else self.count - 1
            indices = sorted({0, min(1, last), last}) if last >= 0 else []
            self.first = list(map(self._at, indices))
        if not self.first:
            raise MorphtoolsError(f"{argument} holds no examples.")
        self._spec = tf.nest.map_structure(_common_spec, *self.first)

    def for_training(self, shuffle: bool, seed: int, step: int) -> tf.data.Dataset:
        """Returns the batches from `step` on. Only one such dataset may be read."""
        if self.is_generator:
            return self._dataset(lambda: itertools.islice(self._whole(), step, None))
        return self._dataset(functools.partial(self._passes, shuffle, seed, step, True))

    def preview(self, shuffle: bool) -> tf.data.Dataset:
        """Returns endless batches, whose reading neither uses any up nor counts as an epoch."""
        if self.is_generator:
            return self._dataset(lambda: itertools.cycle(self.first))
        return self._dataset(functools.partial(self._passes, shuffle, 0, 0, False))

    def for_validation(self, steps: int | None) -> tf.data.Dataset:
        """Returns the same batches at each reading. Those of a generator are held for that."""
        if self.count is None and steps is None:
            raise MorphtoolsError(
                f"The length of {self._argument} is unknown. Pass validation_steps."
            )
        if self.is_generator:
            held = list(itertools.islice(self._whole(), steps))
            return self._dataset(lambda: held)
        count = min(each for each in (self.count, steps) if each is not None)
        return self._dataset(lambda: self._read(range(count)))

    def _whole(self) -> Iterator[Any]:
        return itertools.chain(self.first, map(self._plain, self._source))

    def _passes(self, shuffle: bool, seed: int, step: int, are_epochs: bool) -> Iterator[Any]:
        if self.count is None:
            yield from self._read(itertools.count(step))
            return
        for index in itertools.count(step // self.count):
            if are_epochs and hasattr(self._source, "on_epoch_begin"):
                self._source.on_epoch_begin()
            order = np.arange(_length(self._source) or 0)
            if shuffle:
                np.random.default_rng([seed, index]).shuffle(order)
            yield from self._read(order[max(step - index * self.count, 0) :].tolist())
            if are_epochs:
                self._source.on_epoch_end()

    def _read(self, indices: Iterable[int]) -> Iterator[Any]:
        if (workers := getattr(self._source, "workers", 1)) <= 1:
            yield from map(self._at, indices)
            return
        with concurrent.futures.ThreadPoolExecutor(workers) as pool:
            waiting: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
            for index in indices:
                waiting.append(pool.submit(self._at, index))
                if len(waiting) > workers:
                    yield waiting.popleft().result()
            yield from (each.result() for each in waiting)

    def _at(self, index: int) -> Any:
        return self._plain(self._source[index])

    def _plain(self, batch: Any) -> Any:
        is_packed = isinstance(batch, tuple | list)
        parts = arrays.as_rows(tuple(batch) if is_packed else batch, f"a batch of {self._argument}")
        values = tf.nest.map_structure(lambda rows: rows[:], parts)
        return values if is_packed else values[0]

    def _dataset(self, make: Callable[[], Iterable[Any]]) -> tf.data.Dataset:
        def generate() -> Iterator[Any]:
            batches = iter(make())
            while True:
                with arrays.FETCHES.one():
                    if arrays.FETCHES.are_over or (batch := next(batches, None)) is None:
                        return
                yield batch

        with client.scope():
            dataset = tf.data.Dataset.from_generator(generate, output_signature=self._spec)
            return arrays.shared_by_workers(dataset)


def _length(source: Any) -> int | None:
    return source.num_batches if isinstance(source, keras.utils.PyDataset) else len(source)


def _common_spec(*seen: np.ndarray) -> tf.TensorSpec:
    """Leaves open the batch size, and any other that differs between the batches."""
    sizes = zip(*(each.shape[1:] for each in seen), strict=False)
    shape = [None, *(each[0] if len(set(each)) == 1 else None for each in sizes)]
    return tf.TensorSpec(shape, tf.convert_to_tensor(seen[0][:1]).dtype)
