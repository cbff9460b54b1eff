"""Divides a graph into pieces that can be timed apart, at any width.

A piece is a product with the ops around it that a runtime may fuse with it: padding before it, and
normalization, activations, pooling and residual sums after it.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from morphtools.channels.channel_map import Axis, ChannelMap, full_size
from morphtools.channels.rules import ELEMENTWISE
from morphtools.costs.network import Network
from morphtools.costs.products import Product, Width
from morphtools.graph.flat import FUSED_NORM_OPS, PRODUCT_OPS, Node, Value
from morphtools.graph.shape_arithmetic import fold

_LEADING = ("ExpandDims", "Pad", "Reshape", "SpaceToBatchND")
_ANY_WIDTH = "AvgPool AvgPool3D BatchToSpaceND BiasAdd Max MaxPool MaxPool3D Mean Min MirrorPad"
_ANY_WIDTH += " PadV2 ResizeBilinear ResizeNearestNeighbor Select Softmax Squeeze Sum Transpose"
# Ops whose constant arguments hold no width, or only the shape of their output.
_RESIZABLE = {*ELEMENTWISE, *PRODUCT_OPS, *FUSED_NORM_OPS, *_LEADING, *_ANY_WIDTH.split()}


@dataclasses.dataclass(eq=False)
class Piece:
    """Ops whose time depends on two widths, `x` and `y`.

    Attributes:
        head: The op that it is named after: its product, if it has one.
        copies: Whether a copy of the head's output stands in for the head, as for a concat.
        runs: How often loops around it run it.
        outputs: The values that are read outside it.
    """

    head: Node
    x: Width
    y: Width
    product: Product | None
    copies: bool
    runs: int
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def kind(self) -> str | None:
        """The kind of kernel whose steps `y` follows."""
        if self.product is None or self.product.layout is None or self.product.makes_heads:
            return None
        if self.product.is_channelwise:
            return "depthwise"
        return "convolution" if "Conv" in self.head.type else "dense"

    def work(self) -> tuple[float, float, float]:
        """Returns a guess at the time, in MACs, as the coefficients of x * y, x and y."""
        # Roughly what a CPU multiplies while it reads or writes one number.
        traffic = 8.0 * self.runs
        written = traffic * sum(value.size() for value in self.outputs) / full_size(self.y)
        if self.product is None:
            return 2 * written / full_size(self.x), 0, 0
        read = traffic * sum(v.size() for v in self.head.inputs if v.node.is_activation)
        if self.product.is_channelwise:
            return 4 * self.product.repeats, 0, written + read / full_size(self.y)
        weights = traffic * self.product.taps * (self.product.layout is not None)
        return self.product.repeats + weights, read / full_size(self.x), written


def families_of(channels: ChannelMap, width: Width) -> set[int]:
    """Returns the families that a width shrinks with: none, if it cannot."""
    if not isinstance(width, Axis):
        return set()
    held = channels.families[list(channels.frozen)].tolist()
    return set(channels.families[list(width.groups)].tolist()).difference(held)


def divide(network: Network) -> list[Piece]:
    """Returns pieces that together hold every op on activations whose shapes are known."""
    products = {each.node: each for each in network.products}
    return list(_divide(network.graph.nodes, network.graph.ends[1], network.channels, products, 1))


def _divide(
    nodes: Sequence[Node],
    ends: Sequence[Value],
    channels: ChannelMap,
    products: dict[Node, Product],
    runs: int,
) -> Iterator[Piece]:
    active = [n for n in nodes if n.is_activation and n.inputs and n.type != "LoopState"]
    position = {node: index for index, node in enumerate(active)}
    readers: dict[Value, list[Node]] = collections.defaultdict(list)
    for node in active:
        for value in node.inputs:
            readers[value].append(node)

    def families_in(*values: Value) -> set[int]:
        axes = (axis for value in values for axis in channels.values.get(value, {}).values())
        return set().union(*(families_of(channels, axis) for axis in axes))

    def can_repeat(node: Node) -> bool:
        values = (*node.inputs, node.outputs[0])
        is_plain = node.type in _RESIZABLE or (node.type == "GatherV2" and not families_in(*values))
        return is_plain and all(map(_can_make_up, values))

    # Backwards, so that a chain of leading ops finds the product at its end.
    leads: dict[Node, Node] = {}
    for node in reversed(active):
        after = readers[node.outputs[0]]
        if node.type in _LEADING and len(after) == 1 and can_repeat(node):
            head = leads.get(after[0], after[0])
            if head in products and can_repeat(head):
                leads[node] = head

    owners: dict[Node, Piece] = {}
    for node in active:
        if node.loop is not None:
            inner = node.loop
            yield from _divide(
                inner.nodes, inner.outputs, channels, products, runs * (inner.trips or 1)
            )
        if node in leads or node.loop is not None or not node.outputs[0].is_static():
            continue
        product, is_plain = products.get(node), can_repeat(node)
        sources = [value.node for value in node.inputs if value.node in owners]
        piece = owners[max(sources, key=position.__getitem__)] if sources else None
        own = families_of(channels, piece.x) | families_of(channels, piece.y) if piece else set()
        joins = is_plain and not product and families_in(*node.inputs, node.outputs[0]) <= own
        if piece is None or not joins:
            if not product and not node.outputs[0].tensor.dtype.is_floating:
                continue
            axes = channels.values.get(node.outputs[0], {}).values()
            widths: list[Width] = [*(axis for axis in axes if families_of(channels, axis)), 1, 1]
            x, y = (product.inputs, product.outputs) if product else (widths[1], widths[0])
            piece = Piece(node, x, y, product, not is_plain, runs)
        owners[node] = piece
    owners |= {node: owners[head] for node, head in leads.items()}

    for node in sorted(owners, key=position.__getitem__):
        piece, value = owners[node], node.outputs[0]
        piece.nodes.append(node)
        after = readers[value]
        if value in ends or not after or any(owners.get(each) is not piece for each in after):
            piece.outputs.append(value)
    yield from dict.fromkeys(owners.values())


def _can_make_up(value: Value) -> bool:
    dtype = value.tensor.dtype
    if not value.is_static() or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return False
    # A short vector of integers is an argument, such as the axes of a mean.
    is_argument = dtype.is_integer and not value.node.is_activation and value.size() <= 16
    return not is_argument or fold(value) is not None
