"""Costs that count weights."""

import dataclasses
import math

from morphtools.channels.channel_map import full_size
from morphtools.costs.bilinear import Charge, summed
from morphtools.costs.network import Network
from morphtools.costs.products import Width
from morphtools.graph.flat import FlatGraph, Value, all_nodes, weight_source, weights_inside
from morphtools.options import Options


def _kernel_entries(network: Network, options: Options) -> list[Charge]:
    # A kernel that is used twice is stored once.
    owners = {
        weight_source(each.layout.kernel) or each.layout.kernel: each
        for each in reversed(network.products)
        if each.layout is not None and not each.layout.kernel.node.is_activation
    }
    return [
        Charge(p.node, 1 if p.mixes_positions else p.inputs, p.outputs, ((p.taps, 0, 0, 0),))
        for p in owners.values()
    ]


def _all_entries(network: Network, options: Options) -> list[Charge]:
    graph, channels = network.graph, network.channels
    weights, unread = graph.parameters or (graph.weights, 0)
    if graph.parameters is None or graph.outside:
        unread = _entries_in_branches(graph)
    readers = {
        weight: node
        for outer in graph.nodes
        for node in all_nodes([outer])
        if outer not in graph.outside and (weight := node.weight or node.table)
    }
    for weight, (host, _) in graph.companions.items():
        if reader := host.node if isinstance(host, Value) else readers.get(host):
            readers |= {} if reader in graph.outside else {weight: reader}
    charges = [Charge(graph.nodes[0], 1, 1, ((unread, 0, 0, 0),))]
    for weight in (each for each in weights if each in readers):
        axes = dict(channels.weights[weight])
        if weight in channels.grouped:
            axes[len(weight.shape) - 2] = channels.grouped[weight][0]
        free = [axis for axis in axes.values() if not axis.groups <= channels.frozen.keys()]
        # No rule leaves a weight more than two axes that shrink, but for a per-position scale.
        widths: list[Width] = [*free[::-1][:2], 1, 1]
        x, y = widths[:2]
        rest = math.prod(weight.shape) / math.prod(map(full_size, widths))
        charges.append(Charge(readers[weight], x, y, ((rest, 0, 0, 0),)))
    return charges


def _entries_in_branches(graph: FlatGraph) -> int:
    """Counts the weights that only the branches of conds read."""
    inside = (w for node in graph.nodes if node not in graph.outside for w in weights_inside(node))
    sizes = {id(weight.variable): math.prod(weight.shape) for weight in inside}
    return sum(sizes[key] for key in sizes.keys() - {id(each.variable) for each in graph.weights})


# What Keras's count_params counts.
PARAMETERS = dataclasses.replace(summed("parameters", _all_entries), sums_products=False)
# MorphNet's model size: no biases, norms or embedding tables.
KERNEL_PARAMETERS = summed("kernel parameters", _kernel_entries)
