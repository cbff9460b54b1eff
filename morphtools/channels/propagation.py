"""Runs the rules over a flat graph."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from morphtools.channels import (
    choices,
    elasticity,
    groups,
    loop_rules,
    residuals,
    rules,
    slice_rules,
    vanishing,
)
from morphtools.channels.channel_map import ChannelMap
from morphtools.channels.tracker import Freeze, Tracker, blame
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import FlatGraph, Node, Pin, Value, Weight, weights_inside

_NO_RULE = "has no rule: give it one with morphtools.extend.register_op_rule"


def map_channels(graph: FlatGraph) -> ChannelMap:
    """Runs the rules over the graph, then merges whatever they tied."""
    # A layer's width must not depend on which layers the user keeps whole.
    needed = [pin for pin in graph.pins if not pin.is_requested]
    tracker = choices.settle(functools.partial(_run, graph), lambda each: _freezes(each, needed))
    # A pin is a better explanation than any op inside the pinned layer, so pins go first.
    tracker.freezes[:0] = _freezes(tracker, graph.pins)
    labels = groups.components(tracker.ties, np.arange(tracker.count))
    tracker.freezes = residuals.frozen_in_streams(tracker, graph.nodes, labels)
    return groups.resolve(tracker, labels)


def _run(graph: FlatGraph, picks: Mapping[Node, int], default_pick: int) -> Tracker:
    tracker = Tracker(graph.is_rebuildable, picks, default_pick)
    tracker.weights = weights = {
        weight: {axis: tracker.new_ids(size) for axis, size in enumerate(weight.shape) if size}
        for weight in graph.weights
    }
    # In reverse, so that the first pin on a value is the one that explains it.
    pinned = {value: pin.reason for pin in reversed(graph.pins) for value in pin.values}
    for node in graph.nodes:
        _visit(tracker, node)
        for value in node.outputs:
            if value in pinned:
                tracker.fixed_by[value] = pinned[value]
                tracker.elastic.pop(value, None)

    for values in graph.alike:
        _tie_calls(tracker, values)
    tracker.node = None
    for values in graph.ties:
        _tie_by_request(tracker, values)
    for places in graph.balanced:
        tracker.balance([weights[weight][axis] for weight, axis in places])
    for weight, (host, axis) in graph.companions.items():
        if axis in tracker.of(host):
            tracker.tie(tracker.of(host)[axis], weights[weight][len(weight.shape) - 1])
    return tracker


def _freezes(tracker: Tracker, pins: Sequence[Pin]) -> list[Freeze]:
    freezes = []
    for pin in pins:
        owners: list[Value | Weight] = [*pin.values, *pin.weights]
        places = [*((each, axis) for each in owners for axis in tracker.of(each)), *pin.axes]
        found = [tracker.of(each)[axis] for each, axis in places if axis in tracker.of(each)]
        found += [tracker.weights[each][axis][at] for each, axis, at in pin.positions]
        # The last value is the output of the layer that the pin is about.
        cause = pin.values[-1].node if pin.values else None
        is_inexact = pin.is_inexact and tracker.is_rebuildable
        freezes += [Freeze(ids, pin.reason, cause, is_inexact) for ids in found]
    return freezes


def _visit(tracker: Tracker, node: Node) -> None:
    tracker.node = node
    if node.weight is not None:
        tracker.axes[node.outputs[0]] = tracker.weights[node.weight]
    elif node.is_adjustable and node.loop is not None:
        loop_rules.loop(tracker, node, functools.partial(_visit, tracker))
    elif node.is_adjustable and node.type in loop_rules.LIST_OPS:
        loop_rules.tensor_list(tracker, node)
    elif node.table is not None:
        tracker.axes[node.outputs[0]] = slice_rules.look_up(tracker, node)
    else:
        _apply_rule(tracker, node)
        if inside := {id(weight.variable) for weight in weights_inside(node)}:
            reason = blame(node, f"reads them in a {'loop' if node.loop else 'branch'}")
            for weight, axes in tracker.weights.items():
                for ids in axes.values() if id(weight.variable) in inside else ():
                    tracker.freeze(ids, reason)
    is_tracked = tracker.is_rebuildable and any(value in tracker.axes for value in node.outputs)
    if is_tracked and vanishing.vanishes(tracker, node):
        tracker.vanishing.update(node.outputs)


def _apply_rule(tracker: Tracker, node: Node) -> None:
    rule = rules.RULES.get(node.type)
    ranks_known = all(value.shape is not None for value in (*node.inputs, *node.outputs[:1]))
    cause = next((tracker.fixed_by[v] for v in node.inputs if v in tracker.fixed_by), None)
    if node.inputs and (rule is None or not ranks_known):
        action = _NO_RULE if rule is None else "has a shape that is known only at run time"
        for value in node.inputs:
            tracker.freeze_axes(node, value, action)
        cause = blame(node, action) if node.is_activation else None
    elif rule is not None and any(value in tracker.axes for value in node.inputs):
        axes = rule(tracker, node)
        if axes:
            tracker.axes[node.outputs[0]] = axes
    if cause is not None:
        tracker.fixed_by.update(dict.fromkeys(node.outputs, cause))
    if elastic := elasticity.elastic_axes(tracker, node):
        tracker.elastic[node.outputs[0]] = elastic


def _tie_calls(tracker: Tracker, values: Sequence[Value]) -> None:
    node = tracker.node = values[0].node
    for axis in {axis for value in values for axis in tracker.of(value)}:
        if len({(value.shape or ())[axis : axis + 1] for value in values}) == 1:
            tracker.unify(node, [(value, axis) for value in values])
        else:
            for value in values:
                spare = set(tracker.of(value)) - {axis}
                tracker.freeze_axes(node, value, "is run at several widths", spare)


def _tie_by_request(tracker: Tracker, values: Sequence[Value]) -> None:
    found = [ids for value in values for ids in tracker.of(value).values()]
    if len(found) != len(values) or len({len(ids) for ids in found}) != 1:
        widths = {v.node.layer: [len(ids) for ids in tracker.of(v).values()] for v in values}
        raise MorphtoolsError(
            f"Layers that are tied must each have one channel axis, of one width. Found {widths}."
        )
    for ids in found[1:]:
        tracker.tie(found[0], ids)
