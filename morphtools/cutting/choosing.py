"""Chooses the channels that stay."""

import functools

import numpy as np

from morphtools.channels.structure import Structure
from morphtools.cutting import timed, uniform
from morphtools.cutting.cut import Choice
from morphtools.errors import MorphtoolsError
from morphtools.selection.analysis import Analysis
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target


def choose(
    analysis: Analysis, target: Target, structure: Structure | None, even: uniform.Uniform | None
) -> Choice:
    """Follows a structure if there is one, or else a budget, or else keeps what is alive."""
    if structure is not None:
        return Choice(analysis, _mask_of(structure, analysis))
    selector = Selector(analysis, target)
    if target.budget is None:
        return Choice(analysis, selector.alive(analysis.scores()))
    if even is not None:
        chosen = timed.settle(analysis, selector, functools.partial(even.choose, selector))
        return Choice(analysis, *chosen)
    every = np.ones(analysis.channels.count, bool)
    # The scores are asked for only once the budget is known to be within reach.
    chosen = timed.settle(analysis, selector, lambda at: selector.fit(analysis.scores(), every, at))
    return Choice(analysis, *chosen)


def _mask_of(structure: Structure, analysis: Analysis) -> np.ndarray:
    keep = structure.to_mask(analysis.network.nameable, analysis.channels)
    for value, axes in analysis.channels.values.items():
        if not all(keep[axis.ids].any() for axis in axes.values()):
            raise MorphtoolsError(
                f"The structure leaves {value.node.layer!r} with no channel, which would cut the "
                "model in two. Prune without it: every layer then keeps min_width channels."
            )
    return keep
