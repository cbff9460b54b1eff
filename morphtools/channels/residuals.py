"""Keeps a residual stream under a norm whole, where a hidden width under one is only inexact.

All blocks share a stream, so the errors of its norms would add up from one to the next.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from morphtools.channels import layouts
from morphtools.channels.tracker import Freeze, Tracker
from morphtools.graph.flat import PRODUCT_OPS, Node, Value

_SUMS = ("Add", "AddN", "AddV2", "Sub")


def frozen_in_streams(tracker: Tracker, nodes: Sequence[Node], labels: np.ndarray) -> list[Freeze]:
    """Returns the tracker's freezes, of which none on a stream is inexact any more.

    Args:
        labels: The channel of each id.
    """
    # Channels go by the first norm that they are under. A set of those is a mask of bits.
    norm_of = np.full(len(labels), -1)
    inexact = [each for each in tracker.freezes if each.is_inexact]
    for index, freeze in reversed(list(enumerate(inexact))):
        norm_of[labels[freeze.ids]] = index
    streams = _streams(tracker, nodes, norm_of[labels]) if inexact else 0
    is_stream = np.array([streams >> index & 1 for index in range(len(inexact))], bool)
    found = []
    for freeze in tracker.freezes:
        if freeze.is_inexact and (held := is_stream[norm_of[labels[freeze.ids]]]).any():
            reason = f"{freeze.reason} in a residual stream"
            found.append(Freeze(freeze.ids[held], reason, freeze.node))
        found.append(freeze)
    return found


def _streams(tracker: Tracker, nodes: Sequence[Node], norm_of: np.ndarray) -> int:
    """Finds the sums of some channels and of what a product has made from the same ones."""

    def norms(value: Value, axis: int | None = None) -> int:
        ids = [ids for at, ids in tracker.of(value).items() if axis in (None, at)]
        found = {index for each in ids for index in np.unique(norm_of[each]).tolist()}
        return sum(1 << index for index in found - {-1})

    streams, read = 0, dict[Node, int]()
    for node in (each for each in nodes if each.is_activation):
        operands = [each for each in node.inputs if each.node.is_activation]
        upstream = [read.get(each.node, 0) for each in operands]
        read[node] = functools.reduce(operator.or_, upstream, 0)
        if node.type in _SUMS and len(operands) > 1:
            in_some = read[node] & ~functools.reduce(operator.and_, upstream)
            streams |= in_some and functools.reduce(operator.and_, map(norms, operands), in_some)
        elif node.type in PRODUCT_OPS and all(each.shape for each in node.inputs):
            at = layouts.layout_of(node, tracker.pick(node) > 0)
            if at is not None and (at.kernel.shape or ())[at.kernel_in] != 1:
                read[node] |= 0 if at.is_depthwise else norms(at.data, at.data_axis)
    return streams
