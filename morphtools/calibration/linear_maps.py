"""Sees each convolution and matrix product as rows times a matrix.

Arrays here have a first axis over a convolution's groups or a stack's experts, or of size 1.
"""

import collections
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from morphtools.calibration.patches import Window, patches
from morphtools.channels import layouts
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import (
    CONTRACTION_OPS,
    PRODUCT_OPS,
    SHAPE_READERS,
    Node,
    Value,
    Weight,
    all_nodes,
)

_VIEWS = ("Cast", "ExpandDims", "Reshape", "Squeeze", "Transpose")


class LinearMap:
    """One use of a kernel.

    Attributes:
        data: The tensor that is multiplied.
        source: The node that makes it.
        output: The product.
        has_window: Whether it is a convolution.
        shape: That of the kernel as matrices: (groups, inputs, outputs).
        taps: The size of a convolution's window, over which `inputs` runs first, or else 1.
    """

    def __init__(self, node: Node, at: layouts.Layout, graph: KerasGraph) -> None:
        weight, self._transposes = _viewed(at.kernel)
        assert weight is not None
        self.node, self._at, self.variable = node, at, weight.variable
        self.data, self.output = graph.tensors[at.data], graph.tensors[at.output]
        self.source = at.data.node
        self._sizes = cast(tuple[int, ...], at.kernel.shape)
        self.has_window = node.type not in (*CONTRACTION_OPS, "MatMul")
        self._read, self._made = [at.data_axis], [at.output_axis]
        summed, made = [*range(len(self._sizes) - 2), at.kernel_in], [at.kernel_out]
        groups = self._sizes[-2] if at.is_depthwise else at.groups if self.has_window else 1
        if node.type in CONTRACTION_OPS:
            *operands, result = layouts.labels_of(node)
            of_data, of_kernel = (operands[node.inputs.index(v)] for v in (at.data, at.kernel))
            summed = [axis for axis, label in enumerate(of_kernel) if label not in result]
            made = [of_kernel.index(label) for label in result if label in of_kernel]
            stacked = [axis for axis in made if of_kernel[axis] in of_data]
            made.sort(key=lambda axis: axis not in stacked)
            groups = math.prod(self._sizes[axis] for axis in stacked)
            self._read = [of_data.index(of_kernel[axis]) for axis in (*stacked, *summed)]
            self._made = [result.index(of_kernel[axis]) for axis in made]
            self._rest = [of_data.index(label) for label in result if label not in of_kernel]
        else:
            self._rest = [1 - at.data_axis]
        self._order = [*summed, *made]
        inputs = math.prod(self._sizes[axis] for axis in summed[: -1 if at.is_depthwise else None])
        self.shape = groups, inputs, math.prod(self._sizes) // (groups * inputs)
        self.taps = math.prod(self._sizes[:-2]) if self.has_window else 1

    @property
    def is_plain(self) -> bool:
        """Whether the kernel meets all axes of the data that are summed over."""
        return self.has_window or len(self._rest) + len(self._read) == self.data.shape.rank

    @property
    def form(self) -> Hashable:
        """Equal for two uses that see a kernel as the same matrices."""
        return self.shape, tuple(self._order), tuple(self._transposes)

    @property
    def view(self) -> Hashable:
        """Equal for two products that read the same rows."""
        return (self.node,) if self.has_window else (self._at.data, *self._rest, *self._read)

    def matrices(self, kernel: np.ndarray) -> np.ndarray:
        """Lays out an array that has the stored kernel's shape as (group, input, output)."""
        groups, inputs, outputs = self.shape
        for shape, order in self._transposes:
            kernel = kernel.reshape(shape).transpose(order)
        ordered = kernel.reshape(self._sizes).transpose(self._order)
        return ordered.reshape(inputs, groups, outputs).transpose(1, 0, 2)

    def kernel(self, matrices: np.ndarray) -> np.ndarray:
        """Undoes `matrices`."""
        ordered = matrices.transpose(1, 0, 2).reshape([self._sizes[axis] for axis in self._order])
        kernel = ordered.transpose(np.argsort(self._order))
        for shape, order in reversed(self._transposes):
            kernel = kernel.reshape(np.take(shape, order)).transpose(np.argsort(order))
        return kernel.reshape(self.variable.shape)

    def positions(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the output without its channels. Each position has one row."""
        return tuple(size for axis, size in enumerate(output_shape) if axis not in self._made)

    @functools.cached_property
    def output_shape(self) -> tf.Tensor:
        """A tensor of the trace, which is a constant where the shape is static."""
        with self.output.graph.as_default():
            return tf.shape(self.output)

    def flat(self, values: tf.Tensor, output_shape: tuple[int, ...]) -> tf.Tensor:
        """Lays out a tensor whose entries are in the output's order as (row, channel)."""
        order = [
            *(axis for axis in range(len(output_shape)) if axis not in self._made),
            *self._made,
        ]
        if order != sorted(order):
            values = tf.transpose(_reshaped(values, output_shape), order)
        return _reshaped(values, (-1, self.shape[0] * self.shape[2]))

    def grouped(self, rows: np.ndarray) -> np.ndarray:
        """Turns (row, channel) into (group, row, output)."""
        return rows.reshape(len(rows), self.shape[0], self.shape[2]).transpose(1, 0, 2)

    def inputs(self, data: tf.Tensor, output_shape: tuple[int, ...], rows: np.ndarray) -> tf.Tensor:
        """Returns what some rows multiply, as (group, row, input), in single precision."""
        groups, inputs, _ = self.shape
        if self.has_window:
            others = [axis for axis in range(len(data.shape)) if axis != self._at.data_axis]
            last = _transposed(data, [*others, self._at.data_axis])
            found = patches(self._window, last, self.positions(output_shape), rows)
            if groups > 1:
                split = _reshaped(found, (len(rows), self.taps, groups, inputs // self.taps))
                found = _transposed(split, [2, 0, 1, 3])
        else:
            flat = _reshaped(_transposed(data, [*self._rest, *self._read]), (-1, groups, inputs))
            found = tf.raw_ops.GatherV2(params=flat, indices=rows, axis=0)
            found = found if groups == 1 else tf.transpose(found, [1, 0, 2])
        found = _reshaped(found, (groups, len(rows), inputs))
        return found if found.dtype == tf.float32 else tf.cast(found, tf.float32)

    @functools.cached_property
    def _window(self) -> Window:
        return Window.of(self.node, self._at)


def sampled(flat: tf.Tensor, rows: np.ndarray) -> np.ndarray:
    """Returns some rows of a matrix, and only those leave TensorFlow. The result is read-only."""
    return np.asarray(tf.raw_ops.GatherV2(params=flat, indices=rows, axis=0), np.float32)


def _reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.raw_ops.Reshape(tensor=tensor, shape=shape)


def _transposed(tensor: tf.Tensor, order: list[int]) -> tf.Tensor:
    return tensor if order == sorted(order) else tf.transpose(tensor, order)


class Table(NamedTuple):
    """The uses of a weight whose rows are looked up, and which may be a head's kernel too."""

    lookups: Sequence[Node]
    heads: Sequence[LinearMap]


def find(graph: KerasGraph) -> dict[int, list[LinearMap]]:
    """Returns the uses of each kernel that can be refitted, by the id of its variable.

    A kernel cannot be if it is quantized or computed, is also an embedding table, is read in two
    ways, or is used in a loop, or in a function that does more.
    """
    return {key: list(each.heads) for key, each in _uses(graph).items() if not each.lookups}


def find_tables(graph: KerasGraph) -> dict[int, Table]:
    """Returns likewise the tables that nothing else reads."""
    return {key: each for key, each in _uses(graph).items() if each.lookups}


def _uses(graph: KerasGraph) -> dict[int, Table]:
    products: Mapping[Weight | None, list[LinearMap]] = collections.defaultdict(list)
    lookups: Mapping[Weight | None, list[Node]] = collections.defaultdict(list)
    reads, outermost = collections.Counter[Weight | None](), graph.ends[0][0].tensor.graph
    for node in all_nodes(graph.nodes):
        reads[node.table] += 1
        is_view = node.type in _VIEWS and _viewed(node.outputs[0])[0]
        if not is_view and node.type not in SHAPE_READERS:
            reads.update(_viewed(value)[0] for value in node.inputs)
        if not node.is_activation:
            continue
        if node.type in ("GatherV2", "ResourceGather") and node.op.graph is outermost:
            lookups[node.table or _viewed(node.inputs[0])[0]].append(node)
        if node.type not in PRODUCT_OPS:
            continue
        if not all(value.shape for value in node.inputs[-2:]):
            continue
        at = layouts.layout_of(node) or layouts.layout_of(node, is_stack=True)
        if at is None or not graph.tensors.keys() >= {at.data, at.output}:
            continue
        if (weight := _viewed(at.kernel)[0]) is not None and at.kernel.is_static():
            products[weight].append(LinearMap(node, at, graph))
    own = set(graph.parameters[0] if graph.parameters else graph.weights)
    return {
        id(weight.variable): Table(lookups[weight], uses)
        for weight in {**products, **lookups}
        if weight is not None and weight in own and weight.bits is None
        if len(uses := products[weight]) + len(lookups[weight]) == reads[weight]
        if len({use.form for use in uses}) <= 1 and all(use.is_plain for use in uses)
    }


def _viewed(value: Value) -> tuple[Weight | None, list[tuple[Any, tuple[int, ...]]]]:
    """Returns the weight that a value rearranges, and the shape and order of each transpose."""
    node, transposes = value.node, []
    while node.weight is None and node.type in _VIEWS:
        if node.type == "Transpose":
            if (order := node.inputs[1].constant()) is None:
                return None, []
            transposes.append((node.inputs[0].shape, tuple((order % len(order)).tolist())))
        node = node.inputs[0].node
    return node.weight, transposes[::-1]
