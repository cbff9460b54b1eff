"""Finds a graph's convolutions and matrix products, and how their work depends on the widths."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from morphtools.channels import layouts
from morphtools.channels.channel_map import Axis, ChannelMap, full_size
from morphtools.graph.flat import (
    CONTRACTION_OPS,
    PRODUCT_OPS,
    FlatGraph,
    Node,
    Value,
    Weight,
    weight_rearranged,
)
from morphtools.graph.flattener import hides_products

# An axis that can shrink, or the size of one that can't.
Width = Axis | int


@dataclasses.dataclass(frozen=True)
class Product:
    """An op that does `taps * positions * inputs * outputs` multiply-accumulates for an example.

    Attributes:
        taps: The size of the kernel's window, 1 in a dense layer.
        positions: The number of places at which the kernel is applied.
        inputs: The channels that each output channel reads: 1 in a depthwise conv.
        layout: None for a product with no kernel. Its widths are then any two of its axes.
        activations: What it reads and writes, without the padding of a dilated conv.
        hands_on: Whether each output channel is tied to one input channel.
        trips: How often a loop around it runs it, which `positions` includes. None outside loops.
    """

    node: Node
    taps: int
    positions: float
    inputs: Width = 1
    outputs: Width = 1
    layout: layouts.Layout | None = None
    activations: tuple[Value, ...] = ()
    hands_on: bool = False
    trips: int | None = None

    @property
    def repeats(self) -> float:
        return self.taps * self.positions

    def stored(self, channels: ChannelMap, kernel_axis: int) -> tuple[Weight, int] | None:
        """Returns the weight behind the kernel, and its axis with the channels of `kernel_axis`."""
        assert self.layout is not None
        found = self.layout.stored(kernel_axis)
        weight = weight_rearranged(self.layout.kernel)
        axis = channels.axis(self.layout.kernel, kernel_axis)
        if found is not None or weight is None or axis is None:
            return found
        own = channels.weights[weight]
        return next(((weight, i) for i in own if own[i].groups == axis.groups), None)

    def rows(self, channels: ChannelMap) -> tuple[Weight, np.ndarray] | None:
        """Returns the stored kernel, and the channel that each entry reads, to be broadcast."""
        if self.layout is None or self.hands_on:
            return None
        found = self.stored(channels, self.layout.kernel_in)
        if found is None:
            return None
        weight, axis = found
        if weight in channels.grouped:
            columns = np.stack([part.ids for part in channels.grouped[weight]], 1)
            return weight, np.repeat(columns, weight.shape[-1] // columns.shape[1], 1)
        return weight, along(weight, axis, channels.weights[weight][axis].ids)


def along(weight: Weight, axis: int, vector: np.ndarray) -> np.ndarray:
    """Shapes a vector so that it broadcasts along one axis of a weight."""
    return vector.reshape([-1] + [1] * (len(weight.shape) - 1 - axis))


def find_products(graph: FlatGraph, channels: ChannelMap) -> tuple[list[Product], list[str]]:
    """Returns the products that depend on the model's input, and the layers that went uncounted.

    A layer is uncounted when it multiplies inside a cond, in a loop of unknown length, or at sizes
    that are known only at run time.
    """
    products, uncounted = _find(graph.nodes, graph, channels)
    scopes = tuple(f"{name}/" for name in uncounted)
    return [each for each in products if not f"{each.node.layer}/".startswith(scopes)], [*uncounted]


def _find(
    nodes: Sequence[Node], graph: FlatGraph, channels: ChannelMap
) -> tuple[list[Product], dict[str, None]]:
    readers = {node.inputs[0]: node for node in nodes if node.type in ("BatchToSpaceND", "Squeeze")}
    products = []
    uncounted: dict[str, None] = {}
    for node in nodes:
        if node.type == "Exit":
            uncounted[node.layer] = None
        if not node.is_activation or node in graph.outside:
            continue
        if node.loop is not None and (trips := node.loop.trips) is not None:
            inner, missed = _find(node.loop.nodes, graph, channels)
            uncounted |= missed
            products += [
                dataclasses.replace(p, positions=p.positions * trips, trips=(p.trips or 1) * trips)
                for p in inner
            ]
        elif node.type not in PRODUCT_OPS:
            if node.type != "Merge" and hides_products(node.op):
                uncounted[node.layer] = None
        elif not all(is_static(value) for value in (*node.inputs, *node.outputs)):
            uncounted[node.layer] = None
        elif (at := layouts.layout_of(node)) is not None:
            products.append(_kernel_product(node, at, channels, readers, graph.batch_size))
        elif len(node.inputs) > 1:
            products.append(_contraction(node, channels, graph.batch_size))
    return products, uncounted


def _kernel_product(
    node: Node,
    at: layouts.Layout,
    channels: ChannelMap,
    readers: dict[Value, Node],
    batch_size: int,
) -> Product:
    kernel = _sizes(at.kernel)
    taps = math.prod(kernel) // (kernel[at.kernel_in] * kernel[at.kernel_out] or 1)
    data, output = _unpadded(at.data), _cropped(at.output, readers)
    # A transposed conv applies its kernel once for each input pixel.
    if node.type in CONTRACTION_OPS:
        positions = _contraction_macs(node) // (math.prod(kernel) or 1)
    elif at.is_transposed:
        positions = math.prod(_sizes(data)) // (_sizes(at.data)[at.data_axis] or 1)
    else:
        positions = math.prod(_sizes(output)) // (_sizes(at.output)[at.output_axis] or 1)

    def width(value: Value, axis: int) -> Width:
        return channels.axis(value, axis) or _sizes(value)[axis]

    hands_on = at.is_depthwise or kernel[at.kernel_in] == 1 < _sizes(at.data)[at.data_axis]
    inputs = 1 if hands_on else width(at.kernel, at.kernel_in)
    if (stored := at.stored(at.kernel_in)) and stored[0] in channels.grouped:
        inputs = channels.grouped[stored[0]][0]
    outputs = width(at.output, at.output_axis)
    return Product(
        node, taps, positions / batch_size, inputs, outputs, at, (data, output), hands_on
    )


def _unpadded(value: Value) -> Value:
    node = value.node.inputs[0].node if value.node.type == "ExpandDims" else value.node
    return node.inputs[0] if node.type == "SpaceToBatchND" and is_static(node.inputs[0]) else value


def _cropped(value: Value, readers: dict[Value, Node]) -> Value:
    """Returns a dilated conv's true output: the op itself also computes pixels that are cropped."""
    reader = readers.get(value)
    while reader is not None and reader.type == "Squeeze":
        reader = readers.get(reader.outputs[0])
    if reader is not None and reader.type == "BatchToSpaceND" and is_static(reader.outputs[0]):
        return reader.outputs[0]
    return value


