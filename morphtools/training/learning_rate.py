"""Chooses the optimizer of a run, and its peak rate."""

import math
from collections.abc import Iterator
from typing import Any

from morphtools.errors import MorphtoolsError, check_amount
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model, Optimizer
from morphtools.training.loop import Loop

_USUAL = 0.01
# Below this share a model has much to learn anew, and the rate rises, up to so many times.
_DEEP_CUT, _MOST_RISE = 0.25, 3
_WARMUP_SHARE = 0.05
# What the default optimizer takes over from the model's own.
_INHERITED = (
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"),
    *("clipnorm", "clipvalue", "global_clipnorm"),
)
_SMALL_NET = 10**6
_TRIED = [_USUAL * 2.0**power for power in range(-9, 1)]
_STEPS_AT_EACH, _MARGIN = 2, 4


def usual(share: float) -> float:
    """Returns the rate for a model that bears any, of which `share` of the cost is to be left."""
    return _USUAL * _DEEP_CUT / min(max(share, _DEEP_CUT / _MOST_RISE), _DEEP_CUT)


def given_optimizer(model: Model, optimizer: Any, learning_rate: float | None) -> Optimizer | None:
    """Checks the two arguments, and returns the optimizer that they give, if they give one."""
    if learning_rate is not None:
        check_amount("learning_rate", learning_rate)
    if optimizer is None:
        return None
    if learning_rate is not None:
        raise MorphtoolsError("Pass either optimizer or learning_rate, not both.")
    if not isinstance(optimizer, str) and libraries.of(optimizer) is not libraries.of(model):
        raise MorphtoolsError(
            f"The model is of {libraries.of(model).TITLE}, and its optimizer must be too."
        )
    return libraries.of(model).LIBRARY.optimizers.get(optimizer)


def adam(model: Model, peak: float, steps: int | None, inherits: bool = True) -> Any:
    """Returns Adam with a warm-up and a cosine decay over `steps`, or with None a constant rate."""
    optimizers, rate = libraries.of(model).LIBRARY.optimizers, float(peak)
    own = getattr(model, "optimizer", None) if inherits else None
    own = getattr(own, "inner_optimizer", own)
    settings = {name: value for name in _INHERITED if (value := getattr(own, name, None))}
    if steps is not None:
        warmup = max(1, round(steps * _WARMUP_SHARE))
        rate = optimizers.schedules.CosineDecay(
            rate / warmup, max(1, steps - warmup), warmup_target=rate, warmup_steps=warmup
        )
    return optimizers.Adam(rate, **settings)


def has_schedule(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer's rate follows its step count, and so cannot be set."""
    config = getattr(optimizer, "inner_optimizer", optimizer).get_config()
    return isinstance(config.get("learning_rate"), dict)


def bears_any(model: Model) -> bool:
    """Returns whether this is a small net with batch norms alone, which the usual rate suits."""
    layers = libraries.sublayers(model)
    return (
        model.count_params() < _SMALL_NET
        and any(map(layer_kinds.is_batch_norm, layers))
        and not any(layer_kinds.is_a(each, *layer_kinds.NORMALIZING) for each in layers)
    )


def probe(loop: Loop, batches: Iterator[Any], constant_loss: float | None) -> float | None:
    """Doubles the rate until the model forgets half of what it knows, and returns a safe one.

    Args:
        loop: Its optimizer has a rate that can be set. Its variables are put back afterwards.
        constant_loss: That of a predictor that knows nothing. With None, the loss may double.

    Returns:
        None if the model bears the usual rate.
    """
    values = [(each, each.numpy()) for each in loop.variables()["model"]]
    optimizer = getattr(loop.model.optimizer, "inner_optimizer", loop.model.optimizer)

    def loss_at(rate: float) -> float:
        optimizer.learning_rate.assign(rate)
        loop.reset()
        loop.take_steps(batches, _STEPS_AT_EACH, one_by_one=True)
        return loop.logs()["loss"]

    try:
        start = loss_at(0.0)
        limit = (
            2 * start if constant_loss is None else start + max(constant_loss - start, start) / 2
        )
        for rate in _TRIED:
            if not (loss := loss_at(rate)) <= limit and math.isfinite(start):
                print("PROBE", start, constant_loss, rate, loss)
                return rate / _MARGIN
            print("probe", start, constant_loss, rate, loss)
        return None
    finally:
        loop.reset()
        for variable, value in values:
            variable.assign(value)
