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
from morphtools.pruning import timed
from morphtools.pruning.cut import cut
from morphtools.pruning.result import Result
from morphtools.selection.analysis import Analysis, by_weights
from morphtools.selection.budgets import Limit
from morphtools.selection.selector import Selector
from morphtools.selection.target import Budget, Target
from morphtools.surgery import holds, obstacles, optimizer_state

# With no budget a cut should change nothing. With one, it should not wreck the model.
_NOTICEABLE_SHIFT, _LARGE_SHIFT = 0.01, 0.1
_ATTEMPTS = 4


@gc_pause.paused()
def prune(
    model: Any,
    budget: Budget | None = None,
    cost: str = "flops",
    score: str | None = None,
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
        model: A model of Keras 3 or tf_keras, of any class. It is not changed. If it is
            compiled, so is the result, with the optimizer's state cut to fit.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
            Or several that all hold, as in {"flops": 0.5, "params": 0.4}.
        cost: What the budget counts: "flops", "params", "activations", "bit_ops", "latency",
            "tpu_cycles", or "time" as measured on `runtime`, whose budget can also be as "8ms".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". By default gamma
            where a layer has one, and group_lasso elsewhere. The result's `score` says which.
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
    can_be_cut = obstacles.obstacle(model) is None

    def analyse(graph: Any) -> Analysis:
        return by_weights(graph, score, costs[0], threshold, parsed, structure is not None)

    try:
        graph: Any = dispatch.flatten(model, input_shape)
        graph = holds.pinned(graph, strict=True) if can_be_cut else graph
        analysis = analyse(graph)
    except MorphtoolsError as error:
        if isinstance(model, str) or can_be_cut:
            raise
        reason = obstacles.obstacle(model)
        raise RebuildError(f"{reason} Its structure file cannot be made either. {error}") from error
    for attempts_left in reversed(range(_ATTEMPTS)):
        scores = analysis.scores()
        keep, limits = _select(analysis, scores, target, structure)
        obstacles.check(model, analysis.structure(keep))
        try:
            result, surgery = cut(analysis, keep, limits, dead=scores <= analysis.ranking.threshold)
            break
        except RebuildError:
            if not attempts_left:
                raise
            # Some code takes a small cut, and not this one.
            analysis = analyse(holds.pinned(analysis.graph, keep, strict=True))
    if optimizer_state.is_compiled(model):
        optimizer_state.carry_optimizer(model, surgery)
    _warn_of_shift(result.output_shift, only_dead=budget is None and structure is None)
    return result


def _select(
    analysis: Analysis, scores: np.ndarray, target: Target, structure: Structure | None
) -> tuple[np.ndarray, list[Limit]]:
    if structure is not None:
        return _mask_of(structure, analysis), []
    selector = Selector(analysis, target)
    if target.budget is None:
        return selector.alive(scores), []
    everything = np.ones(len(scores), bool)
    return timed.settle(analysis, selector, lambda limits: selector.fit(scores, everything, limits))


def _warn_of_shift(shift: float, only_dead: bool) -> None:
    if only_dead and shift > _NOTICEABLE_SHIFT:
        message = (
            f"Removing the dead channels moved the outputs by {shift:.2g}, relative to their size. "
            "A dead channel still passes on its beta or its bias, which the next layer could not "
            "take over exactly. Train the result further, or use morphtools.shrink, whose cut "
            "changes nothing."
        )
    elif shift > _LARGE_SHIFT:
        message = (
            f"The cut moved the outputs by {shift:.2g}, relative to their size, so the model has "
            "probably lost much of its accuracy. Pass some examples as data=, to rank and refit "
            "on them, or train with morphtools.shrink."
        )
    else:
        return
    # Past this function, prune and its decorator.
    warnings.warn(message, stacklevel=4)


def _mask_of(structure: Structure, analysis: Analysis) -> np.ndarray:
    if not isinstance(structure, Structure):
        raise MorphtoolsError(
            "structure must say which channels stay: pass a morphtools.Structure, or the path of "
            f"one that was saved. Found {type(structure).__name__}."
        )
    keep = structure.to_mask(analysis.network.nameable, analysis.channels)
    for value, axes in analysis.channels.values.items():
        if not all(keep[axis.ids].any() for axis in axes.values()):
            raise MorphtoolsError(
                f"The structure leaves {value.node.layer!r} with no channel, which would cut the "
                "model in two. Prune without it: every layer then keeps min_width channels."
            )
    return keep
