"""Logistic-sigmoid gates (Chaudhuri et al., FiGS, arXiv 2006.09581), with MorphNet's arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_slim as slim

from morphtools import tpu_util
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import Shape
from morphtools.keras_compat import gates


@dataclasses.dataclass(frozen=True)
class _Settings:
    temperature: float
    straight_through: bool
    soft_mask_for_inference: bool
    keep_first_channel_alive: bool
    annealing_rate: float | None
    global_step: tf.Tensor | tf.Variable | None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, float) or not self.temperature >= 0:
            raise MorphtoolsError(
                f"temperature must be a float of at least 0.0, found {self.temperature!r}."
            )
        if self.annealing_rate and self.global_step is None:
            raise MorphtoolsError("annealing_rate needs global_step.")

    def masks(self, logits: tf.Tensor, is_training: bool) -> gates.Masks:
        if not isinstance(is_training, bool):
            raise MorphtoolsError(f"is_training must be a Python bool, found {is_training!r}.")
        if is_training:
            temperature = self.temperature
            if self.annealing_rate and temperature:
                temperature *= 0.1 ** (tf.cast(self.global_step, tf.float32) / self.annealing_rate)
            uniform = tf.random.uniform(logits.shape)
            drawn = gates.training_mask(logits, uniform, temperature, self.straight_through)
            if tf.is_symbolic_tensor(drawn):
                # So that the host can export the mask of a TPU loop.
                drawn = tpu_util.write_to_variable(drawn)
        else:
            drawn = gates.inference_mask(logits, self.soft_mask_for_inference)
        if not self.keep_first_channel_alive:
            return gates.Masks(drawn, drawn)
        return gates.Masks(drawn, tf.concat([[1.0], drawn[1:]], 0))


def logistic_sigmoid_gating(
    activation: tf.Tensor,
    axis: int,
    is_training: bool,
    temperature: float = 0.001,
    straight_through: bool = False,
    log_odds_init: float = gates.DEFAULT_LOGIT,
    soft_mask_for_inference: bool = True,
    keep_first_channel_alive: bool = True,
    annealing_rate: float | None = None,
    global_step: tf.Tensor | tf.Variable | None = None,
    scope: str | None = None,
) -> tf.Tensor:
    """Multiplies each channel by a learnt mask, whose logits are the variable `mask_logits`.

    Args:
        activation: The tensor to gate.
        axis: Its channel axis.
        is_training: Whether to draw a mask, sigmoid((logit + logistic noise) / temperature).
        temperature: At 0.0 the mask is hard, and has no gradient.
        straight_through: Whether to round the drawn mask, and keep the gradient of the soft one.
        log_odds_init: The logits' first value.
        soft_mask_for_inference: Whether an open gate passes sigmoid(logit), and not 1.
        keep_first_channel_alive: Whether channel 0 always passes. The regularizer ignores this.
        annealing_rate: The number of steps in which the temperature falls to a tenth.
        global_step: The step, for annealing.
        scope: The variable scope.
    """
    settings = _Settings(
        temperature,
        straight_through,
        soft_mask_for_inference,
        keep_first_channel_alive,
        annealing_rate,
        global_step,
    )
    with tf.compat.v1.variable_scope(scope, default_name="logistic_sigmoid_gating"):
        variable = tf.compat.v1.get_variable(
            "mask_logits",
            [activation.shape[axis]],
            initializer=tf.compat.v1.constant_initializer(log_odds_init),
        )
        logits = tf.convert_to_tensor(variable)
        return gates.apply_masks(activation, logits, settings.masks(logits, is_training), axis)


class LogisticSigmoidGating(tf.keras.layers.Layer):
    """`logistic_sigmoid_gating` as a layer of `tf.keras`. Call it with (activation, is_training).

    Attributes:
        logits: The weight `mask_logits`.
        mask: The mask of the last call.
    """

    def __init__(
        self,
        axis: int = 3,
        temperature: float = 0.001,
        straight_through: bool = False,
        log_odds_init: float = gates.DEFAULT_LOGIT,
        soft_mask_for_inference: bool = True,
        keep_first_channel_alive: bool = True,
        annealing_rate: float | None = None,
        global_step: tf.Tensor | tf.Variable | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._axis, self._log_odds_init = axis, log_odds_init
        self._settings = _Settings(
            temperature,
            straight_through,
            soft_mask_for_inference,
            keep_first_channel_alive,
            annealing_rate,
            global_step,
        )

    def build(self, input_shape: Shape) -> None:
        self.logits = self.add_weight(
            name="mask_logits",
            shape=[input_shape[self._axis]],
            initializer=tf.keras.initializers.Constant(self._log_odds_init),
        )

    def __call__(self, activation: tf.Tensor, is_training: bool, **kwargs: Any) -> tf.Tensor:
        # Keras 3 takes only tensors by position.
        return super().__call__(activation, is_training=is_training, **kwargs)

    def call(self, activation: tf.Tensor, is_training: bool) -> tf.Tensor:
        logits = tf.cast(tf.convert_to_tensor(self.logits), tf.float32)
        masks = self._settings.masks(logits, is_training)
        self.mask = masks.final
        return gates.apply_masks(activation, logits, masks, self._axis)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def add_gating_to_fn(
    fn: Callable[..., tf.Tensor],
    gating_fn: Callable[..., tf.Tensor] = logistic_sigmoid_gating,
    axis: int = 3,
    is_training: bool = True,
    **kwargs_for_gating_fn: Any,
) -> Callable[..., tf.Tensor]:
    """Returns a function that hands its arguments to `fn`, and gates the result."""

    def gated(*args: Any, **kwargs: Any) -> tf.Tensor:
        activation = fn(*args, **kwargs)
        return gating_fn(activation, axis=axis, is_training=is_training, **kwargs_for_gating_fn)

    return gated


# For a layer's normalizer_fn and activation_fn. They take the arguments after `fn`.
gated_batch_norm = functools.partial(add_gating_to_fn, slim.batch_norm)
gated_relu_activation = functools.partial(add_gating_to_fn, tf.nn.relu)
