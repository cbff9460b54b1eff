"""Compiles a rebuilt model as its original was, and carries optimizer state across a cut."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from morphtools.errors import MorphtoolsError
from morphtools.graph import keras_internals
from morphtools.pruning.surgery import Surgery, take


def compile_afresh(model: keras.Model, original: keras.Model, optimizer: Any = None) -> None:
    """Compiles `model` as `original` is, with a stateless copy of `optimizer` or of its own."""
    arguments = keras_internals.compile_arguments(original)
    optimizer = optimizer or original.optimizer
    with model.distribute_strategy.scope():
        # Metrics hold state, so the two models can't share them.
        for key in ("metrics", "weighted_metrics"):
            arguments[key] = keras.tree.map_structure(_fresh_metric, arguments[key])
        twins = list(zip(original.weights, model.weights, strict=True))
        model.compile(**arguments | {"optimizer": optimizer and _fresh_optimizer(optimizer, twins)})
        if optimizer is not None:
            # Keras warns on loading a model that was saved with its optimizer not built.
            model.optimizer.build(model.trainable_weights)


def _fresh_metric(metric: Any) -> Any:
    is_stateful = isinstance(metric, keras.metrics.Metric)
    return type(metric).from_config(metric.get_config()) if is_stateful else metric


def _fresh_optimizer(optimizer: Any, twins: Sequence[tuple[Any, Any]] = ()) -> keras.Optimizer:
    """Returns a new optimizer with the same settings, and no state."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return keras.optimizers.LossScaleOptimizer(
            _fresh_optimizer(optimizer.inner_optimizer, twins),
            initial_scale=optimizer.initial_scale,
            dynamic_growth_steps=optimizer.dynamic_growth_steps,
        )
    config = optimizer.get_config()
    config["learning_rate"] = keras_internals.schedule(optimizer) or config["learning_rate"]
    copy = type(optimizer).from_config(config)
    keras_internals.copy_decay_exclusions(optimizer, copy, twins)
    return copy


def carry_optimizer(original: keras.Model, surgery: Surgery) -> None:
    """Compiles the cut model with the original's optimizer, its slots cut with their weights."""
    model, old = surgery.model, original.optimizer
    compile_afresh(model, original)
    new = model.optimizer
    cuts = [surgery.kept(weight) for weight in original.trainable_weights]
    owners = _slot_owners(old, original.trainable_weights)
    for source, target, (weight, axes) in zip(old.variables, new.variables, owners, strict=True):
        kept = {i: cuts[weight][axis] for i, axis in enumerate(axes) if axis in cuts[weight]}
        target.assign(take(source.numpy(), kept))


def _slot_owners(
    optimizer: keras.Optimizer, weights: list[keras.Variable]
) -> list[tuple[int, list[int]]]:
    """Finds, for each of an optimizer's variables, its weight and the weight's axes that it spans.

    Optimizers keep no record of that. So this builds the same optimizer on stand-in weights, whose
    names are their positions and whose axes all differ in size.
    """
    stand_ins = [
        keras.Variable(np.zeros(range(2, 2 + weight.ndim), "float32"), name=f"owner{i}_")
        for i, weight in enumerate(weights)
    ]
    probe = _fresh_optimizer(optimizer)
    probe.build(stand_ins)
    if len(probe.variables) != len(optimizer.variables):
        raise MorphtoolsError(
            f"The state of the optimizer {type(optimizer).__name__} cannot be matched to the "
            "model's weights, so it cannot be cut with them. Use another optimizer."
        )
    owners = []
    for slot in probe.variables:
        match = re.search(r"owner(\d+)_", slot.name)
        owners.append((int(match[1]), [size - 2 for size in slot.shape]) if match else (0, []))
    return owners
