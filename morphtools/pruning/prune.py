"""Removes channels from a model without training it."""

import os
import warnings
from typing import Any

import numpy as np

from morphtools._util import gc_pause
from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, RebuildError
from morphtools.frontend import dispatch
from morphtools.options import parse_options
from morphtools.pruning.cut import cut
from morphtools.pruning.result import Result
from morphtools.selection.analysis import Analysis, by_weights
from morphtools.selection.selector import Selector
from morphtools.selection.target import Budget, Target
from morphtools.surgery import obstacles, optimizer_state

_NOTICEABLE_SHIFT = 0.01


@gc_pause.paused()
def prune(
    model: Any,
    budget: Budget | None = None,
    cost: str = "flops",
    score: str = "gamma",
    round_to: int = 1,
    *,
    min_width: int = 1,
    structure: Structure | str | os.PathLike[str] | None = None,
    threshold: float | None = None,
    input_shape: Any = None,
    **options: Any,
) -> Result:
    """Returns a physically smaller copy of a model, with its weights.

    Without a budget it removes the dead channels. With one it removes the least useful channels
    until the cost fits, and the result usually needs more training: `shrink` does both.
    Gates are folded away.

    Args:
        model: A functional or Sequential model of Keras 3 or tf_keras. It is not changed. If it is
            compiled, so is the result, with the optimizer's state cut to fit.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
            Or several that all hold, as in {"flops": 0.5, "params": 0.4}.
        cost: What the budget counts: "flops", "params", "activations", "bit_ops", "latency" or
            "tpu_cycles".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate".
        round_to: Layers that shrink keep a multiple of this many channels.
        min_width: Layers that shrink keep at least this many channels.
        structure: The channels to keep, or a file of them, in place of a budget.
        threshold: A channel is dead when its score is not above this.
        input_shape: The shape of one example, where the model leaves a size open.
        **options: As for `Regularizer`.

    Raises:
        BudgetError: The budget is below the lowest cost possible.
        RebuildError: The model cannot be rebuilt. The error holds the `structure` that was chosen.
        MorphtoolsError: The model has no channel that could be pruned. The message says why.
    """
    if structure is not None and (budget is not None or round_to != 1 or min_width != 1):
        raise MorphtoolsError(
            "A structure settles every width, so budget, round_to and min_width cannot go with it."
        )
    if isinstance(structure, str | os.PathLike):
        structure = Structure.load(structure)
    target = Target(budget, cost, round_to, min_width)
    costs = target.costs
    parsed = parse_options(options, score, *costs)
    try:
        graph: Any = dispatch.flatten(model, input_shape)
        analysis = by_weights(graph, score, costs[0], threshold, parsed, structure is not None)
    except MorphtoolsError as error:
        if isinstance(model, str) or (reason := obstacles.obstacle(model)) is None:
            raise
        raise RebuildError(f"{reason} Its structure file cannot be made either. {error}") from error
    scores, limits = analysis.scores(), []
    if structure is not None:
        keep = _mask_of(structure, analysis)
    elif budget is None:
        keep = Selector(analysis, target).alive(scores)
    else:
        selector = Selector(analysis, target)
        limits = selector.limits()
        keep = selector.fit(scores, np.ones(len(scores), bool), limits)
    obstacles.check(model, analysis.structure(keep))
    result, surgery = cut(analysis, keep, limits, dead=scores <= analysis.ranking.threshold)
    if optimizer_state.is_compiled(model):
        optimizer_state.carry_optimizer(model, surgery)
    if budget is None and structure is None and result.output_shift > _NOTICEABLE_SHIFT:
        warnings.warn(
            f"Removing the dead channels moved the outputs by {result.output_shift:.2g}, relative "
            "to their size. A dead channel still passes on its beta or its bias, which the next "
            "layer could not take over exactly. Train the result further, or use "
            "morphtools.shrink, whose cut changes nothing.",
            stacklevel=2,
        )
    return result


def _mask_of(structure: Structure, analysis: Analysis) -> np.ndarray:
    if not isinstance(structure, Structure):
        raise MorphtoolsError(
            "structure must say which channels stay: pass a morphtools.Structure, or the path of "
            f"one that was saved. Found {type(structure).__name__}."
        )
    keep = structure.to_mask(analysis.layers, analysis.channels)
    for value, axes in analysis.channels.values.items():
        if not all(keep[axis.ids].any() for axis in axes.values()):
            raise MorphtoolsError(
                f"The structure leaves {value.node.layer!r} with no channel, which would cut the "
                "model in two. Prune without it: every layer then keeps min_width channels."
            )
    return keep
