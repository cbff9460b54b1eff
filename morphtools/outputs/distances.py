"""How far an output is from another model's: the KL divergence, or else the squared error."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from morphtools.outputs.kinds import Kind

# Of Keras's backend, for what is part of a training step.
Tensor = Any

_TINY = 1e-12
# A spread below this share of an output's magnitude is rounding.
_FAINTEST = 1e-4
# Logits are scaled down until the best class leads by no more than this.
_WIDEST_MARGIN, _HOTTEST = 2.0, 50
_TEACHING_TEMPERATURE = 2.0
# A column's own variance is known from so many rows, unless a ReLU zeroes this share of them.
_FEWEST_ROWS, _SPARSE = 6, 0.25


def for_teaching(kind: Kind, new: Tensor, old: Tensor, weight: Tensor = None) -> Tensor:
    """Returns the mean distance at a fixed temperature (Hinton et al., arXiv 1503.02531)."""
    new, old = ops.cast(new, "float32"), ops.cast(old, "float32")
    if kind in (Kind.NUMBERS, Kind.BINARY_LOGITS):
        each = ops.square(new - old)
    else:
        each = _divergence(*(_logits(kind, a) / _TEACHING_TEMPERATURE for a in (old, new)))
    rank = 0 if weight is None else len(weight.shape)
    if weight is not None and tf.TensorShape(each.shape[:rank]).is_compatible_with(weight.shape):
        each *= ops.cast(weight, "float32")[(..., *[None] * (len(each.shape) - rank))]
    return ops.mean(each)


def loss(kind: Kind, new: tf.Tensor, old: tf.Tensor, weights: tf.Tensor) -> float:
    """Returns the distance that ranks channels and judges a refit, summed over a batch.

    Squared errors are in units of each column's variance. `weights` are 0 at padding.
    """
    new, old = tf.cast(new, tf.float32), tf.cast(old, tf.float32)
    if kind is Kind.NUMBERS:
        return float(tf.reduce_sum(tf.square(new - old) * weights / (2 * _energy(old, weights))))
    old, new = _logits(kind, old), _logits(kind, new)
    heat = _temperature(kind, old)
    old, new = old / heat, new / heat
    if kind is Kind.BINARY_LOGITS:
        old, new = (tf.stack([each, tf.zeros_like(each)], -1) for each in (old, new))
        weights = weights[..., None]
    return float(tf.reduce_sum(_divergence(old, new) * weights))


def random_gradient(
    kind: Kind, output: tf.Tensor, weights: tf.Tensor, seed: list[int]
) -> tf.Tensor:
    """Returns a gradient at an output, whose covariance is the curvature of `loss` there."""
    values = tf.cast(output, tf.float32)
    signs = tf.sign(tf.random.stateless_uniform(values.shape, seed, -1, 1))
    if kind is Kind.NUMBERS:
        return tf.cast(signs * tf.math.rsqrt(_energy(values, weights)) * weights, output.dtype)
    logits = _logits(kind, values)
    heat = _temperature(kind, logits)
    if kind is Kind.BINARY_LOGITS:
        chances = tf.sigmoid(logits / heat)
        gradient = signs * tf.sqrt(chances * (1 - chances))
    else:
        chances = tf.nn.softmax(logits / heat)
        scaled = tf.sqrt(chances) * signs
        gradient = scaled - chances * tf.reduce_sum(scaled, -1, keepdims=True)
    gradient = gradient / (values + _TINY) if kind is Kind.PROBABILITIES else gradient
    return tf.cast(gradient * (weights / heat), output.dtype)


def extremes(new: np.ndarray, old: np.ndarray, weights: np.ndarray | int = 1) -> np.ndarray:
    """Returns an output's largest change and its largest magnitude, for `shift`."""
    if old.shape != new.shape:  # As in a detector, a shape may depend on the values.
        return np.zeros(2)
    if (is_masked := np.isinf(old)).any():  # As logits often are.
        new, old = (np.where(is_masked & (new == old), 0, each) for each in (new, old))
    return np.array([_magnitude(each, weights) for each in (new - old, old)])


def _magnitude(values: np.ndarray, weights: np.ndarray | int) -> float:
    """Makes no copy of a language model's logits."""
    if values.ndim and values.size and np.shape(weights)[-1:] in ((), (1,)):
        values = np.maximum(values.max(-1, keepdims=True), -values.min(-1, keepdims=True))
    return np.abs(values * weights).max(initial=0)


def worst_column(new: np.ndarray, old: np.ndarray, average: Callable = np.mean) -> float:
    """Returns the root mean squared change in an output's worst column, over its spread.

    It shows the loss of a small signal beside a large constant or a large column.
    """
    if old.shape != new.shape or old.ndim < 1 or old.size < 2:
        return 0.0
    columns = old.shape[-1] if old.ndim > 1 else 1
    new, old = (np.nan_to_num(a, posinf=0, neginf=0).reshape(-1, columns) for a in (new, old))
    spread = np.maximum(old.std(0), _FAINTEST * np.abs(old).max() + _TINY)
    return float(np.max(np.sqrt(average(np.square(new - old), 0)) / spread))


def shift(outputs: Iterable[np.ndarray]) -> float:
    """Returns the largest change of an output over that output's largest magnitude, or NaN."""
    shifts = [change / (size or 1) for change, size in outputs]
    return float(np.max(shifts)) if shifts else np.nan


def batch_mean(output: tf.Tensor) -> tf.Tensor:
    """Replaces each prediction with the batch's mean, as a constant predictor would give."""
    if not output.dtype.is_floating or not output.shape.rank:
        return output
    return tf.broadcast_to(tf.reduce_mean(output, 0), tf.shape(output))


def _logits(kind: Kind, values: Tensor) -> Tensor:
    return ops.log(values + _TINY) if kind is Kind.PROBABILITIES else values


def _divergence(old: Tensor, new: Tensor) -> Tensor:
    old, new = ops.log_softmax(old), ops.log_softmax(new)
    return ops.sum(ops.exp(old) * (old - new), -1, keepdims=True)


def _temperature(kind: Kind, logits: tf.Tensor) -> tf.Tensor:
    """Softens sure answers. The loss would otherwise rest on the few examples that are in doubt."""
    if kind is Kind.BINARY_LOGITS:
        return tf.maximum(tf.abs(logits) / _WIDEST_MARGIN, 1)
    best = tf.reduce_max(logits, -1, keepdims=True)
    others = tf.where(logits < best, logits, tf.reduce_min(logits, -1, keepdims=True))
    return tf.clip_by_value(
        (best - tf.reduce_max(others, -1, keepdims=True)) / _WIDEST_MARGIN, 1, _HOTTEST
    )


def _energy(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns for each column its variance, times the number of values in one example."""
    shape = -1, values.shape[-1] if values.shape.rank > 1 else 1
    rows = np.asarray(values).reshape(shape)
    if (weights := np.asarray(weights)).ndim:
        rows = rows[np.broadcast_to(weights, values.shape).reshape(shape)[:, 0] > 0]
    if not rows.size:
        return tf.ones(())
    # A batch of one number has no variance.
    variances = np.full(shape[1], rows.var() or np.square(rows.mean()) + _TINY)
    if len(rows) >= _FEWEST_ROWS and (own := rows.var(0)).any():
        is_known = (own > np.square(_FAINTEST * rows.mean(0))) & ((rows == 0).mean(0) < _SPARSE)
        variances = np.where(is_known, own, np.maximum(own, own.mean()))
    size = rows.size / (values.shape[0] if values.shape.rank else 1)
    return tf.constant((variances * size).squeeze(), tf.float32)
