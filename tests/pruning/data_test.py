import contextlib
import io
import pathlib
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests import devices, kit  # noqa: F401


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def chain(shape, *body, dtype=None):
    return kit.randomize(keras.Sequential([keras.Input(shape, dtype=dtype), *body]))


def perceptron(width=32, inputs=6, **options):
    keras.utils.set_random_seed(0)
    return chain((inputs,), layers.Dense(width, "relu", **options), layers.Dense(3, **options))


def prune(*args, **options):
    return mt.prune(*args, verbose=False, **options)


def error(model, small, x):
    old, new = (np.asarray(kit.infer(each, x), "float32") for each in (model, small))
    return np.mean((new - old) ** 2) / np.var(old)


def without_refit(model, result):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return mt.prune(model, structure=result.structure).model


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[16 * index : 16 * index + 16], np.zeros(16)


X = noise(64, 6)


class RefitTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("dense", (5,), lambda: layers.Dense(3)),
        ("no_bias", (5,), lambda: layers.Dense(3, use_bias=False)),
        ("conv", (6, 6, 5), lambda: layers.Conv2D(3, 3, 2, "same")),
        ("dilated", (9, 5), lambda: layers.Conv1D(3, 3, dilation_rate=2)),
        ("transposed", (4, 4, 5), lambda: layers.Conv2DTranspose(3, 3, 2)),
        ("separable", (6, 6, 5), lambda: layers.SeparableConv2D(3, 1)),
        ("conv3d", (3, 3, 3, 5), lambda: layers.Conv3D(3, 2)),
    )
    def test_channels_that_repeat_others_go_at_no_loss(self, shape, reader):
        keras.utils.set_random_seed(0)
        maker = layers.Dense(8, "relu")
        model = chain(shape, maker, reader(), layers.BatchNormalization())
        maker.set_weights([np.concatenate([w[..., :4], 2 * w[..., :4]], -1) for w in maker.weights])
        result = prune(model, 0.5, data=noise(200, *shape))
        self.assertCountEqual(np.array(result.structure.kept[maker.name]) % 4, range(4))
        self.assertLess(error(model, result.model, noise(50, *shape, seed=1)), 1e-4)
        self.assertLess(result.output_shift, 0.02)
        self.assertEqual((result.score, result.held_out), ("data", 20))

    def test_channels_of_a_grouped_convolution_that_repeat_others(self):
        keras.utils.set_random_seed(0)
        maker = layers.Conv2D(8, 1, activation="relu")
        model = chain((5, 5, 5), maker, layers.Conv2D(2, 3, groups=2))
        maker.set_weights([np.repeat(w.numpy()[..., :4], 2, -1) for w in maker.weights])
        result = prune(model, 0.5, data=noise(100, 5, 5, 5))
        self.assertLess(error(model, result.model, noise(20, 5, 5, 5, seed=1)), 1e-4)

    @parameterized.parameters(1.0, -1.0)
    def test_nothing_is_spent_on_errors_that_a_relu_hides(self, gamma):
        maker, reader = layers.Dense(2, "relu", name="maker"), layers.Dense(1)
        norm = layers.BatchNormalization(epsilon=0)
        model = keras.Sequential([keras.Input((1,)), maker, reader, norm, layers.ReLU()])
        # The unit that goes is active only where the output is zero with it and without it.
        maker.set_weights([np.array([[1.0, -1.0]]), np.zeros(2)])
        reader.set_weights([gamma * np.array([[1.0], [-3.0]]), np.array([-0.2 * gamma])])
        norm.gamma.assign([gamma])
        result = prune(model, 0.5, data=noise(2000, 1))
        self.assertEqual(list(result.structure.kept["maker"]), [0])
        self.assertLess(error(model, result.model, noise(200, 1, seed=1)), 1e-3)

    def test_the_layer_that_matters_less_loses_more(self):
        x = keras.Input((16,))
        a, b = (layers.Dense(4)(layers.Dense(24, "tanh", name=name)(x)) for name in "ab")
        result = prune(keras.Model(x, a + 0.01 * b), 0.5, data=noise(200, 16))
        self.assertGreater(result.structure["a"], 3 * result.structure["b"])

    def test_a_head_that_repeats_another_goes(self):
        x, attention = keras.Input((6, 8)), layers.MultiHeadAttention(4, 2, name="heads")
        model = keras.Model(x, x + attention(x, x, use_causal_mask=True))
        for weight in attention.weights[:6]:
            values = weight.numpy()
            weight.assign(3 * np.concatenate([values[..., :3, :], values[..., 1:2, :]], -2))
        result = prune(model, 0.75, data=noise(100, 6, 8))
        self.assertLess(error(model, result.model, noise(20, 6, 8, seed=1)), 1e-4)

    @parameterized.parameters(1, 2, 5, 12, 40)
    def test_too_few_examples_are_no_worse_than_no_refit(self, count):
        model, fresh = perceptron(256, 24), noise(2000, 24, seed=1)
        result = prune(model, 0.5, data=noise(count, 24))
        plain = error(model, without_refit(model, result), fresh)
        self.assertLessEqual(error(model, result.model, fresh), 1.02 * plain)

    @parameterized.parameters("pooled", "each token", "given mask")
    def test_padding_does_not_count(self, kind):
        keras.utils.set_random_seed(0)
        ids, mask = keras.Input((8,), dtype="int32"), keras.Input((8,), name="padding_mask")
        table = layers.Embedding(20, 6, mask_zero=kind != "given mask", name="table")
        y = layers.Dense(5, name="last")(layers.Dense(32, "tanh")(20 * table(ids)))
        if kind == "pooled":
            y = layers.GlobalAveragePooling1D()(y, mask=keras.ops.not_equal(ids, 0))
        tokens = np.random.default_rng(0).integers(1, 20, (60, 8)) * (np.arange(8) < 3)
        inputs, data = ([ids, mask], [tokens, tokens > 0]) if "mask" in kind else (ids, tokens)
        model = keras.Model(inputs, y)
        first = prune(model, 0.3, data=data, keep=["table"]).model.get_layer("last").kernel
        table.embeddings.assign(np.vstack([noise(1, 6), table.embeddings[1:]]))
        second = prune(model, 0.3, data=data, keep=["table"]).model.get_layer("last").kernel
        self.assertAllClose(first, second, atol=1e-4)

    def test_a_tied_table_is_not_refitted(self):
        class Tied(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.table = layers.Embedding(30, 8, name="table")
                self.up, self.down = layers.Dense(32, "gelu"), layers.Dense(8)

            def call(self, ids):
                x = self.table(ids)
                return tf.matmul(x + self.down(self.up(9 * x)), self.table.embeddings, False, True)

        model, ids = Tied(), np.random.default_rng(0).integers(30, size=(40, 5))
        model(ids)
        result = prune(model, 0.7, data=ids, keep=["table"])
        self.assertAllEqual(result.model.table.embeddings, model.table.embeddings)
        self.assertLess(error(model, result.model, ids), 0.05)

    def test_examples_that_do_not_fit_in_memory_at_once(self):
        model, x = chain((6,), *(layers.Dense(n, "tanh") for n in (24, 24, 3))), noise(700, 6)
        whole = prune(model, 0.4, data=x)
        with mock.patch("morphtools.calibration.refit._STATE_BYTES", 1):
            parts = prune(model, 0.4, data=x)
        fresh = noise(500, 6, seed=1)
        self.assertLess(error(model, parts.model, fresh), 1.2 * error(model, whole.model, fresh))

    def test_other_costs_widths_and_scores(self):
        model = chain((6,), *(layers.Dense(24, "relu", name=n) for n in "abc"), layers.Dense(2))
        result = prune(model, 0.55, "params", None, 4, data=X, min_width=8, keep=["a"])
        self.assertLessEqual(result.model.count_params(), 0.55 * model.count_params())
        self.assertEqual(result.structure["a"], 24)
        self.assertContainsSubset([result.structure[name] for name in "bc"], [8, 12, 16, 20, 24])
        by_weights = prune(model, 0.5, score="group_lasso", data=X)
        plain = without_refit(model, by_weights)
        self.assertLess(error(model, by_weights.model, X), 0.5 * error(model, plain, X))

    def test_gates_and_mixed_precision(self):
        for model in (mt.add_gates(perceptron()), perceptron(dtype="mixed_bfloat16")):
            self.assertLess(error(model, prune(model, 0.5, data=X).model, X), 0.1)

    def test_under_a_strategy(self):
        expected = prune(perceptron(), 0.5, data=X).model.get_weights()
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = perceptron()
            model.compile("sgd", "mse")
        result = prune(model, 0.5, data=X, validation_data=(X, noise(64, 3)))
        for weight, values in zip(result.model.weights, expected, strict=True):
            for copy in weight.value.values:
                self.assertAllClose(copy, values, atol=1e-4)


class DataTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("labels", lambda: (X, np.full(64, np.nan))),
        ("doubles", lambda: X.astype(float)),
        ("tensor", lambda: tf.constant(X)),
        ("lists", X.tolist),
        ("list_of_inputs", lambda: [X]),
        ("dataset", lambda: tf.data.Dataset.from_tensor_slices((X, X)).batch(10)),
        ("generator", lambda: ((X[i : i + 8],) for i in range(0, 64, 8))),
    )
    def test_each_form_gives_the_same_model(self, data):
        model = perceptron()
        before = model.get_weights()
        found, expected = (prune(model, 0.5, data=each).model for each in (data(), X))
        self.assertAllClose(found.get_weights(), expected.get_weights(), atol=1e-6)
        self.assertAllClose(model.get_weights(), before, 0, 0)

    def test_streams_that_are_indexed_or_endless(self):
        model = perceptron()
        for data in (Batches(), tf.data.Dataset.from_tensors(np.tile(X, (64, 1))).repeat()):
            self.assertLess(error(model, prune(model, 0.5, data=data).model, X), 0.1)

    def test_batches_of_different_lengths(self):
        model = chain((None, 4), layers.Conv1D(24, 2, activation="relu"), layers.Conv1D(2, 2))
        result = prune(model, 0.5, data=(noise(12, n, 4) for n in (5, 9, 7)))
        self.assertLess(error(model, result.model, noise(9, 6, 4, seed=1)), 0.3)

    def test_named_inputs_and_text(self):
        words = layers.TextVectorization(output_sequence_length=3, vocabulary=list("abcd"))
        text, size = keras.Input((1,), dtype="string", name="text"), keras.Input((2,), name="size")
        x = layers.Concatenate()([layers.Flatten()(layers.Embedding(6, 2)(words(text))), size])
        hidden = layers.Dense(24, "relu")(x)
        model = keras.Model([text, size], [layers.Dense(2)(hidden), layers.Dense(1)(hidden)])
        texts = [" ".join(each) for each in np.random.default_rng(0).choice(list("abcd"), (40, 3))]
        named = prune(model, 0.5, data={"text": texts, "size": X[:40, :2]})
        listed = prune(model, 0.5, data=(texts, X[:40, :2]))
        self.assertAllClose(named.model.get_weights(), listed.model.get_weights())

    @parameterized.parameters(
        (X[:0], "data is empty"),
        ([], "data is empty"),
        (np.where(np.arange(64)[:, None] == 7, np.nan, X), "NaN or infinity, as in example 7"),
        (X[:, :5], r"takes examples of shape \(6,\), .* the shape \(5,\)"),
        ([X, X], "has 1 inputs, .* data has 2"),
        ({"other": X}, r"data has \['other'\]"),
        (["a", "b"], "takes float32. data has string"),
        ("file.npz", "Found str"),
        ([[1, 2], [3]], "differ in shape"),
    )
    def test_bad_data(self, data, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            prune(perceptron(), 0.5, data=data)

    def test_bad_budget_is_refused_before_the_data_is_run(self):
        with contextlib.redirect_stderr(shown := io.StringIO()):
            self.assertRaises(mt.BudgetError, mt.prune, perceptron(), 1e-6, data=X)
            self.assertEmpty(shown.getvalue())
            mt.prune(perceptron(), 0.5, data=X)
        self.assertRegex(shown.getvalue(), "Measuring on 56 examples.\n(Ranking.*\n){2}Refitting")


class MaxDropTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.model, self.x = perceptron(), noise(600, 6, seed=2)
        self.y = self.model.predict(self.x, verbose=0).argmax(1)
        self.loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def prune(self, **options):
        return prune(self.model, data=noise(200, 6), validation_data=(self.x, self.y), **options)

    def test_the_smallest_model_within_the_drop_with_its_curve_and_report(self):
        second = keras.metrics.SparseTopKCategoricalAccuracy(2, name="a_second")
        self.model.compile("adam", self.loss, metrics=["accuracy", second])
        folder = pathlib.Path(self.create_tempdir())
        result = self.prune(max_drop=0.1, log_dir=folder)
        right = np.mean(result.model.predict(self.x, verbose=0).argmax(1) == self.y)
        self.assertGreaterEqual(right, 0.9)
        self.assertAllClose(result.metrics_after["accuracy"], right)
        self.assertEqual((result.metric, result.metrics_before["accuracy"]), ("accuracy", 1))
        smaller = [each for each in result.curve if each.cost < result.cost_after]
        self.assertLess(max(each.metrics["accuracy"] for each in smaller), 0.9)
        self.assertGreater(smaller[-1].cost, 0.85 * result.cost_after)
        again = self.prune(budget=smaller[-1].cost)
        self.assertAllClose(again.metrics_after, smaller[-1].metrics)
        self.assertIn(f"{smaller[-1].share:.3f}", (folder / "report.html").read_text())

    @parameterized.parameters(None, "oddity")
    def test_lower_is_better(self, metric):
        def oddity(y, logits):
            return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)

        self.model.compile("adam", self.loss, metrics=metric and [oddity])
        result = self.prune(max_drop=0.01)
        self.assertEqual(result.metric, metric or "loss")
        self.assertLessEqual(result.metrics_after["loss"], result.metrics_before["loss"] + 0.0101)
        self.assertBetween(result.cost_after / result.cost_before, 0.1, 0.9)

    @parameterized.parameters(
        ({"max_drop": 0.1, "budget": 0.5}, "Pass only one"),
        ({"max_drop": -1}, "from 0 up"),
        ({"max_drop": 0.1, "metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"budget": 0.5, "metric": "loss"}, "there is no max_drop"),
    )
    def test_bad_arguments(self, options, message):
        self.model.compile("adam", self.loss, metrics=["accuracy"])
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            self.prune(**options)

    def test_bad_validation(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "is not compiled"):
            self.prune(max_drop=0.1)
        self.model.compile("adam", self.loss)
        with self.assertRaisesRegex(mt.MorphtoolsError, "needs data or validation_data"):
            prune(self.model, max_drop=0.1)
        with self.assertRaisesRegex(mt.MorphtoolsError, "NaN"):
            prune(self.model, data=X, validation_data=(X * np.nan, X[:, 0]), max_drop=0.1)


if __name__ == "__main__":
    tf.test.main()
