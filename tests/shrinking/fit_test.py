"""What `fit` takes and does, `shrink` takes and does."""

import itertools
import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.data import feed as feeding
from morphtools.data.fitting import Fitting
from tests import kit
from tests.shrinking.shrink_test import shrink

X = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")
Y = (X[:, 0] > 0).astype("int32")


def trained(kind=None, library=keras, optimizer="adam", **dense):
    """Returns a classifier whose first channel decides, and whose others add some noise."""
    library.utils.set_random_seed(0)
    given, last = library.Input((8,)), library.layers.Dense(2, "softmax")
    first = library.layers.Dense(32, name="first", **dense)
    hidden = library.layers.ReLU()(library.layers.BatchNormalization(momentum=0.8)(first(given)))
    model = (kind or library.Model)(given, last(hidden))
    kernel, readout = first.kernel.numpy(), last.kernel.numpy() / 10
    kernel[:, :2], readout[:2] = np.eye(8, 1) * [1, -1], [[-4, 4], [4, -4]]
    first.kernel.assign(kernel)
    last.kernel.assign(readout)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def accuracy(model):
    return np.mean(np.argmax(model(X), 1) == Y)


def batches_of(dataset, count):
    return list(dataset.take(count).as_numpy_iterator())


class Batches(keras.utils.PyDataset):
    epochs_ended = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return X[index::8], Y[index::8]

    def on_epoch_end(self):
        self.epochs_ended += 1


