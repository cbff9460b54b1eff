"""Runs that start with the cut: those with no labels, and the refit method."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.cutting import factored
from morphtools.data import datasets, held_out
from morphtools.teaching.imitation import Imitation
from morphtools.trainer.run import Run
from tests import catalogue, devices, kit
from tests.blobs import noise
from tests.factoring.budget_test import thin
from tests.shrinking import steps
from tests.shrinking.distributed_test import all_ops
from tests.shrinking.fit_test import X, Y, accuracy, trained
from tests.shrinking.shrink_test import shrink


def error(small, model, x):
    return np.mean((small(x) - model(x)) ** 2)


class NoLabelsTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ("keras", devices.mirrored_strategy), ("tf_keras", tf.distribute.get_strategy)
    )
    def test_the_given_model_teaches(self, name, make_strategy):
        with kit.using(name) as library, make_strategy().scope():
            model = trained(library=library)
        result = shrink(model, X, 0.5, 2, validation_data=(X, Y))
        self.assertGreater(accuracy(result.model), 0.9)
        self.assertLessEqual(kit.count_flops(result.model), kit.count_flops(model) / 2)
        self.assertAllClose(result.metrics_before["accuracy"], accuracy(model))
        self.assertAllClose(result.metrics_after["accuracy"], accuracy(result.model))

    def test_features_are_learnt_and_a_harmful_run_gives_the_cut_back(self):
        model = catalogue.build("residual")
        x, other = kit.inputs_for(model, 128), kit.inputs_for(model, 64, seed=1)
        cut = []
        note = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: cut.extend(note.model.get_weights())
        )
        wrecked = shrink(
            model, x, 0.4, 1, validation_data=other, learning_rate=0.5, callbacks=[note]
        )
        self.assertGreater(wrecked.history[0]["val_loss"], error(wrecked.model, model, other))
        self.assertAllClose(wrecked.model.get_weights(), cut)

        taught = shrink(model, x, 0.4, 14, validation_data=other)
        self.assertLess(taught.history[-1]["loss"], 0.9 * taught.history[0]["loss"])
        self.assertLessEqual(error(taught.model, model, other), error(wrecked.model, model, other))
        self.assertAllClose(taught.metrics_after["distance"], error(taught.model, model, other))
        self.assertFalse(taught.model.compiled)

    def test_resumes(self):
        folder = self.create_tempdir().full_path
        expected = shrink(trained(), X[:72], 0.2, 3, shuffle=False)
        with steps.stopped_after(5):
            shrink(trained(), X[:72], 0.2, 3, shuffle=False, checkpoint_dir=folder)
        with steps.stopped_after(8):
            result = shrink(trained(), X[:72], 0.2, 3, shuffle=False, checkpoint_dir=folder)
        self.assertAllClose(result.model.get_weights(), expected.model.get_weights())
        self.assertAllClose(result.history, expected.history)

    def test_a_resumed_run_keeps_the_intervals_of_the_given_model(self):
        options = {"validation_data": (X, Y), "checkpoint_dir": self.create_tempdir().full_path}
        first, again = (shrink(trained(), X[:72], 0.5, 1, **options) for _ in range(2))
        before = [each.metrics_before["accuracy"] for each in (first, again)]
        self.assertEqual(*((each, each.examples, each.interval) for each in before))

    def test_a_large_model_starts_from_a_factored_cut_and_resumes(self):
        def run(**options):
            options |= {"learning_rate": 1e-4, "steps_per_epoch": 4}
            return shrink(thin(), noise(160, 32), 0.6, 2, **options)

        folder = self.create_tempdir().full_path
        self.assertEmpty(run().structure.ranks)
        with mock.patch.object(factored, "_COSTLY_MACS", 0):
            with steps.stopped_after(6):
                run(checkpoint_dir=folder)
            with steps.stopped_after(6):
                result = run(checkpoint_dir=folder)
        expected = run(factor=True)
        self.assertIn("thin", result.structure.ranks)
        self.assertAllClose(result.model.get_weights(), expected.model.get_weights())
        self.assertEqual([e["cost"] for e in result.history], [kit.count_flops(result.model)] * 2)

    def test_the_step_traces_under_a_tpu_strategy(self):
        with devices.tracing_tpu_strategy().scope():
            model = catalogue.build("residual")
        with (
            mock.patch.object(Imitation, "evaluate"),
            mock.patch.object(Run, "train", autospec=True, side_effect=KeyboardInterrupt) as train,
            self.assertRaises(KeyboardInterrupt),
        ):
            shrink(model, kit.inputs_for(model, 20), 0.5, learning_rate=0.01)
        run, loop = train.call_args.args
        traced = loop.train_steps.get_concrete_function(run.batches, tf.constant(4))
        self.assertContainsSubset(["TPUReplicateMetadata", "While", "Roll"], all_ops(traced.graph))

    def test_examples_held_out_of_a_shuffled_dataset_are_never_trained_on(self):
        dataset = tf.data.Dataset.range(100).shuffle(100).batch(10)
        training, validation = held_out.split(datasets.for_training(dataset, 10, None))
        held = np.concatenate(list(validation))
        seen = np.concatenate(list(training.batches(0, 0).take(30)))
        self.assertLen(held, 10)
        self.assertCountEqual([*held, *set(seen)], range(100))
        with self.assertRaisesRegex(mt.MorphtoolsError, "no two that differ"):
            shrink(trained(), tf.data.Dataset.from_tensors(np.ones((4, 8), "float32")))


class DefaultsTest(tf.test.TestCase):
    def test_a_wide_and_touchy_model_is_refitted_and_trained_gently(self):
        keras.utils.set_random_seed(0)
        body = [keras.layers.Dense(600, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((8,)), *body, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        y = model(X).numpy()
        # The usual rate would leave it no better than a constant.
        chosen = shrink(model, (X, y), 0.5)
        self.assertEqual(chosen.score, "data")
        self.assertLess(error(chosen.model, model, X), 0.05 * y.var())


if __name__ == "__main__":
    tf.test.main()
