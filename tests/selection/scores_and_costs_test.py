import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import morphtools as mt
from morphtools import demo
from morphtools.costs import registry
from morphtools.selection import scores
from tests import catalogue, kit


def two_layers(*middle):
    keras.utils.set_random_seed(0)
    body = [layers.Dense(4, name="a"), *middle, layers.Dense(2, name="b")]
    return keras.Sequential([keras.Input((3,)), *body])


class ScoreTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(0.0, 0.25, 1.0)
    def test_group_lasso_and_its_gradient_at_zero(self, l1_fraction):
        model = two_layers()
        kernel = model.layers[0].kernel
        kernel.assign(kernel * [1, 0, 1, 1])
        w = kernel.numpy()
        scores = (1 - l1_fraction) * np.sqrt((w**2).mean(0)) + l1_fraction * np.abs(w).mean(0)
        regularizer = mt.Regularizer(model, "group_lasso", l1_fraction=l1_fraction)
        with tf.GradientTape() as tape:
            term = regularizer.term()
        self.assertAllClose(term, 2 * (3 + 2) * scores.sum())
        self.assertAllEqual(tape.gradient(term, kernel)[:, 1], [0, 0, 0])
        self.assertEqual(regularizer.structure().kept["a"], (0, 2, 3))

    def test_tied_gates_are_open_if_either_is(self):
        model = two_layers(mt.Gate(), mt.Gate())
        p = np.array([[0.9, 0.4, 0.4, 0.1], [0.1, 0.6, 0.4, 0.1]])
        for gate, row in zip(model.layers[1:3], p, strict=True):
            gate.logits.assign(np.log(row / (1 - row)))
        regularizer = mt.Regularizer(model, "gate")
        self.assertAllClose(regularizer.term(), 10 * (1 - (1 - p).prod(0)).sum())
        self.assertEqual(regularizer.cost(), 10 * 2)

    @parameterized.product(
        score=["gamma", "group_lasso", "gate"], cost=["flops", "params", "activations", "latency"]
    )
    def test_every_pair_compiles_with_dense_ops_and_prunes(self, score, cost):
        model = mt.add_gates(catalogue.build("residual"))
        regularizer = mt.Regularizer(model, score, cost)
        weights = [weight.value for weight in model.trainable_weights]

        def value_and_gradient():
            with tf.GradientTape() as tape:
                term = regularizer.term()
            return term, tf.linalg.global_norm(tape.gradient(term, weights))

        compiled = tf.function(value_and_gradient, jit_compile=True)
        self.assertAllClose(compiled(), value_and_gradient(), rtol=1e-5)
        self.assertGreater(compiled()[1], 0)
        types = " ".join(op.type for op in compiled.get_concrete_function().graph.get_operations())
        self.assertNotRegex(types, "Gather|Scatter|Segment")
        result = mt.prune(model, 0.5, cost, score)
        self.assertAllClose(result.cost_before, regularizer.cost(), rtol=1e-6)
        self.assertBetween(result.cost_after / result.cost_before, 0.45, 0.5)

    def test_more_groups_than_one_tile_holds(self):
        kernels = [tf.Variable(tf.fill([2, 2], float(i % 7 + 1))) for i in range(300)]

        def chain(x):
            for kernel in kernels:
                x @= kernel
            return x

        regularizer = mt.Regularizer(chain, "group_lasso", input_shape=(2,))
        self.assertEqual(regularizer.cost(), 300 * 8)
        self.assertAllClose(regularizer.term(), sum(2 * 8 * (i % 7 + 1) for i in range(299)))
        on_hardware = mt.Regularizer(
            chain, "group_lasso", "latency", input_shape=(2,), hardware="FLOP_LATENCY"
        )
        self.assertAllClose(on_hardware.term(), regularizer.term())

    @parameterized.parameters("gamma", "group_lasso", "gate")
    def test_each_score_shrinks_the_demo_net(self, score):
        keras.utils.set_random_seed(0)
        model = demo.resnet()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(loss=loss, metrics=["accuracy"])
        train, held_out = demo.digits()
        result = mt.shrink(model, train, 0.25, 12, held_out, score=score, verbose=False)
        self.assertBetween(kit.count_flops(result.model) / result.cost_before, 0.24, 0.25)
        self.assertLess(result.output_shift, 1e-5)
        self.assertGreater(result.metrics_after["accuracy"], 0.96)
        self.assertEqual([x.name for x in result.model.layers], [x.name for x in model.layers])


class CostTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ({"cost": "params"}, (3 + 1) * 4 + (4 + 1) * 2),
        ({"cost": "activations"}, 4 + 2),
        ({"cost": "latency", "hardware": "FLOP_LATENCY", "inference_batch": 5}, 5 * 2 * 20),
        # Float32 elements: what each of the three ops reads and writes, and the two kernels.
        ({"cost": "latency", "hardware": "T4", "inference_batch": 5}, 4 * (5 * 21 + 20) / 300),
    )
    def test_by_hand(self, options, cost):
        model = two_layers(layers.ReLU())
        self.assertAllClose(mt.Regularizer(model, "group_lasso", **options).cost(), cost)

    def test_shrink_to_a_latency(self):
        model = catalogue.build("residual")
        model.compile(loss="mse")
        x = kit.inputs_for(model)
        options = {"cost": "latency", "hardware": "V100"}
        result = mt.shrink(model, (x, model(x)), 0.7, 8, keep=["b"], verbose=False, **options)
        self.assertEqual(result.structure["b"], 9)
        before, after = (mt.Regularizer(m, threshold=0, **options) for m in (model, result.model))
        self.assertBetween(after.cost() / before.cost(), 0.6, 0.7)


class GateTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters({"temperature": 0.0}, {"straight_through": True})
    def test_opens_as_often_as_its_probability_for_the_whole_batch(self, **options):
        keras.utils.set_random_seed(0)
        masks = mt.Gate(initial_logit=1.0, **options)(tf.ones([2, 20000]), training=True).numpy()
        self.assertAllEqual(masks[0], masks[1])
        self.assertAllEqual(np.unique(masks), [0, 1])
        self.assertNear(masks.mean(), 1 / (1 + np.exp(-1)), 0.01)

    def test_function_in_inference_on_another_axis(self):
        gated = mt.gate(tf.ones([1, 2, 3]), tf.Variable([-1.0, 0.0 + np.log(3)]), False, axis=1)
        self.assertAllClose(gated, [[[0] * 3, [0.75] * 3]])
        with self.assertRaisesRegex(mt.MorphtoolsError, "each of its 3 channels"):
            mt.gate(tf.ones([1, 2, 3]), tf.Variable([1.0, 1.0]), False)

    @parameterized.parameters(("relu", False), ("tanh", True))
    def test_folds_into_weights_where_that_is_exact(self, activation, needs_rescaling):
        model = two_layers(layers.Activation(activation), layers.Dropout(0.1), mt.Gate())
        model.layers[3].logits.assign([1, -1, 2, 0.5])
        path = os.path.join(self.get_temp_dir(), "gated.keras")
        model.save(path)
        small = mt.prune(mt.load(path), score="gate").model
        x = kit.inputs_for(model)
        self.assertAllClose(small(x), model(x))
        kinds = [type(layer) for layer in small.layers]
        self.assertEqual((mt.Gate in kinds, layers.Rescaling in kinds), (False, needs_rescaling))

    def test_missing_gates_and_no_place_for_one(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "no gate.*add_gates"):
            mt.Regularizer(two_layers(), "gate")
        with self.assertRaisesRegex(mt.MorphtoolsError, "no place for a gate"):
            mt.add_gates(keras.Sequential([keras.Input((3,)), layers.Dense(2)]))


