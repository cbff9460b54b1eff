"""What each kind of hard model needs beyond the catalogue's properties, in both libraries."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit, own_layers
from tests.kit import conv, head, layers, norm


def make(body, shape=(6, 6, 3)):
    kit.library.utils.set_random_seed(0)
    return kit.randomize(kit.keras_model(shape)(body)())


class HardModels(parameterized.TestCase, tf.test.TestCase):
    library = ""

    def setUp(self):
        super().setUp()
        self.module = self.enter_context(kit.using(self.library))

    def assert_same_outputs(self, model, small):
        x = kit.inputs_for(model)
        self.assertAllClose(small(x), model(x), atol=2e-5)

    def test_each_group_loses_its_own_channels(self):
        model = make(lambda x: head(conv(conv(x, 8, "a"), 6, "b", groups=2)))
        kit.kill(model.get_layer("a_bn"), [0, 1, 6, 7])
        kit.kill(model.get_layer("b_bn"), [0, 3, 5])  # The second group can spare only one.
        result = mt.prune(model)
        self.assertEqual(result.structure.kept["a"], (2, 3, 4, 5))
        self.assertEqual(result.structure.kept["b"], (1, 2, 3, 4))
        self.assertEqual(result.model.get_layer("b").kernel.shape, (3, 3, 2, 4))
        self.assert_same_outputs(model, result.model)

    def test_every_group_feels_the_same_pressure(self):
        model = make(lambda x: head(conv(conv(x, 8, "a"), 6, groups=2)))
        gamma = model.get_layer("a_bn").gamma
        with tf.GradientTape() as tape:
            term = mt.Regularizer(model).term()
        self.assertAllClose(abs(tape.gradient(term, gamma)), np.full(8, 2 * 36 * 9 * (3 + 3)))

    def test_an_equal_split_stays_equal_and_another_need_not(self):
        for at, kept in ((2, (0, 2, 3, 5, 6, 7)), ([4], (0, 3, 5, 6, 7))):

            def body(x, at=at):
                left, right = kit.ops.split(conv(x, 8, "whole"), at, -1)
                return head(layers.Concatenate()([conv(right, 4), left]))

            model = make(body)
            model.get_layer("whole_bn").gamma.assign([1, 0, 1e-9, 1, 0, 1, 1, 1])
            kit.zero(model.get_layer("whole_bn").beta, [1, 2, 4])
            result = mt.prune(model)
            self.assertEqual(result.structure.kept["whole"], kept)
            self.assert_same_outputs(model, result.model)

    def test_dead_heads_and_hidden_units_go(self):
        model = make(lambda x: catalogue.encoder_block(x, 4, 3, 10, "one"), (5, 6))
        for weight in model.get_layer("one_attention").weights[:6]:
            kit.zero(weight, [0, 2], axis=-2)
        kit.zero(model.get_layer("one_hidden").kernel, [1, 2, 3])
        result = mt.prune(model, score="group_lasso")
        self.assertEqual(result.structure.kept["one_attention/heads"], (1, 3))
        self.assertEqual(result.structure["one_hidden"], 7)
        config = result.model.get_layer("one_attention").get_config()
        self.assertEqual((config["num_heads"], config["key_dim"]), (2, 3))
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        self.assert_same_outputs(model, result.model)

    def test_attention_written_by_hand(self):
        def body(x):
            query, key, value = (norm(layers.Dense(8)(x), name, None) for name in "qkv")
            weights = layers.Softmax()(kit.ops.matmul(query, layers.Permute((2, 1))(key)) / 3)
            return layers.Dense(2)(kit.ops.matmul(weights, value))

        model = make(body, (5, 3))
        for name, channels in {"q": [0, 1, 2], "k": [0, 1], "v": [5]}.items():
            kit.kill(model.get_layer(f"{name}_bn"), channels)
        result = mt.prune(model)
        self.assertCountEqual(result.structure.values(), [6, 6, 7, 2])
        self.assertEqual(result.cost_after, 2 * 5 * ((3 + 5) * (6 + 7) + 3 * 6 + 7 * 2))
        self.assert_same_outputs(model, result.model)

    @parameterized.named_parameters(
        ("into_a_bias", lambda x: head(layers.Conv2D(4, 3, activation="relu")(x))),
        ("into_a_batch_norm", lambda x: head(conv(x, 4, size=1, use_bias=False))),
        ("after_a_flatten", lambda x: layers.Dense(3)(layers.Flatten()(layers.ZeroPadding2D()(x)))),
        ("through_a_separable_conv", lambda x: head(layers.SeparableConv2D(4, 3)(x))),
        ("through_groups", lambda x: head(layers.Conv2D(4, 1, groups=2)(x))),
    )
    def test_beta_of_a_dead_channel_is_folded(self, tail):
        model = make(lambda x: tail(conv(x, 6, "a", activation="sigmoid")))
        kit.zero(model.get_layer("a_bn").gamma, [1, 3])
        result = mt.prune(model)
        self.assertEqual(result.structure["a"], 4)
        self.assertLess(result.output_shift, 1e-5)
        self.assert_same_outputs(model, result.model)

    def test_beta_that_cannot_be_folded_exactly_stays(self):
        model = make(lambda x: layers.Conv2D(2, 3, padding="same")(conv(x, 6, "a")))
        kit.zero(model.get_layer("a_bn").gamma, [1, 3])
        model.get_layer("a_bn").beta.assign(np.ones(6, "float32"))
        self.assert_same_outputs(model, mt.prune(model).model)

    def test_layer_with_no_config_is_copied_and_shares_nothing(self):
        residual = own_layers.of(self.module).Residual(layers.Conv2D(4, 1))
        model = make(lambda x: head(residual(conv(conv(x, 6, "a"), 4))))
        kit.kill(model.get_layer("a_bn"), [1])
        small = mt.prune(model).model
        self.assert_same_outputs(model, small)
        before = model.get_weights()
        small.compile("sgd", "mse")
        small.train_on_batch(kit.inputs_for(model), np.ones((4, 5)))
        self.assertAllClose(model.get_weights(), before, rtol=0, atol=0)
        self.assertNotAllClose(small.get_layer(residual.name).inner.kernel, residual.inner.kernel)

    def test_layers_of_both_libraries_are_an_error(self):
        stranger = (tf_keras if self.module is keras else keras).layers.ReLU(name="stranger")

        class Host(self.module.layers.Layer):
            def compute_output_shape(self, shape):
                return shape

            def call(self, x):
                return self.guests[0](x)

        host = Host()
        host.guests = [stranger]
        model = make(lambda x: head(host(conv(x, 4))))
        for entry in (mt.prune, mt.Regularizer):
            with self.assertRaisesRegex(mt.MorphtoolsError, "mixes Keras 3 and tf_keras.*stranger"):
                entry(model)

    @parameterized.parameters("mixed_float16", "mixed_bfloat16")
    def test_mixed_precision(self, policy):
        self.module.mixed_precision.set_global_policy(policy)
        try:
            model = catalogue.build("residual", library=self.library)
            model.compile("adam", "mse")
        finally:
            self.module.mixed_precision.set_global_policy("float32")
        self.assertEqual(mt.Regularizer(model).term().dtype, tf.float32)
        kit.kill(model.get_layer("b_bn"), [1, 2])
        small = mt.prune(model).model
        self.assertEqual({each.dtype_policy.name for each in [small, *small.layers[1:]]}, {policy})
        self.assertIs(type(small.optimizer), type(model.optimizer))
        x = kit.inputs_for(model)
        self.assertAllClose(*(tf.cast(m(x), tf.float32) for m in (small, model)), atol=0.05)
        self.assertTrue(np.isfinite(small.train_on_batch(x, np.ones((4, 5)))))

    def test_no_gamma_is_an_error_that_points_onward(self):
        model = make(lambda x: head(norm(layers.Conv2D(4, 1)(x), scale=False)))
        with self.assertRaisesRegex(mt.MorphtoolsError, "group_lasso.*gate"):
            mt.prune(model, 0.5, score="gamma")

    @parameterized.parameters(
        ("groups_of_several_sizes", "gamma"),
        ("unequal_split_and_slices", "gate"),
        ("transformer", "group_lasso"),
    )
    def test_shrink_cuts_exactly(self, name, score):
        model = catalogue.build(name, library=self.library)
        model.compile("sgd", "mse", metrics=["mae"])
        data = kit.inputs_for(model, 32), np.ones((32, 5))
        result = mt.shrink(model, data, 0.3, 2, data, score=score, batch_size=4, verbose=False)
        self.assertLess(result.output_shift, 1e-5)
        self.assertBetween(kit.count_flops(result.model) / kit.count_flops(model), 0.25, 0.3)
        self.assertLess(result.history[1]["loss"], result.history[0]["loss"])
        self.assertAllClose(
            result.model.evaluate(*data, verbose=0)[0], result.metrics_after["loss"]
        )


class Keras3Test(HardModels):
    library = "keras"


class TfKerasTest(HardModels):
    library = "tf_keras"

    def test_sizes_read_at_run_time(self):
        def body(x):
            x = conv(x, 6, "free")
            sizes = tf.shape(x)
            x = tf.reshape(x, [sizes[0], sizes[1] * sizes[2], 6])
            x = norm(layers.Dense(4, name="scaled")(x), "scaled")
            x = x / tf.sqrt(tf.cast(tf.shape(x)[-1], tf.float32))
            return layers.Dense(2)(x)

        model = make(body)
        for name in ("free_bn", "scaled_bn"):
            kit.kill(model.get_layer(name), [1])
        result = mt.prune(model)
        self.assertEqual((result.structure["free"], result.structure["scaled"]), (5, 4))
        self.assertIn("computes with their number", str(mt.explain(model, "scaled")))
        self.assert_same_outputs(model, result.model)

    def test_added_losses_and_metrics_survive(self):
        x = tf_keras.Input((3,))
        hidden = norm(layers.Dense(4)(x), "a")
        model = tf_keras.Model(x, layers.Dense(2)(hidden))
        model.add_loss(tf.reduce_mean(model.output**2))
        model.add_metric(tf.reduce_max(model.output), name="peak")
        model.compile("sgd")
        kit.kill(model.get_layer("a_bn"), [1])
        small, data = mt.prune(model).model, kit.inputs_for(model)
        self.assertLess(small.count_params(), model.count_params())
        self.assertAllClose(
            *(m.evaluate(data, verbose=0, return_dict=True) for m in (small, model))
        )


del HardModels

if __name__ == "__main__":
    tf.test.main()
