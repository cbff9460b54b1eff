"""The rule for convolutions and matrix products."""

import numpy as np

from morphtools.channels import layouts
from morphtools.channels.tracker import Axes, Tracker, blame, known_shape, on
from morphtools.graph.flat import CONTRACTION_OPS, Node, Value

_NOT_CHANNELS = "does not treat them as channels"


def multiply(tracker: Tracker, node: Node) -> Axes:
    """Ties what a product sums over, and passes on what it does not."""
    at = layouts.layout_of(node, tracker.pick(node) > 0)
    if node.type in CONTRACTION_OPS:
        _note_choice(tracker, node)
    return _contract(tracker, node) if at is None else _apply_kernel(tracker, node, at)


def _note_choice(tracker: Tracker, node: Node) -> None:
    """Notes the axes of a kernel that shrink only if it is a stack of matrices, or only if not."""
    stack = layouts.layout_of(node, is_stack=True)
    if stack is None or (plain := layouts.layout_of(node)) == stack:
        return
    kernel, inner = tracker.of(stack.kernel), {stack.kernel_in, stack.kernel_out}
    outer = {plain.kernel_in, plain.kernel_out} if plain else kernel.keys() - inner
    axes = inner - outer if tracker.pick(node) else outer - inner
    if found := [kernel[axis] for axis in axes & kernel.keys()]:
        tracker.chosen[node] = np.concatenate(found)


def _passed_through(tracker: Tracker, node: Node, at: layouts.Layout) -> dict[int, int]:
    """Finds the channels of a product that mixes positions, and treats all channels alike."""
    tracked = [axis for axis, ids in tracker.of(at.data).items() if len(ids) > 1]
    # The positions cannot shrink, so the cost stays bilinear.
    if not tracker.is_rebuildable or len(tracked) != 1 or at.kernel.node.is_activation:
        return {}
    return {a: b for a, b in layouts.rows_of(node, at).items() if a in tracked}


def _apply_kernel(tracker: Tracker, node: Node, at: layouts.Layout) -> Axes:
    passed = _passed_through(tracker, node, at)
    tracker.freeze_axes(node, at.data, _NOT_CHANNELS, spare=[at.data_axis, *passed])
    tracker.freeze_axes(node, at.kernel, _NOT_CHANNELS, spare=[at.kernel_in, at.kernel_out])
    outputs = tracker.of(at.kernel).get(at.kernel_out)
    if at.groups > 1:
        _tie_groups(tracker, node, at)
        return on(at.output_axis, outputs)

    inputs = tracker.unify(node, [(at.data, at.data_axis), (at.kernel, at.kernel_in)])
    if not at.is_depthwise:
        return on(at.output_axis, outputs) | {b: tracker.of(at.data)[a] for a, b in passed.items()}
    tracker.freeze_axes(node, at.kernel, "has a fixed depth multiplier", spare=[at.kernel_in])
    multiplier = known_shape(at.kernel)[at.kernel_out] or 1
    return on(at.output_axis, None if inputs is None else np.repeat(inputs, multiplier))


def _tie_groups(tracker: Tracker, node: Node, at: layouts.Layout) -> None:
    """Keeps the groups of a grouped convolution equally wide."""
    inputs, kernel = tracker.of(at.data).get(at.data_axis), tracker.of(at.kernel)
    if at.kernel_in not in kernel or at.kernel_out not in kernel:
        tracker.freeze_axes(node, at.data, "has a kernel of fixed size")
        tracker.freeze_axes(node, at.kernel, "has a kernel of fixed size")
        return
    rows, outputs = kernel[at.kernel_in], kernel[at.kernel_out]
    if inputs is None:
        inputs = tracker.new_ids(at.groups * len(rows))
        tracker.freeze(inputs, tracker.why_fixed(node, at.data))
    if len(rows) == 1:
        # A depthwise convolution in effect: whole groups can go.
        tracker.freeze(rows, blame(node, "has one input channel in each group"))
        tracker.tie(outputs, np.repeat(inputs, len(outputs) // at.groups))
        return
    tracker.balance(np.split(outputs, at.groups))
    stored = at.stored(at.kernel_in)
    if stored is None or at.is_transposed:
        # A computed kernel can only be cut as one block, so every group loses the same inputs.
        tracker.tie(inputs, np.tile(rows, at.groups))
        return
    tracker.balance(np.split(inputs, at.groups))
    tracker.tie(tracker.grouped.setdefault(stored[0], inputs), inputs)


def _contract(tracker: Tracker, node: Node) -> Axes:
    """Handles a product in which no operand is a kernel, as of queries and keys."""
    *operands, result = layouts.labels_of(node)
    places: dict[object, list[tuple[Value, int]]] = {}
    for value, labels in zip(node.inputs, operands, strict=True):
        for axis, label in enumerate(labels):
            places.setdefault(label, []).append((value, axis))
    axes: Axes = {}
    free = 0
    for label, found in places.items():
        ids = tracker.unify(node, found)
        if ids is None:
            continue
        if len(found) == 1 and label not in result:
            tracker.freeze(ids, blame(node, "reduces across them"))
        elif (free := free + 1) > 2:
            # A cost is bilinear in the widths.
            tracker.freeze(ids, blame(node, "multiplies along more than two channel axes"))
        elif label in result:
            axes[result.index(label)] = ids
    return axes
