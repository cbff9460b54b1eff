"""The rate that `shrink` takes when it is given none."""

import math
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from morphtools.trainer import learning_rate
from morphtools.trainer.loop import Loop
from tests.shrinking import steps
from tests.shrinking.method_test import net, trained
from tests.shrinking.shrink_test import X, Y, perceptron, shrink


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


def large(size=0.5):
    return with_kernels_of(size, trained(net(3, loss=perceptron().loss), Y))


class NormalizedTest(parameterized.TestCase, tf.test.TestCase):
    def test_the_same_function_in_larger_kernels_takes_the_same_relative_steps(self):
        self.assertAllClose(
            rate_of_run(large(1.5), 0.25), 3 * rate_of_run(large(), 0.25), rtol=0.02
        )

    def test_a_deeper_cut_takes_larger_steps_which_stay_well_under_the_kernels(self):
        for model in (large(), net(3, loss=perceptron().loss)):
            rates = [rate_of_run(model, budget) for budget in (0.5, 0.15, 0.05, 0.03)]
            self.assertLess(rates[0], rates[1])
            self.assertLess(rates[1], rates[2])
            self.assertAllClose(rates[2], rates[3])
            self.assertLess(rates[3], 0.5 / 3)

    @parameterized.parameters((500, 256), (2000, 32))
    def test_half_a_long_run_in_steps_or_examples_gets_half_the_rate(self, count, size):
        found = rate_of_run(model := large(), 0.25, steps_per_epoch=count, batch_size=size)
        self.assertAllClose(2 * found, rate_of_run(model, 0.25))

    @parameterized.parameters("untrained", "frozen norm", "small kernels", "short run")
    def test_rate_is_that_of_a_new_net(self, case):
        new = net(3, loss=perceptron().loss)
        usual = rate_of_run(new, 0.25)
        model = (
            with_kernels_of(0.5, new)
            if case == "untrained"
            else large(0.05 if "small" in case else 0.5)
        )
        model.layers[2].trainable = case != "frozen norm"
        options = {"steps_per_epoch": 50} if case == "short run" else {}
        self.assertAllClose(rate_of_run(model, 0.25, **options), usual)

    def test_a_given_rate_is_reached_after_the_warm_up(self):
        self.assertEqual(rate_of_run(large(), 0.25, learning_rate=0.007), 0.007)
        optimizer = learning_rate.adam(perceptron(), 0.007, 100)
        rates = [
            (optimizer.iterations.assign(step), float(optimizer.learning_rate))[1]
            for step in range(100)
        ]
        self.assertAllClose(max(rates), 0.007)
        self.assertLess(max(rates[0], rates[-1]), 0.002)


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