def _contraction_macs(node: Node) -> int:
    sizes: dict[object, int] = {}
    for value, labels in zip(node.inputs, layouts.labels_of(node), strict=False):
        sizes.update(zip(labels, _sizes(value), strict=True))
    return math.prod(sizes.values())


def _contraction(node: Node, channels: ChannelMap, batch_size: int) -> Product:
    """Counts a product with no kernel. Its rule has left at most two of its axes free."""
    axes = {
        labels[index]: axis
        for value, labels in zip(node.inputs, layouts.labels_of(node), strict=False)
        for index, axis in channels.values.get(value, {}).items()
        if not axis.groups <= channels.frozen.keys()
    }
    widths: list[Width] = [*axes.values(), 1, 1]
    positions = _contraction_macs(node) / math.prod(map(full_size, widths)) / batch_size
    return Product(node, 1, positions, widths[0], widths[1])


def is_static(value: Value) -> bool:
    """Returns whether all sizes of a tensor are known."""
    return value.shape is not None and None not in value.shape


def _sizes(value: Value) -> Sequence[int]:
    return cast(Sequence[int], value.shape)


def makers(products: Iterable[Product]) -> list[Product]:
    """Returns the products that make channels: those with a kernel, and outside any loop."""
    return [each for each in products if each.layout is not None and each.trips is None]


def output_axes(products: Iterable[Product]) -> dict[str, Width]:
    """Returns each layer's output channels: those of its last product with a kernel."""
    return {each.node.layer: each.outputs for each in makers(products)}


def made_groups(products: Iterable[Product]) -> set[int]:
    """Returns the groups that are output channels of some product."""
    widths = (each.outputs for each in makers(products))
    return {group for width in widths if isinstance(width, Axis) for group in width.groups}
