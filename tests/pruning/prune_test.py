import itertools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests import catalogue, devices, kit


def chain_flops(a, b, c):
    return 2 * (9 * 144 * 3 * a + 15 * 36 * a * b + 9 * 16 * b * c + 5 * c)


class BudgetTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(0.1, 0.25, 0.5, 0.9)
    def test_keeps_the_largest_gammas_and_leaves_no_room(self, budget):
        model = catalogue.build("chain")
        structure = mt.prune(model, budget).structure
        widths = [structure[name] for name in "abc"]
        limit = budget * chain_flops(8, 12, 10)
        self.assertLessEqual(chain_flops(*widths), limit)
        for index, name in enumerate("abc"):
            gamma = np.abs(model.get_layer(f"{name}_bn").gamma.numpy())
            self.assertCountEqual(structure.kept[name], np.argsort(-gamma)[: widths[index]])
            if widths[index] < len(gamma):
                self.assertGreater(chain_flops(*(widths + np.eye(3)[index])), limit)

    def test_absolute_budget(self):
        result = mt.prune(catalogue.build("chain"), budget=50_000)
        self.assertBetween(kit.count_flops(result.model), 48_000, 50_000)
        self.assertEqual(result.budget, 50_000)

    @parameterized.parameters(1, 1.0, 10**12, float("inf"))
    def test_budget_that_is_already_met(self, budget):
        result = mt.prune(catalogue.build("chain"), budget)
        self.assertEqual(result.structure, result.structure.original)
        self.assertEqual(result.output_shift, 0)

    def test_dead_channels_go_first(self):
        model = catalogue.build("chain")
        kit.kill(model.get_layer("c_bn"), range(5))
        result = mt.prune(model, budget=chain_flops(8, 12, 5))
        self.assertEqual(result.structure, {"a": 8, "b": 12, "c": 5, "logits": 5})

    def test_round_to(self):
        structure = mt.prune(catalogue.build("chain"), 0.5, round_to=4).structure
        widths = tuple(structure[name] for name in "abc")
        self.assertIn(widths, list(itertools.product((4, 8), (4, 8, 12), (4, 8, 10))))
        self.assertLessEqual(chain_flops(*widths), chain_flops(8, 12, 10) / 2)

    @parameterized.parameters(1, 4)
    def test_unreachable_budget_names_the_lowest_cost(self, round_to):
        model, lowest = catalogue.build("chain"), chain_flops(*[round_to] * 3)
        with self.assertRaisesRegex(mt.BudgetError, f"budget 0.01 .* is {lowest:,} FLOPs") as error:
            mt.prune(model, 0.01, round_to=round_to)
        self.assertEqual(error.exception.lowest, lowest)
        self.assertEqual(mt.prune(model, lowest, round_to=round_to).cost_after, lowest)

    @parameterized.parameters(0, -0.5, float("nan"), "25%", True)
    def test_bad_budget(self, budget):
        with self.assertRaisesRegex(mt.MorphtoolsError, "budget must be"):
            mt.prune(catalogue.build("chain"), budget)

    def test_diverged_weights_are_refused(self):
        model = catalogue.build("chain")
        model.get_layer("b_bn").gamma.assign(np.full(12, np.nan))
        with self.assertRaisesRegex(mt.MorphtoolsError, "b_bn/gamma.* NaN"):
            mt.prune(model)


class DeadChannelTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("swish", "swish"),
        ("custom_gradient", tf.custom_gradient(lambda x: (tf.nn.relu(x), lambda grad: grad))),
        ("identity_in_a_function", lambda x: tf.function(lambda y: y)(tf.nn.relu(x))),
    )
    def test_what_a_dead_channel_passes_on_is_folded_through(self, activation):
        norm = layers.BatchNormalization()
        stack = [layers.Dense(8), norm, layers.Activation(activation), layers.Dense(3)]
        model = kit.randomize(keras.Sequential([keras.Input((5,)), *stack]))
        norm.gamma.assign([0, 1] * 4)
        norm.beta.assign([0.5] * 8)
        small, x = mt.prune(model).model, kit.inputs_for(model, 8)
        self.assertEqual(small.layers[0].units, 4)
        self.assertAllClose(small(x), model(x), atol=1e-5)

    def test_resnet50(self):
        keras.utils.set_random_seed(0)
        model = keras.applications.ResNet50(
            weights=None, input_shape=(64, 64, 3), classifier_activation=None
        )
        kit.randomize(model)
        for layer in kit.norms(model):
            kit.kill(layer, slice(0, None, 3))
            layer.momentum = 0.0
        # With fresh statistics a deep net gives nearly a constant, and any cut looks exact.
        x = kit.inputs_for(model, 8)
        model(x, training=True)
        expected = model(x).numpy()
        self.assertGreater(expected.std(0).mean(), 0.05 * np.abs(expected).mean())

        result = mt.prune(model)

        self.assertEqual(result.structure["conv5_block3_3_conv"], 2048 - 683)
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        self.assertLess(result.cost_after, 0.46 * result.cost_before)
        self.assertLess(np.abs(result.model(x) - expected).max(), 1e-4 * np.abs(expected).max())

    def test_a_layer_is_never_emptied(self):
        model = catalogue.build("chain")
        kit.kill(model.get_layer("b_bn"), slice(None))
        self.assertEqual(mt.prune(model).model.get_layer("b").filters, 1)

    def test_round_to_keeps_some_dead_channels(self):
        model = catalogue.build("chain")
        kit.kill(model.get_layer("b_bn"), range(7))
        result = mt.prune(model, round_to=4)
        self.assertEqual(result.structure, {"a": 8, "b": 8, "c": 10, "logits": 5})
        self.assertLess(result.output_shift, 1e-5)

    def test_a_threshold_that_moves_the_outputs_is_reported(self):
        model = catalogue.build("chain")
        norm = model.get_layer("b_bn")
        norm.gamma.assign([0] * 6 + [1] * 6)
        norm.beta.assign([2] * 12)
        with self.assertWarnsRegex(UserWarning, "moved the outputs"):
            self.assertGreater(mt.prune(model, threshold=0.01).output_shift, 0.01)


