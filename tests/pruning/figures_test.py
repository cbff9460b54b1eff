"""Figures that must be true, and damage that must not be silent."""

import functools
import pickle
import warnings

import keras
import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests import devices  # noqa: F401
from tests.blobs import accuracy, blobs, classifier, error, fit, mlp, noise, prune, with_warnings


def top(model, x):
    return np.argmax(model(x), -1)


class MetricTest(parameterized.TestCase, tf.test.TestCase):
    def test_metrics_after_are_the_pruned_models_own(self):
        (x, y), (xv, yv) = blobs(1024), blobs(512, 5)
        metrics = [keras.metrics.BinaryAccuracy()]
        model = fit(mlp(1, "sigmoid", 32), x, y < 3, "binary_crossentropy", 8, metrics=metrics)
        result, _ = with_warnings(model, 0.03, validation_data=(xv, yv < 3))
        hits = np.sum((np.asarray(result.model(xv))[:, 0] > 0.5) == (yv < 3))
        figure = result.metrics_after["binary_accuracy"]
        self.assertAllClose(figure, hits / 512)
        expected = scipy.stats.binomtest(hits, 512).proportion_ci(method="wilson")
        self.assertAllClose(figure.interval, tuple(expected), atol=1e-5)
        self.assertEqual(figure.examples, 512)
        self.assertAllClose(result.model.evaluate(xv, yv < 3, verbose=0)[1], hits / 512)

    def test_max_drop_holds_for_an_output_named_error_type(self):
        given, (xv, yv) = classifier(), blobs(256, 5)
        kind = layers.Identity(name="error_type")(given.outputs[0])
        model = keras.Model(given.inputs[0], [kind, layers.Dense(1)(given.layers[1].output)])
        losses = ["sparse_categorical_crossentropy", "mse"]
        model.compile("sgd", losses, metrics=[["accuracy"], []], jit_compile=False)
        result = prune(model, validation_data=(xv, [yv, yv * 0.0]), max_drop=0.01)
        self.assertEqual(result.metric, "error_type_accuracy")
        self.assertGreaterEqual(np.mean(np.argmax(result.model(xv)[0], 1) == yv), 0.89)
        self.assertLess(result.cost_after, result.cost_before)
        self.assertIn("flatter", str(result))

    def test_a_metric_that_is_nan_is_named(self):
        model = mlp(width=8)
        nan = keras.metrics.MeanMetricWrapper(lambda _, p: tf.reduce_sum(p, -1) * np.nan, name="f1")
        model.compile("adam", "sparse_categorical_crossentropy", metrics=[nan], jit_compile=False)
        with self.assertRaisesRegex(mt.MorphtoolsError, "f1 on validation_data is NaN"):
            prune(model, validation_data=blobs(128), max_drop=0.01)

    @parameterized.parameters("arrays", "dataset")
    def test_with_enough_labels_the_figures_are_of_examples_not_chosen_on(self, form):
        x, y = blobs(2000, 5)
        pairs = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(2000, seed=0).batch(100)
        validation = (x, y) if form == "arrays" else pairs
        result = prune(classifier(), validation_data=validation, max_drop=0.05)
        before, after = (each["accuracy"] for each in (result.metrics_before, result.metrics_after))
        reported = np.concatenate([b.tensors()[0][: b.size] for b in result.judge.batches])
        rows = np.isin(x[:, 0], reported[:, 0])
        self.assertAllClose(after, np.mean(top(result.model, x[rows]) == y[rows]))
        self.assertBetween(after.examples, 900, 1100)
        self.assertLessEqual(before - after, 0.05)
        (chosen,) = (each for each in result.curve if each.cost == result.cost_after)
        self.assertEqual(chosen.metrics["accuracy"].examples + after.examples, 2000)


