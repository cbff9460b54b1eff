"""What a run reports is true, and neither the order of the data nor a short run ruins it."""

import functools
import os
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers
from scipy import sparse

import morphtools as mt
from morphtools.data import feed as feeding
from morphtools.data import mixing
from morphtools.data.fitting import Fitting
from morphtools.teaching import teacher
from tests.shrinking import steps
from tests.shrinking.fit_test import Batches, X, Y, trained
from tests.shrinking.shrink_test import shrink


def blobs(count, seed=0):
    rng = np.random.default_rng(seed)
    y, centres = rng.integers(10, size=count), np.random.default_rng(99).normal(size=(10, 16))
    return np.float32(centres[y] + rng.normal(size=(count, 16))), y


def by_class(count):
    x, y = blobs(count, 7)
    return x[np.argsort(y)], np.sort(y)


@functools.cache
def classifier():
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((16,)), *stack])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", jit_compile=False)
    model.fit(*blobs(4096), batch_size=128, epochs=10, verbose=0)
    return model


class Slices(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, index):
        return self.x[32 * index :][:32], self.y[32 * index :][:32]


class Loader:
    """As Torch's: it can only be iterated over, and yields lists."""

    def __init__(self, x, y):
        self._batches = Slices(x, y)

    def __iter__(self):
        return (list(self._batches[index]) for index in range(len(self._batches)))


def dataset(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(32)


def training(train, steps=None, **fitting):
    return feeding.read(classifier(), train, None, 32, steps, Fitting(**fitting)).training


def labels(batches, count):
    return np.array([y for _, y in batches.take(count).as_numpy_iterator()])


class OrderTest(parameterized.TestCase, tf.test.TestCase):
    def test_no_labels_and_a_sorted_dataset(self):
        train = tf.data.Dataset.from_tensor_slices(by_class(6000)[0]).batch(64)
        result, (x, y) = shrink(classifier(), train, 0.25, 1), blobs(3000, 5)
        self.assertGreater(np.mean(np.argmax(result.model(x), 1) == y), 0.9)
        self.assertGreater(result.fidelity["agreement"], 0.9)
        self.assertIn("had a say", result.caveat)

    @parameterized.parameters(dataset, Slices, Loader, lambda *xy: iter(Loader(*xy)))
    def test_a_sorted_stream_is_drawn_from_and_mixed(self, make):
        x, y = by_class(3200)
        found = training(make(x, y), 100)
        self.assertLen(np.unique(labels(found.preview(), 3)), 10)
        epoch = labels(found.batches(1, 0), 100)
        self.assertAllEqual(np.sort(epoch, None), y)
        self.assertGreater(min(len(set(batch)) for batch in epoch), 5)
        self.assertAllEqual(labels(training(make(x, y), 100).batches(1, 70), 9), epoch[70:79])

    def test_an_order_that_is_meant_stays(self):
        x, y = by_class(3200)
        for train in (dataset(x, y), (x, y)):
            found = feeding.read(classifier(), train, None, 32, None, Fitting(shuffle=False))
            self.assertAllEqual(labels(found.training.batches(1, 0), 100).ravel(), y)
            self.assertLen(np.unique(labels(found.training.preview(), 3)), 10)
        # Two classes to a batch, as for a triplet loss, and no order at all.
        grouped = np.random.default_rng(0).permutation(np.arange(3200).reshape(-1, 16)).ravel()
        for rows in (grouped, np.random.default_rng(0).permutation(3200)):
            found = training(dataset(x[rows], y[rows]))
            self.assertAllEqual(labels(found.batches(1, 0), 100).ravel(), y[rows])

    def test_what_cannot_be_mixed_warns(self):
        with mock.patch.object(mixing, "_MOST_BYTES", 20_000):
            with self.assertWarnsRegex(UserWarning, "come sorted, and it is too large"):
                training(dataset(*by_class(3200)))
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                training(dataset(*blobs(3200)))


class ShortRunTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters((2, None), (3, 0.5))
    def test_it_is_no_worse_than_no_training(self, epochs, rate):
        (x, y), (xv, yv) = blobs(1024), blobs(2000, 5)
        one_shot = mt.prune(classifier(), 0.05, data=x, factor=False, verbose=False).model
        result = shrink(
            classifier(), (x, y), 0.05, epochs, validation_data=(xv, yv), learning_rate=rate
        )
        loss = keras.losses.SparseCategoricalCrossentropy()
        self.assertAllClose(result.metrics_after["loss"], loss(yv, result.model(xv)), atol=1e-3)
        same = np.argmax(result.model(xv), 1) == np.argmax(classifier()(xv), 1)
        self.assertAllClose(result.fidelity["agreement"], same.mean(), atol=1e-3)
        self.assertEqual(bool(result.caveat), bool(rate))  # The validation data chose the cut.
        for figure, model in (
            (result.metrics_before["loss"], classifier()),
            (result.metrics_after["loss"], result.model),
        ):
            error = np.std(keras.losses.sparse_categorical_crossentropy(yv, model(xv))) / 2000**0.5
            self.assertEqual(figure.examples, 2000)
            self.assertAllClose(np.ptp(figure.interval), 4 * error, rtol=0.35)
        # A sound run gains much on it.
        share = 1.01 if rate else 0.8
        self.assertLess(result.metrics_after["loss"], share * loss(yv, one_shot(xv)))


def stale_model():
    """Its batch norm is slow, and far from the data."""
    model = trained()
    norm = model.layers[2]
    norm.momentum = 0.999
    norm.moving_mean.assign(np.full(32, 3.0))
    return model


class StatisticsTest(tf.test.TestCase):
    def test_whatever_is_restored_saved_or_validated_has_fresh_ones(self):
        folder, kept = self.create_tempdir().full_path, []
        callbacks = [
            keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(os.path.join(folder, "epoch.keras")),
            keras.callbacks.ModelCheckpoint(os.path.join(folder, "batch.keras"), save_freq=21),
        ]
        own = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: kept.append(own.model.get_weights()),
            on_train_end=lambda _: own.model.set_weights(kept[-3]),
        )
        results = [
            shrink(stale_model(), (X, Y), 0.5, 3, validation_data=(X, Y), callbacks=each)
            for each in (callbacks, [own])
        ]
        saved = [keras.saving.load_model(each.filepath) for each in callbacks[1:]]
        for model in (*saved, *(each.model for each in results)):
            mean = np.mean(model.get_layer("first")(X), 0)
            self.assertAllClose(model.layers[2].moving_mean, mean, atol=0.05)
        self.assertGreater(min(each["val_accuracy"] for each in results[0].history), 0.9)


