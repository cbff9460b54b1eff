"""Finds channels that a gamma or a gate at zero would not silence."""

from morphtools.costs.network import Network
from morphtools.graph.flat import CONTRACTION_OPS, FUSED_NORM_OPS, Value


def find(network: Network, role: str) -> dict[int, str]:
    """Returns the groups that reach a layer by a path with no weight of `role`, and says where."""
    graph, channels, products = network.graph, network.channels, network.products
    mixing = {
        each.node: each.layout for each in products if each.layout and not each.is_channelwise
    }
    scales: set[Value] = set()  # Not activations, and computed from a weight of that role.
    unscaled: dict[Value, frozenset[int]] = {}
    bypassing: dict[int, str] = {}
    none: frozenset[int] = frozenset()

    def groups_in(value: Value) -> frozenset[int]:
        return none.union(*(axis.groups for axis in channels.values.get(value, {}).values()))

    for node in graph.nodes:
        if not node.is_activation:
            if (node.weight and node.weight.role == role) or not scales.isdisjoint(node.inputs):
                scales.update(node.outputs)
            continue
        output = node.outputs[0]
        groups = none.union(*(unscaled.get(each, none) for each in node.inputs))
        if node in mixing:
            for group in unscaled.get(mixing[node].data, none):
                bypassing.setdefault(group, f"read by {node.layer!r} on a path with no {role}")
            unscaled[output] = groups_in(output)
        elif node.type in CONTRACTION_OPS:
            # What both operands leave unscaled counts in the sum, or in the result.
            for factor in node.inputs:
                groups -= groups_in(factor) - unscaled.get(factor, none)
            for group in groups - groups_in(output):
                bypassing.setdefault(group, f"read by {node.layer!r} on a path with no {role}")
            unscaled[output] = groups & groups_in(output)
        elif node.type == "Sum" and (summed := groups_in(node.inputs[0]) - groups_in(output)):
            for group in groups & summed:
                bypassing.setdefault(group, f"read by {node.layer!r} on a path with no {role}")
            unscaled[output] = groups - summed
        elif node.type in ("Split", "SplitV", "StridedSlice"):
            unscaled.update({part: groups & groups_in(part) for part in node.outputs})
        elif output in channels.values:
            if node.type in FUSED_NORM_OPS and node.inputs[1] in scales:
                groups = none
            elif node.table is not None or (
                node.type == "AddV2" and any(map(_varies, node.inputs))
            ):
                groups = groups_in(output)
            elif node.type == "Mul":
                # A product is zero wherever either factor is.
                for factor in node.inputs:
                    if factor in scales or factor.node.is_activation:
                        groups -= groups_in(factor) - unscaled.get(factor, none)
            unscaled[output] = groups
    return bypassing


def _varies(value: Value) -> bool:
    """Returns whether this is a table of positions or the like, which no bias could take over."""
    return not value.node.is_activation and sum(size != 1 for size in value.shape or ()) > 1
