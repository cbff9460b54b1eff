"""The layer that takes a factored one's place in a class of tf_keras."""

import tf_keras

from morphtools.surgery.factored_layer import FactoredMixin


@tf_keras.saving.register_keras_serializable("morphtools")
class Factored(FactoredMixin, tf_keras.layers.Layer):
    """Does what that of Keras 3 does."""

    LIBRARY = tf_keras
