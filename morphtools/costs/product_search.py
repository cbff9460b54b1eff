"""Finds a graph's convolutions and matrix products."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import cast

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.channels import layouts
from morphtools.channels.channel_map import ChannelMap, full_size
from morphtools.costs.products import Product, Width
from morphtools.graph.flat import (
    CONTRACTION_OPS,
    PRODUCT_OPS,
    SHAPE_READERS,
    FlatGraph,
    Node,
    Value,
    weight_source,
)

# Other ops that multiply, or may, in ways that their shapes do not show.
_UNCOUNTABLE = re.compile("Conv(?!ert)|MatMul|Xla(Dot|Einsum|CallModule)|RNN|LSTM|GRU|PyFunc")
# Returns what some products cost at their full widths.
Price = Callable[[Sequence[Product]], float]


def find_products(
    graph: FlatGraph, channels: ChannelMap, price: Price | None = None
) -> tuple[list[Product], list[str]]:
    """Returns the products that depend on the model's input, and the layers that went uncounted.

    A layer is uncounted when it multiplies inside a cond, in a loop of unknown length, at sizes
    that are known only at run time, or in an op that hides its work, such as a call of Python.
    With `price`, a cond counts as its costliest branch, and a loop as the most trips it can make.
    """
    products, uncounted = _find(_needed(graph), graph, channels, price)
    # Only a name scope tells what lies in a v1 loop.
    for end in (node for node in graph.nodes if node.type == "Exit"):
        scope = end.op.name.rpartition("/")[0] + "/"
        outside = [each for each in products if not each.node.op.name.startswith(scope)]
        if len(outside) < len(products):
            products, uncounted[end.layer] = outside, None
    return [each for each in products if each.node.layer not in uncounted], [*uncounted]


def _needed(graph: FlatGraph) -> list[Node]:
    """Leaves out the products that a recurrent layer runs only to learn the shape of its state."""
    unread = {
        value.node for node in graph.nodes if node.type in SHAPE_READERS for value in node.inputs
    }
    read = {value.node for value in graph.ends[1]}
    for node in reversed(graph.nodes):
        if node in unread and node not in read:
            unread.update(value.node for value in node.inputs)
        elif node.type not in SHAPE_READERS:
            read.update(value.node for value in node.inputs)
    return [
        node
        for node in graph.nodes
        if (node in read or node not in unread) and not _multiplies_zeros(node)
    ]


def _multiplies_zeros(node: Node) -> bool:
    if node.type not in PRODUCT_OPS:
        return False
    return not any(v.node.is_activation or weight_source(v) for v in node.inputs)


def _find(
    nodes: Sequence[Node], graph: FlatGraph, channels: ChannelMap, price: Price | None
) -> tuple[list[Product], dict[str, None]]:
    readers = {node.inputs[0]: node for node in nodes if node.type in ("BatchToSpaceND", "Squeeze")}
    products = []
    uncounted: dict[str, None] = {}
    for node in nodes:
        if not node.is_activation or node in graph.outside:
            continue
        loop = node.loop
        if loop is not None and (trips := loop.max_trips if price else loop.trips) is not None:
            inner, missed = _find(loop.nodes, graph, channels, price)
            uncounted |= missed
            products += [
                dataclasses.replace(p, positions=p.positions * trips, trips=(p.trips or 1) * trips)
                for p in inner
            ]
        elif node.branches and price:
            branches = [_find(each, graph, channels, price) for each in node.branches]
            products += max((inner for inner, _ in branches), key=price)
            uncounted |= {layer: None for _, missed in branches for layer in missed}
        elif node.type not in PRODUCT_OPS:
            if node.type != "Merge" and _may_multiply(node.op):
                uncounted[node.layer] = None
        elif not all(value.is_static() for value in (*node.inputs, *node.outputs)):
            uncounted[node.layer] = None
        elif (at := layouts.layout_of(node, channels.tracker.pick(node) > 0)) is not None:
            products.append(_kernel_product(node, at, channels, readers, graph.batch_size))
        elif len(node.inputs) > 1:
            products.append(_contraction(node, channels, graph.batch_size))
    return products, uncounted


def _may_multiply(op: tf.Operation) -> bool:
    if op.type in PRODUCT_OPS or _UNCOUNTABLE.search(op.type):
        return True
    inner = (each for body in tf_internals.function_bodies(op) for each in body.get_operations())
    return any(map(_may_multiply, inner))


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

    is_channelwise = at.is_depthwise or kernel[at.kernel_in] == 1 < _sizes(at.data)[at.data_axis]
    inputs = 1 if is_channelwise else width(at.kernel, at.kernel_in)
    if (stored := at.stored(at.kernel_in)) and stored[0] in channels.grouped:
        inputs = channels.grouped[stored[0]][0]
    outputs = width(at.output, at.output_axis)
    product = Product(
        node, taps, positions / batch_size, inputs, outputs, at, (data, output), is_channelwise
    )
    for index in layouts.rows_of(node, at):
        axis = channels.axis(at.data, index)
        if axis is not None and len(axis.ids) > 1 and not axis.groups <= channels.frozen.keys():
            return dataclasses.replace(
                product,
                taps=taps * full_size(inputs),
                positions=product.positions / len(axis.ids),
                inputs=axis,
                mixes_positions=True,
            )
    return dataclasses.replace(product, is_stack=channels.tracker.pick(node) > 0)


def _unpadded(value: Value) -> Value:
    node = value.node.inputs[0].node if value.node.type == "ExpandDims" else value.node
    return node.inputs[0] if node.type == "SpaceToBatchND" and node.inputs[0].is_static() else value


def _cropped(value: Value, readers: dict[Value, Node]) -> Value:
    """Returns a dilated conv's true output: the op itself also computes pixels that are cropped."""
    reader = readers.get(value)
    while reader is not None and reader.type == "Squeeze":
        reader = readers.get(reader.outputs[0])
    if reader is not None and reader.type == "BatchToSpaceND" and reader.outputs[0].is_static():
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


def _sizes(value: Value) -> Sequence[int]:
    return cast(Sequence[int], value.shape)
