import contextlib
import gc
import io
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.calibration import measurement
from morphtools.calibration.moments import Moments
from morphtools.graph.interpreter import Interpreter
from tests import catalogue, kit
from tests.pruning.data_test import X, chain, error, noise, perceptron, prune


def phases(call):
    """Returns what a call returns, and how often it measured and refitted."""
    with contextlib.redirect_stderr(shown := io.StringIO()):
        found = call()
    return found, [shown.getvalue().count(word) for word in ("Measuring", "Refitting")]


def residual(blocks, width=8):
    keras.utils.set_random_seed(0)
    x = layers.Dense(width)(given := keras.Input((6,)))
    for _ in range(blocks):
        x = x + 0.2 * layers.Dense(width)(layers.Dense(width, "relu")(x))
    return keras.Model(given, layers.Dense(3)(x))


class PrunerTest(parameterized.TestCase, tf.test.TestCase):
    def assert_same(self, first, second):
        self.assertEqual(first.structure, second.structure)
        self.assertAllClose(first.model.get_weights(), second.model.get_weights(), atol=1e-6)

    def test_measures_once_and_gives_what_prune_gives(self):
        model = catalogue.build("residual")
        x, calls = kit.inputs_for(model, 40), ({"budget": 0.5}, {"budget": 0.7, "round_to": 2})
        calls += ({"budget": {"params": 0.6}},)
        pruner = mt.Pruner(model, data=(x[i : i + 8] for i in range(0, 40, 8)))
        results, counts = phases(lambda: [pruner.prune(**each) for each in calls])
        self.assertEqual(counts, [1, 3])
        for result, arguments in zip(results, calls, strict=True):
            self.assert_same(result, prune(model, data=x, **arguments))
        self.assertEqual(results[2].cost_after, results[2].model.count_params())

    def test_max_drop_and_budgets_share_the_measurements(self):
        (model := perceptron()).compile("adam", "mse")
        pruner = mt.Pruner(model, data=X, validation_data=(X, np.asarray(model(X))))
        found, (measured, _) = phases(lambda: pruner.prune(max_drop=0.01))
        again, counts = phases(lambda: pruner.prune(found.cost_after))
        self.assertEqual((measured, counts), (1, [0, 1]))
        self.assertLessEqual(np.mean((found.model(X) - model(X)) ** 2), 0.01)
        self.assertAllClose(again.metrics_after, found.metrics_after)

    def test_metrics_of_tf_keras_are_counted_apart_from_the_given_models(self):
        model = catalogue.build("chain", library="tf_keras")
        model.compile("sgd", "mse", metrics=["mae"])
        x, y = kit.inputs_for(model, 64), np.ones((24, 5), "float32")
        given = model.evaluate(x[40:], y, verbose=0)
        result = mt.prune(model, 0.5, data=x[:40], validation_data=(x[40:], y))
        errors = result.model(x[40:]).numpy() - y
        expected = {"loss": np.mean(errors**2), "mae": np.abs(errors).mean()}
        self.assertAllClose(
            {name: float(result.metrics_after[name]) for name in expected}, expected
        )
        self.assertAllClose([each.result() for each in model.metrics], given)

    def test_making_one_reads_nothing(self):
        batches = iter([X])
        mt.Pruner(perceptron(), data=batches)
        self.assertIs(next(batches), X)

    def test_a_model_that_has_changed_is_measured_anew(self):
        model = perceptron()
        pruner = mt.Pruner(model, data=iter([X]), verbose=False)
        pruner.prune(0.5)
        model.set_weights([noise(*each.shape, seed=3) for each in model.weights])
        self.assert_same(pruner.prune(0.5), prune(model, 0.5, data=X))

    def test_with_no_data_and_with_no_budget(self):
        model = catalogue.build("chain")
        kit.kill(model.get_layer("b_bn"), [0, 1])
        for options in ({}, {"data": kit.inputs_for(model, 16)}):
            pruner = mt.Pruner(model, verbose=False, **options)
            self.assertLessEqual(
                kit.count_flops(pruner.prune(0.5).model), kit.count_flops(model) / 2
            )
            self.assertEqual(pruner.prune().structure, {"a": 8, "b": 10, "c": 10, "logits": 5})

    def test_its_measurements_go_with_it(self):
        made, init = [], measurement.Measurement.__init__

        def note(self, *args):
            made.append(weakref.ref(self))
            init(self, *args)

        self.addCleanup(gc.enable)
        gc.disable()
        with mock.patch.object(measurement.Measurement, "__init__", note):
            result = prune(perceptron(), 0.5, data=X)
        self.assertEqual((result.score, [each() for each in made]), ("data", [None]))


