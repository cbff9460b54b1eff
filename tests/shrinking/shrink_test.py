import contextlib
import io
import os
import re
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.frontend import keras_adapter
from morphtools.selection.analysis import by_weights
from morphtools.selection.target import Target
from morphtools.shrinking.cost_ramp import CostRamp
from morphtools.shrinking.guidance import Guidance
from morphtools.trainer import batch_norm_refresh
from morphtools.trainer.loop import Loop
from tests import catalogue, devices, kit
from tests.shrinking import steps

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(512, 6)).astype("float32")
Y = X[:, :3].argmax(1)


def perceptron(activation="relu", outputs=3, **compile_options):
    keras.utils.set_random_seed(0)
    x = features = keras.Input((6,))
    for name in "ab":
        x = kit.norm(layers.Dense(24, name=name)(x), name, activation)
    model = keras.Model(features, layers.Dense(outputs, name="out")(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(**{"optimizer": "sgd", "loss": loss, "metrics": ["accuracy"], **compile_options})
    return model


def shrink(model, train=(X, Y), budget=0.3, epochs=1, **options):
    return mt.shrink(model, train, budget, epochs, **{"verbose": False, **options})


def accuracy(model):
    return np.mean(model(X).numpy().argmax(1) == Y)


class ShrinkTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("one_device", tf.distribute.get_strategy, {}),
        ("xla", tf.distribute.get_strategy, {"jit_compile": True}),
        ("two_replicas", devices.mirrored_strategy, {}),
    )
    def test_learns_within_the_budget(self, make_strategy, options):
        with make_strategy().scope():
            model = perceptron(**options)
        weights = [variable.numpy() for variable in model.variables + model.optimizer.variables]

        result = shrink(model, epochs=12, validation_data=(X, Y))

        flops = kit.count_flops(result.model)
        self.assertEqual(result.cost_after, flops)
        self.assertBetween(flops / kit.count_flops(model), 0.29, 0.3)
        self.assertLess(result.output_shift, 1e-5)
        self.assertGreater(accuracy(result.model), 0.93)
        self.assertAllClose(result.metrics_before["accuracy"], accuracy(model))
        self.assertAllClose(result.metrics_after["accuracy"], accuracy(result.model))
        loss = result.model.loss(Y, result.model(X))
        self.assertAllClose(result.metrics_after["loss"], loss, rtol=1e-4)
        for variable, old in zip(model.variables + model.optimizer.variables, weights, strict=True):
            self.assertAllEqual(variable.numpy(), old)
        costs = [epoch["cost"] for epoch in result.history]
        self.assertLen(costs, 12)
        self.assertEqual(costs, sorted(costs, reverse=True))
        self.assertIsInstance(result.model.optimizer, keras.optimizers.SGD)

    @parameterized.parameters("depthwise", "densenet", "grouped", "one_dimension", "unet")
    def test_cut_is_exact(self, name):
        model = catalogue.build(name)
        model.compile(loss="mse")
        x = kit.inputs_for(model, 16)
        result = shrink(model, (x, model(x)), 0.5, 4, batch_size=4, method="saliency")
        self.assertLess(result.output_shift, 1e-5)
        self.assertLessEqual(kit.count_flops(result.model), kit.count_flops(model) / 2)

    def test_regularizer_method_learns_within_the_budget(self):
        result = shrink(perceptron(), epochs=12, method="regularizer")
        self.assertBetween(kit.count_flops(result.model) / result.cost_before, 0.29, 0.3)
        self.assertGreater(accuracy(result.model), 0.93)
        self.assertGreater(result.history[0]["penalty"], 0)

    def test_cut_is_exact_where_zero_does_not_stay_zero(self):
        self.assertLess(shrink(perceptron("sigmoid")).output_shift, 1e-5)

    def test_a_single_step_still_meets_the_budget(self):
        result = shrink(perceptron(), (X[:5], Y[:5]), round_to=4)
        self.assertLessEqual(result.cost_after, 0.3 * result.cost_before)
        self.assertEqual((result.structure["a"] % 4, result.structure["b"] % 4), (0, 0))
        self.assertLess(result.output_shift, 1e-5)

    @parameterized.parameters(1e-3, 1e3)
    def test_strength_follows_the_size_of_the_loss(self, scale):
        def first_strength(weight):
            model = perceptron(loss="mse", loss_weights=weight, metrics=None)
            return shrink(model, (X, X[:, :3]), epochs=4, method="regularizer").history[0][
                "strength"
            ]

        self.assertAllClose(first_strength(scale) / first_strength(1.0) / scale, 1, rtol=0.05)

    def test_several_inputs_and_outputs_with_sample_weights(self):
        model = catalogue.build("two_inputs_two_outputs")
        model.compile(loss=["mse", "mae"], metrics=[["mae"], []])
        x = kit.inputs_for(model, 8)
        data = (x, [np.ones((8, 5)), np.zeros((8, 3))], np.arange(8.0))
        result = shrink(model, data, 0.5, validation_data=data)
        expected = result.model.evaluate(*data[:2], sample_weight=data[2], return_dict=True)
        self.assertAllClose(result.metrics_after, expected, rtol=1e-4)

    def test_datasets_of_unknown_and_endless_length(self):
        batches = tf.data.Dataset.from_tensor_slices((X[:100], Y[:100])).batch(32)
        with steps.recorded_loops() as loops:
            shrink(perceptron(), batches.filter(lambda x, y: True), epochs=2)
            shrink(perceptron(), batches.repeat(), epochs=2, steps_per_epoch=3)
        self.assertEqual([taken for _, taken in loops], [3, 2 * 4, 2, 2 * 3])

    def test_given_optimizer_is_used_and_left_alone(self):
        model, optimizer = perceptron(), keras.optimizers.SGD(0.0)
        result = shrink(model, optimizer=optimizer)
        kernel = model.get_layer("a").kernel.numpy()[:, result.structure.kept["a"]]
        self.assertAllEqual(result.model.get_layer("a").kernel, kernel)
        self.assertFalse(optimizer.built)

    def test_metric_without_a_config_keeps_its_arguments(self):
        class Constant(keras.metrics.Mean):
            def __init__(self, value=0.0, **options):
                super().__init__(**options)
                self.constant = value

            def update_state(self, y_true, y_pred, sample_weight=None):
                super().update_state(self.constant)

        model = perceptron(metrics=[Constant(7.0, name="seven")])
        self.assertEqual(shrink(model, validation_data=(X, Y)).metrics_after["seven"], 7)

    def test_inside_the_strategys_scope(self):
        with devices.mirrored_strategy().scope():
            result = shrink(perceptron(), (X[:128], Y[:128]), score="gate")
        self.assertLessEqual(kit.count_flops(result.model), 0.3 * result.cost_before)

    def test_mixed_float16(self):
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy("mixed_float16")
        result = shrink(perceptron(), epochs=8)
        self.assertGreater(accuracy(result.model), 0.85)
        self.assertEqual(result.model.get_layer("a").compute_dtype, "float16")

    @parameterized.named_parameters(("terminal", "1", True), ("piped", "0", False))
    def test_progress(self, is_terminal, has_bar):
        environment = {"TTY_COMPATIBLE": is_terminal, "TERM": "xterm", "COLUMNS": "100"}
        with (
            mock.patch.dict(os.environ, environment),
            contextlib.redirect_stderr(io.StringIO()) as out,
        ):
            shrink(perceptron(), epochs=2, verbose=True)
        line = r"epoch 2/2  loss \d\.\d+  accuracy 0\.\d+  cost (29\.\d|30\.0)% \(budget 30.0%\)"
        self.assertRegex(out.getvalue(), line)
        self.assertEqual(bool(re.search("━|\x1b", out.getvalue())), has_bar)


class CostRampTest(parameterized.TestCase, tf.test.TestCase):
    def steer(self, dead, model=None):
        model = model or perceptron()
        kit.kill(model.get_layer("a_bn"), range(dead))
        analysis = by_weights(keras_adapter.trace(model), "gamma", "flops")
        return model, CostRamp.aimed(analysis, Target(0.3), 100, "regularizer")

    @parameterized.named_parameters(("behind", 0, True), ("ahead", 12, False))
    def test_strength_rises_only_while_the_cost_is_above_the_ramp(self, dead, rises):
        _, ramp = self.steer(dead)
        before = ramp.strength.penalty()
        ramp.run_round(1)
        self.assertNotEqual(ramp.strength.penalty(), before)
        self.assertEqual(bool(ramp.strength.penalty() > before), rises)

    def test_chosen_channels_fade_linearly_and_stay_at_zero(self):
        model, ramp = self.steer(0)
        gamma = model.get_layer("b_bn").gamma
        ramp.run_round(75)
        lowest = []
        for _ in range(25):
            ramp.fader.step()
            lowest.append(gamma.numpy().min())
        self.assertAllClose(lowest, np.linspace(1, 0, 26)[1:])
        chosen = gamma.numpy() == 0
        gamma.assign(np.full(24, 2.0))
        ramp.fader.step()
        self.assertAllEqual(gamma, np.where(chosen, 0, 2))

    def test_two_replicas_take_the_step_of_one(self):
        def step_under(strategy):
            with strategy.scope():
                model = perceptron(loss=lambda y, logits: 0 * logits[:, 0])
            _, ramp = self.steer(0, model)
            batches = tf.data.Dataset.from_tensors((X[:8], Y[:8]))
            batch = next(iter(strategy.experimental_distribute_dataset(batches)))
            Loop(model, (X, Y), Guidance(model, ramp)).train_step(batch)
            return model.get_layer("b_bn").gamma.numpy()

        strength = 0.5 / kit.count_flops(perceptron())
        expected = np.full(24, 1 - 0.01 * strength * 2 * (24 + 3))
        self.assertAllClose(step_under(tf.distribute.get_strategy()), expected)
        self.assertAllClose(step_under(devices.mirrored_strategy()), expected)


class StatisticsTest(tf.test.TestCase):
    def test_shared_layers_are_measured_and_frozen_ones_kept(self):
        shared, frozen, inferring = (layers.BatchNormalization() for _ in range(3))
        frozen.trainable = False
        x = keras.Input((6,))
        model = keras.Model(x, shared(x) + shared(x) + frozen(x) + inferring(x, training=False))
        model.compile(loss="mse")
        data = 3 * X + 5
        loop, weights = Loop(model, (data, data)), batch_norm_refresh.statistics_of(model)
        batch_norm_refresh.measure(loop, weights, iter([(data, data)] * 9), 3)
        self.assertAllClose(shared.moving_mean, data.mean(0), rtol=1e-3)
        self.assertAllClose(shared.moving_variance, data.var(0), rtol=1e-3)
        self.assertAllEqual(frozen.moving_variance, np.ones(6))


def dataset(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays)


class RefusalTest(parameterized.TestCase):
    def test_unreachable_budget_comes_before_any_training(self):
        lowest = 2 * (6 + 1 + 3)
        with (
            mock.patch.object(Loop, "__init__") as loop,
            self.assertRaisesRegex(mt.BudgetError, f"budget 0.001 .* possible is {lowest} FLOPs"),
        ):
            shrink(perceptron(), budget=0.001)
        loop.assert_not_called()

    def test_frozen_model(self):
        model = perceptron()
        model.trainable = False
        with self.assertRaisesRegex(mt.MorphtoolsError, "no trainable weights"):
            shrink(model)

    def test_model_without_a_loss(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "not compiled"):
            shrink(catalogue.build("chain"))
        with self.assertRaisesRegex(mt.MorphtoolsError, "loss cannot be computed"):
            shrink(perceptron(loss=None))

    @parameterized.named_parameters(
        ("not_batched", lambda: {"train": dataset(X, Y)}, "must be batched"),
        ("endless", lambda: {"train": dataset(X, Y).batch(8).repeat()}, "steps_per_epoch"),
        ("empty_dataset", lambda: {"train": dataset(X, Y).batch(8).take(0)}, "no examples"),
        ("no_data", lambda: {"train": "data.npz"}, r"arrays x, \(x, y\)"),
        ("no_labels_and_no_teacher", lambda: {"train": X, "distill": False}, "has no labels"),
        ("empty", lambda: {"train": (X[:0], Y[:0])}, "no examples"),
        ("unequal", lambda: {"train": (X, Y[:9])}, r"\[512, 9\]"),
        ("wrong_shape", lambda: {"train": (X[:, :5], Y)}, r"\(None, 6\), but train gives"),
        ("wrong_validation", lambda: {"validation_data": (X[:, :5], Y)}, "validation_data gives"),
        (
            "one_hot",
            lambda: {"train": dataset(X, np.eye(3)[Y]).batch(8)},
            "loss cannot be computed",
        ),
        ("label_too_large", lambda: {"train": (X, Y + 1)}, "has the label 3"),
        ("label_in_a_dataset", lambda: {"train": dataset(X, Y + 1).batch(64)}, "has the label 3"),
        ("misspelt_method", lambda: {"method": "salience"}, "Did you mean 'saliency'"),
        ("unused_gates", lambda: {"method": "saliency", "score": "gate"}, "no use of the score"),
        ("nan", lambda: {"train": (X * np.nan, Y)}, "x in train holds NaN"),
        ("no_epochs", lambda: {"epochs": 0}, "epochs must be"),
        ("two_rates", lambda: {"optimizer": "sgd", "learning_rate": 0.1}, "not both"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            shrink(perceptron("tanh"), **arguments())


if __name__ == "__main__":
    tf.test.main()