class FidelityTest(parameterized.TestCase, tf.test.TestCase):
    def test_classes_on_unlabelled_validation_data(self):
        model, x = classifier(), blobs(300, 5)[0]
        result = prune(model, 0.25, data=blobs(200)[0], validation_data=x)
        divergence = scipy.special.rel_entr(model(x), result.model(x)).sum(1).mean()
        expected = {"agreement": np.mean(top(model, x) == top(result.model, x)), "kl": divergence}
        self.assertAllClose(dict(result.fidelity), expected, atol=1e-5)
        self.assertEqual((result.fidelity["kl"].examples, result.metrics_after), (300, {}))
        again = pickle.loads(pickle.dumps(result.fidelity))
        self.assertEqual(again["kl"].interval, result.fidelity["kl"].interval)
        low, high = (100 * each for each in result.fidelity["agreement"].interval)
        for text in (str(result), result._repr_html_()):
            self.assertIn(f"{expected['agreement']:.2%} [{low:.1f}, {high:.1f}]", text)
            self.assertRegex(text, r"(?s)FLOPs.*Parameters.*on 300 examples.*Kept whole")

    def test_a_score_and_a_vector(self):
        keras.utils.set_random_seed(0)
        hidden = layers.Dense(48, "tanh")(given := keras.Input((16,)))
        unit = layers.UnitNormalization(name="vector")(layers.Dense(6)(hidden))
        model, x = keras.Model(given, [layers.Dense(1, name="score")(hidden), unit]), noise(99, 16)
        result = prune(model, 0.3, data=noise(200, 16, seed=1), validation_data=x)
        (score, old), (new_score, new) = (map(np.asarray, m(x)) for m in (model, result.model))
        nearest = [np.argsort(-each @ each.T)[:, 1:11] for each in (old, new)]
        expected = {
            "score_r2": 1 - error(score, new_score),
            "score_spearman": scipy.stats.spearmanr(score, new_score).statistic,
            "vector_r2": 1 - np.mean(np.mean((old - new) ** 2, 0) / old.var(0)),
            "vector_cosine": np.sum(old * new, 1).mean(),
            "vector_neighbours": np.mean([np.isin(*pair) for pair in zip(*nearest, strict=True)]),
        }
        self.assertAllClose(dict(result.fidelity), expected, atol=1e-4)

    @parameterized.parameters("zeros", "any tokens")
    def test_padding_does_not_count_whatever_its_name(self, filler):
        keras.utils.set_random_seed(0)
        ids, real = keras.Input((8,), dtype="int32"), keras.Input((8,), dtype="bool")
        x = 20 * layers.Embedding(20, 6, name="table")(ids)
        x += layers.MultiHeadAttention(1, 4)(x, x, attention_mask=real[:, None, :])
        model = keras.Model([ids, real], layers.Dense(5, "softmax")(layers.Dense(32, "tanh")(x)))
        rng = np.random.default_rng(0)
        mask = np.arange(8) < rng.integers(2, 6, (120, 1))
        tokens = rng.integers(1, 20, (120, 8)) * (mask if filler == "zeros" else 1)
        fitted, fresh = ([tokens[part], mask[part]] for part in (slice(60), slice(60, None)))
        result, _ = with_warnings(model, 0.6, data=fitted, validation_data=fresh, keep=["table"])
        is_new = ~(fresh[0][:, None] == fitted[0]).all(2).any(1)
        agrees = top(model, fresh) == top(result.model, fresh)
        self.assertAllClose(result.fidelity["agreement"], agrees[fresh[1] & is_new[:, None]].mean())
        self.assertIn("of up to 5 positions padded to 8", str(result))

    def test_examples_that_were_fitted_are_never_judged(self):
        x = np.tile(blobs(200)[0], (3, 1))
        result = prune(classifier(), 0.5, data=x, validation_data=x[:100])
        judged = np.concatenate([b.tensors()[0][: b.size] for b in result.judge.batches])
        self.assertLen(judged, 20)
        x[np.isin(x[:, 0], judged[:, 0])] *= -1
        other = prune(classifier(), 0.5, data=x)
        self.assertAllClose(other.model.get_weights(), result.model.get_weights())

    def test_max_drop_with_no_labels(self):
        result = prune(classifier(), data=blobs(2000, 3)[0], max_drop=0.03)
        x = blobs(20_000, 5)[0]
        agreement = np.mean(top(classifier(), x) == top(result.model, x))
        self.assertGreater(agreement, 0.96)
        self.assertLess(result.cost_after, 0.6 * result.cost_before)
        self.assertEqual(result.metric, "agreement")
        self.assertBetween(agreement, *result.fidelity["agreement"].interval)


