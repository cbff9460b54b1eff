"""Merges the ids that the rules tied into channels, groups and families."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from morphtools.channels.channel_map import Axis, ChannelMap
from morphtools.channels.tracker import Axes, Tie, Tracker


def resolve(tracker: Tracker, labels: np.ndarray) -> ChannelMap:
    """Returns the channel map of what a tracker has recorded, given the channel of each id."""
    weights = tracker.weights
    # Channels at the same offset in equally wide parts, such as a split's halves, share a label.
    offsets = components(tracker.balances, labels)
    grouped = {w: np.split(ids, len(ids) // w.shape[-2]) for w, ids in tracker.grouped.items()}
    raw = {
        id(ids): ids
        for collection in (
            *(axes.values() for axes in (*weights.values(), *tracker.axes.values())),
            *(tie[:2] for tie in tracker.balances),
            *grouped.values(),
        )
        for ids in collection
    }
    keys = {key: labels[ids].tobytes() for key, ids in raw.items()}
    distinct = {key: np.frombuffer(key, labels.dtype) for key in keys.values()}

    reasons = np.full(len(offsets), -1)
    # What a refit could make up for is the reason only where there is no other.
    freezes = sorted(tracker.freezes, key=lambda each: each.is_inexact)
    for index in reversed(range(len(freezes))):
        reasons[offsets[labels[freezes[index].ids]]] = index
    reasons = reasons[offsets]

    pieces = {key: _pieces(ids) for key, ids in distinct.items()}
    starts_group = np.ones(len(offsets) + 1, bool)
    starts_group[1:-1] = (reasons[1:] != reasons[:-1]) | (np.diff(offsets) != 1)
    for firsts, ends, _ in pieces.values():
        starts_group[firsts] = starts_group[ends] = True
    # Equally wide parts get their group borders at the same offsets, so that groups pair up.
    borders = np.zeros(len(offsets) + 1, bool)
    borders[offsets[starts_group[:-1]]] = borders[offsets[starts_group[1:]] + 1] = True
    starts_group[:-1] = borders[offsets]
    bounds = np.flatnonzero(starts_group)
    bounds.flags.writeable = False
    group_at = np.cumsum(starts_group) - 1
    _, leaders, members = np.unique(offsets[bounds[:-1]], return_index=True, return_inverse=True)

    def to_axis(key: bytes) -> Axis:
        firsts, ends, repeats = pieces[key]
        spans = zip(group_at[firsts], group_at[ends], repeats.tolist(), strict=True)
        runs = tuple((group, repeat) for a, b, repeat in spans for group in range(a, b))
        return Axis(distinct[key], runs)

    interned = {key: to_axis(key) for key in distinct}

    def convert(axes: Axes) -> dict[int, Axis]:
        return {axis: interned[keys[id(ids)]] for axis, ids in axes.items()}

    held = {g: freezes[at] for g, at in enumerate(reasons[bounds[:-1]].tolist()) if at >= 0}
    return ChannelMap(
        bounds=bounds,
        values={value: convert(axes) for value, axes in tracker.axes.items()},
        weights={weight: convert(axes) for weight, axes in weights.items()},
        frozen={group: each.reason for group, each in held.items() if not each.is_inexact},
        inexact={group: each.reason for group, each in held.items() if each.is_inexact},
        families=leaders[members],
        grouped={w: [interned[keys[id(ids)]] for ids in parts] for w, parts in grouped.items()},
        tracker=tracker,
        labels=labels,
    )


def components(ties: Sequence[Tie], labels: np.ndarray) -> np.ndarray:
    """Gives labels whose ids are tied one new label. These keep the order, so runs stay runs."""
    count = labels.max(initial=-1) + 1
    if not ties:
        return np.arange(count)
    firsts, seconds = (labels[np.concatenate([tie[:2][side] for tie in ties])] for side in (0, 1))
    edges = sparse.coo_array((np.ones(len(firsts), bool), (firsts, seconds)), (count, count))
    return csgraph.connected_components(edges, directed=False)[1]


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
