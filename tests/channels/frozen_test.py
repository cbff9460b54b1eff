import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import morphtools as mt
from tests import catalogue, kit


class Scale(layers.Layer):
    """Computes with a width that it was given."""

    def __init__(self, width, **options):
        super().__init__(**options)
        self.width = width

    def call(self, x):
        return ops.reshape(x, (-1, 4, 4, self.width))


class Declaring(layers.Layer):
    def compute_output_shape(self, shape):
        return (*shape[:-1], 6)

    def call(self, x):
        return 2 * x


class Choosy(layers.Layer):
    def call(self, x):
        return x if x.shape[-1] == 6 else x @ ops.eye(x.shape[-1])


class Watcher(layers.Layer):
    """Leaves no op in an inference graph."""

    def call(self, x, training=False):
        return x * np.arange(6) if training else x


def around(middle):
    @kit.keras_model((4, 4, 3))
    def build(x):
        x = middle(kit.conv(kit.conv(x, 9, "free"), 6, "held"))
        return kit.head(kit.conv(x, 5))

    return kit.randomize(build())


class FrozenTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("custom_layer", lambda x: Scale(6, name="s")(x), r"'s' \(Scale\)"),
        ("layer_without_ops", lambda x: Watcher()(x), "Watcher"),
        ("declared_shape", lambda x: Declaring()(x), "Declaring"),
        ("branch_on_the_width", lambda x: Choosy()(x), "Choosy"),
        ("static_width", lambda x: layers.Lambda(lambda t: t / t.shape[-1] ** 0.5)(x), "Lambda"),
        (
            "dynamic_width",
            lambda x: layers.Lambda(lambda t: t / tf.cast(tf.shape(t)[-1], "float32"))(x),
            "Lambda",
        ),
        (
            "open_size",
            lambda x: layers.Lambda(lambda t: tf.reshape(t, (tf.shape(t)[0], -1, 1, 6)))(x),
            "Lambda",
        ),
        ("layer_norm", lambda x: layers.LayerNormalization()(x), "LayerNormalization"),
        ("no_rule", lambda x: ops.cumsum(x, -1), "Cumsum op .* has no rule"),
        ("softmax", lambda x: layers.Softmax()(x), "normalizes across"),
        ("mean", lambda x: ops.mean(x, -1, keepdims=True), "reduces across"),
        ("slice", lambda x: x[..., ::2], "slices"),
        ("reversal", lambda x: x[..., ::-1], "slices"),
        ("pad", lambda x: ops.pad(x, [[0, 0]] * 3 + [[1, 0]]), "pads"),
        ("tile", lambda x: ops.tile(x, [1, 1, 1, 2]), "repeats"),
        ("reshape", lambda x: layers.Reshape((4, 3, 8))(x), "mixes"),
        ("moved_to_height", lambda x: layers.Permute((3, 1, 2))(x), "not treat them as channels"),
        ("constant", lambda x: layers.Rescaling([1, 2, 3, 4, 5, 6])(x), "fixed-size tensor"),
        ("noise_shape", lambda x: layers.Dropout(0.1, (None, 1, 1, 6))(x), "noise_shape"),
    )
    def test_is_frozen_and_named_while_the_rest_shrinks(self, middle, reason):
        model = around(middle)
        for name in ("free_bn", "held_bn"):
            kit.kill(model.get_layer(name), [0, 2])
        result = mt.prune(model)
        self.assertEqual((result.structure["free"], result.structure["held"]), (7, 6))
        (held,) = [each for each in result.frozen if "held" in each.layers]
        self.assertRegex(held.reason, reason)
        x = kit.inputs_for(model)
        self.assertAllClose(result.model(x), model(x), atol=1e-5)

    @parameterized.parameters(
        ("input_shortcut", ("outer",), "tied to the model's input"),
        ("bare_shortcut", ("main", "shortcut"), "read by 'logits' on a path with no gamma"),
        ("chain", ("logits",), "part of the model's output"),
    )
    def test_reasons(self, name, names, reason):
        frozen = mt.Regularizer(catalogue.build(name)).frozen[0]
        self.assertEqual((frozen.layers, frozen.reason), (names, reason))

    def test_a_layer_between_two_frozen_widths_counts_for_both(self):
        body = [each for _ in "ab" for each in (layers.Dense(8), layers.LayerNormalization())]
        model = keras.Sequential([keras.Input((2,)), *body, layers.Dense(4), layers.Dense(2)])
        shares = [each.cost_share for each in mt.Regularizer(model).frozen]
        self.assertAllClose(shares, np.array([64 + 32, 16 + 64, 8]) / (16 + 64 + 32 + 8))

    def test_a_layer_that_cannot_be_cut_is_named_with_its_cost(self):
        body = [layers.Dense(32, lora_rank=2, name="wide"), layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((64,)), *body, layers.Dense(1)])
        with self.assertRaisesRegex(mt.MorphtoolsError, r"frozen.\n  wide: .*LoRA.*\(100.0%"):
            mt.prune(model, 0.5)

    @parameterized.named_parameters(
        ("quantized", lambda layer: layer.quantize("int4"), "prune the float model"),
        ("lora", lambda layer: layer.enable_lora(2), "merge them first"),
    )
    def test_is_refused_by_name_with_the_way_out(self, change, way_out):
        body = [layers.Dense(32, name="hidden"), layers.BatchNormalization(), layers.Dense(4)]
        model = keras.Sequential([keras.Input((16,)), *body])
        change(model.get_layer("hidden"))
        with self.assertRaisesRegex(mt.MorphtoolsError, f"'hidden' .*{way_out}"):
            mt.prune(model, 0.5)

    def test_cost_share(self):
        model = around(layers.Softmax())
        at_stake = 2 * 9 * 16 * (9 * 6 + 6 * 5)
        share = mt.Regularizer(model).frozen[0].cost_share
        self.assertAllClose(share, at_stake / kit.count_flops(model))


