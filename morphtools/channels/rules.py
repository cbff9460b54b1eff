"""The rule table: how each type of op passes channel ids on, and which it ties or freezes.

A rule takes the tracker and a node whose inputs and first output have known ranks, and returns
the axes of that output. It must account for every tracked axis of every input: pass it on, tie it
or freeze it. An op with no rule freezes all of them.
"""

import itertools
from collections.abc import Callable

import numpy as np

from morphtools.channels import layouts, reshaping
from morphtools.channels.tracker import Axes, Tracker, blame
from morphtools.graph.flat import FUSED_NORM_OPS, KERNEL_OPS, Node, Shape, Value

Rule = Callable[[Tracker, Node], Axes]
RULES: dict[str, Rule] = {}

# Ops that make a tensor of any shape they are given.
ELASTIC_SOURCES = frozenset({"Fill", "RandomStandardNormal", "RandomUniform"}) | frozenset(
    {"StatelessRandomNormalV2", "StatelessRandomUniformV2"}
)

_UNARY = "Abs Cast Elu Erf Erfc Exp LeakyRelu Neg Relu Relu6 Rsqrt Selu Sigmoid Softplus Softsign"
_UNARY += " Sqrt Square StopGradient Tanh"
_BROADCASTING = "Add AddN AddV2 Greater GreaterEqual Maximum Minimum Mul Pow RealDiv SelectV2"
_BROADCASTING += " SquaredDifference Sub"
ELEMENTWISE = (*_UNARY.split(), *_BROADCASTING.split())


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Enrols a function as the rule for these op types."""

    def enrol(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return enrol


def _shape(value: Value) -> Shape:
    assert value.shape is not None
    return value.shape


def _on(axis: int, ids: np.ndarray | None) -> Axes:
    return {} if ids is None else {axis: ids}


def _all_but(tracker: Tracker, node: Node, changed: set[int], action: str) -> Axes:
    """Passes the first input's axes on in place, but freezes those that the op changes."""
    passed = {a: ids for a, ids in tracker.of(node.inputs[0]).items() if a not in changed}
    tracker.freeze_axes(node, node.inputs[0], action, spare=passed)
    return passed


def _freeze_inputs(tracker: Tracker, node: Node) -> Axes:
    for value in node.inputs:
        tracker.freeze_axes(node, value, "takes arguments that are known only at run time")
    return {}


@rule(*ELEMENTWISE, "Merge", "Gate")
def elementwise(tracker: Tracker, node: Node) -> Axes:
    """The rule for ops that treat each position by itself, with broadcasting."""
    if len(node.inputs) == 1:
        return tracker.of(node.inputs[0])
    shape = _shape(node.outputs[0])
    # Broadcasting lines axes up from the right, so they are counted from there.
    tracked = {a - len(_shape(value)) for value in node.inputs for a in tracker.of(value)}
    axes: Axes = {}
    for axis in tracked:
        places = [
            (value, len(_shape(value)) + axis)
            for value in node.inputs
            if len(_shape(value)) >= -axis and (_shape(value)[axis] != 1 or shape[axis] == 1)
        ]
        axes |= _on(len(shape) + axis, tracker.unify(node, places))
    return axes


@rule("Shape")
def _reads_no_values(tracker: Tracker, node: Node) -> Axes:
    return {}


@rule(*FUSED_NORM_OPS)
def _batch_norm(tracker: Tracker, node: Node) -> Axes:
    data, *parameters = node.inputs
    axis = layouts.channel_axis(node, len(_shape(data)))
    tracker.freeze_axes(node, data, "normalizes across them", spare=[axis])
    # A parameter that the layer lacks is a constant, which a narrower layer would make narrower.
    places = [(each, 0) for each in parameters if tracker.of(each)]
    return _on(axis, tracker.unify(node, [(data, axis), *places]))


@rule("BiasAdd")
def _bias_add(tracker: Tracker, node: Node) -> Axes:
    data, bias = node.inputs
    axis = layouts.channel_axis(node, len(_shape(data)))
    return tracker.of(data) | _on(axis, tracker.unify(node, [(data, axis), (bias, 0)]))