class RankingTest(parameterized.TestCase, tf.test.TestCase):
    def test_a_dict_of_losses_goes_by_name(self):
        keras.utils.set_random_seed(0)
        given, heads = keras.Input((16,)), {"kind": 5, "age": 1}
        outputs = [
            layers.Dense(n, name=k)(layers.Dense(32, "relu")(given)) for k, n in heads.items()
        ]
        model = keras.Model(given, outputs)
        logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", {"kind": logits, "age": "mse"})
        result, x = prune(model, 0.6, data=noise(300, 16)), noise(500, 16, seed=1)
        self.assertLess(error(model(x)[1], result.model(x)[1]), 0.1)
        self.assertCountEqual(
            result.fidelity, ["kind_agreement", "kind_kl", "age_r2", "age_spearman"]
        )

    @parameterized.parameters(0.0, 0.5)
    def test_an_input_named_mask_need_not_be_padding(self, share):
        keras.utils.set_random_seed(0)
        values, missing = keras.Input((4, 4)), keras.Input((4,), name="mask")
        both = layers.Concatenate()([values, layers.Reshape((4, 1))(missing)])
        model = keras.Model([values, missing], layers.Dense(3)(layers.Dense(32, "relu")(both)))
        mask = np.float32(np.random.default_rng(0).random((300, 4)) < share)
        x, fresh = ([noise(300, 4, 4, seed=seed), mask] for seed in (0, 1))
        result = prune(model, 0.4, data=x, validation_data=fresh)
        old, new = (np.reshape(each(fresh), (-1, 3)) for each in (model, result.model))
        self.assertLess(error(old, new), 0.1)
        self.assertAllClose(1 - result.fidelity["r2"], np.mean((old - new) ** 2 / old.var(0)))

    def test_the_score_of_data_with_no_budget_removes_only_dead_channels(self):
        model, x = mlp(3, None, 32), noise(300, 16)
        self.assertLess(error(model(x), prune(model, score="data", data=x).model(x)), 0.01)

    def test_layers_before_a_stop_gradient_still_matter(self):
        def left(between):
            keras.utils.set_random_seed(0)
            base = layers.Dense(32, "relu")(layers.Dense(32, "relu")(given := keras.Input((16,))))
            model = keras.Model(given, layers.Dense(3)(layers.Dense(32, "relu")(between(base))))
            x = noise(500, 16, seed=1)
            return error(model(x), prune(model, 0.6, data=noise(300, 16)).model(x))

        self.assertAllClose(left(keras.ops.stop_gradient), left(lambda x: x), rtol=0.01)

    @parameterized.parameters(True, False)
    def test_layers_before_an_argmax_still_matter(self, is_one_hot):
        best = keras.ops.argmax(classifier().outputs[0], -1)
        hard = keras.Model(
            classifier().inputs[0], keras.ops.one_hot(best, 10) if is_one_hot else best
        )
        result, (x, y) = prune(hard, 0.25, data=blobs(500)[0]), blobs(3000, 5)
        self.assertGreater(
            np.mean((top(result.model, x) if is_one_hot else result.model(x)) == y), 0.88
        )
        self.assertGreater(result.fidelity["agreement"], 0.8)

    def test_channels_that_all_tie_are_an_error(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "no channel .* has any effect"):
            with_warnings(mlp(1, "softmax", 8), 0.5, data=noise(50, 16))

    def test_output_columns_of_different_scales_all_count(self):
        x = noise(4096, 16)
        y = np.stack([abs(x[:, :4]).sum(1), abs(x[:, 4:8]).sum(1)], 1)
        model = fit(mlp(2, None), x, (y - y.mean(0)) / y.std(0), "mse", 20)
        model.layers[-1].set_weights([w * [1000, 1] for w in model.layers[-1].get_weights()])
        self.assertLess(error(model(x), prune(model, 0.25, data=x[:500]).model(x)), 0.2)

    @parameterized.parameters(1000.0, 0.001)
    def test_hidden_units_of_another_scale_do_no_harm(self, scale):
        model, x = mlp(2, None), noise(500, 16)
        plain = error(model(x), prune(model, 0.25, data=x).model(x))
        w, s = model.get_weights(), np.r_[[scale] * 3, np.ones(61)]
        model.set_weights(
            [w[0] * s, w[1] * s, w[2] / s[:, None] * s, w[3] * s, w[4] / s[:, None], w[5]]
        )
        self.assertLess(error(model(x), prune(model, 0.25, data=x).model(x)), 2 * plain)

    def test_one_score_is_not_a_softmax(self):
        x = noise(2048, 16)
        model = fit(mlp(1, None, 128), x, x[:, 0] * x[:, 1] + abs(x[:, 2]), "mse", 20)
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        result = prune(model, 0.1, data=x[:1024])
        self.assertLess(error(model(x[1024:]), result.model(x[1024:])), 0.2)
        self.assertCountEqual(result.fidelity, ["r2", "spearman"])

    @parameterized.parameters(None, 0.75)
    def test_the_noise_of_a_sampling_layer_is_not_blamed_on_the_cut(self, budget):
        class Jitter(layers.Layer):
            def call(self, x):
                return x + tf.random.normal(tf.shape(x))

        keras.utils.set_random_seed(0)
        hidden, last = layers.Dense(32, "relu"), layers.Dense(2)
        centre = last(hidden(given := keras.Input((8,))))
        hidden.kernel.assign(hidden.kernel.numpy() * (np.arange(32) >= 8))
        last.kernel.assign(last.kernel.numpy() * (np.arange(32) >= 8)[:, None])
        model = keras.Model(given, [centre, Jitter()(centre)])
        result, warned = with_warnings(model, budget, data=budget and noise(99, 8))
        self.assertEqual((warned, result.structure[hidden.name]), ([], 24))
        self.assertLess(result.output_shift, 1e-4)


class DataTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("copies", lambda x, _: np.tile(x[:5], (100, 1)), "5 that differ, of 500"),
        ("two", lambda x, _: x[:2], "too few examples: 2"),
        ("too_large", lambda x, _: x * 255, "too large in scale"),
        ("too_small", lambda x, _: x / 255, "too small in scale"),
        ("one_class", lambda x, y: x[top(classifier(), x) == 3], "one class only"),
    )
    def test_poor_data_warns(self, spoil, message):
        result, warned = with_warnings(classifier(), 0.25, data=spoil(*blobs(600)))
        self.assertRegex(warned[0], message)
        self.assertIn(warned[0], str(result))

    def test_a_ruinous_budget_warns_and_names_one_that_does_not(self):
        pruner = mt.Pruner(classifier(), data=blobs(500)[0], verbose=False)
        with self.assertWarnsRegex(UserWarning, r"ruined.* A budget of [\d.]+ keeps it") as caught:
            pruner.prune(0.01)
        named = float(str(caught.warning).split("A budget of ")[1].split()[0])
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            self.assertGreater(accuracy(pruner.prune(named).model), 0.8)
            pruner.prune(0.5)

    def test_a_long_sorted_dataset(self):
        x, y = blobs(700_000, 7)
        data = tf.data.Dataset.from_tensor_slices(x[np.argsort(y)]).batch(1024)
        result, warned = with_warnings(classifier(), 0.25, data=data)
        self.assertEmpty(warned)
        self.assertGreater(accuracy(result.model), 0.9)

    def test_an_unbatched_dataset_of_series_is_refused(self):
        stack = layers.Conv1D(16, 3, padding="same"), layers.GlobalMaxPool1D(), layers.Dense(4)
        data = tf.data.Dataset.from_tensor_slices(noise(100, 30, 1))
        with self.assertRaisesRegex(mt.MorphtoolsError, "must be batched"):
            prune(keras.Sequential([keras.Input((None, 1)), *stack]), 0.5, data=data)


class PromiseTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        keras.constraints.NonNeg(), keras.constraints.MaxNorm(1.0), keras.constraints.UnitNorm()
    )
    def test_the_refit_keeps_constraints(self, constraint):
        keras.utils.set_random_seed(0)
        dense = functools.partial(layers.Dense, kernel_constraint=constraint)
        model = keras.Sequential(
            [keras.Input((6,)), dense(32, "relu"), dense(32, "relu"), dense(1)]
        )
        for layer in model.layers:
            layer.kernel.assign(constraint(3 * layer.kernel))
        small = with_warnings(model, 0.25, data=(x := noise(512, 6)))[0].model
        for layer in small.layers:
            self.assertAllClose(constraint(layer.kernel), layer.kernel, atol=1e-4)
        self.assertLess(error(model(x), small(x)), 0.5)

    def test_the_given_models_attributes_stay(self):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.first, self.last = layers.Dense(32, "relu"), layers.Dense(4)
                self.seen, self.calls, self.maps = None, 0, {}

            def call(self, x):
                self.seen = self.maps["first"] = self.first(x)
                self.calls += 1
                return self.last(self.seen)

        (model := Net())(x := noise(64, 16))
        before = model.seen, model.calls
        small = with_warnings(model, 0.5, data=x)[0].model
        self.assertIs(model.seen, before[0])
        self.assertIs(model.maps["first"], before[0])
        self.assertEqual(model.calls, before[1])
        self.assertFalse(tf.is_symbolic_tensor(small.seen))


if __name__ == "__main__":
    tf.test.main()