class CountingTest(tf.test.TestCase):
    def sequence_model(self, layer):
        x = steps = keras.Input((5, 3))
        x = layers.Dense(8)(kit.norm(layers.Dense(6)(x)))
        return keras.Model(steps, layer(x))

    def test_attention_is_counted(self):
        model = self.sequence_model(lambda x: layers.MultiHeadAttention(2, 3)(x, x))
        dense, projections, attention = 5 * (3 * 6 + 6 * 8), 4 * 5 * 8 * 6, 2 * 2 * 5 * 5 * 3
        self.assertEqual(mt.Regularizer(model).cost(), 2 * (dense + projections + attention))

    def test_each_step_of_a_recurrent_layer_is_counted_once(self):
        model = self.sequence_model(layers.LSTM(4))
        self.assertEqual(mt.Regularizer(model).cost(), 2 * 5 * (3 * 6 + 6 * 8 + (8 + 4) * 16))

    def test_text_of_a_fixed_length_is_counted(self):
        words = layers.TextVectorization(100, output_sequence_length=8)
        words.adapt(["good film", "bad film"])
        body = [layers.Embedding(100, 16), layers.Conv1D(32, 3), layers.GlobalMaxPool1D()]
        model = keras.Sequential([keras.Input((1,), dtype="string"), words, *body, layers.Dense(2)])
        self.assertEqual(mt.profile(model).macs, 6 * 3 * 16 * 32 + 64)
        small = mt.prune(model, 0.5).model
        self.assertEqual(small.predict(tf.constant([["good film"]]), verbose=0).shape, (1, 2))

    def test_a_loop_that_cannot_be_counted_is_named(self):
        def until_small(x):
            return tf.while_loop(lambda x: tf.norm(x) > 1, lambda x: [x @ tf.eye(8) / 2], [x])[0]

        model = self.sequence_model(layers.Lambda(until_small, (5, 8), name="memory"))
        with self.assertWarnsRegex(UserWarning, "cost of memory is not counted"):
            self.assertEqual(mt.Regularizer(model).cost(), 2 * 5 * (3 * 6 + 6 * 8))

    def test_cost_is_for_one_example_at_a_fixed_batch_size(self):
        body = [layers.Dense(6), layers.BatchNormalization(), layers.Dense(2)]
        model = keras.Sequential([keras.Input((5, 3), batch_size=7), *body])
        result = mt.prune(model, budget=0.5)
        self.assertEqual(result.cost_before, 2 * 5 * (3 * 6 + 6 * 2))
        self.assertEqual(result.model.input_shape, (7, 5, 3))


if __name__ == "__main__":
    tf.test.main()
