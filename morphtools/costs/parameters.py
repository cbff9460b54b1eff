"""Costs that count weights."""

from morphtools.costs.bilinear import Charge, summed
from morphtools.costs.network import Network
from morphtools.graph.flat import weight_source
from morphtools.options import Options


def _kernel_entries(network: Network, options: Options) -> list[Charge]:
    # A kernel that is used twice is stored once.
    owners = {
        weight_source(each.layout.kernel) or each.layout.kernel: each
        for each in reversed(network.products)
        if each.layout is not None and not each.layout.kernel.node.is_activation
    }
    return [Charge(p.node, p.inputs, p.outputs, ((p.taps, 0, 0, 0),)) for p in owners.values()]


# MorphNet's model size: no biases, norms or embedding tables.
KERNEL_PARAMETERS = summed("kernel parameters", _kernel_entries)
