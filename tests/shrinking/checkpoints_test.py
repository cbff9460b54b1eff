import os
import pathlib

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from morphtools._util import folder_lock
from tests import catalogue, kit
from tests.frontend import graph_kinds
from tests.shrinking.steps import stopped_after

SAMPLES = pathlib.Path(__file__).parents[1] / "samples"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def keys(path):
    return {key for key, _ in tf.train.list_variables(path)} - {"_CHECKPOINTABLE_OBJECT_GRAPH"}


def perceptron(library=keras, widths=(8, 6), extra=(), name="a", seed=0):
    library.utils.set_random_seed(seed)
    layers = library.layers
    body = [layers.Dense(widths[0], name=name), layers.BatchNormalization(), *extra]
    body += [layers.Dense(widths[1]), layers.BatchNormalization(), layers.Dropout(0.2)]
    x = features = library.Input((4,))
    for layer in [*body, layers.Dense(2)]:
        x = layer(x)
    model = library.Model(features, x)
    model.compile("adam", "mse", metrics=["mae"])
    return model


class ObjectsTest(parameterized.TestCase, tf.test.TestCase):
    def save(self, **objects):
        return tf.train.Checkpoint(**objects).write(os.path.join(self.create_tempdir(), "c"))

    @parameterized.parameters((keras, "a.b-c"), (tf_keras, "a/b.c"))
    def test_round_trip_whatever_the_names(self, library, name):
        first = mt.add_gates(perceptron(library, name=name))
        kit.randomize(first).layers[3].logits.assign(np.linspace(-1, 1, 8, dtype="float32"))
        regularizer = mt.Regularizer(first, "gate")
        regularizer.attach(0.25)
        path = self.save(**{"model": first, "odd/name.é": regularizer})

        second = mt.add_gates(perceptron(library, name="other", seed=1))
        restored = mt.Regularizer(second, "gate")
        mt.restore(tf.train.Checkpoint(**{"model": second, "odd/name.é": restored}), path)
        self.assertEmpty(second.losses)
        restored.attach()
        self.assertAllClose(second.losses, [0.25 * regularizer.term()])
        self.assertAllClose(second.get_weights(), first.get_weights())

    def test_keys_are_the_same_eagerly_and_in_a_graph(self):
        def saved_keys(model, name):
            regularizer = mt.Regularizer(model)
            regularizer.attach(tf.Variable(0.5, name=name))
            gate = mt.Gate(name=name)
            gate.build((None, 3))
            if not tf.executing_eagerly():
                tf.compat.v1.global_variables_initializer().run()
            return keys(self.save(regularizer=regularizer, gate=gate))

        eager = saved_keys(perceptron(), "one")
        with tf.Graph().as_default(), tf.compat.v1.Session():
            in_graph = saved_keys(graph_kinds.slim_net(tf.ones((1, 6, 6, 3))), "two")
        self.assertEqual(eager, in_graph)
        expected = {"regularizer/.ATTRIBUTES/py_state", f"regularizer/strength{VALUE}"}
        self.assertContainsSubset({*expected, f"gate/logits{VALUE}"}, eager)

    def test_strength_variable_and_plain_restore(self):
        model, strength = perceptron(), tf.Variable(0.5)
        regularizer = mt.Regularizer(model)
        regularizer.attach(strength)
        path = self.save(regularizer=regularizer)
        strength.assign(3)
        tf.train.Checkpoint(regularizer=regularizer).read(path).assert_consumed()
        self.assertEqual(strength, 0.5)

    def test_slots_of_a_model_that_is_not_saved_stay_out(self):
        model = perceptron(tf_keras)
        regularizer = mt.Regularizer(model)
        regularizer.attach(1e-3)
        model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
        model.train_on_batch(np.ones((2, 4)), np.ones((2, 2)))
        objects = {"regularizer": regularizer, "optimizer": model.optimizer}
        self.assertNotIn("SLOT", " ".join(keys(self.save(**objects))))
        self.assertIn("SLOT", " ".join(keys(self.save(model=model, **objects))))

    def test_regularizer_refuses_another_models_checkpoint_before_anything_changes(self):
        model, other = perceptron(), perceptron(widths=(8, 5), seed=1)
        path = self.save(model=model, regularizer=mt.Regularizer(model))
        before = other.get_weights()
        with self.assertRaisesRegex(mt.MorphtoolsError, "layer 2: 6 in the checkpoint, 5 here"):
            tf.train.Checkpoint(model=other, regularizer=mt.Regularizer(other)).read(path)
        self.assertAllClose(other.get_weights(), before)

    @parameterized.named_parameters(
        ("shape", {"widths": (8, 5)}, r"float32 of shape \(8, 6\) in the checkpoint, .*\(8, 5\)"),
        ("inserted_layer", {"extra": [keras.layers.ReLU()]}, "not in the checkpoint"),
    )
    def test_other_model_is_an_error_and_is_left_alone(self, changes, message):
        other = perceptron(seed=1, **changes)
        before = other.get_weights()
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.restore(tf.train.Checkpoint(model=other), self.save(model=perceptron()))
        self.assertAllClose(other.get_weights(), before)

    def test_partial_match_lists_both_sides(self):
        path = self.save(kept=tf.Variable(1), gone=tf.Variable(2))
        with self.assertRaisesRegex(mt.MorphtoolsError, "new: not in the.*\n.*gone: only in the"):
            mt.restore(tf.train.Checkpoint(kept=tf.Variable(0), new=tf.Variable(0)), path)

    @parameterized.parameters(keras, tf_keras)
    def test_model_with_its_optimizer_from_a_folder(self, library):
        first, second = perceptron(library), perceptron(library, seed=1)
        for model, steps in ((first, 2), (second, 1)):
            model.fit(np.ones((2, 4)), np.ones((2, 2)), epochs=steps, verbose=0)
        folder = self.create_tempdir().full_path
        tf.train.CheckpointManager(tf.train.Checkpoint(model=first), folder, 1).save()
        mt.restore(tf.train.Checkpoint(model=second), folder)
        self.assertEqual(int(second.optimizer.iterations.numpy()), 2)

    def test_missing_and_damaged_files(self):
        value = tf.Variable(np.arange(100.0))
        path = self.save(value=value)
        pathlib.Path(f"{path}.data-00000-of-00001").write_bytes(b"short")
        for bad in (path, f"{path}-absent"):
            with self.assertRaisesRegex(mt.MorphtoolsError, "Cannot read"):
                mt.restore(tf.train.Checkpoint(value=value), bad)

    def test_stored_sample(self):
        regularizer = mt.Regularizer(catalogue.build("chain"))
        mt.restore(
            tf.train.Checkpoint(regularizer=regularizer), SAMPLES / "checkpoint_v1/regularizer"
        )
        self.assertEqual(regularizer.strength, 1e-6)

    @parameterized.parameters(keras, tf_keras)
    def test_model_that_holds_its_regularizer_still_exports(self, library):
        model = perceptron(library)
        model.regularizer = mt.Regularizer(model)
        model.regularizer.attach(1e-6)
        folder = self.create_tempdir().full_path
        model.export(folder)
        x = np.ones((1, 4), "float32")
        loaded = tf.saved_model.load(folder)
        self.assertAllClose(loaded.serve(x), model(x))


