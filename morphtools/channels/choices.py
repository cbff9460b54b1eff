"""Settles which axis shrinks, where an op can let only one of several do so.

A kernel of shape (4, 16, 64) may hold heads, which go whole, or experts, which get narrower. Only
the ops after it tell. So the likeliest axis is tried first, and the next where those ops hold it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from morphtools.channels import groups
from morphtools.channels.tracker import Freeze, Tracker
from morphtools.graph.flat import Node

_FREE, _INEXACT, _FROZEN = range(3)
_MOST_PICKS = 3
# Runs the rules with some picks and a default one, as `Tracker` takes them.
Run = Callable[[Mapping[Node, int], int], Tracker]


def settle(run: Run, pins: Callable[[Tracker], Sequence[Freeze]]) -> Tracker:
    """Returns the run in which each op has its first pick, unless a later one is freer."""
    first = run({}, 0)
    if not first.is_rebuildable or not first.chosen:
        return first
    states = _states(first, first.freezes)
    picks = {node: 0 for node, state in states.items() if state == _FREE}
    for pick in range(1, _MOST_PICKS):
        if not states.keys() - picks.keys():
            break
        trial = run(picks, pick)
        for node, state in _states(trial, [*pins(trial), *trial.freezes]).items():
            if state < states.get(node, _FROZEN):
                picks.setdefault(node, pick)
    return run(picks, 0) if any(picks.values()) else first


def _states(tracker: Tracker, freezes: Sequence[Freeze]) -> dict[Node, int]:
    """Returns for each op with a choice how free the freest of its chosen channels is."""
    families = groups.components([*tracker.ties, *tracker.balances], np.arange(tracker.count))
    states = np.full(tracker.count, _FREE)
    for freeze in sorted(freezes, key=lambda each: not each.is_inexact):
        states[families[freeze.ids]] = _INEXACT if freeze.is_inexact else _FROZEN
    return {node: int(states[families[ids]].min()) for node, ids in tracker.chosen.items()}
