"""Finds a graph's convolutions and matrix products, and how their work depends on the widths."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import cast

from morphtools import _tf_internals
from morphtools.channels import layouts
from morphtools.channels.channel_map import Axis, ChannelMap
from morphtools.graph.flat import FlatGraph, Node, Value

# An axis that can shrink, or the size of one that can't.
Width = Axis | int

_GENERAL_PRODUCTS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum")
_PRODUCT_OPS = frozenset((*layouts.OPS, *_GENERAL_PRODUCTS))


@dataclasses.dataclass(frozen=True)
class Product:
    """An op that does `repeats * inputs * outputs` multiply-accumulates for each example.

    `inputs` is the number of channels that each output channel reads: 1 in a depthwise conv.
    """

    node: Node
    repeats: float
    inputs: Width
    outputs: Width
    layout: layouts.Layout | None


def find_products(graph: FlatGraph, channels: ChannelMap) -> tuple[list[Product], list[str]]:
    """Returns the products that depend on the model's input, and the layers that went uncounted.

    A layer is uncounted when it multiplies inside a loop or a cond, or at sizes that are known
    only at run time.
    """
    readers = {value: node for node in graph.nodes for value in node.inputs}
    products = []
    uncounted: dict[str, None] = {}
    for node in graph.nodes:
        if not node.is_activation:
            continue
        if node.type not in _PRODUCT_OPS:
            if _hides_products(node.op):
                uncounted[node.layer] = None
        elif not all(_is_static(value) for value in (*node.inputs, *node.outputs)):
            uncounted[node.layer] = None
        elif node.type in layouts.OPS:
            products.append(_kernel_product(node, channels, readers, graph.batch_size))
        elif len(node.inputs) > 1:
            products.append(Product(node, _general_macs(node) / graph.batch_size, 1, 1, None))
    return [each for each in products if each.node.layer not in uncounted], list(uncounted)


def _kernel_product(
    node: Node, channels: ChannelMap, readers: dict[Value, Node], batch_size: int
) -> Product:
    at = layouts.layout_of(node)
    kernel = _sizes(at.kernel)
    taps = math.prod(kernel) // (kernel[at.kernel_in] * kernel[at.kernel_out] or 1)
    # A transposed conv applies its kernel once for each input pixel.
    value, axis = (at.data, at.data_axis) if at.is_transposed else (at.output, at.output_axis)
    positions = math.prod(_sizes(_cropped(value, readers))) // (_sizes(value)[axis] or 1)

    def width(value: Value, axis: int) -> Width:
        return channels.axis(value, axis) or _sizes(value)[axis]

    inputs = 1 if at.is_depthwise else width(at.kernel, at.kernel_in)
    outputs = width(at.output, at.output_axis)
    return Product(node, taps * positions / batch_size, inputs, outputs, at)


def _cropped(value: Value, readers: dict[Value, Node]) -> Value:
    """Returns a dilated conv's true output: the op itself also computes pixels that are cropped."""
    reader = readers.get(value)
    while reader is not None and reader.type == "Squeeze":
        reader = readers.get(reader.outputs[0])
    if reader is not None and reader.type == "BatchToSpaceND" and _is_static(reader.outputs[0]):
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


def _hides_products(op: object) -> bool:
    bodies = _tf_internals.function_bodies(op)
    inner = (each for body in bodies for each in body.get_operations())
    return any(each.type in _PRODUCT_OPS or _hides_products(each) for each in inner)


def _is_static(value: Value) -> bool:
    return value.shape is not None and None not in value.shape


def _sizes(value: Value) -> Sequence[int]:
    return cast(Sequence[int], value.shape)


def output_axes(products: Iterable[Product]) -> dict[str, Width]:
    """Returns each layer's output channels: those of its last product with a kernel."""
    return {each.node.layer: each.outputs for each in products if each.layout is not None}
