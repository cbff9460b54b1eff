"""The rule for ops that keep a tensor's elements in order and change only its shape.

Number the elements in memory order. An axis of `size` positions that lie `stride` apart then
covers the range of strides from `stride` to `stride * size`. Its ids move to the output axis whose
range holds that one, repeated and tiled to fill it.
"""

import math
from typing import cast

import numpy as np

from morphtools.channels.tracker import Axes, Tracker, blame
from morphtools.graph.flat import Node
from morphtools.graph.shape_arithmetic import fold


def reshape(tracker: Tracker, node: Node) -> Axes:
    """Moves each tracked axis to its place in the new shape, or freezes it if it has none."""
    shapes = node.inputs[0].shape, node.outputs[0].shape
    if any(shape is None or None in shape or 0 in shape for shape in shapes):
        tracker.freeze_axes(node, node.inputs[0], "has a shape that is known only at run time")
        return {}
    before, after = cast(tuple[tuple[int, ...], tuple[int, ...]], shapes)
    axes: Axes = {}
    # Of axes that become one, the first shrinks, as heads do. The other pick is the last.
    for axis, ids in sorted(tracker.of(node.inputs[0]).items(), reverse=tracker.pick(node) > 0):
        if len(ids) == 1:
            is_last = axis == len(before) - 1 and after[-1:] == (1,)
            placed = (len(after) - 1, ids) if is_last else None
        else:
            stride = math.prod(before[axis + 1 :])
            placed = _place(ids, stride, after) or _split(tracker, node, ids, stride, after)
        if placed is None or placed[0] in axes:
            tracker.freeze(ids, blame(node, "mixes them with another axis"))
            if placed is not None and len(ids) > 1:
                tracker.chosen[node] = axes[placed[0]]
        else:
            axes[placed[0]] = placed[1]
    if node.repeated_axis is not None:
        # Each key and value head stays, and serves equally many of the query heads.
        axis, heads = node.repeated_axis, before[node.repeated_axis]
        if axis in axes:
            tracker.freeze(axes[axis], blame(node, "shares them among the query heads"))
        axes[axis] = tracker.new_ids(after[axis])
        tracker.balance(np.split(axes[axis], heads))
    return axes


def _place(ids: np.ndarray, stride: int, shape: tuple[int, ...]) -> tuple[int, np.ndarray] | None:
    """Finds the one output axis that these ids fit into."""
    low = 1
    for axis in reversed(range(len(shape))):
        high = low * shape[axis]
        if (low, high) == (stride, stride * len(ids)):
            return axis, ids
        if stride % low == 0 and high % (stride * len(ids)) == 0:
            return axis, np.tile(np.repeat(ids, stride // low), high // (stride * len(ids)))
        low = high
    return None


def _split(
    tracker: Tracker, node: Node, ids: np.ndarray, stride: int, shape: tuple[int, ...]
) -> tuple[int, np.ndarray] | None:
    """Handles an axis that becomes several. One of them can shrink, the others are tied."""
    strides = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    if stride not in strides or stride * len(ids) not in strides:
        return None
    first = max(axis for axis, each in enumerate(strides) if each == stride * len(ids))
    block = ids.reshape(shape[first : strides.index(stride)])
    # After a flatten the ids vary along one axis only. Otherwise the last axis is the channels.
    varying = [axis for axis in range(block.ndim) if np.diff(block, axis=axis).any()]
    options = (varying[:-1] or varying) if node.cuts_whole_groups else varying[::-1]
    if node.is_adjustable and (sizes := fold(node.inputs[1])) is not None:
        # Python code leaves one size open, and fixes the others.
        options = [each for each in varying if sizes[first + each] == -1] or options
    axis = options[min(tracker.pick(node), len(options) - 1)] if options else block.ndim - 1
    rows = np.moveaxis(block, axis, -1).reshape(-1, block.shape[axis])
    if len(options) > 1:
        tracker.chosen[node] = rows[0]
    tracker.tie(rows.ravel(), np.tile(rows[0], len(rows)))
    return first + axis, rows[0]
