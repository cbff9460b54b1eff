"""The rule table: how each type of op passes channel ids on, and which it ties or freezes.

A rule takes the tracker and a node whose inputs and first output have known ranks, and returns
the axes of that output. It must account for every tracked axis of every input: pass it on, tie it
or freeze it. An op with no rule freezes all of them.
"""

from collections.abc import Callable

import numpy as np

from morphtools.channels import layouts, product_rule, reshape_rule, slice_rules
from morphtools.channels.tracker import Axes, Tracker, blame, known_shape, on
from morphtools.graph.flat import FUSED_NORM_OPS, PRODUCT_OPS, Node
from morphtools.graph.shape_arithmetic import fold

Rule = Callable[[Tracker, Node], Axes]
RULES: dict[str, Rule] = {}

_UNARY = "Abs Cast Elu Erf Erfc Exp LeakyRelu Neg Relu Relu6 Rsqrt Selu Sigmoid Softplus Softsign"
_UNARY += " Round Sign Sqrt Square StopGradient Tanh Ceil CheckNumerics Cos EnsureShape Expm1 Floor"
_UNARY += " IsFinite IsInf IsNan Log Log1p LogicalNot OnesLike Reciprocal Sin ZerosLike"
_BROADCASTING = "Add AddN AddV2 Greater GreaterEqual Maximum Minimum Mul Pow RealDiv SelectV2"
_BROADCASTING += " SquaredDifference Sub ClipByValue DivNoNan Equal Less LessEqual LogicalAnd"
_BROADCASTING += " LogicalOr MulNoNan NotEqual"
_BROADCASTING += " FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars"
ELEMENTWISE = (*_UNARY.split(), *_BROADCASTING.split())
SEGMENT_OPS = [f"Segment{kind}" for kind in ("Max", "Mean", "Min", "Sum")]
SEGMENT_OPS += [f"UnsortedSegment{kind}" for kind in ("Max", "Min", "Sum")]


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Registers a function as the rule for these op types."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


@rule(*ELEMENTWISE, "Merge", "Gate")
def elementwise(tracker: Tracker, node: Node) -> Axes:
    """The rule for ops that treat each position by itself, with broadcasting."""
    if len(node.inputs) == 1:
        return tracker.of(node.inputs[0])
    shape = known_shape(node.outputs[0])
    # Broadcasting lines axes up from the right, so they are counted from there.
    tracked = {a - len(known_shape(value)) for value in node.inputs for a in tracker.of(value)}
    axes: Axes = {}
    for axis in tracked:
        places = [
            (value, len(known_shape(value)) + axis)
            for value in node.inputs
            if len(known_shape(value)) >= -axis
            and (known_shape(value)[axis] != 1 or shape[axis] == 1)
        ]
        axes |= on(len(shape) + axis, tracker.unify(node, places))
    return axes


@rule("Select")
def _select(tracker: Tracker, node: Node) -> Axes:
    # A condition of lower rank lines up from the left.
    is_full = len({value.shape for value in node.inputs}) == 1
    return elementwise(tracker, node) if is_full else tracker.freeze_inputs(node)


@rule("Rank", "Shape", "Size")
def _reads_no_values(tracker: Tracker, node: Node) -> Axes:
    return {}


@rule(*FUSED_NORM_OPS)
def _batch_norm(tracker: Tracker, node: Node) -> Axes:
    data, *parameters = node.inputs
    axis = layouts.channel_axis(node, len(known_shape(data)))
    others = {each: ids for each, ids in tracker.of(data).items() if each != axis}
    for ids in others.values():  # As in the layer norm of tf_keras.
        tracker.freeze(ids, blame(node, "normalizes across them"), node.attr("is_training"))
    # A parameter that the layer lacks is a constant, which a narrower layer would make narrower.
    places = [(each, 0) for each in parameters if tracker.of(each)]
    return others | on(axis, tracker.unify(node, [(data, axis), *places]))


@rule("BiasAdd")
def _bias_add(tracker: Tracker, node: Node) -> Axes:
    data, bias = node.inputs
    axis = layouts.channel_axis(node, len(known_shape(data)))
    return tracker.of(data) | on(axis, tracker.unify(node, [(data, axis), (bias, 0)]))


