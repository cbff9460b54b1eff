"""Scores: how much a model still relies on each of its channels."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from morphtools.channels.channel_map import Axis, ChannelMap
from morphtools.costs.products import Product
from morphtools.graph.flat import FlatGraph, Value


@dataclasses.dataclass(frozen=True)
class Source:
    """A variable that scores the positions along one axis."""

    variable: tf.Variable
    axis: Axis


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Where one kind of score comes from in one model.

    Attributes:
        sources: A channel's score is the largest magnitude that any of these gives it.
        unscored: Why a channel with no source has none.
        unreliable: Groups for which a score of zero would not mean that a channel is unused.
    """

    sources: Sequence[Source]
    unscored: str
    unreliable: dict[int, str]


def gamma(graph: FlatGraph, channels: ChannelMap, products: Sequence[Product]) -> Scoring:
    """The magnitude of the batch-norm scale (Gordon et al., MorphNet, arXiv 1711.06798)."""
    gammas = [weight for weight in graph.weights if weight.role == "gamma"]
    return Scoring(
        sources=[Source(weight.variable, channels.weights[weight][0]) for weight in gammas],
        unscored="not scaled by any batch-norm gamma",
        unreliable=_bypassing_gamma(graph, channels, products),
    )


SCORES: dict[str, Callable[[FlatGraph, ChannelMap, Sequence[Product]], Scoring]] = {"gamma": gamma}


def _bypassing_gamma(
    graph: FlatGraph, channels: ChannelMap, products: Sequence[Product]
) -> dict[int, str]:
    """Finds groups that reach the next layer by a path with no gamma, such as a bare shortcut."""
    mixing = {
        each.node: each.layout
        for each in products
        if each.layout is not None and not each.layout.is_depthwise
    }
    scales: set[Value] = set()  # Computed from weights alone, a gamma among them.
    unscaled: dict[Value, frozenset[int]] = {}
    bypassing: dict[int, str] = {}

    def groups_in(value: Value) -> frozenset[int]:
        return frozenset().union(*(axis.groups for axis in channels.values.get(value, {}).values()))

    for node in graph.nodes:
        if not node.is_activation:
            if (node.weight and node.weight.role == "gamma") or scales.intersection(node.inputs):
                scales.update(node.outputs)
            continue
        if not node.outputs or node.outputs[0] not in channels.values:
            open_groups: frozenset[int] = frozenset()
        else:
            open_groups = frozenset().union(*(unscaled.get(each, ()) for each in node.inputs))
        if node in mixing:
            at = mixing[node]
            # A conv with one input channel per group hands its channels on, unmixed.
            handed_on = groups_in(at.output) & groups_in(at.data)
            if at.kernel.shape is None or at.kernel.shape[at.kernel_in] != 1:
                handed_on = frozenset()
            for group in unscaled.get(at.data, frozenset()) - handed_on:
                bypassing.setdefault(group, f"read by {node.layer!r} on a path with no gamma")
            open_groups = (groups_in(at.output) - handed_on) | (open_groups & handed_on)
        elif node.type == "Mul":
            # A product is zero wherever either factor is.
            for factor in node.inputs:
                if factor in scales or factor.node.is_activation:
                    open_groups -= groups_in(factor) - unscaled.get(factor, frozenset())
        unscaled.update(dict.fromkeys(node.outputs, open_groups))
    return bypassing
