"""Finds a graph's convolutions and matrix products, and how their work depends on the widths."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import cast

from morphtools.channels import layouts
from morphtools.channels.channel_map import Axis, ChannelMap
from morphtools.graph.flat import KERNEL_OPS, PRODUCT_OPS, FlatGraph, Node, Value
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
        layout: None for a product that has no channel rule. All its work is then in `positions`.
        activations: What it reads and writes, without the padding of a dilated conv.
        hands_on: Whether each output channel is tied to one input channel.
    """

    node: Node
    taps: int
    positions: float
    inputs: Width = 1
    outputs: Width = 1
    layout: layouts.Layout | None = None
    activations: tuple[Value, ...] = ()
    hands_on: bool = False

    @property
    def repeats(self) -> float:
        return self.taps * self.positions


def find_products(graph: FlatGraph, channels: ChannelMap) -> tuple[list[Product], list[str]]:
    """Returns the products that depend on the model's input, and the layers that went uncounted.

    A layer is uncounted when it multiplies inside a loop or a cond, or at sizes that are known
    only at run time.
    """
    readers = {
        node.inputs[0]: node for node in graph.nodes if node.type in ("BatchToSpaceND", "Squeeze")
    }
    products = []
    uncounted: dict[str, None] = {}
    for node in graph.nodes:
        if node.type == "Exit":
            uncounted[node.layer] = None
        if not node.is_activation or node in graph.outside:
            continue
        if node.type not in PRODUCT_OPS:
            if node.type != "Merge" and hides_products(node.op):
                uncounted[node.layer] = None
        elif not all(is_static(value) for value in (*node.inputs, *node.outputs)):
            uncounted[node.layer] = None
        elif node.type in KERNEL_OPS:
            products.append(_kernel_product(node, channels, readers, graph.batch_size))
        elif len(node.inputs) > 1:
            products.append(Product(node, 1, _general_macs(node) / graph.batch_size))
    scopes = tuple(f"{name}/" for name in uncounted)
    return [each for each in products if not f"{each.node.layer}/".startswith(scopes)], [*uncounted]


def _kernel_product(
    node: Node, channels: ChannelMap, readers: dict[Value, Node], batch_size: int
) -> Product:
    at = layouts.layout_of(node)
    kernel = _sizes(at.kernel)
    taps = math.prod(kernel) // (kernel[at.kernel_in] * kernel[at.kernel_out] or 1)
    data, output = _unpadded(at.data), _cropped(at.output, readers)
    # A transposed conv applies its kernel once for each input pixel.
    if at.is_transposed:
        positions = math.prod(_sizes(data)) // (_sizes(at.data)[at.data_axis] or 1)
    else:
        positions = math.prod(_sizes(output)) // (_sizes(at.output)[at.output_axis] or 1)

    def width(value: Value, axis: int) -> Width:
        return channels.axis(value, axis) or _sizes(value)[axis]

    hands_on = at.is_depthwise or kernel[at.kernel_in] == 1 < _sizes(at.data)[at.data_axis]
    inputs = 1 if hands_on else width(at.kernel, at.kernel_in)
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


def _general_macs(node: Node) -> int:
    """Counts a product that has no channel rule, and so a fixed size."""
    left, right = map(_sizes, node.inputs)
    outputs = math.prod(_sizes(node.outputs[0]))
    if node.type != "Einsum":
        return outputs * left[-2 if node.attr("adj_x") else -1]
    operands, result = node.attr("equation").split("->")
    sizes: dict[str, int] = {}
    for labels, shape in zip(operands.split(","), (left, right), strict=True):
        head, _, tail = labels.partition("...")
        sizes.update(zip(head, shape, strict=False))
        sizes.update(zip(reversed(tail), reversed(shape), strict=False))
    return outputs * math.prod(size for label, size in sizes.items() if label not in result)


def is_static(value: Value) -> bool:
    """Returns whether all sizes of a tensor are known."""
    return value.shape is not None and None not in value.shape


def _sizes(value: Value) -> Sequence[int]:
    return cast(Sequence[int], value.shape)


def output_axes(products: Iterable[Product]) -> dict[str, Width]:
    """Returns each layer's output channels: those of its last product with a kernel."""
    return {each.node.layer: each.outputs for each in products if each.layout is not None}


def made_groups(products: Iterable[Product]) -> set[int]:
    """Returns the groups that are output channels of some product."""
    return {g for each in products if isinstance(each.outputs, Axis) for g in each.outputs.groups}
