"""The costs that can be asked for by name."""

import dataclasses
from collections.abc import Callable, Sequence

from morphtools.channels.channel_map import ChannelMap
from morphtools.costs import latency
from morphtools.costs.cost import Bilinear, Charge
from morphtools.costs.hardware import HARDWARE
from morphtools.costs.products import Product
from morphtools.errors import look_up
from morphtools.graph.flat import FlatGraph, weight_source
from morphtools.options import Options

Charges = Callable[[FlatGraph, ChannelMap, Sequence[Product], Options], list[Charge]]


@dataclasses.dataclass(frozen=True)
class CostKind:
    """A cost's unit, as messages name it, and how to find its charges."""

    unit: str
    charges: Charges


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
    hardware = look_up("hardware", options.hardware, HARDWARE)
    return latency.roofline(graph, channels, products, hardware, options.inference_batch)


COSTS = {
    "flops": CostKind("FLOPs", by_product(lambda each: (2 * each.repeats, 0, 0, 0))),
    "params": CostKind("kernel parameters", _params),
    "activations": CostKind("channels", by_product(lambda each: (0, 0, bool(each.layout), 0))),
    "bit_ops": CostKind("bit operations", by_product(lambda p: (p.bits * p.repeats, 0, 0, 0))),
    "latency": CostKind("ns", _latency),
}
