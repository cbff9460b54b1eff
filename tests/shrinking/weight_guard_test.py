"""A step of the user's cannot change the model that was given."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


class Net(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.last = keras.layers.Dense(8, "relu"), keras.layers.Dense(4)

    def call(self, x):
        return self.last(self.first(x))


class WeightGuardTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters("optimizer", "assign", "late")
    def test_eager_train_step(self, way):
        class Own(Net):
            def train_step(self, data):
                if way == "optimizer":
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean(tf.square(data[1] - model(data[0])))
                    weights = model.trainable_weights
                    model.optimizer.apply(tape.gradient(loss, weights), weights)
                    return {"loss": loss}
                if way == "assign" or self.optimizer.iterations > 0:
                    model.first.kernel.assign(0.99 * model.first.kernel)
                return super().train_step(data)

        (model := Own())(X)
        model.compile("adam", "mse", run_eagerly=True)
        before = model.get_weights()
        with self.assertRaisesRegex(mt.MorphtoolsError, "train_step .* reaches weights"):
            mt.shrink(model, (X, X), 0.5, 1, batch_size=16, learning_rate=0.01, verbose=False)
        self.assertAllClose(model.get_weights(), before, rtol=0, atol=0)
        self.assertEqual(int(model.optimizer.iterations), 0)

    def test_test_step_in_prune(self):
        class Own(Net):
            def test_step(self, data):
                model.first.bias.assign_add(tf.ones(8))
                return super().test_step(data)

        (model := Own())(X)
        model.compile("adam", "mse", jit_compile=False)
        with self.assertRaisesRegex(mt.MorphtoolsError, "test_step .* reaches weights"):
            mt.prune(model, 0.9, validation_data=(X, X))
        self.assertAllEqual(model.first.bias, np.zeros(8))


if __name__ == "__main__":
    tf.test.main()