@rule("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
def _pool(tracker: Tracker, node: Node) -> Axes:
    windows = zip(node.attr("ksize"), node.attr("strides"), strict=True)
    pooled = {axis for axis, window in enumerate(windows) if window != (1, 1)}
    return tracker.pass_all_but(node, pooled, "pools across them")


@rule("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(tracker: Tracker, node: Node) -> Axes:
    return tracker.pass_all_but(node, {1, 2}, "resizes along them")


@rule("BatchToSpaceND", "SpaceToBatchND")
def _move_pixels_to_or_from_batch(tracker: Tracker, node: Node) -> Axes:
    blocked = known_shape(node.inputs[1])[0]
    if blocked is None:
        return tracker.freeze_inputs(node)
    return tracker.pass_all_but(node, set(range(blocked + 1)), "rearranges them")


@rule("DepthToSpace", "SpaceToDepth")
def _move_pixels_to_or_from_channels(tracker: Tracker, node: Node) -> Axes:
    axis, pixels = layouts.channel_axis(node, 4), node.attr("block_size") ** 2
    axes = tracker.pass_all_but(node, set(range(4)) - {axis}, "rearranges them")
    if axis not in axes or node.type == "SpaceToDepth":
        return {axis: np.tile(ids, pixels) for axis, ids in axes.items()}
    first = axes[axis][: len(axes[axis]) // pixels]
    tracker.tie(axes[axis], np.tile(first, pixels))
    return {axis: first}


@rule("Softmax", "LogSoftmax")
def _softmax(tracker: Tracker, node: Node) -> Axes:
    tracker.pass_all_but(node, {len(known_shape(node.inputs[0])) - 1}, "normalizes across them")
    return tracker.of(node.inputs[0])


@rule("Pad", "PadV2", "MirrorPad")
def _pad(tracker: Tracker, node: Node) -> Axes:
    paddings = node.inputs[1].constant()
    if paddings is None:
        return tracker.freeze_inputs(node)
    return tracker.pass_all_but(node, set(np.flatnonzero(paddings.any(axis=1))), "pads them")


@rule("Tile")
def _tile(tracker: Tracker, node: Node) -> Axes:
    sizes = zip(known_shape(node.inputs[0]), known_shape(node.outputs[0]), strict=True)
    tiled = {axis for axis, (before, after) in enumerate(sizes) if before != after}
    return tracker.pass_all_but(node, tiled, "repeats them")


@rule("BroadcastTo")
def _broadcast(tracker: Tracker, node: Node) -> Axes:
    before, after = known_shape(node.inputs[0]), known_shape(node.outputs[0])
    offset = len(after) - len(before)
    spread = {a for a, size in enumerate(before) if size != after[offset + a]}
    # The target shape is a constant, unless Python code works it out anew.
    changed = spread if node.is_adjustable else set(range(len(before)))
    axes = tracker.pass_all_but(node, changed, "broadcasts them to a fixed shape")
    return {offset + axis: ids for axis, ids in axes.items()}


@rule("ReverseV2")
def _reverse(tracker: Tracker, node: Node) -> Axes:
    indices = node.inputs[1].constant()
    if indices is None:
        return tracker.freeze_inputs(node)
    reversed_axes = set((indices % len(known_shape(node.inputs[0]))).tolist())
    return tracker.pass_all_but(node, reversed_axes, "reverses them")


@rule("Pack")
def _stack(tracker: Tracker, node: Node) -> Axes:
    new = node.attr("axis") % len(known_shape(node.outputs[0]))
    axes: Axes = {}
    for axis in {axis for part in node.inputs for axis in tracker.of(part)}:
        axes |= on(axis + (axis >= new), tracker.unify(node, [(v, axis) for v in node.inputs]))
    return axes


@rule("All", "Any", "Max", "Mean", "Min", "Sum")
def _reduce(tracker: Tracker, node: Node) -> Axes:
    indices = node.inputs[1].constant()
    if indices is None:
        return tracker.freeze_inputs(node)
    reduced = set((indices.ravel() % len(known_shape(node.inputs[0]))).tolist())
    axes = dict(tracker.of(node.inputs[0]))
    # As in a dot product, a channel of zeros adds nothing to a sum. A mean also counts it.
    is_exact = node.type == "Sum" and node.is_activation and node.inputs[0] in tracker.vanishing
    is_inexact = node.type == "Mean" and node.inputs[0].node.is_activation
    for ids in [axes.pop(axis) for axis in sorted(reduced & axes.keys())]:
        if not is_exact:
            tracker.freeze(ids, blame(node, "reduces across them"), is_inexact)
    if node.attr("keep_dims"):
        return axes
    return {axis - sum(each < axis for each in reduced): ids for axis, ids in axes.items()}


@rule(*SEGMENT_OPS)
def _reduce_segments(tracker: Tracker, node: Node) -> Axes:
    segments = node.inputs[1]
    rank = len(known_shape(segments))
    tracker.freeze_axes(node, segments, "uses them as indices")
    axes = tracker.pass_all_but(node, set(range(rank)), "reduces across them")
    return {axis - rank + 1: ids for axis, ids in axes.items()}


@rule("Transpose")
def _transpose(tracker: Tracker, node: Node) -> Axes:
    permutation = fold(node.inputs[1])
    if permutation is None:
        return tracker.freeze_inputs(node)
    order = (permutation % len(permutation)).tolist()
    return {order.index(axis): ids for axis, ids in tracker.of(node.inputs[0]).items()}


@rule("ConcatV2")
def _concat(tracker: Tracker, node: Node) -> Axes:
    *parts, index = node.inputs
    joined = index.constant()
    if joined is None:
        return tracker.freeze_inputs(node)
    joined_axis = int(joined) % len(known_shape(parts[0]))
    axes: Axes = {}
    for axis in {axis for part in parts for axis in tracker.of(part)}:
        if axis != joined_axis:
            axes |= on(axis, tracker.unify(node, [(part, axis) for part in parts]))
            continue
        pieces = []
        for part in parts:
            ids, size = tracker.of(part).get(axis), known_shape(part)[axis]
            if size is None:
                return tracker.freeze_inputs(node)
            if ids is None:
                ids = tracker.new_ids(size)
                tracker.freeze(ids, tracker.why_fixed(node, part))
            pieces.append(ids)
        axes[axis] = np.concatenate(pieces)
    return axes


rule("ExpandDims", "Reshape", "Squeeze")(reshape_rule.reshape)
rule(*PRODUCT_OPS)(product_rule.multiply)
rule("StridedSlice")(slice_rules.strided_slice)
rule("Split", "SplitV")(slice_rules.split)
rule("Slice")(slice_rules.sized_slice)
rule("Unpack")(slice_rules.unstack)
rule("GatherV2")(slice_rules.gather)