class RebuildTest(tf.test.TestCase):
    def test_keeps_input_and_output_names(self):
        inputs = {"z": keras.Input((3,), name="z"), "a": keras.Input((2,), name="a")}
        x = kit.norm(layers.Dense(8)(layers.Concatenate()([inputs["z"], inputs["a"]])), "x")
        model = keras.Model(inputs, {"y": layers.Dense(2)(x), "b": layers.Dense(1)(x)}, name="net")
        kit.kill(model.get_layer("x_bn"), [1])
        small = mt.prune(model).model
        feed = {"z": np.ones((1, 3)), "a": np.zeros((1, 2))}
        self.assertAllClose(small(feed), model(feed))
        self.assertEqual(small.name, "net")

    def test_model_of_masked_ids(self):
        body = [layers.Dense(6), layers.BatchNormalization(), layers.GlobalAveragePooling1D()]
        embedding = [keras.Input((3,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)]
        model = keras.Sequential([*embedding, *body, layers.Dense(2)])
        kit.kill(body[1], [0, 1])
        result, ids = mt.prune(model), np.array([[5, 2, 0]])
        self.assertEqual(result.model.layers[1].units, 4)
        self.assertAllClose(result.model(ids), model(ids))
        self.assertLess(result.output_shift, 1e-5)

    def test_names_nested_layers_by_path(self):
        structure = mt.prune(catalogue.build("shared_and_nested")).structure
        self.assertContainsSubset(["conv", "block/conv", "tail/conv"], structure)

    def test_keeps_the_users_own_functions_and_array_initializers(self):
        def triple(x):
            return 3 * x

        bias = keras.initializers.Constant([1, 2, 3, 4])
        penalty = kit.as_regularizer(tf.reduce_sum)
        dense = layers.Dense(4, triple, kernel_regularizer=penalty, bias_initializer=bias)
        model = keras.Sequential(
            [keras.Input((2,)), dense, layers.BatchNormalization(), layers.Dense(2)]
        )
        kit.kill(model.layers[1], [0])
        small = mt.prune(model).model
        self.assertIsInstance(small, keras.Sequential)
        self.assertAllClose(small(np.ones((1, 2))), model(np.ones((1, 2))))
        self.assertAllClose(small.losses, [dense.kernel.numpy()[:, 1:].sum()])

    def test_keeps_adapted_statistics_and_the_dtype_policy(self):
        scaling = layers.Normalization()
        scaling.adapt(np.array([[0.0, 10.0], [4.0, 30.0]]))
        dense = layers.Dense(4, dtype="mixed_bfloat16")
        model = keras.Sequential(
            [keras.Input((2,)), scaling, dense, layers.BatchNormalization(), layers.Dense(2)]
        )
        kit.kill(model.layers[2], [0])
        small = mt.prune(model).model
        self.assertEqual(small.layers[1].dtype_policy.name, "mixed_bfloat16")
        self.assertAllClose(small(np.ones((1, 2))), model(np.ones((1, 2))))

    def test_comes_back_compiled_under_the_same_strategy(self):
        strategy = devices.mirrored_strategy()
        with strategy.scope():
            model = catalogue.build("chain")
            metric = keras.metrics.MeanAbsoluteError()
            model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", metrics=[metric])
        small = mt.prune(model, 0.5).model
        self.assertIs(small.distribute_strategy, strategy)
        self.assertEqual(small.optimizer.momentum, 0.5)
        history = small.fit(kit.inputs_for(model), np.ones((4, 5)), epochs=3, verbose=0)
        errors = history.history["mean_absolute_error"]
        self.assertLess(errors[-1], errors[0])
        self.assertEqual((metric.result(), model.optimizer.iterations.numpy()), (0, 0))

    def test_a_layer_needs_no_working_config(self):
        class Forgetful(layers.Dense):
            def get_config(self):
                return {"units": 1}

        body = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(4)]
        model = keras.Sequential([keras.Input((2,)), *body, Forgetful(3, name="last")])
        small = mt.prune(model).model
        self.assertIsInstance(small.layers[-1], Forgetful)
        self.assertAllClose(small(np.ones((1, 2))), model(np.ones((1, 2))))


if __name__ == "__main__":
    tf.test.main()
