"""Builds a piece of a graph as a program of its own, at other widths."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import ChannelMap, full_size
from morphtools.costs.pieces import Dimension, Piece, dimension
from morphtools.costs.products import Width
from morphtools.graph.flat import Node, Value
from morphtools.graph.shape_arithmetic import fold
from morphtools.runtimes.program import Program

# By type of op, the input that is the shape of its output.
_SHAPE_ARGUMENT = {"Reshape": 1, "Conv2DBackpropInput": 0, "Conv3DBackpropInputV2": 0}


class Sized:
    """A piece at about the widths that are wanted, as far as all of its axes can follow.

    Args:
        batch_scale: The batch to run on, over the one that was traced.

    Attributes:
        x: The width that it has, like `y`.
    """

    def __init__(
        self, piece: Piece, channels: ChannelMap, wanted: Mapping[Width, float], batch_scale: float
    ) -> None:
        self._piece, self._channels, self._batch_scale = piece, channels, batch_scale
        lengths = [(w, full_size(w)) for w in (piece.x, piece.y)] + [
            (axis, value.shape[index])
            for node in piece.nodes
            for value in (*self._inputs(node), node.outputs[0])
            for index, axis in channels.values.get(value, {}).items()
            if value.shape
        ]
        self._shares: dict[Dimension, float] = {}
        for width, size in wanted.items():
            if own := dimension(channels, width):
                units = math.gcd(*(n or 0 for w, n in lengths if dimension(channels, w) == own))
                self._shares[own] = max(1, round(size / full_size(width) * units)) / units
        self.x, self.y = (round(full_size(w) * self._share(w)) for w in (piece.x, piece.y))

    def signature(self) -> list[Any]:
        """Returns all that its time depends on, so that equal pieces are timed once."""
        numbers: dict[Value, int] = {}
        rows = []
        for node in self._piece.nodes:
            inputs = [
                (
                    numbers.setdefault(value, len(numbers)),
                    self._shape(value),
                    value.tensor.dtype.name,
                )
                if fixed is None
                else fixed.tolist()
                for value, fixed in self._arguments(node)
            ]
            output, is_copy = node.outputs[0], self._is_copy(node)
            numbers[output] = len(numbers)
            attributes = {} if is_copy else {k: str(v) for k, v in _attributes(node).items()}
            is_read = output in self._piece.outputs
            made = self._shape(output), output.tensor.dtype.name, is_read
            rows.append(["" if is_copy else node.op.type, attributes, inputs, made])
        return rows

    def program(self) -> Program:
        """Returns it with made-up weights."""
        piece = self._piece
        made = {node.outputs[0] for node in piece.nodes}
        needed = {
            value: None
            for node in piece.nodes
            for value, fixed in self._arguments(node)
            if fixed is None and value not in made
        }
        fed = [piece.head.outputs[0]] * piece.copies
        fed += [value for value in needed if value.node.is_activation]
        with tf.init_scope():
            weights = {value: self._weight(value) for value in needed if value not in fed}

        def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
            tensors = dict(zip(fed, inputs, strict=True))
            tensors |= {value: tf.convert_to_tensor(each) for value, each in weights.items()}
            for node in piece.nodes:
                output = node.outputs[0]
                if self._is_copy(node):
                    tensors[output] = -tensors[output]
                    continue
                arguments = [
                    tensors[value] if fixed is None else tf.constant(fixed, value.tensor.dtype)
                    for value, fixed in self._arguments(node)
                ]
                op = inputs[0].graph.create_op(node.op.type, arguments, attrs=_attributes(node))
                op.outputs[0].shape.assert_is_compatible_with(self._shape(output))
                tensors[output] = op.outputs[0]
            return [tensors[value] for value in piece.outputs]

        if not fed:
            raise ValueError("The piece reads no activation.")
        return Program(run, [tf.TensorSpec(self._shape(v), v.tensor.dtype) for v in fed])

    def _is_copy(self, node: Node) -> bool:
        return self._piece.copies and node is self._piece.head

    def _inputs(self, node: Node) -> tuple[Value, ...]:
        return () if self._is_copy(node) else node.inputs

    def _arguments(self, node: Node) -> Iterator[tuple[Value, np.ndarray | None]]:
        """Yields each input, with its value where that matters: for axes, or to know a GELU by."""
        for index, value in enumerate(self._inputs(node)):
            dtype, fixed = value.tensor.dtype, None
            if _SHAPE_ARGUMENT.get(node.type) == index:
                fixed = np.array(self._shape(node.outputs[0]), int)
            elif value.size() <= (16 if dtype.is_integer else 1):
                fixed = fold(value)
            is_plain = fixed is None or dtype.is_integer or dtype.is_bool
            yield value, fixed if is_plain else np.asarray(fixed, np.float64)

    def _share(self, width: Width) -> float:
        return self._shares.get(dimension(self._channels, width), 1.0)

    def _shape(self, value: Value) -> list[int]:
        sizes = [float(size or 0) for size in value.shape or ()]
        axes = self._channels.values.get(value, {})
        for index, axis in axes.items():
            sizes[index] *= self._share(axis)
        if sizes and value.node.is_activation:
            sizes[0] *= self._batch_scale
        return [round(size) for size in sizes]

    def _weight(self, value: Value) -> Any:
        dtype = value.tensor.dtype
        values = np.full(self._shape(value), 0.03 if dtype.is_floating else 1, dtype.as_numpy_dtype)
        return tf.Variable(values, trainable=False) if dtype.is_floating else values


def _attributes(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.op.node_def.attr.items() if not key.startswith("_")}
