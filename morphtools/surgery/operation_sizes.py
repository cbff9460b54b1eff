"""Rewrites the widths that an operation such as `ops.reshape` or `x[..., :8]` holds."""

import bisect
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from morphtools.keras_compat import operations
from morphtools.keras_compat.protocols import Layer
from morphtools.keras_compat.shape_changes import resized
from morphtools.surgery.plan import Edit


def attributes(operation: Layer, edit: Edit) -> dict[str, Any]:
    """Returns the attributes that change. Keras 3 keeps a reshape's and a split's sizes there."""
    own = vars(operation)
    if "newshape" in own:
        return {"newshape": _reshaped(own["newshape"], edit)}
    if not isinstance(own.get("indices_or_sections", 0), int):
        offsets = itertools.accumulate(_split_sizes(edit, own["axis"]))
        return {"indices_or_sections": tuple(offsets)[:-1]}
    return {}


def arguments(
    operation: Layer, edit: Edit, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Returns the arguments that an operation is called with after the cut."""
    name = operations.name(operation)
    keyword = next((key for key in ("shape", "num_or_size_splits") if key in kwargs), None)
    if name not in operations.SIZED or (keyword is None and len(args) < 2):
        return args, kwargs
    sizes = args[1] if keyword is None else kwargs[keyword]
    if name == "getitem":
        sizes = _key(sizes, edit)
    elif name == "reshape" and isinstance(sizes, list | tuple | np.ndarray):
        sizes = list(_reshaped(sizes, edit))
    elif name == "split" and not isinstance(sizes, numbers.Integral):
        axis = args[2] if len(args) > 2 else kwargs.get("axis", 0)
        if edit.inputs[0][0][axis] != edit.inputs[0][1][axis]:
            sizes = _split_sizes(edit, axis)
    if keyword is None:
        return (args[0], sizes, *args[2:]), kwargs
    return args, kwargs | {keyword: sizes}


def _reshaped(old: Any, edit: Edit) -> tuple[Any, ...]:
    sizes = [old] if isinstance(old, numbers.Integral) else list(old)
    plain = [int(size) if isinstance(size, numbers.Integral) else None for size in sizes]
    new = resized(plain, edit.outputs[0])
    return tuple(size if moved is None else moved for size, moved in zip(sizes, new, strict=True))


def _split_sizes(edit: Edit, axis: int) -> list[int]:
    return [new[axis] or 0 for _, new in edit.outputs]


def _key(key: Any, edit: Edit) -> Any:
    """Moves the bounds of each slice along an axis that shrinks."""
    entries = list(key) if isinstance(key, list | tuple) else [key]
    indexing = [i for i, entry in enumerate(entries) if entry is not None and entry is not ...]
    ellipsis = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    shape = edit.inputs[0][0]
    for order, i in enumerate(indexing):
        axis = order - (len(shape) if i < ellipsis else len(indexing))
        # tf_keras keeps a slice as a dict.
        is_dict = isinstance(entries[i], dict)
        if axis not in edit.kept or not (is_dict or isinstance(entries[i], slice)):
            continue
        fields = ("start", "stop", "step")
        *bounds, step = (entries[i][f] if is_dict else getattr(entries[i], f) for f in fields)
        moved = [
            bisect.bisect_left(edit.kept[axis], n + (shape[axis] or 0) * (n < 0))
            if isinstance(n, int | np.integer)
            else n
            for n in bounds
        ]
        new = (*moved, step)
        entries[i] = dict(zip(fields, new, strict=True)) if is_dict else slice(*new)
    return tuple(entries) if isinstance(key, list | tuple) else entries[0]