class LogsTest(tf.test.TestCase):
    def test_metrics_and_callbacks_of_an_earlier_fit_start_anew(self):
        model, path = trained(), os.path.join(self.create_tempdir(), "best.weights.h5")
        model.compile("sgd", model.loss, metrics=[keras.metrics.SparseCategoricalAccuracy("right")])
        best = keras.callbacks.ModelCheckpoint(
            path, "loss", save_best_only=True, save_weights_only=True
        )
        model.fit(X, Y, batch_size=512, callbacks=[best], verbose=0)
        os.remove(path)
        result = shrink(model, (X, 1 - Y), 1.0, 1, learning_rate=1e-6, callbacks=[best])
        self.assertLess(result.history[0]["right"], 0.1)
        self.assertTrue(os.path.exists(path))
        self.assertGreater(result.fidelity["agreement"], 0.95)
        self.assertIn("were trained on", result.caveat)

    def test_a_metric_for_each_class_and_a_validation_pydataset(self):
        class OneHot(Batches):
            def __getitem__(self, index):
                return X[index::8], np.eye(2, dtype="float32")[Y[index::8]]

        model, validation, seen = trained(), OneHot(), []
        model.compile("sgd", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
        note = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs))
        folders = {name: self.create_tempdir().full_path for name in ("log_dir", "checkpoint_dir")}
        result = shrink(
            model, OneHot(), 0.5, 2, validation_data=validation, callbacks=[note], **folders
        )
        self.assertEqual(validation.epochs_ended, 2)
        guess = np.argmax(result.model(X), 1)
        f1 = [2 * np.sum((guess == c) & (c == Y)) / (sum(guess == c) + sum(c == Y)) for c in (0, 1)]
        self.assertAllClose(result.history[-1]["val_f1_score"], f1)
        self.assertAllClose(result.metrics_after["f1_score"], np.mean(f1))
        self.assertEqual(seen[0]["f1_score"].shape, (2,))

    def test_weights_of_outputs_go_by_name(self):
        given = keras.Input((2,))
        model = keras.Model(given, [layers.Dense(1, name=name)(given) for name in "za"])
        self.assertEqual(teacher._weights(model, {"a": 1, "z": 2}, model.outputs), [2, 1])


class SourcesTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        lambda x: (sparse.coo_matrix(x), Y),
        lambda x: (tf.sparse.from_dense(x), Y),
        lambda x: dataset(tf.sparse.from_dense(x), Y),
        lambda x: Loader(x, Y),
    )
    def test_what_fit_takes(self, make):
        x = X * (X > 0)
        feed = feeding.read(trained(), make(x), make(x), 32, None, Fitting(shuffle=False))
        self.assertEqual(feed.training.steps_per_epoch, 16)
        for batches in (feed.training.batches(0, 0).take(32).skip(16), feed.validation):
            self.assertAllEqual(np.concatenate([each for each, _ in batches]), x)

    def test_a_sparse_input(self):
        stack = [layers.Dense(16, "relu"), layers.Dense(2, "softmax")]
        model = keras.Sequential([keras.Input((8,), sparse=True), *stack])
        model.compile("adam", "sparse_categorical_crossentropy")
        x = sparse.csr_matrix(X * (X > 0))
        small = shrink(model, (x, Y), 0.5, 4).model
        self.assertGreater(np.mean(small.predict(x, verbose=0).argmax(1) == Y), 0.8)


class TowersTest(tf.test.TestCase):
    def test_every_tower_learns(self):
        given = keras.Input((6, 3))

        def tower(name):
            hidden = layers.Conv1D(12, 3, activation="relu", name=name)(given)
            return layers.GlobalAveragePooling1D()(layers.Conv1D(12, 3, activation="relu")(hidden))

        keras.utils.set_random_seed(0)
        model = keras.Model(given, layers.Dense(2)(layers.concatenate([tower("a"), tower("b")])))
        kernels = []

        def note(step, count, loop):
            kernels.append([loop.model.get_layer(name).kernel.numpy() for name in "ab"])

        with steps.before_steps(note):
            shrink(model, X.reshape(-1)[:1800].reshape(100, 6, 3), 0.5, 2, learning_rate=0.01)
        for first, last in zip(kernels[0], kernels[-1], strict=True):
            self.assertNotAllClose(first, last)


if __name__ == "__main__":
    tf.test.main()
