"""Compiles a rebuilt model as its original was, and carries optimizer state across a cut."""

import collections
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from morphtools.errors import MorphtoolsError
from morphtools.graph import keras_internals
from morphtools.pruning.surgery import Surgery, take

Twins = Sequence[tuple[keras.Variable, keras.Variable]]


def compile_afresh(
    model: keras.Model, original: keras.Model, twins: Twins, optimizer: Any = None
) -> None:
    """Compiles `model` as `original` is, with a stateless copy of `optimizer` or of its own.

    `twins` pairs the original's weights with their copies in `model`.
    """
    arguments = keras_internals.compile_arguments(original)
    optimizer = optimizer or original.optimizer
    with model.distribute_strategy.scope():
        # Metrics hold state, so each model gets its own.
        for key in ("metrics", "weighted_metrics"):
            arguments[key] = keras.tree.map_structure(_fresh_metric, arguments[key])
        model.compile(**arguments | {"optimizer": optimizer and _fresh_optimizer(optimizer, twins)})
        if optimizer is not None:
            # Keras warns on loading a model that was saved with its optimizer not built.
            model.optimizer.build(model.trainable_weights)


def _fresh_metric(metric: Any) -> Any:
    # One with no config of its own would come back with default arguments, so it is shared.
    has_config = isinstance(metric, keras.metrics.Metric) and (
        type(metric).__module__.startswith("keras.") or "get_config" in vars(type(metric))
    )
    return type(metric).from_config(metric.get_config()) if has_config else metric


def _fresh_optimizer(optimizer: Any, twins: Twins = ()) -> keras.Optimizer:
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
    compile_afresh(surgery.model, original, surgery.twins)
    old_slots, new_slots = _slots(original), _slots(surgery.model)
    for old, new in [(None, None), *surgery.twins]:
        kept = {} if old is None else surgery.kept(old)
        pairs = zip(old_slots[id(old)], new_slots[id(new)], strict=True)
        for (source, axes), (target, _) in pairs:
            part = {index: kept[axis] for index, axis in enumerate(axes) if axis in kept}
            target.assign(take(source.numpy(), part))


def _slots(model: keras.Model) -> dict[int, list[tuple[keras.Variable, list[int]]]]:
    """Returns, by the id of each weight, its optimizer's variables and the axes that they span.

    Optimizers keep no record of that. So this builds the same optimizer on stand-in weights, whose
    names are their positions and whose axes all differ in size. The rest goes under None's id.
    """
    optimizer, weights = model.optimizer, model.trainable_weights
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
    slots = collections.defaultdict(list)
    for stand_in, slot in zip(probe.variables, optimizer.variables, strict=True):
        match = re.search(r"owner(\d+)_", stand_in.name)
        owner = weights[int(match[1])] if match else None
        slots[id(owner)].append((slot, [size - 2 for size in stand_in.shape]))
    return slots
