"""How much of a cost goes to making or reading some channels."""

import collections
from collections.abc import Container, Iterable

import numpy as np

from morphtools.channels.channel_map import Axis, ChannelMap, size_at
from morphtools.costs.cost import Cost


class Shares:
    """Divides a cost as it is at some counts.

    Attributes:
        whole: What each op costs.
    """

    def __init__(self, cost: Cost, channels: ChannelMap, counts: np.ndarray) -> None:
        self._cost, self._counts, self.whole = cost, counts, cost.each(counts)
        self._ops: dict[Axis, list[int]] = collections.defaultdict(list)
        for index, node in enumerate(cost.nodes):
            for value in (*node.inputs, *node.outputs):
                for axis in channels.values.get(value, {}).values():
                    self._ops[axis].append(index)

    def spent_on(self, groups: Iterable[int], layers: Container[str] = ()) -> np.ndarray:
        """Returns what each op spends on these groups, which is all for the ops of `layers`."""
        gone, counts = set(groups), self._counts.copy()
        counts[list(gone)] = 0
        left = np.minimum(self.whole, self._cost.each(counts))
        # A cost may take a frozen width for a constant, so the ops' own axes are asked too.
        for axis, ops in self._ops.items():
            if not gone.isdisjoint(axis.groups):
                kept = size_at(axis, counts) / (size_at(axis, self._counts) or 1)
                left[ops] = np.minimum(left[ops], kept * self.whole[ops])
        left[[node.layer in layers for node in self._cost.nodes]] = 0
        return self.whole - left