class OptionTest(parameterized.TestCase, tf.test.TestCase):
    def worn_chain(self):
        @kit.keras_model((1, 1, 3))
        def build(x):
            for name in "abcd":
                x = kit.conv(x, 4, name, 1)
            return kit.head(x)

        model = kit.randomize(build())
        for name, dead in zip("abcd", ([0, 1], [1, 2], [3], [0]), strict=True):
            kit.kill(model.get_layer(f"{name}_bn"), dead)
        return model

    @parameterized.parameters(
        ({}, [2, 2, 3, 3], 3 * 2 + 2 * 2 + 2 * 3 + 3 * 3 + 3 * 5),
        ({"keep": ["a", "d_bn"]}, [4, 2, 3, 4], 3 * 4 + 4 * 2 + 2 * 3 + 3 * 4 + 4 * 5),
        ({"tie": [["a", "b"]]}, [3, 3, 3, 3], 3 * 3 + 3 * 3 + 3 * 3 + 3 * 3 + 3 * 5),
        ({"input_boundary": ["a_bn"], "output_boundary": ["d"]}, [4, 2, 3, 4], 4 * 2 + 6 + 3 * 4),
        ({"input_boundary": ["c"]}, [4, 4, 4, 3], 4 * 3 + 3 * 5),
    )
    def test_limits(self, options, widths, macs):
        model = self.worn_chain()
        self.assertEqual(mt.Regularizer(model, **options).cost(), 2 * macs)
        result = mt.prune(model, **options)
        self.assertEqual([result.model.get_layer(name).filters for name in "abcd"], widths)
        self.assertLess(result.output_shift, 1e-5)

    def test_keep_a_nested_model(self):
        structure = mt.prune(catalogue.build("shared_and_nested"), 0.7, keep=["block"]).structure
        self.assertEqual(structure["block/conv"], 9)

    @parameterized.parameters(
        ({"keep": ["logit"]}, "Did you mean 'logits'"),
        ({"keep": "a"}, "list of layer names"),
        ({"tie": ["a", "b"]}, "list of lists"),
        ({"tie": [["a", "logits"]]}, r"of one width. Found \{'a': \[4\], 'logits': \[5\]\}"),
        ({"kep": ["a"]}, "Did you mean 'keep'"),
        ({"hardware": "V100"}, "applies to 'latency' and 'tpu_cycles' only"),
        ({"cost": "latency", "hardware": "TPUv6"}, "Did you mean 'TPUv6e'"),
        ({"score": "group_lasso", "l1_fraction": 2}, "at most 1"),
    )
    def test_mistakes(self, options, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.Regularizer(self.worn_chain(), **options)

    def test_expand(self):
        regularizer = mt.Regularizer(self.worn_chain())
        structure = regularizer.structure()
        doubled = 2 * (3 * 4 + 4 * 4 + 4 * 6 + 6 * 6 + 6 * 5)
        self.assertEqual(list(regularizer.expand(structure, doubled).values()), [4, 4, 6, 6, 5])
        self.assertEqual(list(regularizer.expand(structure, doubled - 1).values()), [3, 3, 5, 5, 5])
        with self.assertRaisesRegex(mt.BudgetError, "with this structure is 80 FLOPs"):
            regularizer.expand(structure, 79)


class ExtendTest(parameterized.TestCase, tf.test.TestCase):
    def test_op_rule(self):
        x = keras.Input((3,))
        model = keras.Model(x, layers.Dense(2)(ops.sinh(kit.norm(layers.Dense(4)(x), "a"))))
        kit.kill(model.get_layer("a_bn"), [0])
        with self.assertRaisesRegex(mt.MorphtoolsError, "Sinh op"):
            mt.prune(model)
        mt.extend.register_op_rule("Sinh")
        self.assertEqual(mt.prune(model).cost_after, 2 * 3 * (3 + 2))

    @parameterized.parameters(("peak", "energy"), ("data", "time"), ("gamma", "flops"))
    def test_score_and_cost(self, score, cost):
        self.enter_context(mock.patch.dict(registry.COSTS))
        self.enter_context(mock.patch.dict(scores.SCORES))
        mt.extend.register_score(score, lambda w: tf.reduce_max(tf.abs(w), 0), threshold=0.5)
        mt.extend.register_cost(cost, lambda op, i, o: 3 * op.taps * i * o + 7 * o + 1, "pJ")
        model = two_layers()
        model.layers[0].kernel.assign([[1, 0.4, -2, 0]] * 3)
        regularizer = mt.Regularizer(model, score, cost)
        self.assertEqual(regularizer.cost(), (3 * 3 * 2 + 7 * 2 + 1) + (3 * 2 * 2 + 7 * 2 + 1))
        self.assertAllClose(regularizer.term(), (3 * 3 + 7 + 3 * 2) * 3.4)
        self.assertEqual(mt.prune(model, 40, cost, score).structure.kept["a"], (2,))

    @parameterized.parameters("latency", "tpu_cycles")
    def test_a_chip_has_the_same_names_for_every_cost(self, cost):
        model = catalogue.build("chain")
        costs = {
            float(mt.Regularizer(model, cost=cost, hardware=name).cost())
            for name in ("TPUv5e", "v5e", "V5E")
        }
        self.assertLen(costs, 1)

    def test_hardware(self):
        mt.extend.register_hardware("abacus", 0.5, 1e9)
        regularizer = mt.Regularizer(two_layers(), "group_lasso", "latency", hardware="abacus")
        self.assertAllClose(regularizer.cost(), 2 * 20 / 0.5)

    def test_refusals(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "built in"):
            mt.extend.register_hardware("V100", 1, 1)
        mt.extend.register_cost("square", lambda op, i, o: o * o, "units")
        with self.assertRaisesRegex(mt.MorphtoolsError, "must have the form"):
            mt.Regularizer(two_layers(), "group_lasso", "square")
        mt.extend.register_cost("tiled", lambda op, i, o: i * (o + o % 2 * (o > 4)), "units")
        with self.assertRaisesRegex(mt.MorphtoolsError, "must have the form"):
            mt.Regularizer(two_layers(layers.Dense(16)), "group_lasso", "tiled")
        mt.extend.register_score("total", tf.reduce_sum, 0.1)
        with self.assertRaisesRegex(mt.MorphtoolsError, "one number for each"):
            mt.Regularizer(two_layers(), "total").term()


if __name__ == "__main__":
    tf.test.main()
