"""Learns a network's widths on all of JAX's devices, and then cuts it.

On a TPU VM, run it as it is. Anywhere else, this simulates two devices:

    JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2 python examples/tpu_jax.py small.keras
"""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers
from sklearn.datasets import load_digits

import morphtools as mt


def main(path: str) -> mt.Result:
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    keras.utils.set_random_seed(0)
    digits = load_digits()
    x, y = (digits.images[..., None] / 16).astype("float32"), digits.target
    train, held_out = (x[:1408], y[:1408]), (x[1408:1792], y[1408:1792])

    model = keras.Sequential([keras.Input((8, 8, 1))])
    for width, strides in ((24, 1), (32, 2)):
        model.add(layers.Conv2D(width, 3, strides, use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.8))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(10, "softmax"))
    rate = keras.optimizers.schedules.CosineDecay(0.04, 12 * 22)
    model.compile(
        keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )

    mt.Regularizer(model, cost="flops").attach(5e-6)
    model.fit(*train, batch_size=64, epochs=12, verbose=2)

    result = mt.prune(model, validation_data=held_out)  # Removes the channels that have died.
    print(result)
    result.model.save(path)
    return result


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "small.keras")
