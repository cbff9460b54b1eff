"""A budget is an upper bound, also where the work depends on the data."""

import json
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests.v1_graphs import v1_graph

X = np.random.default_rng(0).normal(size=(32, 16)).astype("float32")
# The FLOPs of `Block.step`, and of the dense layers after the block for each of their 64 units.
STEP, UNIT = 2 * 2 * 16 * 32, 2 * (16 + 4)


class Block(layers.Layer):
    def __init__(self, flow, **options):
        super().__init__(name="block", **options)
        self.flow = flow

    def build(self, shape):
        self.up, self.down = self.add_weight((16, 32)), self.add_weight((32, 16))

    def step(self, x):
        return tf.tanh(x @ self.up) @ self.down

    def call(self, x):
        return self.flow(self.step, x)

    def compute_output_shape(self, shape):
        return shape


def model_with(block):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((16,)), block, layers.Dense(64, "relu"), layers.Dense(4)])


def is_high(x):
    return tf.reduce_sum(x) > 0


def cond(step, x):
    return tf.cond(is_high(x), lambda: step(x), lambda: step(step(x)))


def case(step, x):
    branches = [lambda: x, lambda: step(step(step(x))), lambda: step(x)]
    return tf.switch_case(tf.cast(x[0, 0], tf.int32), branches)


def loop(step, x, most=None):
    return tf.while_loop(is_high, lambda x: [-abs(step(x))], [x], maximum_iterations=most)[0]


def counter(step, x):
    body = lambda i, x: [i + 2, step(x)]  # noqa: E731
    return tf.while_loop(lambda i, x: (i < 7) & is_high(x), body, [0, x])[1]


def fractions(step, x):
    return tf.while_loop(lambda t, x: t < 1, lambda t, x: [t + 0.25, step(x)], [0.0, x])[1]


def open_sizes(step, x):
    return x + tf.reduce_sum(step(tf.boolean_mask(x, x[:, 0] > 0)))


def python(step, x):
    return tf.ensure_shape(tf.py_function(step, [x], x.dtype), x.shape)


def python_in_a_case(step, x):
    return tf.switch_case(tf.cast(x[0, 0], tf.int32), [lambda: x, lambda: python(step, x)])


class WorstCaseTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("cond", cond, 2),
        ("case", case, 3),
        ("maximum_iterations", lambda step, x: loop(step, x, 5), 5),
        ("counter", counter, 4),
        ("beside_a_cond", lambda step, x: step(cond(step, x)), 3),
        ("cond_in_a_loop", lambda step, x: loop(lambda x: cond(step, x), x, 3), 6),
        ("loop_in_a_cond", lambda step, x: cond(lambda x: loop(step, x, 4), x), 8),
    )
    def test_a_budget_counts_the_worst_case(self, flow, steps):
        model, fixed = model_with(Block(flow)), steps * STEP
        with self.assertRaisesRegex(mt.BudgetError, "block: .* worst case") as refusal:
            mt.prune(model, 2000)
        self.assertEqual(refusal.exception.lowest, fixed + UNIT)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = mt.prune(model, fixed + 10 * UNIT)
        self.assertEmpty([each for each in caught if "not counted" in str(each.message)])
        self.assertEqual(result.model.layers[1].units, 10)
        self.assertEqual(result.cost_before, fixed + 64 * UNIT)
        self.assertEqual(result.cost_after, fixed + 10 * UNIT)

    def test_a_share_is_of_the_worst_case(self):
        model = model_with(Block(cond))
        with self.assertRaises(mt.BudgetError):
            mt.prune(model, 0.5)
        units = mt.prune(model, 0.8, data=X, verbose=False).model.layers[1].units
        self.assertEqual(units, (0.8 * (2 * STEP + 64 * UNIT) - 2 * STEP) // UNIT)

    def test_shrink_expand_and_check_count_it_too(self):
        model, budget = model_with(Block(cond)), 2 * STEP + 10 * UNIT
        model.compile("sgd", "mse", jit_compile=False)
        small = mt.shrink(model, (X, X[:, :4]), budget, 2, batch_size=8, verbose=False).model
        self.assertEqual(small.layers[1].units, 10)
        regularizer = mt.Regularizer(model)
        widths = regularizer.expand(regularizer.structure(), 2 * STEP + 100 * UNIT)
        self.assertEqual(widths[model.layers[1].name], 100)
        self.assertEqual(mt.check(model, "prunable").lowest_cost, 2 * STEP + UNIT)

    @parameterized.parameters("flops", "activations", "bit_ops", "latency", "tpu_cycles")
    def test_each_cost_takes_its_own_costliest_branch(self, cost):
        def wide(x):
            return x @ tf.ones((16, 64)) @ tf.ones((64, 16))

        def deep(x):
            for _ in range(6):
                x = x @ tf.ones((16, 16))
            return x

        def of(flow):
            return float(mt.Regularizer(model_with(Block(lambda _, x: flow(x))), cost=cost).cost())

        either = of(lambda x: tf.cond(x[0, 0] > 0, lambda: wide(x), lambda: deep(x)))
        self.assertAllClose(either, max(of(wide), of(deep)))

    def test_parameters_in_the_branches_of_a_function(self):
        model = model_with(Block(cond))
        function = tf.function(lambda x: model(x))
        regularizer = mt.Regularizer(function, cost="params", input_shape=(16,))
        self.assertEqual(regularizer.cost(), model.count_params())

    @parameterized.parameters(loop, fractions, open_sizes, python, python_in_a_case)
    def test_an_absolute_budget_is_refused_where_there_is_no_worst_case(self, flow):
        model = model_with(Block(flow))
        refusal = "absolute.* cost of block.* is not counted.*maximum_iterations"
        for budget in (2000, {"params": 0.9, "flops": 2000}):
            with self.assertRaisesRegex(mt.MorphtoolsError, refusal):
                mt.prune(model, budget)
        regularizer = mt.Regularizer(model)
        with self.assertRaisesRegex(mt.MorphtoolsError, refusal):
            regularizer.expand(regularizer.structure(), 10_000)

    def test_the_ways_out_of_a_refusal(self):
        model = model_with(Block(loop))
        with self.assertWarnsRegex(UserWarning, "block is not counted.* share, are of the rest"):
            self.assertEqual(mt.prune(model, 0.5).model.layers[1].units, 32)
        self.assertBetween(mt.prune(model, 2000, "params").model.count_params(), 1980, 2000)
        result = mt.prune(model, 10 * UNIT, input_boundary=["block"])
        self.assertEqual(result.model.layers[1].units, 10)

    def test_a_v1_loop_is_uncounted_only_with_a_product(self):
        with v1_graph(False):
            x = tf.map_fn(tf.abs, tf.zeros([1, 16]))
            kernel = tf.compat.v1.get_variable("kernel", [16, 16])
            once = x @ kernel
            again = tf.compat.v1.while_loop(is_high, lambda y: y @ kernel, [once], name="cell")
            found = [(each.uncounted, each.macs) for each in map(mt.profile, (once, again))]
        self.assertEqual(found, [((), 16 * 16), (("cell",), 16 * 16)])


class StoredStateTest(tf.test.TestCase):
    def test_a_state_whose_cost_left_the_branches_out_restores(self):
        regularizer = mt.Regularizer(model_with(Block(cond)), "group_lasso")
        widths = {key: value for key, value in regularizer.identity().items() if "width" in key}
        identity = {"score": "group_lasso", "cost": "flops", "full cost": 64.0 * UNIT, **widths}
        stored = {"version": 1, "identity": identity, "state": {"strength": 0.25}}
        regularizer.deserialize(json.dumps(stored))
        self.assertEqual(regularizer.strength, 0.25)


if __name__ == "__main__":
    tf.test.main()
