"""Builds a piece of a graph as a program of its own, at other widths."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import Axis, ChannelMap, full_size, size_at
from morphtools.channels.rules import ELEMENTWISE
from morphtools.costs.pieces import Piece, families_of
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
        self._counts = channels.sizes
        for width, size in wanted.items():
            members = np.isin(channels.families, list(families_of(channels, width)))
            scaled = np.rint(channels.sizes[members] * size / full_size(width))
            self._counts[members] = np.maximum(scaled, 1)
        self.x, self.y = size_at(piece.x, self._counts), size_at(piece.y, self._counts)
        self._implied = dict(self._implied_axes())
        # A tensor that is only repeated and reshaped, as shared heads are, is fed as it ends up.
        self._fed_as: dict[Value, Value] = {}
        for node in (each for each in piece.nodes if each.type == "Reshape" and self._inputs(each)):
            given, made = node.inputs[0], node.outputs[0]
            if np.prod(self._shape(given)) != np.prod(self._shape(made)):
                self._fed_as[given] = made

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
            attributes = {} if is_copy else {k: str(v) for k, v in node.attrs().items()}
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
                op = inputs[0].graph.create_op(node.op.type, arguments, attrs=node.attrs())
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

    def _implied_axes(self) -> Iterator[tuple[Value, dict[int, Axis]]]:
        """Yields the channels of inputs that are made to fit, whatever channels they carry."""
        product = self._piece.product
        if product and product.layout and isinstance(product.inputs, Axis):
            if not self._channels.axis(product.layout.data, product.layout.data_axis):
                yield product.layout.data, {product.layout.data_axis: product.inputs}
            yield product.layout.kernel, {product.layout.kernel_in: product.inputs}
        for node in self._piece.nodes:
            output = node.outputs[0]
            axes = self._channels.values.get(output, {})
            for value in self._inputs(node) if node.type in ELEMENTWISE else ():
                # Broadcasting lines axes up from the right.
                shape = value.shape or ()
                moved = {i + len(shape) - len(output.shape or ()): a for i, a in axes.items()}
                yield value, {i: a for i, a in moved.items() if i >= 0 and shape[i] == len(a.ids)}

    def _shape(self, value: Value) -> list[int]:
        value = self._fed_as.get(value, value)
        sizes = [float(size or 0) for size in value.shape or ()]
        axes = self._channels.values.get(value, {}) | self._implied.get(value, {})
        for index, axis in axes.items():
            sizes[index] = size_at(axis, self._counts)
        if sizes and value.node.is_activation:
            sizes[0] *= self._batch_scale
        return [round(size) for size in sizes]

    def _weight(self, value: Value) -> tf.Variable | np.ndarray:
        dtype = value.tensor.dtype
        values = np.full(self._shape(value), 0.03 if dtype.is_floating else 1, dtype.as_numpy_dtype)
        return tf.Variable(values, trainable=False) if dtype.is_floating else values
