"""Makes one cut, and measures what it did."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import gc_pause
from morphtools.errors import cause_of
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat import libraries, replay
from morphtools.keras_compat.protocols import Model
from morphtools.pruning import timed
from morphtools.pruning.made_up_inputs import noise
from morphtools.pruning.result import Result, Spending
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.ranking import Ranking
from morphtools.surgery import bias_correction, proof
from morphtools.surgery.gate_edits import Ungating
from morphtools.surgery.surgery import Surgery

_COMPARED_EXAMPLES = 3


@gc_pause.paused()
def cut(
    analysis: Analysis[KerasGraph, Ranking],
    keep: np.ndarray,
    limits: Sequence[Limit],
    dead: np.ndarray | None = None,
    inputs: Any = None,
    compares: bool = True,
) -> tuple[Result, Surgery]:
    """Removes the channels outside `keep`, and if it `compares` does so on `inputs` or noise.

    What the channels of the mask `dead` passed on is folded into the layers that read them.
    """
    graph, channels = analysis.graph, analysis.channels
    ungating = Ungating(graph, channels, keep)
    surgery = Surgery(graph, channels, keep, ungating.edits)
    if graph.code:  # The user's code is proved before anything runs it.
        surgery.proven  # noqa: B018
    if dead is not None:
        # If the model does not run, the comparison of the outputs says so.
        with contextlib.suppress(tf.errors.OpError):
            bias_correction.fold(analysis.network, ~keep & dead, noise(graph), surgery)
    ungating.fold(surgery)
    inputs = noise(graph, _COMPARED_EXAMPLES, seed=1) if inputs is None else inputs
    before = _outputs(graph.model, inputs) if compares else []
    run = proof.RunShapes()
    try:
        after = before and _outputs(surgery.model, inputs, run)
    finally:  # A run that fails is traced too, which names the cause.
        surgery.prove(run)

    counts = channels.counts(keep)
    timing = timed.timing_of(analysis, keep, limits, surgery.model)
    result = Result(
        model=surgery.model,
        structure=analysis.structure(keep),
        cost_before=analysis.full_cost,
        cost_after=analysis.cost(counts),
        budget=limits[0].budget if limits else None,
        frozen=analysis.frozen,
        output_shift=_shift(before, after),
        costs={each.name: Spending(each.full, each.cost(counts), each.budget) for each in limits},
        score=analysis.ranking.name,
        timing=timing,
    )
    return result, surgery


def _outputs(model: Model, inputs: Any, visit: replay.Visitor = replay.invoke) -> list[np.ndarray]:
    internals = libraries.of(model)
    try:
        with internals.stateless():
            tensors = keras.tree.flatten(replay.run(model, inputs, visit))
    except tf.errors.OpError as error:
        warnings.warn(
            f"Model {model.name!r} does not run on this device with made-up inputs, so how far the "
            f"cut moved its outputs is unknown: {cause_of(error)}",
            stacklevel=7,
        )
        return []
    finally:
        internals.forget_losses(model)
    return [np.asarray(each, np.float64) for each in tensors if _is_comparable(each)]


def _is_comparable(output: Any) -> bool:
    return isinstance(output, tf.Tensor) and output.dtype != tf.string


def _shift(before: list[np.ndarray], after: list[np.ndarray]) -> float:
    shifts = [
        np.abs(new - old).max(initial=0) / (np.abs(old).max(initial=0) or 1.0)
        for old, new in zip(before, after, strict=False)
        if old.shape == new.shape  # As in a detector, a shape may depend on the values.
    ]
    return float(np.max(shifts)) if shifts else math.nan
