"""Remembers which plans led to a copy, so that another process can make the same one."""

import weakref
from typing import Any

_ORIGINS: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], tuple[Any, ...]]]
_ORIGINS = weakref.WeakKeyDictionary()


def note(copy: Any, original: Any, plan: Any) -> None:
    """Records that a plan made `copy`."""
    root, earlier = _ORIGINS.get(original, (weakref.ref(original), ()))
    _ORIGINS[copy] = root, (*earlier, plan)


def forget(model: Any) -> None:
    """Makes a model the first of its line."""
    _ORIGINS.pop(model, None)


def plans(copy: Any, root: Any) -> tuple[Any, ...] | None:
    """Returns those that lead from `root` to `copy`, or None if it came about otherwise."""
    first, found = _ORIGINS.get(copy, (None, ()))
    return found if first is not None and first() is root else None
