"""Finds the batch norms of a v1 graph and their moving statistics, in any mode."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from morphtools.graph.flat import FUSED_NORM_OPS, FlatGraph, Node, Value, weight_behind


class Norm(NamedTuple):
    """A batch norm.

    Attributes:
        axis: The channel axis of `data`.
        statistics: The mean and the variance that it divides by, which may be the batch's.
        moving: The variables that take their place in inference.
    """

    data: Value
    axis: int
    epsilon: float
    statistics: Sequence[Value]
    moving: Sequence[tf.Variable]


def find(graph: FlatGraph, variables: Mapping[str, tf.Variable]) -> dict[Node, Norm]:
    """Returns each batch norm that has moving statistics, by the node that scales its input."""
    norms = {}
    for node in graph.nodes:
        if node.type in FUSED_NORM_OPS:
            _, gamma, beta, mean, variance = node.inputs
            axis = node.attr("data_format").index("C")
            found = node, axis, node.attr("epsilon"), [gamma, beta], (mean, variance)
        elif (unfused := _unfused(node)) is not None:
            found = unfused
        else:
            continue
        scaling, axis, epsilon, parameters, statistics = found
        # In training mode it does not read them, so they are known only by their scope.
        weights = filter(None, map(weight_behind, parameters))
        scopes = [each.variable.name.rpartition("/")[0] for each in weights]
        scope = scopes[0] if scopes else re.sub(r"/cond(_\d+)?$", "", scaling.layer)
        moving = [
            _stored(value, variables.get(f"{scope}/{name}:0"))
            for value, name in zip(statistics, ("moving_mean", "moving_variance"), strict=True)
        ]
        if all(each is not None for each in moving):
            norms[scaling] = Norm(scaling.inputs[0], axis, epsilon, statistics, moving)
    return norms


def _unfused(node: Node) -> tuple[Node, int, float, list[Value], tuple[Value, Value]] | None:
    """Matches x * k + (beta - mean * k), where k = rsqrt(variance + epsilon) * gamma."""
    if node.type not in ("Add", "AddV2") or node.inputs[0].node.type != "Mul":
        return None
    scaling, shift, parameters = node.inputs[0].node, _before("Cast", node.inputs[1]).node, []
    if shift.type == "Sub":
        parameters, shift = [shift.inputs[0]], shift.inputs[1].node
    if shift.type != "Mul" or (k := shift.inputs[1]) is not _before("Cast", scaling.inputs[1]):
        return None
    root = _before("Mul", k).node
    if root.type != "Rsqrt" or root.inputs[0].node.type not in ("Add", "AddV2"):
        return None
    variance, added = root.inputs[0].node.inputs
    if (epsilon := added.constant()) is None or not k.shape or not scaling.inputs[0].shape:
        return None
    trailing = next((i for i, size in enumerate(reversed(k.shape)) if size != 1), 0)
    axis, mean = len(scaling.inputs[0].shape) - 1 - trailing, _before("Neg", shift.inputs[0])
    return scaling, axis, float(epsilon.max()), [*parameters, *k.node.inputs], (mean, variance)


def _before(op_type: str, value: Value) -> Value:
    return value.node.inputs[0] if value.node.type == op_type else value


def _stored(statistic: Value, default: tf.Variable | None) -> tf.Variable | None:
    """Returns the variable that a statistic is read from, at least in one branch."""
    branches = statistic.node.inputs if statistic.node.type == "Merge" else [statistic]
    return next((each.variable for each in map(weight_behind, branches) if each), default)
