"""Lets the child read a dataset, a loader or a generator, which stays in the parent."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools.data import python_batches
from morphtools.data.arrays import LazyArray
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


def is_endless(source: Any) -> bool:
    """Returns whether a stream cannot be read to its end and then again."""
    if isinstance(source, tf.data.Dataset):
        return bool(source.cardinality() == tf.data.INFINITE_CARDINALITY)
    if isinstance(source, keras.utils.PyDataset):
        return source.num_batches is None
    return isinstance(source, Iterator)


class Served:
    """A stream in the parent, for as long as this lives. It is pickled as the child's reader."""

    def __init__(self, source: Any) -> None:
        self._source, self._key = source, child.new_key()
        self._passes: dict[int, Iterator[Nest]] = {}
        child.ANSWERERS[self._key] = self

    def answer(self, which: int | None) -> Any:
        """Returns the next batch of a pass, or None at its end. With None it starts a pass."""
        if which is not None:
            return next(self._passes[which], None)
        which = child.new_key()
        self._passes[which] = batches_of(self._source)
        return which

    def __reduce__(self) -> tuple[Any, ...]:
        return _one_pass if is_endless(self._source) else _Loader, (self._key,)


class Lent:
    """An object in the parent, for as long as this lives. The child calls its methods from afar.

    Args:
        copied: The attributes whose values go along with it.
    """

    def __init__(self, thing: object, copied: Sequence[str]) -> None:
        self._thing, self._copied, self._key = thing, copied, child.new_key()
        self._served: Served | None = None
        child.ANSWERERS[self._key] = self

    def answer(self, name: str, args: Sequence[object]) -> Any:
        """Returns what a method does. Of iterators, only the last one goes on being served."""
        if isinstance(found := getattr(self._thing, name)(*args), Iterator):
            found = self._served = Served(found)
        return keras.tree.map_structure(lambda a: a[:] if isinstance(a, LazyArray) else a, found)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Borrowed, (self._key, {name: getattr(self._thing, name) for name in self._copied})


class _Borrowed:
    def __init__(self, key: int, copied: dict[str, Any]) -> None:
        vars(self).update(copied)
        self._key = key

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args: server.ask(self._key, name, args)


class _Loader:
    def __init__(self, key: int) -> None:
        self._key = key

    def __iter__(self) -> Iterator[Nest]:
        return _one_pass(self._key)


def _one_pass(key: int) -> Iterator[Nest]:
    which = server.ask(key, None)
    while (batch := server.ask(key, which)) is not None:
        yield batch
