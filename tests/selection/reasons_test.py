"""What is said of the channels that stay: their share, the obstacle, and the way out."""

import re
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import morphtools as mt
from morphtools.channels import rules
from tests import kit


class TurnedHeads(layers.Layer):
    """Reshapes by self.heads, and multiplies queries and keys by a table of angles."""

    def __init__(self, **options):
        super().__init__(**options)
        self.heads = 4
        self.packed, self.merge = layers.Dense(3 * 4 * 8), layers.Dense(16)

    def call(self, x):
        table = np.cos(np.outer(np.arange(6), np.arange(8)), dtype="float32")[:, None]
        parts = ops.split(self.packed(x), 3, -1)
        q, k, v = (ops.reshape(each, (-1, 6, self.heads, 8)) for each in parts)
        weights = ops.softmax(ops.einsum("bihd,bjhd->bhij", q * table, k * table))
        mixed = ops.einsum("bhij,bjhd->bihd", weights, v)
        return self.merge(ops.reshape(mixed, (-1, 6, self.heads * 8)))


def around(middle):
    body = [layers.Dense(32, name="held"), middle, layers.Dense(2)]
    return keras.Sequential([keras.Input((6, 16)), *body])


class SharesTest(tf.test.TestCase):
    def test_is_that_of_the_products_that_make_or_read_the_channels(self):
        source = keras.Input((16,))
        stream = layers.LayerNormalization()(layers.Dense(16)(source))
        hidden = layers.LayerNormalization()(layers.Dense(256, "gelu", name="wide")(stream))
        free = layers.Dense(8, "relu")(stream + layers.Dense(16)(hidden))
        result = mt.prune(keras.Model(source, layers.Dense(2)(free)))
        (entry,) = [each for each in result.frozen if "wide" in each.layers]
        self.assertAllClose(entry.cost_share, 2 * 16 * 256 / (16 * (16 + 2 * 256 + 8) + 8 * 2))

    def test_is_of_the_cost_whose_budget_is_out_of_reach(self):
        ids = keras.Input((4,), dtype="int32")
        rows = layers.Softmax()(layers.Embedding(5000, 8, name="table")(ids))
        model = keras.Model(ids, layers.Dense(1)(layers.Dense(32)(layers.Flatten()(rows))))
        for budget, cost in ((0.5, "params"), ({"flops": 0.9, "params": 0.5}, "flops")):
            with self.assertRaises(mt.BudgetError) as caught:
                mt.prune(model, budget, cost=cost)
            self.assertEqual(caught.exception.lowest, 40_000 + 33 + 2)
            first = str(caught.exception).splitlines()[1]
            self.assertRegex(first, "table: held by the Softmax")
            self.assertAllClose(
                list(map(float, re.findall(r"([\d.]+)%", first))),
                [100 * (40_000 + 32 * 32) / model.count_params(), 100 * 40_032 / 40_035],
                atol=0.06,
            )

    def test_embeddings_that_feed_a_dot_product_and_a_layer_are_not_frozen(self):
        ids = keras.Input((4,), dtype="int32")
        rows = layers.Embedding(5000, 8, name="table")(ids)
        deep = layers.Dense(1)(layers.Dense(32, "relu")(layers.Flatten()(rows)))
        model = keras.Model(ids, deep + ops.sum(rows[:, 0] * rows[:, 1], -1, keepdims=True))
        small = mt.prune(model, 0.5, cost="params").model
        self.assertLessEqual(small.count_params(), 0.5 * model.count_params())

    def test_layers_at_their_least_width_are_named_where_they_hold_the_lowest_cost(self):
        with self.assertRaisesRegex(mt.BudgetError, r"cost:\n  held: can get no narrower.* 88.9%"):
            mt.prune(around(layers.ReLU()), 0.1, min_width=16)


class RemediesTest(parameterized.TestCase, tf.test.TestCase):
    def assert_refused(self, model, reason):
        with self.assertRaisesRegex(mt.MorphtoolsError, reason):
            mt.prune(model, 0.6)

    def assert_shrinks(self, model, **options):
        small = mt.prune(model, 0.6, verbose=False, **options).model
        self.assertLessEqual(kit.count_flops(small), 0.6 * kit.count_flops(model))
        return small

    def test_registering_the_attributes_frees_rotary_heads(self):
        own_class = type("Own", (TurnedHeads,), {})
        model = keras.Sequential([keras.Input((6, 16)), own_class()])
        self.assert_refused(model, r"\(Own\), whose code fixes their number.*register_attributes")
        mt.extend.register_attributes(own_class, lambda e, _: {"heads": e.packed.units // 24})
        self.assertEqual(self.assert_shrinks(model).layers[0].heads, 2)

    @parameterized.named_parameters(
        (
            "fixed_shape",
            lambda x: ops.reshape(x, (-1, 3, 2, 32)),
            "fixes their number: take it from the input's shape",
            lambda x: ops.reshape(x, (-1, 3, 2, x.shape[-1])),
        ),
        (
            "scale",
            lambda x: x / x.shape[-1] ** 0.5,
            "computes with their number: use a constant",
            lambda x: x / 32**0.5,
        ),
    )
    def test_changing_the_code_as_told_frees_the_width(self, before, reason, after):
        self.assert_refused(around(layers.Lambda(before)), reason)
        self.assert_shrinks(around(layers.Lambda(after)))

    def test_a_rule_frees_the_channels_of_an_unknown_op(self):
        model = around(layers.Lambda(tf.math.asinh))
        self.assert_refused(model, "Asinh op .* has no rule: .*register_op_rule")
        with mock.patch.dict(rules.RULES):
            mt.extend.register_op_rule("Asinh")
            self.assert_shrinks(model)

    def test_data_frees_a_width_under_a_norm(self):
        model = around(layers.LayerNormalization())
        self.assert_refused(model, "held: .*normalizes across them: .*data=")
        self.assert_shrinks(model, data=kit.inputs_for(model, 64), factor=False)


if __name__ == "__main__":
    tf.test.main()
