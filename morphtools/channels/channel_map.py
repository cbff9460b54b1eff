"""The channel map: which channel each position of each tensor and weight belongs to.

A *channel* is a set of positions, across all tensors, that stay or go together. A *group* is a run
of channels that appear side by side wherever they appear at all. Channels of one group are
interchangeable as far as cost goes, so a cost needs only the number kept in each group.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from morphtools.channels import rules
from morphtools.channels.tracker import Axes, Tracker, blame
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import FlatGraph, Node, Value, Weight


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """The channels along one axis. Axes with the same channels are the same object.

    Attributes:
        ids: The channel at each position.
        runs: The axis as a sequence of (group, repeat): all of that group's channels in order,
            each `repeat` times over.
    """

    ids: np.ndarray
    runs: tuple[tuple[int, int], ...]

    @property
    def groups(self) -> frozenset[int]:
        return frozenset(group for group, _ in self.runs)


def full_size(width: Axis | int) -> int:
    """Returns a width before any pruning."""
    return len(width.ids) if isinstance(width, Axis) else width


@dataclasses.dataclass(frozen=True)
class ChannelMap:
    """The result of the analysis.

    Attributes:
        bounds: Group g holds the channels from `bounds[g]` up to `bounds[g + 1]`.
        values: The axes of each tensor that carry channels.
        weights: The same for every axis of each weight.
        frozen: The groups that must stay whole, each with the first reason found.
    """

    bounds: np.ndarray
    values: dict[Value, dict[int, Axis]]
    weights: dict[Weight, dict[int, Axis]]
    frozen: dict[int, str]

    @property
    def sizes(self) -> np.ndarray:
        """The number of channels in each group."""
        return np.diff(self.bounds)

    @property
    def count(self) -> int:
        """The number of channels."""
        return int(self.bounds[-1])

    def span(self, group: int) -> slice:
        """Returns the channels of a group, as an index."""
        return slice(self.bounds[group], self.bounds[group + 1])

    def axis(self, value: Value, axis: int) -> Axis | None:
        """Returns the channels along an axis of a tensor, or None if it carries none."""
        return self.values.get(value, {}).get(axis)

    def counts(self, keep: np.ndarray) -> np.ndarray:
        """Turns a mask over channels into the number kept in each group."""
        return np.diff(np.concatenate([[0], np.cumsum(keep)])[self.bounds])


def map_channels(graph: FlatGraph) -> ChannelMap:
    """Runs the rules over the graph once, then merges whatever they tied."""
    tracker = Tracker()
    weights = {
        weight: {axis: tracker.new_ids(size) for axis, size in enumerate(weight.shape) if size}
        for weight in graph.weights
    }
    # In reverse, so that the first pin on a value is the one that explains it.
    pinned = {value: pin.reason for pin in reversed(graph.pins) for value in pin.values}
    for node in graph.nodes:
        if node.weight is not None:
            tracker.axes[node.outputs[0]] = weights[node.weight]
        else:
            _apply_rule(tracker, node)
        for value in node.outputs:
            if value in pinned:
                tracker.fixed_by[value] = pinned[value]

    for values in graph.ties:
        _tie_by_request(tracker, values)

    # A pin is a better explanation than any op inside the pinned layer, so pins go first.
    tracker.freezes[:0] = [
        (ids, pin.reason)
        for pin in graph.pins
        for axes in (*map(tracker.of, pin.values), *map(weights.__getitem__, pin.weights))
        for ids in axes.values()
    ]
    return _resolve(tracker, weights)


def _apply_rule(tracker: Tracker, node: Node) -> None:
    rule = rules.RULES.get(node.type)
    ranks_known = all(value.shape is not None for value in (*node.inputs, *node.outputs[:1]))
    cause = next((tracker.fixed_by[v] for v in node.inputs if v in tracker.fixed_by), None)
    if node.inputs and (rule is None or not ranks_known):
        action = "has no rule" if rule is None else "has a shape that is known only at run time"
        for value in node.inputs:
            tracker.freeze_axes(node, value, action)
        cause = blame(node, action) if node.is_activation else None
    elif rule is not None and any(value in tracker.axes for value in node.inputs):
        axes = rule(tracker, node)
        if axes:
            tracker.axes[node.outputs[0]] = axes
    if cause is not None:
        tracker.fixed_by.update(dict.fromkeys(node.outputs, cause))
    if node.type in rules.ELASTIC_SOURCES or (
        rule is rules.elementwise
        and all(value in tracker.elastic or value.shape == () for value in node.inputs)
    ):
        tracker.elastic.add(node.outputs[0])


def _tie_by_request(tracker: Tracker, values: Sequence[Value]) -> None:
    found = [ids for value in values for ids in tracker.of(value).values()]
    if len(found) != len(values) or len({len(ids) for ids in found}) != 1:
        widths = {v.node.layer: [len(ids) for ids in tracker.of(v).values()] for v in values}
        raise MorphtoolsError(
            f"Layers that are tied must each have one channel axis, of one width. Found {widths}."
        )
    for ids in found[1:]:
        tracker.tie(found[0], ids)


def _resolve(tracker: Tracker, weights: dict[Weight, Axes]) -> ChannelMap:
    count, labels = _connected_components(tracker)
    raw = {
        id(ids): ids
        for axes in (*weights.values(), *tracker.axes.values())
        for ids in axes.values()
    }
    keys = {key: labels[ids].tobytes() for key, ids in raw.items()}
    distinct = {key: np.frombuffer(key, labels.dtype) for key in keys.values()}

    reasons = np.full(count, -1)
    for index in reversed(range(len(tracker.freezes))):
        reasons[labels[tracker.freezes[index][0]]] = index

    pieces = {key: _pieces(ids) for key, ids in distinct.items()}
    starts_group = np.ones(count + 1, bool)
    starts_group[1:-1] = reasons[1:] != reasons[:-1]
    for firsts, ends, _ in pieces.values():
        starts_group[firsts] = starts_group[ends] = True
    bounds = np.flatnonzero(starts_group)
    bounds.flags.writeable = False
    group_at = np.cumsum(starts_group) - 1

    def to_axis(key: bytes) -> Axis:
        firsts, ends, repeats = pieces[key]
        spans = zip(group_at[firsts], group_at[ends], repeats.tolist(), strict=True)
        runs = tuple((group, repeat) for a, b, repeat in spans for group in range(a, b))
        return Axis(distinct[key], runs)

    interned = {key: to_axis(key) for key in distinct}

    def convert(axes: Axes) -> dict[int, Axis]:
        return {axis: interned[keys[id(ids)]] for axis, ids in axes.items()}

    return ChannelMap(
        bounds=bounds,
        values={value: convert(axes) for value, axes in tracker.axes.items()},
        weights={weight: convert(axes) for weight, axes in weights.items()},
        frozen={
            group: tracker.freezes[index][1]
            for group, index in enumerate(reasons[bounds[:-1]].tolist())
            if index >= 0
        },
    )


def _connected_components(tracker: Tracker) -> tuple[int, np.ndarray]:
    """Gives tied ids one label. Labels follow the order of the ids, so runs stay runs."""
    if not tracker.ties:
        return tracker.count, np.arange(tracker.count)
    firsts, seconds = (np.concatenate(side) for side in zip(*tracker.ties, strict=True))
    shape = (tracker.count, tracker.count)
    edges = sparse.coo_array((np.ones(len(firsts), bool), (firsts, seconds)), shape)
    return csgraph.connected_components(edges, directed=False)


def _pieces(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Splits an axis into stretches of consecutive channels that are equally often repeated.

    Returns:
        Each stretch's first channel, the channel past its last, and its repeat.
    """
    if (ids[1:] - ids[:-1] == 1).all():  # Nearly every axis, so worth a short cut.
        return ids[:1], ids[-1:] + 1, np.ones(1, int)
    changes = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1], [True]]))
    channels, repeats = ids[changes[:-1]], np.diff(changes)
    breaks = (np.diff(channels) != 1) | (np.diff(repeats) != 0)
    edges = np.flatnonzero(np.concatenate([[True], breaks, [True]]))
    return channels[edges[:-1]], channels[edges[1:] - 1] + 1, repeats[edges[:-1]]
