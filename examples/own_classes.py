"""Shrinks a denoising autoencoder that is written as classes, and has its own `train_step`.

    pip install ".[demo]"
    python examples/own_classes.py

The data is scikit-learn's copy of the handwritten digits of E. Alpaydin and C. Kaynak.
"""

import argparse

import keras
import tensorflow as tf
from keras import layers

import morphtools as mt
from morphtools.demo import digits


@keras.saving.register_keras_serializable("example")
class Block(layers.Layer):
    def __init__(self, width, **options):
        super().__init__(**options)
        self.width = width
        self.widen = layers.Conv2D(4 * width, 3, padding="same", activation="relu")
        self.narrow = layers.Conv2D(width, 1)

    def call(self, x):
        return x + self.narrow(self.widen(x))


@keras.saving.register_keras_serializable("example")
class Denoiser(keras.Model):
    def __init__(self, width=16, **options):
        super().__init__(**options)
        self.first, self.last = layers.Conv2D(width, 3, padding="same"), layers.Conv2D(1, 1)
        self.blocks = [Block(width) for _ in range(2)]
        self.error = keras.metrics.Mean(name="loss")

    def call(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def error_on(self, clean, noise):
        return tf.reduce_mean(tf.square(self(clean + 0.3 * noise) - clean))

    def train_step(self, clean):
        with tf.GradientTape() as tape:
            loss = self.error_on(clean, tf.random.normal(tf.shape(clean)))
        weights = self.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": self.error(loss)}

    def test_step(self, clean):
        noise = tf.random.stateless_normal(tf.shape(clean), [0, 0])
        return {"loss": self.error(self.error_on(clean, noise))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", type=float, default=0.25, help="the share of FLOPs to keep")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", default="small_denoiser.keras")
    arguments = parser.parse_args()

    (train, _), (test, _) = digits()
    keras.utils.set_random_seed(0)
    model = Denoiser()
    model(train[:1])
    model.compile(keras.optimizers.Adam(0.003))
    model.fit(train, epochs=arguments.epochs, verbose=0)

    result = mt.shrink(model, train, arguments.budget, arguments.epochs, validation_data=test)

    print(f"FLOPs left: {result.cost_after / result.cost_before:.1%}")
    print(f"Parameters: {model.count_params():,} -> {result.model.count_params():,}")
    before, after = result.metrics_before["loss"], result.metrics_after["loss"]
    print(f"Squared error: {before:.4f} -> {after:.4f}")
    result.model.save(arguments.out)
    print(f"Wrote {arguments.out}, which loads as a {type(mt.load(arguments.out)).__name__}.")


if __name__ == "__main__":
    main()
