"""The rate that `shrink` takes when it is given none."""

import math
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from morphtools.training import learning_rate
from morphtools.training.loop import Loop
from tests.training import steps
from tests.training.method_test import net, trained
from tests.training.shrink_test import X, Y, perceptron, shrink


def rate_of_run(model, budget, **options):
    options = {"steps_per_epoch": 2000, "batch_size": 128} | options
    with (
        mock.patch.object(learning_rate, "adam", wraps=learning_rate.adam) as adam,
        steps.stopped_after(0),
    ):
        shrink(model, (X, Y), budget, 1, **options)
    return adam.call_args.args[1]


def with_kernels_of(size, model):
    """The batch norms undo the new scale, so the model keeps its skill."""
    for name in "ab":
        dense, norm = model.get_layer(name), model.get_layer(f"{name}_bn")
        factor = size / np.sqrt(np.mean(dense.kernel.numpy() ** 2))
        dense.set_weights([factor * each for each in dense.get_weights()])
        norm.moving_mean.assign(factor * norm.moving_mean)
        norm.moving_variance.assign(factor**2 * norm.moving_variance)
    return model


class NormalizedTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        (0.5, 0.5, 0.03), (0.5, 0.25, 0.06), (0.5, 0.05, 0.15), (0.05, 0.25, 0.01)
    )
    def test_rate_follows_large_kernels_under_batch_norms(self, size, budget, rate):
        model = with_kernels_of(size, trained(net(3, loss=perceptron().loss), Y))
        self.assertAllClose(rate_of_run(model, budget), rate, rtol=0.02)

    @parameterized.parameters((500, 256, 0.03), (2000, 32, 0.03), (50, 128, 0.01))
    def test_rate_is_lower_in_a_short_run(self, count, size, rate):
        model = with_kernels_of(0.5, trained(net(3, loss=perceptron().loss), Y))
        found = rate_of_run(model, 0.25, steps_per_epoch=count, batch_size=size)
        self.assertAllClose(found, rate, rtol=0.02)

    @parameterized.parameters("untrained", "frozen norm", "given rate")
    def test_rate_ignores_the_kernels(self, case):
        model = net(3, loss=perceptron().loss)
        model = with_kernels_of(0.5, model if case == "untrained" else trained(model, Y))
        model.layers[2].trainable = case != "frozen norm"
        options = {"learning_rate": 0.01} if case == "given rate" else {}
        self.assertAllClose(rate_of_run(model, 0.25, **options), 0.01, rtol=0.02)

    def test_rate_rises_for_a_deep_cut(self):
        for share, peak in ((1.0, 0.01), (0.25, 0.01), (0.125, 0.02), (0.001, 0.03)):
            optimizer = learning_rate.adam(perceptron(), learning_rate.usual(share), 100)
            optimizer.iterations.assign(5)
            self.assertAllClose(optimizer.learning_rate, peak)


class ProbeTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("a_lasting_rise", [0.3, 0.3, 0.3, 0.5, 0.6, 0.7], 2),
        ("a_jolt_that_passes", [0.3, 0.4, 0.4, 0.3, 0.27, 0.26, 0.4, 0.5, 0.6], 5),
        ("a_rise_from_the_lowest_loss", [0.3, 0.2, 0.3, 0.3, 0.3], 1),
        ("an_overflow", [0.3, 0.3, math.nan, math.nan, math.nan], 1),
        ("a_rise_at_the_last_rate", [0.3] * 10 + [0.5], 9),
        ("no_rise", [0.3] * 11, None),
    )
    def test_takes_a_quarter_of_the_rate_from_which_the_loss_stays_up(self, losses, doublings):
        model = net(3, loss=perceptron().loss)
        model.compile(keras.optimizers.Adam(0.0), model.loss)
        weights, batches = model.get_weights(), tf.data.Dataset.from_tensors((X, Y)).repeat()
        loop = Loop(model, (X, Y))
        with mock.patch.object(loop, "evaluate", side_effect=[{"loss": each} for each in losses]):
            rate = learning_rate.probe(loop, batches, batches, 0.7)
        self.assertEqual(rate, doublings and 0.01 / 512 * 2**doublings / 4)
        self.assertAllClose(model.get_weights(), weights, rtol=0, atol=0)


if __name__ == "__main__":
    tf.test.main()
