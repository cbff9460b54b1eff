"""The rules for ops that take a part of a tensor."""

import itertools

import numpy as np

from morphtools.channels.tracker import Axes, Tracker, blame, known_shape
from morphtools.graph.flat import Node

_MASKS = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")


def strided_slice(tracker: Tracker, node: Node) -> Axes:
    """Passes on axes that are taken whole, and stretches whose bounds surgery can move."""
    data, *arguments = node.inputs
    before, after = known_shape(data), known_shape(node.outputs[0])
    begins, ends, strides = (each.constant() for each in arguments)
    if strides is None:
        return tracker.freeze_inputs(node)
    masks = [node.attr(f"{kind}_mask") for kind in _MASKS]
    entries = [[bool(mask >> i & 1) for mask in masks] for i in range(len(strides))]
    indexed = sum(not is_ellipsis and not is_new for is_ellipsis, is_new, *_ in entries)
    # For each output axis, the input axis that it runs forwards along, if any.
    origins: list[int | None] = []
    stretches: dict[int, slice] = {}
    remaining = iter(range(len(before)))
    for i, (is_ellipsis, is_new, is_dropped, from_start, to_end) in enumerate(entries):
        if is_ellipsis:
            origins += itertools.islice(remaining, len(before) - indexed)
        elif is_new:
            origins.append(None)
        else:
            axis = next(remaining)
            origins += [] if is_dropped else [axis if strides[i] > 0 else None]
            if node.is_adjustable and strides[i] == 1 and begins is not None and ends is not None:
                stretches[axis] = slice(
                    None if from_start else begins[i], None if to_end else ends[i]
                )
    origins += remaining
    # An axis that comes out as long as it went in is taken whole, however short it becomes.
    targets = {
        a: b
        for b, a in enumerate(origins)
        if a is not None and after[b] and (before[a] == after[b] or a in stretches)
    }
    passed = tracker.pass_all_but(node, set(range(len(before))) - set(targets), "slices them")
    return {targets[a]: ids[stretches.get(a, slice(None))] for a, ids in passed.items()}


def split(tracker: Tracker, node: Node) -> Axes:
    """Hands each output its stretch of the ids. An equal split keeps its parts equal."""
    is_equal = node.type == "Split"
    index, data = node.inputs if is_equal else (node.inputs[2], node.inputs[0])
    split_axis = index.constant()
    if split_axis is None:
        return tracker.freeze_inputs(node)
    axis = int(split_axis) % len(known_shape(data))
    others = dict(tracker.of(data))
    ids = others.pop(axis, None)
    sizes = [(value.shape[axis] if value.shape else None) or 0 for value in node.outputs]
    parts: list[Axes] = [{} for _ in sizes]
    if ids is not None and all(sizes) and (is_equal or node.is_adjustable):
        pieces = np.split(ids, np.cumsum(sizes)[:-1])
        parts = [{axis: piece} for piece in pieces]
        if is_equal:
            tracker.balance(pieces)
    else:
        tracker.freeze_axes(node, data, "splits them at fixed offsets", spare=others)
    for value, part in zip(node.outputs, parts, strict=True):
        if others or part:
            tracker.axes[value] = others | part
    return tracker.of(node.outputs[0])


def sized_slice(tracker: Tracker, node: Node) -> Axes:
    """Passes on the axes that are taken whole, where Python code works their sizes out anew."""
    sizes = enumerate(zip(known_shape(node.inputs[0]), known_shape(node.outputs[0]), strict=True))
    sliced = {axis for axis, (before, after) in sizes if before != after or not node.is_adjustable}
    return tracker.pass_all_but(node, sliced, "slices them")


def unstack(tracker: Tracker, node: Node) -> Axes:
    """Hands each output the axes other than the one that is taken apart."""
    gone = node.attr("axis") % len(known_shape(node.inputs[0]))
    passed = tracker.pass_all_but(node, {gone}, "takes them apart")
    axes = {axis - (axis > gone): ids for axis, ids in passed.items()}
    tracker.axes.update(dict.fromkeys(node.outputs, axes) if axes else {})
    return axes


def gather(tracker: Tracker, node: Node) -> Axes:
    """Passes on the axes other than the one that is indexed."""
    index = node.inputs[2].constant()
    if index is None or node.attr("batch_dims"):
        return tracker.freeze_inputs(node)
    indexed = int(index) % len(known_shape(node.inputs[0]))
    return _gathered(tracker, node, tracker.of(node.inputs[0]), indexed)


def look_up(tracker: Tracker, node: Node) -> Axes:
    """The same for a lookup straight in a variable."""
    assert node.table is not None
    axes = tracker.weights[node.table]
    if node.inputs[1].shape is not None and not node.attr("batch_dims"):
        return _gathered(tracker, node, axes, 0)
    for ids in axes.values():
        tracker.freeze(ids, blame(node, "has a shape that is known only at run time"))
    return {}


def _gathered(tracker: Tracker, node: Node, axes: Axes, indexed: int) -> Axes:
    indices = node.inputs[1]
    tracker.freeze_axes(node, indices, "uses them as indices")
    if indexed in axes:
        tracker.freeze(axes[indexed], blame(node, "looks them up in a table"))
    shift = len(known_shape(indices)) - 1
    return {a + shift * (a > indexed): ids for a, ids in axes.items() if a != indexed}
