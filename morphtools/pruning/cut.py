"""Makes one cut, and measures what it did."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import cause_of
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat import libraries, replay
from morphtools.keras_compat.protocols import Model
from morphtools.pruning.result import Result, Spending
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.ranking import Ranking
from morphtools.surgery.bias_correction import Constants
from morphtools.surgery.gate_edits import Ungating
from morphtools.surgery.surgery import Surgery


def cut(
    analysis: Analysis[KerasGraph, Ranking],
    keep: np.ndarray,
    limits: Sequence[Limit],
    dead: np.ndarray | None = None,
    inputs: Any = None,
) -> tuple[Result, Surgery]:
    """Removes the channels outside `keep`, and compares outputs on `inputs`, or on noise.

    What the channels of the mask `dead` passed on is folded into the layers that read them.
    """
    graph, channels = analysis.graph, analysis.channels
    ungating = Ungating(graph, channels, keep)
    surgery = Surgery(graph, channels, keep, ungating.replacements, dropped=ungating.replacements)
    constants = Constants(graph, channels, ~keep & (False if dead is None else dead))
    inputs = noise(graph) if inputs is None else inputs
    before = _outputs(graph.model, inputs, visit=constants.visit)
    constants.fold(surgery)
    ungating.fold(surgery)

    counts = channels.counts(keep)
    result = Result(
        model=surgery.model,
        structure=analysis.structure(keep),
        cost_before=analysis.full_cost,
        cost_after=analysis.cost(counts),
        budget=limits[0].budget if limits else None,
        frozen=analysis.frozen,
        output_shift=_shift(before, before and _outputs(surgery.model, inputs)),
        costs={each.name: Spending(each.full, each.cost(counts), each.budget) for each in limits},
    )
    return result, surgery


def noise(graph: KerasGraph) -> Any:
    """Returns one made-up example for each input of a model."""
    rng = np.random.default_rng(0)
    batch_size = graph.model.inputs[0].shape[0] or 1

    def draw(spec: tf.TensorSpec) -> tf.Tensor:
        shape = (batch_size, *spec.shape[1:])
        if spec.dtype.is_floating:
            return tf.cast(rng.uniform(size=shape), spec.dtype)
        if spec.dtype == tf.uint8:
            return tf.cast(rng.integers(256, size=shape), spec.dtype)
        # The rest are ids, flags or text. An id of 0 often means padding, and is masked out.
        return tf.fill(shape, "a") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    return keras.tree.map_structure(draw, graph.input_specs)


def _outputs(model: Model, inputs: Any, **watching: Any) -> list[np.ndarray]:
    internals = libraries.of(model)
    try:
        with internals.stateless():
            tensors = keras.tree.flatten(replay.run(model, inputs, **watching))
    except tf.errors.OpError as error:
        warnings.warn(
            f"Model {model.name!r} does not run on this device with made-up inputs, so how far the "
            f"cut moved its outputs is unknown: {cause_of(error)}",
            stacklevel=4,
        )
        return []
    finally:
        internals.forget_losses(model)
    return [np.asarray(each, np.float64) for each in tensors if each.dtype != tf.string]


def _shift(before: list[np.ndarray], after: list[np.ndarray]) -> float:
    shifts = [
        np.abs(new - old).max(initial=0) / (np.abs(old).max(initial=0) or 1.0)
        for old, new in zip(before, after, strict=False)
        if old.shape == new.shape  # As in a detector, a shape may depend on the values.
    ]
    return float(np.max(shifts)) if shifts else math.nan
