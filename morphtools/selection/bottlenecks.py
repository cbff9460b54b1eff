"""Keeps a deep cut from squeezing the thin layers that all of a model's signal passes through.

A ranking judges one channel at a time, so it does not see that such a layer caps all that follows.
"""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from morphtools.graph.flat import FlatGraph, Node, Value
from morphtools.selection.allowed_widths import Widths
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit

# A bottleneck keeps this share of what an even cut would leave it, but needs no more than so many.
_SHARE, _ENOUGH = 0.85, 16
_EVEN_CUTS = np.linspace(1, 0, 1001)


def families_of(analysis: Analysis) -> list[int]:
    """Returns the families that can shrink, and alone make up a tensor that no path goes around."""
    channels = analysis.channels
    groups = {
        group
        for value in _without_bypass(analysis.graph)
        for axis in channels.values.get(value, {}).values()
        if len(axis.groups) == 1
        for group in axis.groups
    }
    return sorted({int(channels.families[each]) for each in groups.intersection(analysis.prunable)})


def floors(analysis: Analysis, widths: Widths, limits: Sequence[Limit]) -> np.ndarray:
    """Returns the fewest channels for each group. They meet the limits, if any counts do."""
    sizes, families = analysis.channels.sizes, families_of(analysis)

    def allowed(counts: np.ndarray) -> np.ndarray:
        return widths.round_up(np.rint(counts).astype(sizes.dtype), sizes)

    def fit(counts: np.ndarray) -> bool:
        return all(limit.room(counts) >= 0 for limit in limits)

    first = bisect.bisect_left(_EVEN_CUTS[:-1], True, key=lambda left: fit(allowed(left * sizes)))
    wanted = np.zeros(len(sizes))
    wanted[families] = np.minimum(_SHARE * _EVEN_CUTS[first] * sizes[families], _ENOUGH)
    raised = allowed(wanted)
    # A measured time need not rise with the widths.
    return raised if fit(raised) else widths.floors


def _without_bypass(graph: FlatGraph) -> Iterator[Value]:
    """Yields each tensor that, once made, is the only learned one still to be read."""
    nodes = [node for node in graph.nodes if node.is_activation]
    last_reader: dict[Value, Node | None] = {v: node for node in nodes for v in node.inputs}
    last_reader |= dict.fromkeys(graph.ends[1])
    # Inputs and masks may go around a layer, and carry nothing that the model has learned.
    learned: set[Node] = set()
    live: set[Value] = set()
    for node in graph.nodes:
        if node.weight or node.table or any(each.node in learned for each in node.inputs):
            learned.add(node)
        if node.is_activation and node in learned:
            live = {each for each in live if last_reader[each] is not node}
            live.update(each for each in node.outputs if each in last_reader)
            if len(live) == 1:
                yield from live
