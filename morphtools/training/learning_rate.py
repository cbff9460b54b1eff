"""Chooses the optimizer of a run, and its peak rate."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError, check_amount
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model, Optimizer
from morphtools.training import client_batches
from morphtools.training.loop import Loop

_USUAL = 0.01
# Below this share a model has much to learn anew, and the rate rises, up to so many times.
_DEEP_CUT, _MOST_RISE = 0.25, 3
# A step as a share of a kernel's entries: the first over the share that is left, up to the second.
_RELATIVE, _MOST_RELATIVE = 0.03, 0.3
# A shorter run does not recover from such steps, and gets its share of them.
_LONG_STEPS, _LONG_EXAMPLES = 1000, 128_000
_WARMUP_SHARE = 0.05
# What the default optimizer takes over from the model's own.
_INHERITED = (
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"),
    *("clipnorm", "clipvalue", "global_clipnorm"),
)
_TRIED = [_USUAL * 2.0**power for power in range(-9, 1)]
_STEPS_AT_EACH, _JUDGED_BATCHES, _MARGIN = 2, 2, 4
# A rise counts once it is this share of the loss, and that of a constant predictor's.
_RISE, _FORGOTTEN = 0.25, 0.05
# And it has to last for so many rates: Adam's first steps jolt a model, whatever their size.
_LASTING = 3


def usual(share: float) -> float:
    """Returns the rate for a model that bears any, of which `share` of the cost is to be left."""
    return _USUAL * _DEEP_CUT / min(max(share, _DEEP_CUT / _MOST_RISE), _DEEP_CUT)


def by_kernels(model: Model, share: float, steps: int, batch_size: int) -> float | None:
    """Returns a rate over the usual one, if a trained batch-norm net's kernels have grown large.

    A batch norm undoes a kernel's scale, so only a step's size against the kernel's counts.
    """
    norms = filter(layer_kinds.is_batch_norm, libraries.sublayers(model))
    kernels = [each for each in model.trainable_weights if len(each.shape) > 1]
    if not kernels or not bears_any(model) or not all(each.trainable for each in norms):
        return None
    size = np.median([np.sqrt(np.mean(np.square(each.numpy(), dtype=float))) for each in kernels])
    length = min(1, steps / _LONG_STEPS, steps * batch_size / _LONG_EXAMPLES)
    rate = float(size) * length * _RELATIVE / max(share, _RELATIVE / _MOST_RELATIVE)
    return rate if rate > usual(share) else None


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
    """Returns whether batch norms are the model's only norms. The usual rate suits such nets."""
    layers = libraries.sublayers(model)
    has_others = any(layer_kinds.is_a(each, *layer_kinds.NORMALIZING) for each in layers)
    return any(map(layer_kinds.is_batch_norm, layers)) and not has_others


def probe(
    loop: Loop, batches: tf.data.Dataset, judged: tf.data.Dataset, constant_loss: float
) -> float | None:
    """Trains while it doubles the rate, until the loss stays up, and returns a rate well under.

    Args:
        loop: Its optimizer has a rate that can be set. Its model is put back afterwards.
        judged: The loss is measured on its first batches.
        constant_loss: That of a predictor that knows nothing, or else 0.

    Returns:
        None if the model bears the usual rate.
    """
    values = [(each, each.numpy()) for each in loop.variables()["model"]]
    optimizer = getattr(loop.model.optimizer, "inner_optimizer", loop.model.optimizer)
    with client_batches.beside(judged):
        judged = judged.take(_JUDGED_BATCHES).cache()
    with client_batches.beside(batches):
        batches = batches.skip(_JUDGED_BATCHES)
    rest = client_batches.distributed(loop.model.distribute_strategy, batches)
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
