"""Fills in the sizes that a graph leaves open only because its batch size is open.

The batch size is taken to be 1, and followed through the ops, shape arithmetic included.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from morphtools.graph.flat import Node, Value

# Ops whose first input is the shape of their output.
_SHAPED_BY_FIRST_INPUT = frozenset(
    {"Conv2DBackpropInput", "Conv3DBackpropInputV2", "Fill", "RandomStandardNormal"}
    | {"RandomUniform", "StatelessRandomNormalV2", "StatelessRandomUniformV2"}
)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Cast": np.asarray,
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1]),
    "FloorDiv": np.floor_divide,
    "GatherV2": np.take,
    "Max": lambda values, axes: np.max(values, tuple(axes.ravel())),
    "Mul": np.multiply,
    "Pack": lambda *parts: np.stack(parts),
    "Prod": lambda values, _: np.prod(values),
    "Range": np.arange,
    "Reshape": np.reshape,
    "Sub": np.subtract,
}


def complete(node: Node) -> None:
    """Replaces open sizes in the shapes of a node's outputs, where its inputs settle them."""
    for value in node.outputs:
        if value.shape is not None and None in value.shape:
            sizes = _infer(node, value)
            if sizes is not None and len(sizes) == len(value.shape):
                pairs = zip(value.shape, sizes, strict=True)
                value.shape = tuple(new if old is None else old for old, new in pairs)


def _infer(node: Node, value: Value) -> Sequence[int | None] | None:
    shape = value.shape or ()
    if not node.inputs:
        return (1, *shape[1:])
    if node.type in _SHAPED_BY_FIRST_INPUT:
        folded = fold(node.inputs[0])
        return None if folded is None else folded.tolist()
    first: Any = node.inputs[0].shape
    if first is None or None in first:
        return None
    if node.type in ("Reshape", "ExpandDims", "Squeeze"):
        target = fold(node.inputs[1]) if node.type == "Reshape" else None
        sizes = shape if target is None else [None if n < 0 else n for n in target.tolist()]
        rest = math.prod(size for size in sizes if size is not None)
        if list(sizes).count(None) > 1 or not rest:
            return None
        return [math.prod(first) // rest if size is None else size for size in sizes]
    if node.type in ("Transpose", "SpaceToBatchND", "BatchToSpaceND", "Tile"):
        argument = fold(node.inputs[1])
        if argument is None:
            return None
        if node.type == "Transpose":
            return [first[axis] for axis in argument]
        if node.type == "Tile":
            return (argument * first).tolist()
        block = int(argument.prod())
        return (
            first[0] * block if node.type == "SpaceToBatchND" else first[0] // block,
            *shape[1:],
        )

    peers: Any = [each.shape for each in node.inputs if len(each.shape or ()) == len(shape)]
    if any(None in each for each in peers):
        return None
    if node.type == "ConcatV2":
        axis = fold(node.inputs[-1])
        joined = None if axis is None else int(axis) % len(shape)
        columns = enumerate(zip(*peers, strict=True))
        return None if joined is None else [sum(c) if i == joined else c[0] for i, c in columns]
    if node.type in ("MatMul", "DepthwiseConv2dNative", "Conv2D", "Conv3D"):
        peers = peers[:1]  # The kernel has the same rank, but no batch axis.
    # Other ops leave the batch axis in place, and broadcast it.
    return (max((each[0] for each in peers), default=first[0] if first else 1), *shape[1:])


def fold(value: Value) -> np.ndarray | None:
    """Evaluates integer arithmetic on shapes."""
    node = value.node
    if node.type == "Shape":
        shape = node.inputs[0].shape
        return None if shape is None or None in shape else np.array(shape)
    if node.type != "StridedSlice" and node.type not in _ARITHMETIC:
        return value.constant()
    if not value.tensor.dtype.is_integer:
        return None
    arguments: Any = [fold(each) for each in node.inputs]
    if any(each is None for each in arguments):
        return None
    if node.type in _ARITHMETIC:
        return np.asarray(_ARITHMETIC[node.type](*arguments))
    vector, begin, end, stride = arguments
    if (
        vector.ndim != 1
        or len(begin) != 1
        or node.attr("ellipsis_mask")
        or node.attr("new_axis_mask")
    ):
        return None
    if node.attr("shrink_axis_mask"):
        return np.asarray(vector[begin[0]])
    start = None if node.attr("begin_mask") else begin[0]
    return vector[start : None if node.attr("end_mask") else end[0] : stride[0]]
