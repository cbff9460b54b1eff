"""Logistic-sigmoid gates (Chaudhuri et al., FiGS, arXiv 2006.09581).

A gate multiplies each channel by a mask drawn from a learnt logit. It leaves a marker op in the
graph, by which the analysis finds it in any kind of model.
"""

import dataclasses
import types
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError, check_amount
from morphtools.graph.flat import GATE_MARKER

DEFAULT_LOGIT = 2.5
DEFAULT_TEMPERATURE = 0.5
# Under TensorFlow's names, for the other backends.
_KERAS = types.SimpleNamespace(clip_by_value=keras.ops.clip, math=keras.ops, **vars(keras.ops))


@dataclasses.dataclass(frozen=True)
class Masks:
    """What a gate drew, and what it multiplies by."""

    drawn: tf.Tensor
    final: tf.Tensor


def training_mask(
    logits: Any, uniform: Any, temperature: float | tf.Tensor, straight_through: bool, xp: Any = tf
) -> tf.Tensor:
    """Returns sigmoid((logits + L) / temperature), with L the logistic noise made of `uniform`."""
    uniform = xp.clip_by_value(uniform, 1e-7, 1 - 1e-7)
    noisy = logits + xp.math.log(uniform) - xp.math.log1p(-uniform)
    if isinstance(temperature, float) and temperature == 0:
        return xp.cast(noisy > 0, logits.dtype)
    soft = xp.sigmoid(noisy / temperature)
    if straight_through:
        return xp.cast(noisy > 0, logits.dtype) + (soft - xp.stop_gradient(soft))
    return soft


def inference_mask(logits: tf.Tensor, soft: bool = True, xp: Any = tf) -> tf.Tensor:
    """Returns 0 for a closed gate, and for an open one its probability, or 1 if not `soft`."""
    is_open = xp.cast(logits > 0, logits.dtype)
    return is_open * xp.sigmoid(logits) if soft else is_open


def apply_masks(x: tf.Tensor, logits: tf.Tensor, masks: Masks, axis: int) -> tf.Tensor:
    """Multiplies `x` by the final mask along `axis`, and leaves the marker."""
    mask = tf.identity_n([masks.final, logits, masks.drawn], name=GATE_MARKER)[0]
    trailing = (-1 - axis) % len(x.shape)
    if trailing:
        mask = tf.reshape(mask, [-1] + [1] * trailing)
    return x * tf.cast(mask, x.dtype)


def gate(
    x: tf.Tensor,
    logits: tf.Variable,
    training: bool,
    axis: int = -1,
    temperature: float = DEFAULT_TEMPERATURE,
    straight_through: bool = False,
) -> tf.Tensor:
    """Gates the channels of `x`, in a model that is not made of Keras layers.

    Args:
        x: The activations.
        logits: A trainable vector with one entry for each channel. Start it at about 2.5.
        training: Whether to draw a mask, one for the whole batch. If not, a channel is scaled by
            sigmoid(logit) where its logit is positive, and by 0 elsewhere.
        axis: The channel axis.
        temperature: The lower, the nearer a drawn mask is to 0 or 1.
        straight_through: Whether to round the drawn mask, and keep the gradient of the soft one.
    """
    uniform = tf.random.uniform(logits.shape) if training else None
    return _gate(x, logits, uniform, axis, temperature, straight_through)


def _gate(
    x: Any, logits: Any, uniform: Any, axis: int, temperature: float, straight_through: bool
) -> tf.Tensor:
    check_amount("temperature", temperature)
    if logits.shape != (x.shape[axis],):
        raise MorphtoolsError(
            f"A gate needs one logit for each of its {x.shape[axis]} channels, found logits of "
            f"shape {logits.shape}."
        )
    logits = tf.cast(tf.convert_to_tensor(logits), tf.float32)
    if uniform is None:
        mask = inference_mask(logits)
    else:
        mask = training_mask(logits, uniform, float(temperature), straight_through)
    return apply_masks(x, logits, Masks(mask, mask), axis)


class GateMixin:
    """What the gate layers of Keras 3 and of tf_keras share."""

    def __init__(
        self,
        axis: int = -1,
        temperature: float = DEFAULT_TEMPERATURE,
        straight_through: bool = False,
        initial_logit: float = DEFAULT_LOGIT,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_amount("temperature", temperature)
        self.axis, self.temperature = axis, temperature
        self.straight_through, self.initial_logit = straight_through, initial_logit
        self.supports_masking = True

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.logits = self.add_logits(input_shape[self.axis])

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        uniform = self.draw() if training else None
        return _gate(
            inputs, self.logits, uniform, self.axis, self.temperature, self.straight_through
        )

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = "axis", "temperature", "straight_through", "initial_logit"
        config = super().get_config()  # type: ignore[misc]
        return config | {name: getattr(self, name) for name in names}

    def add_logits(self, channels: int) -> tf.Variable | keras.Variable:
        """Creates the weight, in float32 under any policy."""
        raise NotImplementedError

    def draw(self) -> tf.Tensor:
        """Returns uniform noise for each channel."""
        raise NotImplementedError


@keras.saving.register_keras_serializable("morphtools")
class Gate(GateMixin, keras.Layer):
    """A Keras 3 layer that does what `gate` does, and owns its `logits`. Pruning folds it away."""

    def add_logits(self, channels: int) -> keras.Variable:
        self.seed_generator = keras.random.SeedGenerator()
        start = keras.initializers.Constant(self.initial_logit)
        return self.add_weight((channels,), start, autocast=False, name="mask_logits")

    def draw(self) -> tf.Tensor:
        return keras.random.uniform(self.logits.shape, dtype="float32", seed=self.seed_generator)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if keras.backend.backend() == "tensorflow":
            return super().call(inputs, training)
        logits, ops = keras.ops.cast(self.logits, "float32"), keras.ops
        if training:
            options = float(self.temperature), self.straight_through
            mask = training_mask(logits, self.draw(), *options, _KERAS)
        else:
            mask = inference_mask(logits, xp=_KERAS)
        trailing = (-1 - self.axis) % len(inputs.shape)
        return inputs * ops.cast(ops.reshape(mask, [-1] + [1] * trailing), inputs.dtype)
