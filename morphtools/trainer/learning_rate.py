"""Chooses the optimizer of a run, and its peak rate."""

import math

import tensorflow as tf

from morphtools._util import devices
from morphtools.data import client_batches
from morphtools.errors import MorphtoolsError, check_amount
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Optimizer
from morphtools.trainer.loop import Loop

USUAL = 0.01
_WARMUP_SHARE = 0.05
# What the default optimizer takes over from the model's own.
_INHERITED = (
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"),
    *("clipnorm", "clipvalue", "global_clipnorm"),
)
_TRIED = [USUAL * 2.0**power for power in range(-9, 1)]
_STEPS_AT_EACH, _JUDGED_BATCHES, _MARGIN = 2, 2, 4
# A rise counts once it is this share of the loss, and that of a constant predictor's.
_RISE, _FORGOTTEN = 0.25, 0.05
# And it has to last for so many rates: Adam's first steps jolt a model, whatever their size.
_LASTING = 3


def given_optimizer(
    model: Model, optimizer: Optimizer | str | None, learning_rate: float | None
) -> Optimizer | None:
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


def adam(model: Model, peak: float, steps: int | None, inherits: bool = True) -> Optimizer:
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


def probe(
    loop: Loop, batches: tf.data.Dataset, judged: tf.data.Dataset, constant_loss: float
) -> float | None:
    """Trains while it doubles the rate, until the loss stays up, and returns a rate well under.

    Args:
        loop: Its optimizer has a rate that can be set. Its model is put back afterwards.
        judged: The loss is measured on its first batches.
        constant_loss: That of a predictor that knows nothing, or else 0.

    Returns:
        None if the usual rate does no harm.
    """
    values = [(each, each.numpy()) for each in loop.variables()["model"]]
    optimizer = getattr(loop.model.optimizer, "inner_optimizer", loop.model.optimizer)
    with client_batches.beside(judged):
        judged = judged.take(_JUDGED_BATCHES).cache()
    with client_batches.beside(batches):
        batches = batches.skip(_JUDGED_BATCHES)
    rest = client_batches.distributed(devices.strategy_of(loop.model), batches)
    try:
        least = loop.evaluate(judged).get("loss", math.nan)
        harmful: list[float] = []
        for rate in _TRIED if math.isfinite(least) else ():
            optimizer.learning_rate.assign(rate)
            loop.take_steps(rest, _STEPS_AT_EACH, one_by_one=True)
            loss = loop.evaluate(judged)["loss"]
            if loss <= least + max(_RISE * abs(least), _FORGOTTEN * constant_loss):
                harmful, least = [], min(least, loss)
            else:
                harmful.append(rate)
            if len(harmful) == _LASTING:
                break
        return harmful[0] / _MARGIN if harmful else None
    finally:
        for variable, value in values:
            variable.assign(value)
