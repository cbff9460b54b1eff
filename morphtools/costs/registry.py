"""The costs that can be asked for by name."""

import dataclasses
from collections.abc import Callable, Sequence

from morphtools.channels.channel_map import ChannelMap
from morphtools.costs import roofline
from morphtools.costs.chips import CHIPS
from morphtools.costs.cost import Bilinear, Charge, Cost
from morphtools.costs.hardware import HARDWARE
from morphtools.costs.products import Product
from morphtools.costs.tpu_cycles import TpuCycles
from morphtools.errors import look_up
from morphtools.graph.flat import FlatGraph, weight_source
from morphtools.options import Options

Charges = Callable[[FlatGraph, ChannelMap, Sequence[Product], Options], list[Charge]]


@dataclasses.dataclass(frozen=True)
class CostKind:
    """A cost's unit, as messages name it, and how to make it for a model."""

    unit: str
    make: Callable[[FlatGraph, ChannelMap, Sequence[Product], Options], Cost]


def summed(unit: str, charges: Charges) -> CostKind:
    """Makes a cost that is a sum of charges."""

    def make(
        graph: FlatGraph, channels: ChannelMap, products: Sequence[Product], options: Options
    ) -> Cost:
        return Cost(charges(graph, channels, products, options), len(channels.sizes))

    return CostKind(unit, make)


def by_product(price: Callable[[Product], Bilinear]) -> Charges:
    """Makes a cost that charges each convolution and matrix product."""
    return lambda graph, channels, products, options: [
        Charge(each.node, each.inputs, each.outputs, (price(each),)) for each in products
    ]


def _params(
    graph: FlatGraph, channels: ChannelMap, products: Sequence[Product], options: Options
) -> list[Charge]:
    # A kernel that is used twice is stored once.
    owners = {
        weight_source(each.layout.kernel) or each.layout.kernel: each
        for each in reversed(products)
        if each.layout is not None and not each.layout.kernel.node.is_activation
    }
    return by_product(lambda each: (each.taps, 0, 0, 0))(
        graph, channels, [*owners.values()], options
    )


def _latency(
    graph: FlatGraph, channels: ChannelMap, products: Sequence[Product], options: Options
) -> list[Charge]:
    # A chip may go by the name that the compiler's commands give it.
    name = f"TPU{options.hardware}" if options.hardware in CHIPS else options.hardware
    hardware = look_up("hardware", name, HARDWARE)
    return roofline.roofline(graph, channels, products, hardware, options.inference_batch)


def _tpu_cycles(
    graph: FlatGraph, channels: ChannelMap, products: Sequence[Product], options: Options
) -> Cost:
    groups = len(channels.sizes)
    return TpuCycles(products, groups, graph.batch_size, options.hardware, options.inference_batch)


COSTS = {
    "flops": summed("FLOPs", by_product(lambda each: (2 * each.repeats, 0, 0, 0))),
    "params": summed("kernel parameters", _params),
    "activations": summed("channels", by_product(lambda each: (0, 0, bool(each.layout), 0))),
    "bit_ops": summed("bit operations", by_product(lambda p: (p.bits * p.repeats, 0, 0, 0))),
    "latency": summed("ns", _latency),
    "tpu_cycles": CostKind("cycles", _tpu_cycles),
}
