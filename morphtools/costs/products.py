"""A convolution or matrix product, and how its work depends on the widths."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from morphtools.channels import layouts
from morphtools.channels.channel_map import Axis, ChannelMap, full_size
from morphtools.graph.flat import Node, Value, Weight, weight_source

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
        is_channelwise: Whether each output channel is tied to one input channel.
        trips: How often a loop around it runs it, which `positions` includes. None outside loops.
        mixes_positions: Whether its kernel treats all channels alike, as in a spatial gate. Then
            `inputs` are those channels, and `taps` has the kernel's rows.
        is_stack: Whether its kernel is a stack of matrices, as of experts.
    """

    node: Node
    taps: int
    positions: float
    inputs: Width = 1
    outputs: Width = 1
    layout: layouts.Layout | None = None
    activations: tuple[Value, ...] = ()
    is_channelwise: bool = False
    trips: int | None = None
    mixes_positions: bool = False
    is_stack: bool = False

    @property
    def repeats(self) -> float:
        return self.taps * self.positions

    @property
    def makes_heads(self) -> bool:
        """Whether each output channel is a whole vector, as in a projection to attention heads."""
        if self.layout is None or self.node.type != "Einsum" or self.is_stack:
            return False
        *operands, result = layouts.labels_of(self.node)
        return len(set(result) - set(operands[self.node.inputs.index(self.layout.data)])) > 1

    @property
    def macs(self) -> float:
        """The multiply-accumulates for one example, before any pruning."""
        return self.repeats * full_size(self.inputs) * full_size(self.outputs)

    @property
    def bits(self) -> int:
        """The width of one multiplication: that of its wider operand, after any quantizer."""
        operands = self.node.inputs[-2:]
        widths = [8 * each.tensor.dtype.size for each in operands]
        for index, weight in enumerate(map(weight_source, operands)):
            if weight is not None:
                widths[index] = weight.bits or widths[index]
                widths[1 - index] = weight.input_bits or widths[1 - index]
        return max(widths)

    def stored(self, channels: ChannelMap, kernel_axis: int) -> tuple[Weight, int] | None:
        """Returns the weight behind the kernel, and its axis with the channels of `kernel_axis`."""
        assert self.layout is not None
        found = self.layout.stored(kernel_axis)
        weight = weight_source(self.layout.kernel)
        axis = channels.axis(self.layout.kernel, kernel_axis)
        if found is not None or weight is None or axis is None:
            return found
        own = channels.weights[weight]
        return next(((weight, i) for i in own if own[i].groups == axis.groups), None)

    def rows(self, channels: ChannelMap) -> tuple[Weight, np.ndarray] | None:
        """Returns the stored kernel, and the channel that each entry reads, to be broadcast."""
        if self.layout is None or self.is_channelwise:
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


def makers(products: Iterable[Product]) -> list[Product]:
    """Returns the products that make channels: those with a kernel, and in no opaque loop."""
    return [
        p for p in products if p.layout is not None and (p.trips is None or p.node.is_adjustable)
    ]