X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def shrink(folder, model=None, budget=0.4, **options):
    data = X, X[:, :2]
    options = {"batch_size": 8, "verbose": False, "checkpoint_dir": folder, **options}
    return mt.shrink(model or perceptron(), data, budget, 5, data, **options)


class ResumeTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters("gamma", "gate")
    def test_broken_run_ends_as_an_unbroken_one(self, score):
        expected = shrink(None, score=score)
        folder = self.create_tempdir().full_path
        # The run has 40 steps, in epochs of 8, and the cut comes after 12, or with gates after 20.
        for steps in (11, 13, 9):
            with stopped_after(steps):
                shrink(folder, score=score)
                self.fail("The run was not stopped.")
        with stopped_after(16):
            result = shrink(folder, score=score)
        self.assertEqual([*result.structure.kept.values()], [*expected.structure.kept.values()])
        self.assertAllClose(result.model.get_weights(), expected.model.get_weights())
        self.assertAllClose(result.history, expected.history)
        self.assertEqual(result.metrics_before, expected.metrics_before)

    def test_other_runs_checkpoint_is_refused(self):
        folder = self.create_tempdir().full_path
        with stopped_after(9):
            shrink(folder, perceptron(tf_keras))
        with self.assertRaisesRegex(mt.MorphtoolsError, "(?s)layer 1: 8 in the.*budget of flops"):
            shrink(folder, perceptron(tf_keras, widths=(9, 6)))
        with self.assertRaisesRegex(
            mt.MorphtoolsError, "other weights.*another folder.*resume=True"
        ):
            shrink(folder, perceptron(tf_keras, seed=1))
        with stopped_after(32):
            result = shrink(folder, perceptron(tf_keras, seed=1), resume=True)
        self.assertLen(result.history, 5)

    def test_other_data_or_another_loss_is_refused(self):
        folder = self.create_tempdir().full_path
        with stopped_after(9):
            shrink(folder)
        model, data = perceptron(), (X, X[:, 2:])
        model.compile("adam", "mae", metrics=["mae"])
        with self.assertRaisesRegex(mt.MorphtoolsError, "(?s)loss: mse in .* mae .*training data"):
            mt.shrink(model, data, 0.4, 5, data, batch_size=8, checkpoint_dir=folder)

    def test_folders_that_are_busy_or_hold_someone_elses_files_are_refused(self):
        folder = pathlib.Path(self.create_tempdir())
        with folder_lock.locked(folder), self.assertRaisesRegex(mt.MorphtoolsError, "Another run"):
            shrink(folder)
        (folder / "report.html").write_text("mine")
        with self.assertRaisesRegex(mt.MorphtoolsError, "no report of morphtools"):
            shrink(None, log_dir=folder)
        tf.train.CheckpointManager(tf.train.Checkpoint(a=tf.Variable(1)), folder, 1).save()
        theirs = {path: path.read_bytes() for path in folder.iterdir()}
        with self.assertRaisesRegex(mt.MorphtoolsError, "lists no such run"):
            shrink(folder)
        self.assertEqual({path: path.read_bytes() for path in folder.iterdir()}, theirs)

    @parameterized.parameters("run_v1", "run_v2", "run_v3")
    def test_stored_sample(self, name):
        folder = self.create_tempdir().full_path
        for path in (SAMPLES / name).iterdir():
            pathlib.Path(folder, path.name).write_bytes(path.read_bytes())
        with stopped_after(32):
            result = shrink(folder)
        self.assertLessEqual(kit.count_flops(result.model), 0.4 * kit.count_flops(perceptron()))


if __name__ == "__main__":
    tf.test.main()
