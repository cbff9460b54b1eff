"""Layers and models as users write them, in either Keras."""

import functools
import types

import tensorflow as tf


def of(library):
    return _define(library.layers.Layer, library.Model, library.layers, library.Sequential)


@functools.cache
def _define(layer_class, model_class, layers, sequential):
    class Scale(layer_class):
        """Keeps a width in its config."""

        def __init__(self, width, **options):
            super().__init__(**options)
            self.width = width
            self.factors = self.add_weight(name="factors", shape=(width,), initializer="uniform")

        def call(self, x):
            return x * (1 + self.factors)

        def get_config(self):
            return super().get_config() | {"width": self.width}

    class Block(model_class):
        def __init__(self, width, **options):
            super().__init__(**options)
            self.width = width
            self.conv = layers.Conv2D(width, 1, name="inner")

        def call(self, x):
            return x + self.conv(x)

        def get_config(self):
            return {"width": self.width, "name": self.name}

    class Residual(layer_class):
        """Is given a layer, and has no config."""

        def __init__(self, inner, **options):
            super().__init__(**options)
            self.inner = inner

        def call(self, x):
            return x + self.inner(x)

    class Stage(layer_class):
        """Holds its sublayers in a list, a dict and a Sequential, and has a kernel of its own."""

        def __init__(self, width, **options):
            super().__init__(**options)
            self.width = width
            self.norms = [layers.BatchNormalization(name="norm") for _ in "ab"]
            self.convs = {key: layers.Conv2D(width, 1, name="conv") for key in "ab"}
            self.tail = sequential([layers.Conv2D(width, 1), layers.BatchNormalization()])

        def build(self, shape):
            self.mixer = self.add_weight(name="mixer", shape=(self.width, 7), initializer="uniform")

        def call(self, x):
            x = tf.nn.relu(self.norms[0](self.convs["a"](x)))
            x = self.tail(tf.nn.relu(self.norms[1](self.convs["b"](x))))
            return tf.einsum("bhwc,cd->bhwd", x, self.mixer)

        def own_macs(self, x):
            return x.shape[1] * x.shape[2] * self.mixer.shape[0] * self.mixer.shape[1]

        def get_config(self):
            return super().get_config() | {"width": self.width}

    class Positions(layer_class):
        """Adds a learnt vector for each position."""

        def build(self, shape):
            self.table = self.add_weight(name="table", shape=(9, shape[-1]), initializer="uniform")

        def call(self, x):
            return x + tf.broadcast_to(tf.slice(self.table, [0, 0], x.shape[1:]), tf.shape(x))

    class Transformer(layer_class):
        """A causal block with a gated feed-forward part."""

        def __init__(self, width, **options):
            super().__init__(**options)
            self.width, self.heads = width, layers.MultiHeadAttention(4, 3)
            self.up, self.gate = layers.Dense(12), layers.Dense(12, "gelu")
            self.down, self.norm = layers.Dense(width), layers.LayerNormalization()

        def call(self, x):
            x = self.norm(x + self.heads(x, x, use_causal_mask=True))
            return x + self.down(self.up(x) * self.gate(x))

        def get_config(self):
            return super().get_config() | {"width": self.width}

    class Net(model_class):
        example_shape = (6, 6, 3)

        def __init__(self, **options):
            super().__init__(**options)
            self.first, self.norm = layers.Conv2D(9, 3), layers.BatchNormalization()
            self.stage, self.last = Stage(8), layers.Dense(5)

        def call(self, x):
            x = self.stage(tf.nn.relu(self.norm(self.first(x))))
            return self.last(tf.reduce_mean(x, [1, 2]))

    classes = Scale, Block, Residual, Stage, Positions, Transformer, Net
    return types.SimpleNamespace(**{each.__name__: each for each in classes})
