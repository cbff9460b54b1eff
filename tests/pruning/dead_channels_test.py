"""With no budget, `prune` removes only what the outputs do not need."""

import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def error(old, new):
    """The squared error over the variance, of the worst column."""
    return np.max(np.mean(np.square(old - new), 0) / np.var(old, 0))


def with_constants(padding):
    """Channels 0 and 1 are silent, 2 and 3 constant, and the rest alive."""
    keras.utils.set_random_seed(0)
    norm, last = layers.BatchNormalization(), layers.Conv2D(4, 3, padding=padding)
    body = [layers.Conv2D(8, 3, padding="same", name="a"), norm, layers.ReLU(), last]
    model = keras.Sequential([keras.Input((4, 4, 1)), *body, layers.Flatten(), layers.Dense(3)])
    norm.gamma.assign(np.repeat([0.0, 1.0], 4))
    norm.beta.assign([-1, 0, 2, 2, 0, 0, 0, 0])
    model.compile("adam", "mse")
    return model, noise(64, 4, 4, 1)


class DeadChannelsTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        (None, 1e3, 0),
        ("data", 1e3, 0),
        ("validation_data", 1e3, 0),
        (None, 1e3, 1),
        (None, 1e6, 1),
    )
    def test_live_channels_with_small_weights_stay(self, given, scale, bias):
        keras.utils.set_random_seed(0)
        first, last = layers.Dense(32, "relu", name="a"), layers.Dense(3)
        model, x = keras.Sequential([keras.Input((16,)), first, last]), noise(256, 16) * scale
        first.kernel.assign(first.kernel / scale * (np.arange(32) >= 4))
        first.bias.assign(bias * noise(32) * (np.arange(32) >= 4))
        last.bias.assign(np.full(3, 10.0 * bias))
        model.compile("adam", "mse")
        options = {given: x if given == "data" else (x, np.asarray(model(x)))} if given else {}
        result = mt.prune(model, verbose=False, **options)
        self.assertLess(error(model(x), result.model(x)), 0.01)
        self.assertBetween(result.model.get_layer("a").units, 26, 28)

    @parameterized.parameters(("valid", 4), ("same", 6))
    def test_a_constant_goes_only_where_it_can_be_folded(self, padding, width):
        model, x = with_constants(padding)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            result = mt.prune(model)
        self.assertAllClose(result.model(x), model(x), atol=1e-5)
        self.assertEqual(result.model.get_layer("a").filters, width)

    @parameterized.parameters(
        {"threshold": 0.01, "message": "moved the outputs"}, {"budget": 0.1, "message": "ruined"}
    )
    def test_validation_data_does_not_silence_the_warning_of_a_shift(self, message, **options):
        model, x = with_constants("same")
        with self.assertWarnsRegex(UserWarning, message):
            mt.prune(model, validation_data=(x, np.asarray(model(x))), **options)

    def test_an_output_that_is_drawn_at_random_does_not_keep_dead_channels(self):
        model, _ = with_constants("valid")
        drawn = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))(model.outputs[0])
        result = mt.prune(keras.Model(model.inputs[0], drawn))
        self.assertEqual(result.model.get_layer("a").filters, 4)

    def test_a_model_that_gives_no_numbers_needs_data_or_a_threshold(self):
        model, x = with_constants("valid")
        given = keras.Input((4, 4, 1))
        logs = keras.ops.log(given - 100)
        model = keras.Model(given, model(logs)[:, None, None] + logs)
        with self.assertRaisesRegex(mt.MorphtoolsError, "Pass data"):
            mt.prune(model)
        result = mt.prune(model, data=x + 110)
        self.assertLess(result.cost_after, result.cost_before)
        self.assertAllClose(result.model(x + 110), model(x + 110), atol=1e-4)

    def test_masked_logits_have_a_shift(self):
        given = keras.Input((4,))
        logits = layers.Dense(4)(layers.Dense(8, "relu")(given))
        model = keras.Model(given, keras.ops.where(given > 0.2, logits, float("-inf")))
        model.layers[1].kernel.assign(model.layers[1].kernel / 1000)
        result = mt.prune(model)
        self.assertLess(result.output_shift, 0.01)
        self.assertAllClose(result.model(1000 * noise(8, 4)), model(1000 * noise(8, 4)), atol=0.02)


if __name__ == "__main__":
    tf.test.main()
