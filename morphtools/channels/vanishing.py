"""Finds the values that are zero on each channel whose weights are all zero.

A sum across the channels of such a value is the same without those channels.
"""

import numpy as np

from morphtools.channels import loop_rules, rules
from morphtools.channels.tracker import Tracker
from morphtools.graph.flat import FUSED_NORM_OPS, PRODUCT_OPS, Node, Value

_ALWAYS = frozenset((*PRODUCT_OPS, *FUSED_NORM_OPS, *loop_rules.LIST_OPS))
_FIRST = "Abs Cast Elu Erf LeakyRelu Neg Relu Relu6 Selu Softsign Sqrt Square StopGradient Tanh"
_FIRST += " AvgPool AvgPool3D MaxPool MaxPool3D Max Mean Min Sum DivNoNan Pow RealDiv BroadcastTo"
_FIRST += " EnsureShape ExpandDims GatherV2 Pad Reshape Slice SplitV Squeeze StridedSlice Tile"
_FIRST += " Transpose Unpack"
_ALL = "Add AddN AddV2 BiasAdd ConcatV2 Maximum Merge Minimum Pack SelectV2 SquaredDifference Sub"
# These are zero where their first input is, where any is, and where all are.
_WITH_THE_FIRST = frozenset((*_FIRST.split(), *rules.SEGMENT_OPS))
_WITH_ANY = ("Mul", "MulNoNan", "Split")
_WITH_ALL = frozenset(_ALL.split())


def vanishes(tracker: Tracker, node: Node) -> bool:
    """Returns whether a node's outputs are such values."""
    if node.weight or node.table or node.loop or node.type in _ALWAYS:
        return True

    def axes(value: Value) -> int:
        return sum(len(ids) > 1 for ids in tracker.of(value).values())

    def is_silent(value: Value) -> bool:
        if value.node.type == "Const":
            return not np.any(value.constant())
        # One that is broadcast along a channel axis does not know which of those are zero.
        return value in tracker.vanishing and axes(value) >= axes(node.outputs[0])

    if node.type in _WITH_ALL:
        return all(is_silent(each) for each in node.inputs if each.tensor.dtype.is_floating)
    if node.type in _WITH_ANY:
        return any(is_silent(each) for each in node.inputs if each.tensor.dtype.is_floating)
    return node.type in _WITH_THE_FIRST and is_silent(node.inputs[0])
