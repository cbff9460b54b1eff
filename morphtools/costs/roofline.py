"""A roofline: each op takes the longer of its time to compute and its time to move bytes."""

from collections.abc import Sequence
from typing import cast

from morphtools.channels.channel_map import Axis, ChannelMap, full_size
from morphtools.costs.bilinear import Bilinear, Charge, fed_repeats
from morphtools.costs.hardware import Hardware, find
from morphtools.costs.network import Network
from morphtools.costs.products import Product
from morphtools.graph.flat import FUSED_NORM_OPS, FlatGraph, Node, Value
from morphtools.graph.open_sizes import OpenSizes
from morphtools.options import Options

_ADDS = frozenset({"Add", "AddN", "AddV2"})
_MOVERS = _ADDS | {"ConcatV2", "Mul", "Relu", "Relu6", "Sum", *FUSED_NORM_OPS}
_NO_COMPUTE = (0.0, 0.0, 0.0, 0.0)


def charges(network: Network, options: Options, sizes: OpenSizes | None = None) -> list[Charge]:
    """Returns the nanoseconds of the products, batch norms, sums, concats and ReLUs.

    With `sizes`, a coefficient that depends on an open size is a tensor.
    """
    sizes = sizes or OpenSizes()
    graph, channels, hardware = network.graph, network.channels, find(options.hardware)
    batch_size = options.inference_batch
    batch = batch_size / graph.batch_size
    found = [_product(p, channels, sizes, hardware, batch, batch_size) for p in network.products]
    free = training_only(graph)
    for node in graph.nodes:
        if (
            node.type not in _MOVERS
            or not node.is_activation
            or node in free
            or node in graph.outside
        ):
            continue
        output = node.outputs[0]
        operands = [value for value in node.inputs if value.node.is_activation]
        # With one operand a sum is a bias, or a batch norm's second half, and is fused.
        is_bias = node.type in _ADDS and len(operands) < 2 and _has_weights(node, channels)
        if is_bias or not output.tensor.dtype.is_floating:
            continue
        values = [output, output] if node.type == "ConcatV2" else [*operands, output]
        if all(map(Value.is_static, values)):
            scale = batch * _element_size(node) / hardware.bandwidth
            found.append(_mover(node, values, channels, sizes, scale))
    return found


def _product(
    product: Product,
    channels: ChannelMap,
    sizes: OpenSizes,
    hardware: Hardware,
    batch: float,
    batch_size: int,
) -> Charge:
    node, at = product.node, product.layout
    size = node.outputs[0].tensor.dtype.size / hardware.bandwidth * (product.trips or 1)
    compute = (2 * batch_size * fed_repeats(product, sizes) / hardware.compute, 0.0, 0.0, 0.0)
    if at is None:
        moved = [0.0] * 4
        for value in (*node.inputs, *node.outputs):
            axes = list(channels.values.get(value, {}).values())
            amount = size * value.size() * (batch if value.node.is_activation else 1)
            amount, side = amount * sizes.scale(value), 3
            for width, place in ((product.inputs, 2), (product.outputs, 1)):
                if isinstance(width, Axis) and width in axes:
                    axes.remove(width)
                    amount, side = amount / full_size(width), side - place
            moved[side] += amount
        return Charge(node, product.inputs, product.outputs, (compute, cast(Bilinear, (*moved,))))
    read, written = (batch * value.size() * sizes.scale(value) for value in product.activations)
    inputs, outputs = full_size(product.inputs), full_size(product.outputs)
    # Where each output channel has its own input channel, the input shrinks with the output.
    by_input, by_output = (0, read + written) if product.is_channelwise else (read, written)
    memory = (size * product.taps, size * by_input / inputs, size * by_output / outputs, 0.0)
    if product.mixes_positions:
        memory = (size * written / inputs / outputs, memory[1], size * product.taps, 0.0)
    return Charge(node, product.inputs, product.outputs, (compute, memory))


def _mover(
    node: Node, values: Sequence[Value], channels: ChannelMap, sizes: OpenSizes, scale: float
) -> Charge:
    axes = [axis for value in values for axis in channels.values.get(value, {}).values()]
    width: Axis | int = max(axes, key=full_size, default=1)
    by_width = constant = 0.0
    for value in values:
        elements = value.size() * sizes.scale(value)
        if width in channels.values.get(value, {}).values():
            by_width += elements / full_size(width)
        else:
            constant += elements
    return Charge(node, 1, width, (_NO_COMPUTE, (0.0, 0.0, scale * by_width, scale * constant)))


def training_only(graph: FlatGraph) -> set[Node]:
    """Finds ops that an inference graph would not have: dropout, gates, a cond's second branch."""
    free = set()
    for node in graph.nodes:
        if node.type == "SelectV2" and not node.inputs[0].node.is_activation:
            free.add(node.inputs[1].node)
        elif node.type == "Merge":
            norms = [value.node for value in node.inputs if value.node.type in FUSED_NORM_OPS]
            free.update(norms[1:])
        elif node.type == "Mul" and any(value.node.is_gate() for value in node.inputs):
            free.add(node)
    return free


def _has_weights(node: Node, channels: ChannelMap) -> bool:
    return any(value in channels.values and not value.node.is_activation for value in node.inputs)


def _element_size(node: Node) -> int:
    # Keras 3 casts up around a batch norm, where a fused one reads and writes the narrow type.
    first = node.inputs[0].node
    value = first.inputs[0] if first.type == "Cast" and node.type == "Mul" else node.outputs[0]
    return int(value.tensor.dtype.size)
