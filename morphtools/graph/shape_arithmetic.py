"""Evaluates the integer arithmetic that a graph does on shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from morphtools.graph.flat import Node, Value

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Cast": np.asarray,
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], int(parts[-1])),
    "ExpandDims": lambda values, axis: np.expand_dims(values, int(axis)),
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "GatherV2": np.take,
    "Max": lambda values, axes: np.max(values, tuple(axes.ravel())),
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Prod": lambda values, axes: np.prod(values, tuple(axes.ravel())),
    "Range": np.arange,
    "RealDiv": np.divide,
    "Reshape": np.reshape,
    "Sub": np.subtract,
}
_BY_ATTRIBUTES = ("Pack", "StridedSlice", "Unpack")


def fold(value: Value) -> np.ndarray | None:
    """Returns a tensor's value, if constants and the known shapes settle it."""
    node = value.node
    if node.type in ("Shape", "Size"):
        shape: Any = node.inputs[0].shape
        if shape is None or None in shape:
            return None
        return np.array(shape if node.type == "Shape" else np.prod(shape), int)
    if node.type == "Rank" and node.inputs[0].shape is not None:
        return np.array(len(node.inputs[0].shape))
    if node.is_activation or node.weight is not None:
        return None
    if node.type not in _ARITHMETIC and node.type not in _BY_ATTRIBUTES:
        return value.constant()
    arguments = []
    for each in node.inputs:
        if (argument := fold(each)) is None:
            return None
        arguments.append(argument)
    if node.type == "Pack":
        result = np.stack(arguments, node.attr("axis"))
    elif node.type == "Unpack":
        result = np.take(arguments[0], node.outputs.index(value), node.attr("axis"))
    elif node.type == "StridedSlice":
        result = arguments[0][_key(node, *arguments[1:])]
    else:
        result = _ARITHMETIC[node.type](*arguments)
    return np.asarray(result).astype(value.tensor.dtype.as_numpy_dtype)


def _key(node: Node, begins: np.ndarray, ends: np.ndarray, strides: np.ndarray) -> tuple[Any, ...]:
    def entry(i: int) -> Any:
        def has(mask: str) -> bool:
            return bool(node.attr(f"{mask}_mask") >> i & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return int(begins[i])
        return slice(
            None if has("begin") else begins[i], None if has("end") else ends[i], strides[i]
        )

    return tuple(map(entry, range(len(strides))))
