"""Ten overlapping classes, and small dense models for them."""

import functools
import warnings

import keras
import numpy as np

import morphtools as mt


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def blobs(count, seed=0):
    y = np.random.default_rng(seed).integers(10, size=count)
    return noise(10, 16, seed=99)[y] + noise(count, 16, seed=seed + 1), y


def mlp(outputs=10, last="softmax", width=64):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((16,)), *hidden, keras.layers.Dense(outputs, last)])


def fit(model, x, y, loss="sparse_categorical_crossentropy", epochs=8, **options):
    optimizer = keras.optimizers.Adam(3e-3)
    model.compile(optimizer, loss, steps_per_execution=16, jit_compile=False, **options)
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
    return model


@functools.cache
def classifier():
    """It scores 93%."""
    return fit(mlp(), *blobs(4096), metrics=["accuracy"])


def accuracy(model):
    x, y = blobs(3000, 5)
    return float(np.mean(np.argmax(model(x), -1) == y))


def error(old, new):
    """The squared error over the variance, of the worst column."""
    old, new = (np.reshape(each, (-1, each.shape[-1])) for each in (old, new))
    return float(np.max(np.mean((old - new) ** 2, 0) / old.var(0)))


def prune(*arguments, **options):
    return mt.prune(*arguments, verbose=False, **options)


def with_warnings(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = prune(*arguments, **options)
    return result, [str(each.message) for each in caught if each.category is UserWarning]