class CallbackTest(tf.test.TestCase):
    def test_callbacks_see_one_run(self):
        events = []

        class Notes(keras.callbacks.Callback):
            def on_train_begin(self, logs):
                events.append(("begin", self.params["epochs"], self.params["steps"]))

            def on_train_batch_end(self, batch, logs):
                events.append(batch)

            def on_epoch_end(self, epoch, logs):
                events.append((epoch, "val_loss" in logs))

            def on_train_end(self, logs):
                events.append(("end", self.model.count_params()))

        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (epoch + 1))
        options = {"validation_split": 0.25, "validation_freq": 2, "batch_size": 128}
        result = shrink(trained(), (X, Y), 0.5, 4, callbacks=[Notes(), schedule], **options)
        epochs = [each for epoch in range(4) for each in (0, 1, 2, (epoch, epoch % 2 == 1))]
        self.assertEqual(events, [("begin", 4, 3), *epochs, ("end", result.model.count_params())])
        self.assertAllClose([e["learning_rate"] for e in result.history], 0.01 / np.arange(1, 5))
        expected = result.model.evaluate(X[384:], Y[384:], verbose=0, return_dict=True)
        self.assertAllClose(result.metrics_after, expected)

    def test_the_best_epoch_is_one_within_the_budget(self):
        # Training on the opposite labels makes each epoch worse than the one before.
        model, path = trained(), os.path.join(self.create_tempdir(), "best.keras")
        stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        wide = model.get_weights()
        restore = keras.callbacks.LambdaCallback(
            on_train_end=lambda _: stop.model.set_weights(wide)
        )
        callbacks = [stop, keras.callbacks.ModelCheckpoint(path, save_best_only=True), restore]
        with self.assertWarnsRegex(UserWarning, "do not fit the smaller model"):
            result = shrink(
                model,
                (X, 1 - Y),
                0.5,
                8,
                validation_data=(X, Y),
                callbacks=callbacks,
                distill=False,
            )
        # The cut comes in the third epoch.
        self.assertLen(result.history, 4)
        self.assertAllClose(result.metrics_after["loss"], result.history[2]["val_loss"])
        self.assertLessEqual(kit.count_flops(result.model), kit.count_flops(model) / 2)
        self.assertAllClose(keras.saving.load_model(path).get_weights(), result.model.get_weights())
        self.assertEqual(stop.start_from_epoch, 0)

    def test_a_stop_before_the_cut_still_meets_the_budget(self):
        class Stop(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                self.model.stop_training = batch == 2

        model = trained()
        with self.assertWarnsRegex(UserWarning, "stopped the run after 3 steps"):
            result = shrink(model, (X, Y), 0.5, 20, callbacks=[Stop()])
        self.assertLen(result.history, 1)
        self.assertLessEqual(kit.count_flops(result.model), kit.count_flops(model) / 2)


class DataTest(parameterized.TestCase, tf.test.TestCase):
    def test_class_weight(self):
        small = shrink(trained(), (X, Y), 0.5, 8, class_weight={0: 1, 1: 1e-4}, distill=False).model
        self.assertLess(np.argmax(small(X), 1).mean(), 0.4)

    def test_weights_and_order_of_arrays(self):
        for options, weights in (
            ({"sample_weight": np.arange(512)}, np.arange(512)),
            ({"class_weight": {1: 3.0}}, 1 + 2 * Y),
        ):
            fitting = Fitting(shuffle=False, validation_steps=2, **options)
            feed = feeding.read(trained(), (X, Y), (X, Y), 100, None, fitting)
            seen = batches_of(feed.training.batches(7, 0), feed.training.steps_per_epoch)
            for found, given in zip(zip(*seen, strict=True), (X, Y, weights), strict=True):
                self.assertAllEqual(np.concatenate(found)[:512], given)
            self.assertEqual([len(batch[0]) for batch in feed.validation], [100, 100])

    def test_a_pydataset(self):
        train = Batches(workers=2)
        result = shrink(trained(), train, 0.5, 4, validation_data=Batches())
        self.assertGreater(accuracy(result.model), 0.9)
        self.assertAllClose(result.metrics_after["accuracy"], accuracy(result.model))
        # The last one comes when the next batch is fetched ahead.
        self.assertIn(train.epochs_ended, (3, 4))

    def test_a_pydataset_is_shuffled_and_resumes(self):
        batches = feeding.read(trained(), Batches(), None, 64, None).training.batches
        firsts = [x[0, 0] for x, _ in batches_of(batches(3, 0), 16)]
        self.assertCountEqual(firsts[:8], X[:8, 0])
        self.assertNotEqual(firsts[:8], firsts[8:])
        self.assertEqual([x[0, 0] for x, _ in batches_of(batches(3, 11), 5)], firsts[11:])

    def test_a_generator_that_lasts_just_long_enough(self):
        train = (Batches()[index % 8] for index in range(16))
        validation = itertools.cycle([(X, Y)])
        options = {"steps_per_epoch": 8, "validation_steps": 1, "validation_data": validation}
        result = shrink(trained(), train, 0.5, 2, **options)
        self.assertAllClose(result.metrics_after["accuracy"], accuracy(result.model))
        self.assertGreater(accuracy(result.model), 0.9)

    def test_raw_input_goes_through_the_preprocessor(self):
        class Task(keras.Model):
            preprocessor = staticmethod(lambda text: tf.strings.to_number(tf.strings.split(text)))

            def preprocess_samples(self, x, y=None, sample_weight=None):
                numbers = self.preprocessor(x).to_tensor(shape=(None, 8))
                return keras.utils.pack_x_y_sample_weight(numbers, y, sample_weight)

        texts = [" ".join(map(str, row)) for row in X]
        result = shrink(trained(Task), (texts, Y), 0.5, 2, validation_data=(texts, Y))
        self.assertAllClose(result.metrics_after["accuracy"], accuracy(result.model))
        self.assertGreater(accuracy(result.model), 0.9)
        self.assertGreater(accuracy(shrink(trained(Task), texts, 0.5).model), 0.9)

    def test_a_loss_that_is_a_layer(self):
        class Endpoint(layers.Layer):
            def call(self, label, guess):
                self.add_loss(keras.ops.mean(keras.ops.square(label - guess)))
                return guess

        keras.utils.set_random_seed(0)
        given = {"x": keras.Input((8,), name="x"), "label": keras.Input((1,), name="label")}
        guess = layers.Dense(1)(kit.norm(layers.Dense(32)(given["x"])))
        model = keras.Model(given, Endpoint()(given["label"], guess))
        model.compile("adam")
        arrays = {"x": X, "label": X[:, :1]}
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(32)
        result = shrink(model, dataset, 0.5, 4, validation_data=arrays)
        self.assertLess(result.metrics_after["loss"], 0.5 * result.metrics_before["loss"])

    @parameterized.parameters(
        ({"validation_split": 1}, "share from 0"),
        ({"validation_split": 0.9999}, "leaves one side"),
        ({"validation_freq": 0}, "validation_freq must be"),
        ({"class_weight": [1, 2]}, "must map class numbers"),
        ({"class_weight": {0: 2}, "sample_weight": Y}, "no sample weights"),
        ({"sample_weight": Y[:3]}, "equally long"),
        ({"train": Batches(), "validation_split": 0.1}, "needs train to be arrays"),
        ({"train": iter([(X, Y)])}, "Pass steps_per_epoch"),
        ({"validation_data": iter([(X, Y)])}, "Pass validation_steps"),
        ({"callbacks": [print]}, "list of Keras 3 callbacks"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("unused")]}, "Pass checkpoint_dir"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            shrink(trained(), **{"train": (X, Y), **arguments})

    def test_an_op_that_xla_lacks_is_named(self):
        def loss(y, p):
            return p[:, 0] + tf.strings.to_number(tf.strings.as_string(p[:, 0]))

        model = trained()
        model.compile("sgd", loss, jit_compile=True)
        with self.assertRaisesRegex(mt.MorphtoolsError, "XLA cannot compile.*the op AsString"):
            shrink(model, (X, Y), distill=False)


class OptimizerTest(tf.test.TestCase):
    def test_the_moving_average_of_the_weights_is_returned(self):
        """With a momentum of 1 the average stays near the start, however wild the steps are."""
        optimizer = keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=1.0)
        result = shrink(trained(), (X, 1 - Y), 1.0, 6, optimizer=optimizer, distill=False)
        self.assertGreater(result.history[-1]["accuracy"], 0.9)
        self.assertGreater(accuracy(result.model), 0.5)

    def test_accumulation_of_the_models_optimizer_holds_across_the_cut(self):
        model = trained(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=8))
        biases = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: biases.append(note.model.weights[-1].numpy())
        )
        shrink(model, (X, Y), 0.5, 2, callbacks=[note])
        self.assertAllEqual(np.flatnonzero(np.diff(biases, axis=0).any(1)) + 2, [8, 16])

    def test_constraints_hold(self):
        model = trained(kernel_constraint=keras.constraints.UnitNorm())
        kernel = shrink(model, (X, Y), 0.5).model.get_layer("first").kernel
        self.assertAllClose(np.linalg.norm(kernel, axis=0), np.ones(16))


if __name__ == "__main__":
    tf.test.main()
