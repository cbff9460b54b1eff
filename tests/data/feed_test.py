import opcode
import os
import tracemalloc

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from morphtools.data import datasets
from morphtools.data import feed as feeding
from morphtools.readers import npz_files, user_files
from morphtools.trainer import loss_fingerprint
from tests import devices

X = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
Y = np.float32(X[:, 0] > 0)


def classifier(loss="binary_crossentropy", library=keras, heads=("a",)):
    x = features = library.Input((4,))
    for layer in (
        library.layers.Dense(8),
        library.layers.BatchNormalization(),
        library.layers.ReLU(),
    ):
        x = layer(x)
    outputs = [library.layers.Dense(1, "sigmoid", name=name)(x) for name in heads]
    model = library.Model(features, outputs if len(heads) > 1 else outputs[0])
    model.compile("sgd", loss)
    return model


def ending_in(array, value):
    array = array.copy()
    array[-1] = value
    return array


def batched(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(16)


def check(model, train, validation=None):
    feed = feeding.read(model, train, validation, 16, None)
    feeding.check_values(feed, model)
    return feed


class ValuesTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ("binary_crossentropy", 2),
        ("bce", -1),
        (keras.losses.BinaryFocalCrossentropy(), 255),
        ("hinge", 2),
    )
    def test_labels_outside_a_binary_models_range(self, loss, label):
        with self.assertRaisesRegex(mt.MorphtoolsError, f"to 1, but train has the label {label}"):
            mt.shrink(classifier(loss), (X, ending_in(Y, label).tolist()), 0.5)

    @parameterized.parameters(keras, tf_keras)
    def test_labels_of_each_output(self, library):
        model = classifier({"a": "mse", "b": "binary_crossentropy"}, library, "ab")
        check(model, (X, {"a": Y + 1, "b": 0.9 * Y}))
        with self.assertRaisesRegex(mt.MorphtoolsError, "validation_data has the label 2"):
            check(model, (X, [Y, Y]), batched(X, (Y, ending_in(Y, 2))))

    def test_a_label_without_weight_can_be_anything(self):
        feed = check(classifier(), (X, ending_in(Y, -1), ending_in(np.ones(200), 0)))
        self.assertEqual(feed.training.steps_per_epoch, 12)

    @parameterized.product(library=(keras, tf_keras), form=(lambda *arrays: arrays, batched))
    def test_nan_in_validation_data(self, library, form):
        with devices.mirrored_strategy().scope():
            model = classifier(library=library)
        with self.assertRaisesRegex(mt.MorphtoolsError, "x in validation_data holds NaN"):
            mt.shrink(model, (X, Y), 0.5, 1, form(ending_in(X, np.nan), Y))
        with self.assertRaisesRegex(mt.MorphtoolsError, "y in validation_data holds NaN"):
            check(model, (X, Y), form(X, ending_in(Y, np.nan)))

    def test_nan_that_the_loss_masks(self):
        model = classifier(lambda y, p: tf.square(tf.where(tf.math.is_nan(y), p, y) - p))
        check(model, (X, ending_in(Y, np.nan)[:, None]))
        with self.assertRaisesRegex(mt.MorphtoolsError, "x in train holds inf"):
            check(model, (ending_in(X, np.inf), Y[:, None]))


class ArraysTest(parameterized.TestCase, tf.test.TestCase):
    def read(self, *names, parts="xy"):
        path = os.path.join(self.create_tempdir(), "datasets.npz")
        np.savez(path, **{name: [index] for index, name in enumerate(names)})
        train, held_out, notes = npz_files.read(path, parts)
        return [names[each[0]] for each in train + (held_out or [])], " ".join(notes)

    @parameterized.parameters(
        ("train_x", "train_y", "val_x", "val_y"),
        ("X", "Y", "Xtest", "ytest"),
        ("trainX", "trainY", "x_dev", "y_dev"),
        ("train_images", "train_labels", "val_images", "val_labels"),
    )
    def test_other_spellings_are_read(self, *names):
        self.assertEqual(self.read(*names), (list(names), ""))

    def test_unused_arrays_are_named(self):
        used, note = self.read("x", "y", "x_val", "y_val", "x_test", "y_test", "holdout")
        self.assertEqual(used, ["x", "y", "x_val", "y_val"])
        self.assertEndsWith(note, "Not used: x_test, y_test, holdout.")
        self.assertEndsWith(self.read("x", "y", "val_x")[1], "Not used: val_x.")
        self.assertEqual(self.read("x", parts="x"), (["x"], ""))
        with self.assertRaisesRegex(mt.MorphtoolsError, "both x and X"):
            self.read("x", "X", "y")

    def test_arrays_over_2_gb_are_neither_copied_nor_put_into_the_graph(self):
        x = np.broadcast_to(np.uint8(255), (2**18, 2**14))
        model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        arrays = user_files.rescaled(x, 1 / 255), np.zeros(len(x))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        feed = feeding.read(model, arrays, arrays, 16, None)
        self.assertLess(tracemalloc.get_traced_memory()[1], 2**26)
        self.assertAllEqual(feed.batch[0], np.ones((16, 2**14)))
        for dataset in (feed.training.batches(0, 0), feed.validation):
            self.assertLess(len(dataset._as_serialized_graph().numpy()), 2**16)


class DatasetTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.product(count=(100, 96), drops=(False, True), maps_batches=(False, True))
    def test_resuming_maps_nothing_that_it_skips(self, count, drops, maps_batches):
        calls = []

        def decode(x):
            calls.append(x)
            return 2 * x

        def pair(x):
            return tf.ensure_shape(tf.numpy_function(decode, [x], x.dtype), x.shape), x

        def batches(step):
            dataset = tf.data.Dataset.range(count).shuffle(count, seed=1)
            if maps_batches:
                dataset = dataset.batch(8, drops).map(pair, 2)
            else:
                dataset = dataset.map(pair).batch(8, drops).prefetch(1)
            return datasets.for_training(dataset, 8, None).batches(0, step)

        resumed = datasets.first_batches(batches(100), 15)
        self.assertLess(sum(map(np.size, calls)), 200)
        self.assertAllEqual(resumed, datasets.first_batches(batches(0), 115)[100:])

    def test_seeded_augmentation_resumes_where_it_was(self):
        def batches(step):
            tf.random.set_seed(0)
            dataset = tf.data.Dataset.range(20).map(lambda y: (tf.random.uniform(()), y))
            return datasets.for_training(dataset.batch(4), 4, None).batches(0, step)

        resumed = datasets.first_batches(batches(7), 3)
        self.assertAllEqual(resumed, datasets.first_batches(batches(0), 10)[7:])

    def test_identity_tells_datasets_apart_but_not_their_shuffles(self):
        def identity(dataset):
            return feeding.read(classifier(), dataset, None, 16, None).identity()

        self.assertEqual(*(identity(batched(X, Y).shuffle(9)) for _ in range(2)))
        self.assertNotEqual(identity(batched(X, Y)), identity(batched(X, ending_in(Y, 0.5))))
        self.assertNotEqual(
            identity(batched(X, Y)), identity(batched(X, Y).map(lambda x, y: (9 * x, y)))
        )

    def test_losses_differ_by_their_settings_and_code(self):
        def losses():
            smooth = keras.losses.BinaryCrossentropy
            own = [lambda y, p, k=k: k * p for k in (1, 2)]
            every = ["mse", smooth(), smooth(label_smoothing=0.1), lambda y, p: y - p, *own]
            return [loss_fingerprint.of_loss(classifier(loss)) for loss in every]

        self.assertEqual(losses(), losses())
        self.assertLen(set(losses()), 6)

    def test_a_loss_is_known_whatever_python_compiles_it_to(self):
        def loss(y, p):
            return (y - p) ** 2

        own = loss_fingerprint.of_loss(model := classifier(loss))
        nothing = bytes([opcode.opmap["NOP"], 0])
        loss.__code__ = loss.__code__.replace(co_code=nothing + loss.__code__.co_code)
        self.assertEqual(loss_fingerprint.of_loss(model), own)

        def loss(y, p):
            return (y + p) ** 2

        self.assertNotEqual(other := loss_fingerprint.of_loss(classifier(loss)), own)
        self.assertFalse(loss_fingerprint.are_alike(other, own))
        self.assertTrue(loss_fingerprint.are_alike("loss with the digest 0123456789ab", own))
        self.assertFalse(loss_fingerprint.are_alike("cost with the digest 0123456789ab", own))


if __name__ == "__main__":
    tf.test.main()