@rule(*KERNEL_OPS)
def _multiply_by_kernel(tracker: Tracker, node: Node) -> Axes:
    at = layouts.layout_of(node)
    action = "does not treat them as channels"
    tracker.freeze_axes(node, at.data, action, spare=[at.data_axis])
    tracker.freeze_axes(node, at.kernel, action, spare=[at.kernel_in, at.kernel_out])
    outputs = tracker.of(at.kernel).get(at.kernel_out)
    width, kernel_width = _shape(at.data)[at.data_axis], _shape(at.kernel)[at.kernel_in]
    if width and kernel_width and width != kernel_width:
        _tie_groups(tracker, node, at, width // kernel_width)
        return _on(at.output_axis, outputs)

    inputs = tracker.unify(node, [(at.data, at.data_axis), (at.kernel, at.kernel_in)])
    if not at.is_depthwise:
        return _on(at.output_axis, outputs)
    tracker.freeze_axes(node, at.kernel, "has a fixed depth multiplier", spare=[at.kernel_in])
    multiplier = _shape(at.kernel)[at.kernel_out] or 1
    return _on(at.output_axis, None if inputs is None else np.repeat(inputs, multiplier))


def _tie_groups(tracker: Tracker, node: Node, at: layouts.Layout, groups: int) -> None:
    """Keeps the groups of a grouped convolution equally wide."""
    inputs, kernel = tracker.of(at.data).get(at.data_axis), tracker.of(at.kernel)
    if at.kernel_in not in kernel or at.kernel_out not in kernel:
        tracker.freeze_axes(node, at.data, "has a kernel of fixed size")
        tracker.freeze_axes(node, at.kernel, "has a kernel of fixed size")
        return
    rows, outputs = kernel[at.kernel_in], kernel[at.kernel_out]
    if inputs is None:
        inputs = tracker.new_ids(groups * len(rows))
        tracker.freeze(inputs, tracker.why_fixed(node, at.data))
    if len(rows) == 1:
        # A depthwise convolution in effect: whole groups can go.
        tracker.freeze(rows, blame(node, "has one input channel in each group"))
        tracker.tie(outputs, np.repeat(inputs, len(outputs) // groups))
    else:
        # Every group loses the same positions, so that the kernel stays one block.
        tracker.tie(inputs, np.tile(rows, groups))
        tracker.tie(outputs, np.tile(outputs[: len(outputs) // groups], groups))


@rule("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
def _pool(tracker: Tracker, node: Node) -> Axes:
    windows = zip(node.attr("ksize"), node.attr("strides"), strict=True)
    pooled = {axis for axis, window in enumerate(windows) if window != (1, 1)}
    return _all_but(tracker, node, pooled, "pools across them")


@rule("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(tracker: Tracker, node: Node) -> Axes:
    return _all_but(tracker, node, {1, 2}, "resizes along them")


@rule("BatchToSpaceND", "SpaceToBatchND")
def _move_pixels_to_or_from_batch(tracker: Tracker, node: Node) -> Axes:
    blocked = _shape(node.inputs[1])[0]
    if blocked is None:
        return _freeze_inputs(tracker, node)
    return _all_but(tracker, node, set(range(blocked + 1)), "rearranges them")


@rule("Softmax")
def _softmax(tracker: Tracker, node: Node) -> Axes:
    _all_but(tracker, node, {len(_shape(node.inputs[0])) - 1}, "normalizes across them")
    return tracker.of(node.inputs[0])


@rule("Pad", "MirrorPad")
def _pad(tracker: Tracker, node: Node) -> Axes:
    paddings = node.inputs[1].constant()
    if paddings is None:
        return _freeze_inputs(tracker, node)
    return _all_but(tracker, node, set(np.flatnonzero(paddings.any(axis=1))), "pads them")


@rule("Tile")
def _tile(tracker: Tracker, node: Node) -> Axes:
    sizes = zip(_shape(node.inputs[0]), _shape(node.outputs[0]), strict=True)
    tiled = {axis for axis, (before, after) in enumerate(sizes) if before != after}
    return _all_but(tracker, node, tiled, "repeats them")


@rule("StridedSlice")
def _strided_slice(tracker: Tracker, node: Node) -> Axes:
    before, after = _shape(node.inputs[0]), _shape(node.outputs[0])
    strides = node.inputs[3].constant()
    if strides is None:
        return _freeze_inputs(tracker, node)
    masks = [node.attr(f"{kind}_mask") for kind in ("ellipsis", "new_axis", "shrink_axis")]
    entries = [([bool(mask >> i & 1) for mask in masks], step) for i, step in enumerate(strides)]
    indexed = sum(not is_ellipsis and not is_new for (is_ellipsis, is_new, _), _ in entries)
    # For each output axis, the input axis that it runs forwards along, if any.
    origins: list[int | None] = []
    remaining = iter(range(len(before)))
    for (is_ellipsis, is_new, is_dropped), step in entries:
        if is_ellipsis:
            origins += itertools.islice(remaining, len(before) - indexed)
        elif is_new:
            origins.append(None)
        else:
            axis = next(remaining)
            origins += [] if is_dropped else [axis if step > 0 else None]
    origins += remaining
    # An axis that comes out as long as it went in is taken whole, however short it becomes.
    whole = {a: b for b, a in enumerate(origins) if a is not None and before[a] == after[b]}
    passed = _all_but(tracker, node, set(range(len(before))) - set(whole), "slices them")
    return {whole[axis]: ids for axis, ids in passed.items()}


@rule("Max", "Mean", "Sum")
def _reduce(tracker: Tracker, node: Node) -> Axes:
    indices = node.inputs[1].constant()
    if indices is None:
        return _freeze_inputs(tracker, node)
    reduced = set((indices.ravel() % len(_shape(node.inputs[0]))).tolist())
    axes = _all_but(tracker, node, reduced, "reduces across them")
    if node.attr("keep_dims"):
        return axes
    return {axis - sum(each < axis for each in reduced): ids for axis, ids in axes.items()}


@rule("Transpose")
def _transpose(tracker: Tracker, node: Node) -> Axes:
    permutation = node.inputs[1].constant()
    if permutation is None:
        return _freeze_inputs(tracker, node)
    order = (permutation % len(permutation)).tolist()
    return {order.index(axis): ids for axis, ids in tracker.of(node.inputs[0]).items()}


@rule("ConcatV2")
def _concat(tracker: Tracker, node: Node) -> Axes:
    *parts, index = node.inputs
    joined = index.constant()
    if joined is None:
        return _freeze_inputs(tracker, node)
    joined_axis = int(joined) % len(_shape(parts[0]))
    axes: Axes = {}
    for axis in {axis for part in parts for axis in tracker.of(part)}:
        if axis != joined_axis:
            axes |= _on(axis, tracker.unify(node, [(part, axis) for part in parts]))
            continue
        pieces = []
        for part in parts:
            ids, size = tracker.of(part).get(axis), _shape(part)[axis]
            if size is None:
                return _freeze_inputs(tracker, node)
            if ids is None:
                ids = tracker.new_ids(size)
                tracker.freeze(ids, tracker.why_fixed(node, part))
            pieces.append(ids)
        axes[axis] = np.concatenate(pieces)
    return axes


rule("ExpandDims", "Reshape", "Squeeze")(reshaping.reshape)
