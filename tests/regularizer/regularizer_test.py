import os

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests import catalogue, devices, kit


def gamma(model, name):
    return np.abs(model.get_layer(f"{name}_bn").gamma.numpy().astype(float))


def residual_by_hand(model, threshold=0.01):
    """Returns the cost and the term of the catalogue's residual model, from the formulas."""
    trunk, inner = np.maximum(gamma(model, "a"), gamma(model, "c")), gamma(model, "b")
    n, m = (trunk > threshold).sum(), (inner > threshold).sum()
    conv = 2 * 9 * 64
    cost = conv * 3 * n + 2 * conv * n * m + 2 * 5 * n
    return cost, (conv * 3 + 2 * conv * m + 2 * 5) * trunk.sum() + 2 * conv * n * inner.sum()


def worn_residual():
    model = catalogue.build("residual")
    for name, dead in (("a", [0, 1, 2]), ("c", [1, 2, 3]), ("b", [4, 5, 6])):
        kit.kill(model.get_layer(f"{name}_bn"), dead)
    return model


def fit_one_step(model, rate=1.0):
    """Takes one SGD step on a loss of zero, so that only extra losses move the weights."""
    if not model.compiled:
        with model.distribute_strategy.scope():
            model.compile(keras.optimizers.SGD(rate), lambda y, logits: 0 * logits[:, 0])
    return model.fit(kit.inputs_for(model), np.zeros(4), verbose=0).history["loss"][0]


class ValueTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("eager", lambda f: f),
        ("function", tf.function),
        ("xla", lambda f: tf.function(f, jit_compile=True)),
    )
    def test_follows_the_weights(self, wrap):
        model = worn_residual()
        regularizer = mt.Regularizer(model)
        values = wrap(lambda: (regularizer.cost(), regularizer.term()))
        self.assertAllClose(values(), residual_by_hand(model), rtol=1e-6)
        kit.kill(model.get_layer("b_bn"), [0])
        self.assertAllClose(values(), residual_by_hand(model), rtol=1e-6)

    def test_threshold_and_structure(self):
        model = worn_residual()
        self.assertEqual(mt.Regularizer(model).structure(), {"a": 10, "b": 6, "c": 10, "logits": 5})
        self.assertEqual(mt.Regularizer(model).structure().kept["b"], (0, 1, 2, 3, 7, 8))
        high = mt.Regularizer(model, threshold=1.0)
        self.assertAllClose((high.cost(), high.term()), residual_by_hand(model, 1.0), rtol=1e-6)

    def test_gradient_is_the_marginal_cost(self):
        model = worn_residual()
        weight = model.get_layer("b_bn").gamma
        regularizer = mt.Regularizer(model)
        with tf.GradientTape() as tape:
            term = regularizer.term()
        self.assertAllClose(tape.gradient(term, weight), 2 * (2 * 9 * 64) * 10 * np.sign(weight))

    def test_flattened_channel_owns_its_rows(self):
        model = catalogue.build("flatten")
        a, b = gamma(model, "a").sum(), gamma(model, "b").sum()
        term = (2 * 9 * 16 * 3 + 2 * 16 * 12) * a + (2 * 16 * 9 + 2 * 5) * b
        self.assertAllClose(mt.Regularizer(model).term(), term, rtol=1e-6)

    def test_depthwise_channel_scores_its_largest_gamma(self):
        @kit.keras_model((4, 4, 1))
        def build(x):
            x = layers.DepthwiseConv2D(1, depth_multiplier=2)(kit.conv(x, 3, "a", 1))
            return layers.Conv2D(5, 1)(kit.norm(x, "b"))

        model = kit.randomize(build())
        scores = np.maximum(gamma(model, "a"), gamma(model, "b").reshape(3, 2).max(1))
        expected = 2 * 16 * (1 + 2 + 2 * 5) * scores.sum()
        self.assertAllClose(mt.Regularizer(model).term(), expected, rtol=1e-6)

    def test_can_be_made_inside_a_function(self):
        model = worn_residual()
        term = tf.function(lambda: mt.Regularizer(model).term())()
        self.assertAllClose(term, residual_by_hand(model)[1], rtol=1e-6)

    @parameterized.parameters("mixed_bfloat16", "mixed_float16", "float64")
    def test_term_is_float32_under_any_policy(self, policy):
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy(policy)
        model = worn_residual()
        term = mt.Regularizer(model).term()
        self.assertEqual(term.dtype, tf.float32)
        self.assertAllClose(term, residual_by_hand(model)[1], rtol=1e-6)

    @parameterized.parameters("densenet", "depthwise", "misaligned_concats")
    def test_value_and_gradient_use_dense_ops_only(self, name):
        model = catalogue.build(name)
        regularizer = mt.Regularizer(model)
        gammas = [layer.gamma.value for layer in kit.norms(model)]
        step = tf.function(lambda: (regularizer.cost(), tf.gradients(regularizer.term(), gammas)))
        types = " ".join(op.type for op in step.get_concrete_function().graph.get_operations())
        self.assertIn("Sign", types)
        self.assertNotRegex(types, "Gather|Scatter|Segment")

    def test_traces_under_tpu_strategy(self):
        strategy = devices.tracing_tpu_strategy()
        with strategy.scope():
            model = catalogue.MODELS["residual"]()
        regularizer = mt.Regularizer(model)

        @tf.function
        def step():
            return strategy.run(regularizer.term)

        ops = step.get_concrete_function().graph.get_operations()
        self.assertLen([op for op in ops if op.type == "TPUReplicatedOutput"], 1)
        self.assertAllClose(regularizer.term(), residual_by_hand(model)[1], rtol=1e-6)


class AttachTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("one_device", tf.distribute.get_strategy), ("two_replicas", devices.mirrored_strategy)
    )
    def test_fit_steps_down_the_term(self, make_strategy):
        with make_strategy().scope():
            model = worn_residual()
        before, term = gamma(model, "b"), residual_by_hand(model)[1]
        mt.Regularizer(model).attach(1e-6)
        self.assertAllClose(fit_one_step(model), 1e-6 * term)
        self.assertAllClose(before - gamma(model, "b"), 1e-6 * 23040 * np.sign(before))

    def test_takes_effect_in_a_model_that_has_already_trained(self):
        model = worn_residual()
        regularizer = mt.Regularizer(model)
        self.assertEqual(fit_one_step(model, rate=0.0), 0)
        for strength in (1e-6, 2e-6):
            regularizer.attach(strength)
            self.assertAllClose(fit_one_step(model), strength * residual_by_hand(model)[1])
        regularizer.detach()
        regularizer.detach()
        self.assertEqual(fit_one_step(model), 0)

    def test_strength_can_be_a_variable(self):
        model, strength = worn_residual(), tf.Variable(0.0)
        mt.Regularizer(model).attach(strength)
        self.assertEqual(fit_one_step(model, rate=0.0), 0)
        strength.assign(1e-6)
        self.assertAllClose(fit_one_step(model), 1e-6 * residual_by_hand(model)[1])

    def test_joins_other_losses_and_survives_nesting_and_freezing(self):
        model = worn_residual()
        model.get_layer("a").kernel.regularizer = kit.as_regularizer(lambda _: tf.constant(7.0))
        first, second = mt.Regularizer(model), mt.Regularizer(model)
        first.attach(1e-6)
        second.attach(2e-6)
        model.get_layer("a_bn").trainable = False
        outer = keras.Sequential([keras.Input((8, 8, 3)), model])
        term = residual_by_hand(model)[1]
        self.assertAllClose(sum(outer.losses), 7 + 3e-6 * term)
        first.detach()
        self.assertAllClose(sum(outer.losses), 7 + 2e-6 * term)

    def test_is_not_saved(self):
        model, path = worn_residual(), os.path.join(self.get_temp_dir(), "attached.keras")
        mt.Regularizer(model).attach(1e-6)
        model.save(path)
        self.assertEmpty(keras.saving.load_model(path).losses)

    def test_refuses_when_no_gamma_can_move(self):
        model = worn_residual()
        model.trainable = False
        with self.assertRaisesRegex(ValueError, "No batch-norm gamma .* is trainable"):
            mt.Regularizer(model).attach(1e-6)

    @parameterized.parameters(-1, float("nan"), "1e-9", None)
    def test_refuses_a_bad_strength(self, strength):
        with self.assertRaisesRegex(ValueError, "strength must be a number"):
            mt.Regularizer(worn_residual()).attach(strength)


class Subclassed(keras.Model):
    def call(self, x):
        return x


def stack(*body, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *body])


class RefusalTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (
            "no_norm",
            lambda: stack(layers.Dense(4), layers.Dense(2)),
            "no batch-norm gamma.*group_lasso.*gate",
        ),
        (
            "no_gamma",
            lambda: stack(layers.Dense(4), layers.BatchNormalization(scale=False), layers.Dense(2)),
            "scale=True",
        ),
        (
            "only_at_the_output",
            lambda: stack(layers.Dense(4, name="d"), layers.BatchNormalization()),
            r"d: part of the model's output \(100.0% of the cost\)",
        ),
        ("no_products", lambda: stack(layers.BatchNormalization()), "no convolution or dense"),
        ("no_weights", lambda: stack(layers.ReLU()), "no convolution or dense"),
        ("not_built", lambda: keras.Sequential([layers.Dense(2)]), "not built"),
        ("subclassed", Subclassed, "Pass input_shape|not built"),
        ("tf_keras", tf_keras.Sequential, "not built"),
        ("path", lambda: "model.keras", "morphtools.load"),
    )
    def test_says_why_there_is_nothing_to_regularize(self, build, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.Regularizer(build(), "gamma")

    @parameterized.parameters(
        ({"score": "gama"}, "Did you mean 'gamma'"),
        ({"cost": "joules"}, "Expected one of: .*flops"),
        ({"threshold": -1}, "threshold must be"),
        ({"input_shape": (9, 9, 3)}, r"shape \(8, 8, 3\), found \(9, 9, 3\)"),
        ({"input_shape": [(8, 8, 3)] * 2}, "one shape for each"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.Regularizer(catalogue.build("residual"), **arguments)

    def test_open_input_size_needs_a_shape(self):
        body = [layers.Conv2D(4, 1), layers.BatchNormalization(), layers.Conv2D(2, 1)]
        model = stack(*body, shape=(None, None, 3))
        with self.assertRaisesRegex(mt.MorphtoolsError, "Pass input_shape"):
            mt.Regularizer(model)
        self.assertEqual(mt.Regularizer(model, input_shape=(5, 7, 3)).cost(), 2 * 35 * (12 + 8))


if __name__ == "__main__":
    tf.test.main()