class ScalingTest(tf.test.TestCase):
    def ops_run(self, blocks, examples):
        execute = mock.patch.object(
            Interpreter, "execute", autospec=True, side_effect=Interpreter.execute
        )
        with execute as counted:
            prune(residual(blocks), 0.5, data=noise(examples, 6))
        return counted.call_count

    def test_the_ops_that_run_are_linear_in_the_depth(self):
        self.assertLess(self.ops_run(64, 40), 4.2 * self.ops_run(16, 40))

    def test_the_refit_lets_go_of_each_layers_moments(self):
        alive, most, start = weakref.WeakSet(), [], Moments.cross

        def cross(moments, centred):
            alive.add(moments)
            most.append(len(alive))
            return start(moments, centred)

        with mock.patch.object(Moments, "cross", cross):
            prune(residual(8), 0.5, data=X)
        self.assertEqual(max(most), 1)

    def test_layers_that_read_the_same_input_share_their_moments(self):
        keras.utils.set_random_seed(0)
        hidden = layers.Dense(16, "relu", name="hidden")(given := keras.Input((6,)))
        model = keras.Model(
            given, layers.Concatenate()([layers.Dense(n)(hidden) for n in (2, 3, 4)])
        )
        maker = model.get_layer("hidden")
        maker.set_weights([np.concatenate([w[..., :8], 2 * w[..., :8]], -1) for w in maker.weights])
        with mock.patch.object(Moments, "add", autospec=True, side_effect=Moments.add) as add:
            small = prune(model, 0.5, data=noise(200, 6), factor=False).model
        self.assertLess(error(model, small, noise(50, 6, seed=1)), 1e-4)
        of_inputs = {id(c.args[0]) for c in add.call_args_list if c.args[1].shape[2] >= 8}
        self.assertLen(of_inputs, 2)  # One for the ranking, and one for the refit.

    def test_targets_that_are_too_many_to_keep_give_the_same_model(self):
        model = catalogue.build("residual")
        x = kit.inputs_for(model, 40)
        kept = prune(model, 0.5, data=x).model.get_weights()
        with mock.patch.object(measurement, "_TARGET_BYTES", 0):
            self.assertAllClose(prune(model, 0.5, data=x).model.get_weights(), kept, atol=1e-6)

    def test_a_wide_convolution_loses_the_channels_that_repeat_others(self):
        keras.utils.set_random_seed(0)
        maker = layers.Conv2D(128, 1, activation="relu")
        model = chain((6, 6, 64), maker, layers.Conv2D(3, 3, padding="same"))
        maker.set_weights(
            [np.concatenate([w[..., :64], 2 * w[..., :64]], -1) for w in maker.weights]
        )
        result = prune(model, 0.5, data=noise(300, 6, 6, 64))
        self.assertCountEqual(np.array(result.structure.kept[maker.name]) % 64, range(64))
        self.assertLess(error(model, result.model, noise(20, 6, 6, 64, seed=1)), 1e-3)

    def test_the_preprocessor_sees_each_example_once(self):
        seen = []

        class Scaled(keras.Sequential):
            def preprocess_samples(self, x):
                seen.append(len(x))
                return x / 100

        model = Scaled(perceptron().layers)
        model.build((None, 6))
        small = prune(model, 0.5, data=100 * X).model
        self.assertEqual(sum(seen), len(X))
        self.assertLess(error(model, small, X), 0.1)


if __name__ == "__main__":
    tf.test.main()
