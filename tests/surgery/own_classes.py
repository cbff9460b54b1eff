"""A model whose classes work out their widths, and can be loaded in another process."""

import keras
import numpy as np
from keras import layers, ops

import morphtools as mt

X = np.random.default_rng(0).normal(size=(8, 5, 6)).astype("float32")


@keras.saving.register_keras_serializable("tests")
class Attention(layers.Layer):
    def __init__(self, heads=4, depth=2, **options):
        super().__init__(**options)
        self.heads, self.depth = heads, depth
        self.parts = {name: layers.Dense(heads * depth) for name in "qkv"}
        self.out = layers.Dense(6)

    def call(self, x):
        shape = -1, x.shape[1], self.heads, self.depth
        q, k, v = (ops.reshape(self.parts[name](x), shape) for name in "qkv")
        weights = ops.softmax(ops.einsum("bthd,bshd->bhts", q, k) / self.depth**0.5)
        mixed = ops.einsum("bhts,bshd->bthd", weights, v)
        return self.out(ops.reshape(mixed, (*shape[:2], self.heads * self.depth)))


mt.extend.register_attributes(
    Attention, lambda layer, shapes: {"heads": layer.parts["q"].units // layer.depth}
)


@keras.saving.register_keras_serializable("tests")
class Encoder(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.attention = Attention(name="attention")
        self.up, self.down = layers.Dense(16, "relu", name="up"), layers.Dense(6)

    def call(self, x):
        x = x + self.attention(x)
        return x + self.down(self.up(x))

    def describe(self):
        return f"{self.attention.heads} heads and {self.up.units} units"


def encoder():
    keras.utils.set_random_seed(0)
    model = Encoder()
    model(X)
    return model
