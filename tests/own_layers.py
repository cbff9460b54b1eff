"""Layers and models as users write them, in either Keras."""

import functools
import math
import types

import tensorflow as tf

import morphtools as mt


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

    class Experts(layer_class):
        """Has the kernels of all its experts in one weight, and mixes their answers."""

        def __init__(self, **options):
            super().__init__(**options)
            self.router = layers.Dense(2, "softmax")

        def build(self, shape):
            self.up = self.add_weight(name="up", shape=(2, shape[-1], 12))
            self.down = self.add_weight(name="down", shape=(2, 12, 6))

        def call(self, x):
            inner = tf.nn.relu(tf.einsum("bd,edf->ebf", x, self.up))
            answers = tf.einsum("ebf,efd->ebd", inner, self.down)
            return tf.reduce_sum(answers * tf.transpose(self.router(x))[..., None], 0)

        def own_macs(self, x):
            return math.prod(self.up.shape) + math.prod(self.down.shape)

    class PackedHeads(layer_class):
        """Attention with one projection, which it views as (3, heads, depth) and then indexes."""

        def __init__(self, **options):
            super().__init__(**options)
            self.heads, self.packed, self.merge = 6, layers.Dense(3 * 6 * 2), layers.Dense(6)

        def call(self, x):
            parts = tf.reshape(self.packed(x), (-1, x.shape[1], 3, self.heads, 2))
            scores = tf.einsum("bihd,bjhd->bhij", parts[:, :, 0], parts[:, :, 1])
            mixed = tf.einsum("bhij,bjhd->bihd", tf.nn.softmax(scores / 2**0.5), parts[:, :, 2])
            return self.merge(tf.reshape(mixed, (-1, x.shape[1], self.heads * 2)))

        def own_macs(self, x):
            return 2 * self.heads * 2 * x.shape[1] ** 2

    mt.extend.register_attributes(PackedHeads, lambda layer, _: {"heads": layer.packed.units // 6})

    class Neighbours(layer_class):
        """Sums over the neighbours of each of four nodes."""

        def call(self, x):
            senders, receivers = [0, 1, 2, 3, 3], [1, 2, 3, 0, 1]
            sent = tf.gather(tf.transpose(x, [1, 0, 2]), senders)
            return x + tf.transpose(tf.math.unsorted_segment_sum(sent, receivers, 4), [1, 0, 2])

    class Net(model_class):
        example_shape = (6, 6, 3)

        def __init__(self, **options):
            super().__init__(**options)
            self.first, self.norm = layers.Conv2D(9, 3), layers.BatchNormalization()
            self.stage, self.last = Stage(8), layers.Dense(5)

        def call(self, x):
            x = self.stage(tf.nn.relu(self.norm(self.first(x))))
            return self.last(tf.reduce_mean(x, [1, 2]))

    classes = Scale, Block, Residual, Stage, Positions, Transformer, Experts, Neighbours, Net
    classes += (PackedHeads,)
    return types.SimpleNamespace(**{each.__name__: each for each in classes})
