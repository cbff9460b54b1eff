"""Sees each convolution and matrix product as rows times a matrix.

Arrays here have a first axis over the groups of a grouped convolution, and otherwise of size 1.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from morphtools.calibration.patches import patches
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
        if node.type in CONTRACTION_OPS:
            *operands, result = layouts.labels_of(node)
            of_data, of_kernel = (operands[node.inputs.index(v)] for v in (at.data, at.kernel))
            summed = [axis for axis, label in enumerate(of_kernel) if label in of_data]
            made = [of_kernel.index(label) for label in result if label in of_kernel]
            self._read = [of_data.index(of_kernel[axis]) for axis in summed]
            self._made = [result.index(of_kernel[axis]) for axis in made]
            self._rest = [of_data.index(label) for label in result if label not in of_kernel]
        else:
            self._rest = [1 - at.data_axis]
        self._order = [*summed, *made]
        groups = self._sizes[-2] if at.is_depthwise else at.groups if self.has_window else 1
        inputs = math.prod(self._sizes[axis] for axis in summed[: -1 if at.is_depthwise else None])
        self.shape = groups, inputs, math.prod(self._sizes) // (groups * inputs)

    @property
    def is_plain(self) -> bool:
        """Whether the kernel meets all axes of the data that are summed over."""
        return self.has_window or len(self._rest) + len(self._read) == self.data.shape.rank

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for two uses that see a kernel as the same matrices."""
        return self.shape, tuple(self._order), tuple(self._transposes)

    @property
    def view(self) -> tuple[Any, ...]:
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

    def flat(self, output: np.ndarray) -> np.ndarray:
        """Lays out an array that has the output's shape as (row, channel)."""
        last = np.moveaxis(output, self._made, range(-len(self._made), 0))
        return last.reshape(-1, self.shape[0] * self.shape[2])

    def grouped(self, rows: np.ndarray) -> np.ndarray:
        """Turns (row, channel) into (group, row, output)."""
        return rows.reshape(len(rows), self.shape[0], self.shape[2]).transpose(1, 0, 2)

    def inputs(self, data: np.ndarray, output_shape: tuple[int, ...], rows: np.ndarray) -> Any:
        """Returns what some rows multiply, as (group, row, input)."""
        groups, inputs, _ = self.shape
        if not self.has_window:
            return data.transpose([*self._rest, *self._read]).reshape(1, -1, inputs)[:, rows]
        found = patches(self.node, self._at, data, self.positions(output_shape), rows)
        split = found.reshape(*found.shape[:2], groups, found.shape[2] // groups)
        return split.transpose(2, 0, 1, 3).reshape(groups, len(rows), inputs)


def find(graph: KerasGraph) -> dict[int, list[LinearMap]]:
    """Returns the uses of each kernel that can be refitted, by the id of its variable.

    A kernel cannot be if it is quantized or computed, is also an embedding table, is read in two
    ways, or is used in a loop, or in a function that does more.
    """
    found: Mapping[Weight, list[LinearMap]] = collections.defaultdict(list)
    reads = collections.Counter[Weight | None]()
    for node in all_nodes(graph.nodes):
        reads[node.table] += 1
        is_view = node.type in _VIEWS and _viewed(node.outputs[0])[0]
        if not is_view and node.type not in SHAPE_READERS:
            reads.update(_viewed(value)[0] for value in node.inputs)
        if node.type not in PRODUCT_OPS or not node.is_activation:
            continue
        at = layouts.layout_of(node) if all(value.shape for value in node.inputs[-2:]) else None
        if at is None or not graph.tensors.keys() >= {at.data, at.output}:
            continue
        if (weight := _viewed(at.kernel)[0]) is not None and at.kernel.is_static():
            found[weight].append(LinearMap(node, at, graph))
    own = set(graph.parameters[0] if graph.parameters else graph.weights)
    return {
        id(weight.variable): uses
        for weight, uses in found.items()
        if weight in own and len(uses) == reads[weight] and weight.bits is None
        if len({use.form for use in uses}) == 1 and all(use.is_plain for use in uses)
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
