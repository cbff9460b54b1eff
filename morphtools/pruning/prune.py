"""Removes channels from a model without training it."""

import warnings
from typing import Any

import keras
import numpy as np

from morphtools.graph import keras_adapter
from morphtools.options import parse_options
from morphtools.pruning import compiling
from morphtools.pruning.cutting import cut
from morphtools.pruning.result import Result
from morphtools.pruning.selection import Selector
from morphtools.regularizers.analysis import Analysis

_NOTICEABLE_SHIFT = 0.01


def prune(
    model: keras.Model,
    budget: float | None = None,
    cost: str = "flops",
    score: str = "gamma",
    round_to: int = 1,
    *,
    threshold: float | None = None,
    input_shape: Any = None,
    **options: Any,
) -> Result:
    """Returns a physically smaller copy of a model, with its weights.

    Without a budget it removes the dead channels. With one it removes the least useful channels
    until the cost fits, and the result usually needs more training: `shrink` does both.
    Gates are folded away.

    Args:
        model: A functional or Sequential Keras 3 model. It is not changed. If it is compiled, the
            result is compiled in the same way, with a new optimizer.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
        cost: What the budget counts: "flops", "params", "activations" or "latency".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate".
        round_to: Layers that shrink keep a multiple of this many channels.
        threshold: A channel is dead when its score is not above this.
        input_shape: The shape of one example, where the model leaves a size open.
        **options: As for `Regularizer`.

    Raises:
        BudgetError: The budget is below the lowest cost possible.
        MorphtoolsError: The model has no channel that could be pruned. The message says why.
    """
    parsed = parse_options(options, score, cost)
    analysis = Analysis(keras_adapter.trace(model, input_shape), score, cost, threshold, parsed)
    selector = Selector(analysis, round_to)
    scores = analysis.scores()
    if budget is None:
        keep = selector.alive(scores)
    else:
        budget = selector.absolute(budget)
        keep = selector.fit(scores, np.ones(len(scores), bool), budget)
    result, surgery = cut(analysis, keep, budget)
    if model.compiled:
        compiling.compile_afresh(result.model, model, surgery.twins)
    if budget is None and not result.output_shift <= _NOTICEABLE_SHIFT:
        warnings.warn(
            f"Removing the dead channels moved the outputs by {result.output_shift:.2g}, relative "
            "to their size. A dead channel still passes on its beta or its bias. Train the "
            "result further, or use morphtools.shrink, whose cut changes nothing.",
            stacklevel=2,
        )
    return result
