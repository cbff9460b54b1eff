"""The gate layer that `add_gates` puts into a tf_keras model."""

import tensorflow as tf
import tf_keras

from morphtools.keras_compat.gates import GateMixin


@tf_keras.saving.register_keras_serializable("morphtools")
class Gate(GateMixin, tf_keras.layers.Layer):
    """Does what `morphtools.Gate` does."""

    def add_logits(self, channels: int) -> tf.Variable:
        start = tf_keras.initializers.Constant(self.initial_logit)
        return self.add_weight("mask_logits", (channels,), initializer=start, autocast=False)

    def draw(self) -> tf.Tensor:
        return tf.random.uniform(self.logits.shape)
