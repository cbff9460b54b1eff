"""Copies a web of Python objects as far as it holds a model's state, and shares the rest."""

import collections
import functools
import types
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import tf_internals

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, slice})
# Nothing inside these belongs to a model.
_OPAQUE = (type, types.ModuleType, np.ndarray, tf.Tensor, tf.Graph, tf.distribute.Strategy)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


class Copier:
    """Unlike `copy.deepcopy` it enters closures, and leaves tables, locks and the like shared.

    Containers and state are always copied. Any other object is, if it leads to one of `own`.

    Attributes:
        copies: By the id of an object, its copy.
    """

    def __init__(self, own: Iterable[object]) -> None:
        self.copies: dict[int, Any] = {}
        self._own = {id(each): each for each in own}
        self._originals: list[object] = []  # Kept alive, so that no id is used twice.
        self._foreign: dict[int, object] = {}
        self._sets: list[set[Any]] = []

    def is_state(self, thing: object) -> bool:
        """Returns whether no two models may share this object."""
        raise NotImplementedError

    def copy(self, thing: Any) -> Any:
        """Returns the copy of an object, which may be the object itself."""
        if type(thing) in _PLAIN:
            return thing
        if id(thing) not in self.copies:
            self.remember(thing, self.copy_anew(thing))
        return self.copies[id(thing)]

    def remember(self, thing: object, twin: Any) -> Any:
        """Records the copy of an object, before its content is copied, which may lead back."""
        self._originals.append(thing)
        self.copies[id(thing)] = twin
        return twin

    def finish(self) -> None:
        """Updates the sets that know objects by their ids."""
        for ids in self._sets:
            stale = [each for each in ids if type(each) is int and each in self.copies]
            set.difference_update(ids, stale)
            set.update(ids, [id(self.copies[each]) for each in stale])

    def copy_anew(self, thing: Any) -> Any:
        """Copies an object that has no copy yet."""
        if (inner := tf_internals.untracked(thing)) is not None:
            return tf_internals.tracked(self.copy(inner))
        if isinstance(thing, (*_COLLECTIONS, dict)):
            return self._copy_container(thing)
        if tf_internals.is_dependency(thing):
            return type(thing)(thing.name, self.copy(thing.ref))
        if not self.is_state(thing) and not self._leads_to_own(thing):
            return thing
        if isinstance(thing, types.FunctionType):
            return self._copy_function(thing)
        if isinstance(thing, types.MethodType):
            return types.MethodType(self.copy(thing.__func__), self.copy(thing.__self__))
        if isinstance(thing, weakref.ref):
            return weakref.ref(self.copy(thing()))
        if _is_tf_function(thing):
            return tf_internals.function_like(thing, self.copy(thing.python_function))
        if isinstance(thing, functools.partial):
            twin = type(thing)(*self.copy((thing.func, *thing.args)), **self.copy(thing.keywords))
        elif isinstance(thing, weakref.WeakKeyDictionary) or _is_slotted_mapping(thing):
            factory = (
                [self.copy(thing.default_factory)] if hasattr(thing, "default_factory") else []
            )
            twin = self.remember(thing, type(thing)(*factory))
            twin.update([(self.copy(key), self.copy(value)) for key, value in thing.items()])
            return twin
        else:
            twin = object.__new__(type(thing))
        return self._fill(thing, self.remember(thing, twin))

    def _fill(self, thing: object, twin: Any) -> Any:
        for name, value in list(getattr(thing, "__dict__", {}).items()):
            vars(twin)[name] = self.copy(value)
        return twin

    def _copy_container(self, thing: Any) -> Any:
        kind: Any = type(thing)
        if isinstance(thing, tuple | frozenset):
            items = list(map(self.copy, thing))
            if all(old is new for old, new in zip(thing, items, strict=True)):
                return thing
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if isinstance(thing, collections.deque):
            return collections.deque(map(self.copy, thing), thing.maxlen)
        # Filled through the base class, because Keras's own containers track what is added.
        twin = self.remember(thing, kind.__new__(kind))
        if isinstance(thing, list):
            list.extend(twin, [self.copy(each) for each in thing])
        elif isinstance(thing, set):
            set.update(twin, [self.copy(each) for each in thing])
            self._sets.append(twin)
        else:
            base: Any = (
                collections.OrderedDict if isinstance(twin, collections.OrderedDict) else dict
            )
            for key, value in list(thing.items()):
                base.__setitem__(twin, self.copy(key), self.copy(value))
            if isinstance(thing, collections.defaultdict):
                twin.default_factory = self.copy(thing.default_factory)
        return self._fill(thing, twin)

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        cells = [types.CellType() for _ in function.__closure__ or ()]
        named = self._own_globals(function)
        scope = dict(function.__globals__) if named else function.__globals__
        twin = types.FunctionType(function.__code__, scope, function.__name__, None, tuple(cells))
        functools.update_wrapper(self.remember(function, twin), function, updated=())
        del vars(twin)["__wrapped__"]
        for cell, old in zip(cells, function.__closure__ or (), strict=True):
            for content in _content(old):
                cell.cell_contents = self.copy(content)
        scope.update({name: self.copy(value) for name, value in named.items()})
        twin.__defaults__ = self.copy(function.__defaults__)
        twin.__kwdefaults__ = self.copy(function.__kwdefaults__)
        return self._fill(function, twin)

    def _own_globals(self, function: types.FunctionType) -> dict[str, object]:
        scope = function.__globals__
        return {n: scope[n] for n in function.__code__.co_names if id(scope.get(n)) in self._own}

    def _leads_to_own(self, start: object) -> bool:
        seen, stack = {}, [start]
        while stack:
            thing = stack.pop()
            if id(thing) in self._own:
                return True
            if (
                type(thing) not in _PLAIN
                and id(thing) not in seen
                and id(thing) not in self._foreign
            ):
                seen[id(thing)] = thing
                stack += self._referents(thing)
        self._foreign |= seen
        return False

    def _referents(self, thing: Any) -> list[object]:
        if isinstance(thing, _OPAQUE) or self.is_state(thing):
            return []
        if isinstance(thing, _COLLECTIONS):
            return list(thing)
        if isinstance(thing, dict | weakref.WeakKeyDictionary) or _is_slotted_mapping(thing):
            return [*thing.keys(), *thing.values(), getattr(thing, "default_factory", None)]
        if isinstance(thing, types.FunctionType):
            defaults = thing.__defaults__, thing.__kwdefaults__
            return [*closed_over(thing), *defaults, *self._own_globals(thing).values()]
        if isinstance(thing, types.MethodType):
            return [thing.__self__, thing.__func__]
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, weakref.ref):
            return [thing()]
        if _is_tf_function(thing):
            return [thing.python_function]
        return list(getattr(thing, "__dict__", {}).values())


def closed_over(function: object) -> list[object]:
    """Returns the objects in a function's closure."""
    return [
        each for cell in getattr(function, "__closure__", None) or () for each in _content(cell)
    ]


def _content(cell: types.CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # A name that is not bound yet.
        return []


def _is_slotted_mapping(thing: object) -> bool:
    """Returns whether this is a mapping such as tf_keras keeps its reference counts in."""
    return isinstance(thing, MutableMapping) and hasattr(thing, "_storage")


def _is_tf_function(thing: object) -> bool:
    # The class derives from a protocol, whose `isinstance` lists its members on every call.
    return issubclass(type(thing), tf.types.experimental.PolymorphicFunction)
