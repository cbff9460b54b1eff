"""Finds the axes along which a value has no width of its own, such as a mask of ones."""

from morphtools.channels import rules
from morphtools.channels.tracker import Tracker
from morphtools.graph.flat import Node

# Ops that make a tensor of any shape they are given.
_SOURCES = frozenset(
    {"Fill", "RandomStandardNormal", "RandomUniform"}
    | {"StatelessRandomNormalV2", "StatelessRandomUniformV2"}
)
_SPREADING = ("BroadcastTo", "Tile")
# tf_keras makes the first state of a ConvLSTM by a convolution with a kernel of zeros.
_OF_A_BLANK_KERNEL = ("BatchToSpaceND", "Conv2D", "Conv3D", "ExpandDims", "Squeeze", "Transpose")


def elastic_axes(tracker: Tracker, node: Node) -> set[int]:
    """Returns the axes of a node's output that would follow any width."""
    rank = len(node.outputs[0].shape or ())
    if node.type in _SOURCES or (node.is_adjustable and _is_uniform(node)):
        return set(range(rank))
    if node.is_adjustable and node.type in _OF_A_BLANK_KERNEL:
        source = node.inputs[node.type.startswith("Conv")]
        is_blank = source.shape and len(tracker.elastic.get(source, ())) == len(source.shape)
        return set(range(rank)) if is_blank else set()
    if node.is_adjustable and node.type in _SPREADING:
        inputs = node.inputs[:1]
    elif rules.RULES.get(node.type) is rules.elementwise and any(
        value in tracker.elastic for value in node.inputs
    ):
        inputs = node.inputs
    else:
        return set()
    axes = set(range(rank))
    for value in inputs:
        if value.shape is None:
            return set()
        offset, free = rank - len(value.shape), tracker.elastic.get(value, ())
        axes -= {offset + a for a, size in enumerate(value.shape) if size != 1 and a not in free}
    return axes


def _is_uniform(node: Node) -> bool:
    values = node.outputs[0].constant() if node.type == "Const" and node.outputs[0].shape else None
    return values is not None and values.size > 0 and bool((values == values.flat[0]).all())
