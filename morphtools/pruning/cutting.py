"""Makes one cut, and measures what it did."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.graph.keras_adapter import KerasGraph
from morphtools.pruning.gating import cut_without_gates
from morphtools.pruning.result import Result
from morphtools.pruning.surgery import Surgery
from morphtools.regularizers.analysis import Analysis

_PROBE_EXAMPLES = 4


def cut(
    analysis: Analysis[KerasGraph], keep: np.ndarray, budget: float | None, inputs: Any = None
) -> tuple[Result, Surgery]:
    """Removes the channels outside `keep`, and compares outputs on `inputs`, or on noise."""
    surgery = cut_without_gates(analysis.graph, analysis.channels, keep)
    if inputs is None:
        inputs = _noise(analysis.graph)
    result = Result(
        model=surgery.model,
        structure=analysis.structure(keep),
        cost_before=analysis.full_cost,
        cost_after=analysis.cost_of(keep),
        budget=budget,
        frozen=analysis.frozen,
        output_shift=_output_shift(analysis.graph.model, surgery.model, inputs),
    )
    return result, surgery


def _noise(graph: KerasGraph) -> Any:
    rng = np.random.default_rng(0)
    batch_size = graph.model.inputs[0].shape[0] or _PROBE_EXAMPLES

    def draw(spec: tf.TensorSpec) -> tf.Tensor:
        shape = (batch_size, *spec.shape[1:])
        if spec.dtype.is_floating:
            return tf.cast(rng.uniform(size=shape), spec.dtype)
        if spec.dtype == tf.uint8:
            return tf.cast(rng.integers(256, size=shape), spec.dtype)
        # The rest are ids, flags or text. An id of 0 often means padding, and is masked out.
        return tf.fill(shape, "a") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    return keras.tree.map_structure(draw, graph.input_specs)


def _output_shift(original: keras.Model, smaller: keras.Model, inputs: Any) -> float:
    def outputs(model: keras.Model) -> list[np.ndarray]:
        # Layers that always run in training mode would otherwise update their state.
        with keras.StatelessScope():
            tensors = keras.tree.flatten(model(inputs, training=False))
        return [np.asarray(each, np.float64) for each in tensors if each.dtype != tf.string]

    shifts = [
        np.abs(after - before).max() / (np.abs(before).max() or 1.0)
        for before, after in zip(outputs(original), outputs(smaller), strict=True)
    ]
    return float(np.max(shifts))
