"""Models and data for the tests under JAX. The child imports this too."""

import functools

import keras
import numpy as np
from keras import layers

_RNG = np.random.default_rng(0)
Y = _RNG.integers(4, size=512)
X = np.float32(_RNG.normal(size=(4, 8))[Y] + 0.5 * _RNG.normal(size=(512, 8)))


def classifier(**options):
    keras.utils.set_random_seed(0)
    x = given = keras.Input((8,))
    for name in "ab":
        x = layers.Dense(16, name=name, **options)(x)
        x = layers.ReLU(**options)(layers.BatchNormalization(name=f"{name}_bn", **options)(x))
    model = keras.Model(given, layers.Dense(4, "softmax", name="out")(x))
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


@functools.cache
def trained():
    model = classifier()
    model.fit(X, Y, epochs=25, verbose=0)
    return model


def data():
    return (X[:400], Y[:400]), (X[400:], Y[400:])


def flops(model):
    return sum(2 * np.prod(each.shape) for each in model.weights if "kernel" in each.name)
