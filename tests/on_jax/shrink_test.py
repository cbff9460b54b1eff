"""`shrink`, whose steps are JAX's and whose choices are the child's."""

from tests.on_jax import backend  # noqa: F401

# isort: split
import contextlib
import io
import json
import pathlib
from unittest import mock

import jax
import keras
import numpy as np
from absl.testing import absltest, parameterized
from keras import layers

import morphtools as mt
from morphtools.cli import main
from morphtools.on_jax import child
from morphtools.on_jax.loops import JaxLoop
from tests.on_jax.models import X, Y, classifier, data, flops, trained

TRAIN, VALIDATION = data()


def accuracy(model):
    return np.mean(np.argmax(model(VALIDATION[0]), 1) == VALIDATION[1])


def images():
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(12, 3, activation="relu"), layers.Conv2D(12, 3, activation="relu")]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    x = np.random.default_rng(0).normal(size=(96, 8, 8, 2)).astype("float32")
    return keras.Sequential([keras.Input((8, 8, 2)), *stack]), x


@contextlib.contextmanager
def stopped_after(steps):
    take_steps = JaxLoop.take_steps

    def count_down(loop, batches, count, *rest):
        nonlocal steps
        if (steps := steps - count) < 0:
            raise KeyboardInterrupt
        take_steps(loop, batches, count, *rest)

    with mock.patch.object(JaxLoop, "take_steps", count_down):
        with contextlib.suppress(KeyboardInterrupt):
            yield
        assert steps < 0


class ShrinkTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(keras.distribution.set_distribution, None)
        self.folder = pathlib.Path(self.create_tempdir())

    def test_it_trains_on_the_users_devices(self):
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = classifier()
        before = model.get_weights()
        options = {"validation_split": 0.25, "log_dir": self.folder, "verbose": False}
        result = mt.shrink(model, (X[:-2], Y[:-2]), 0.3, 20, **options)
        np.testing.assert_equal(model.get_weights(), before)
        small = result.model
        self.assertLen(small.weights[0].value.devices(), 2)
        self.assertLessEqual(flops(small), 0.3 * flops(model))
        right = np.argmax(small(X[382:-2]), 1) == Y[382:-2]
        self.assertAlmostEqual(result.metrics_after["acc"], right.mean(), 5)
        self.assertGreater(right.mean(), 0.85)
        self.assertAlmostEqual(result.history[-1]["val_acc"], right.mean(), 5)
        self.assertLess(result.output_shift, 1e-5)
        self.assertEqual(result.caveat, "")
        self.assertIn("<svg", (self.folder / "report.html").read_text())
        result.export(self.folder / "small.keras")
        np.testing.assert_allclose(mt.load(self.folder / "small.keras")(X), small(X), atol=1e-6)

    @parameterized.parameters(
        {"method": "saliency", "distill": True},
        {"method": "saliency", "frozen": "a_bn"},
        {"method": "regularizer"},
        {"method": "refit", "class_weight": {0: 2.0}},
    )
    def test_it_is_the_run_that_tensorflow_makes(self, frozen=None, **options):
        trained().save(path := self.folder / "model.keras")
        # Adam would blow up the rounding in a gradient that is zero.
        options |= {"optimizer": "sgd", "shuffle": False, "verbose": False}

        def run():
            model = keras.saving.load_model(path)
            for layer in model.layers:
                layer.trainable = layer.name != frozen
            result = mt.shrink(model, TRAIN, 0.5, 3, VALIDATION, **options)
            return result.structure, result.history, result.model.get_weights()

        (structure, history, weights), expected = run(), child.current().call(run)
        self.assertEqual(structure.kept, expected[0].kept)
        for own, theirs in zip(history, expected[1], strict=True):
            self.assertSameElements(own, theirs)
            np.testing.assert_allclose([own[key] for key in theirs], [*theirs.values()], rtol=1e-3)
        for pair in zip(weights, expected[2], strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4)

    def test_with_no_labels_the_given_model_teaches(self):
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model, x = images()
        result = mt.shrink(model, x[:80], 0.5, 6, x[80:95], verbose=False)
        losses = [each["loss"] for each in result.history]
        self.assertLess(losses[-1], losses[0])
        distance = np.mean(np.square(result.model(x[80:95]) - model(x[80:95])))
        np.testing.assert_allclose(result.metrics_after["distance"], distance, rtol=1e-3)
        self.assertFalse(result.model.compiled)
        self.assertLessEqual(result.cost_after, 0.5 * result.cost_before)

    @parameterized.parameters(({"score": "gate"}, (5, 12)), ({}, (3,)))
    def test_an_interrupted_run_ends_as_an_unbroken_one(self, options, stops):
        def run(folder):
            keras.utils.set_random_seed(0)
            where = {"checkpoint_dir": self.folder / folder, "batch_size": 200, "verbose": False}
            return mt.shrink(trained(), TRAIN, 0.5, 10, **options, **where)

        whole = run("whole")
        for steps in stops:
            with stopped_after(steps):
                run("broken")
        resumed = run("broken")
        self.assertEqual(resumed.history, whole.history)
        np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())

    def test_a_run_that_does_harm_gives_the_cut(self):
        train = ((X[i : i + 64], Y[i : i + 64]) for _ in range(9) for i in range(0, 384, 64))
        options = {"steps_per_epoch": 6, "optimizer": keras.optimizers.SGD(300.0), "verbose": False}
        result = mt.shrink(trained(), train, 0.5, 2, VALIDATION, **options)
        self.assertLess(result.history[-1]["val_acc"], 0.85)
        self.assertGreater(accuracy(result.model), 0.9)
        self.assertIn("had a say", result.caveat)

    def test_mixed_precision_and_callbacks(self):
        model = classifier(dtype="mixed_float16")
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), model.loss)
        saver = keras.callbacks.ModelCheckpoint(self.folder / "last.keras")
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.02), 256.0)
        options = {"callbacks": [saver], "optimizer": optimizer, "verbose": False}
        result = mt.shrink(model, TRAIN, 0.4, 6, **options)
        self.assertGreater(accuracy(result.model), 0.85)
        saved = keras.saving.load_model(self.folder / "last.keras")
        np.testing.assert_equal(saved.get_weights(), result.model.get_weights())

    def test_a_step_of_the_users_is_what_runs(self):
        class Denoiser(keras.Sequential):
            def train_step(self, state, x):
                logs, state = super().train_step(state, (x + 0.1, x))
                return logs | {"own": keras.ops.ones(())}, state

        class Direct(keras.Sequential):
            def train_step(self, state, x):
                return {"loss": keras.ops.ones(())}, state

        def built(kind):
            model = kind([keras.Input((8,)), layers.Dense(32, "relu"), layers.Dense(8)])
            model.compile(keras.optimizers.Adam(0.02), "mse")
            return model

        result = mt.shrink(built(Denoiser), X, 0.5, 6, verbose=False)
        self.assertEqual(result.history[-1]["own"], 1)
        self.assertLess(np.mean(np.square(result.model(X + 0.1) - X)), 0.1 * X.var())
        with self.assertRaisesRegex(mt.MorphtoolsError, "does not call self.optimizer.stateless"):
            mt.shrink(built(Direct), X, 0.5, verbose=False)

    def test_refusals(self):
        nans = np.where(np.arange(512)[:, None] == 500, np.nan, X)
        for train, message in ((iter([(X, Y)]), "Pass steps_per_epoch"), ((nans, Y), "holds NaN")):
            with self.subTest(message), self.assertRaisesRegex(mt.MorphtoolsError, message):
                mt.shrink(trained(), train, 0.5)
        with (
            mock.patch.object(jax, "process_count", lambda: 2),
            self.assertRaisesRegex(mt.MorphtoolsError, "devices of one host"),
        ):
            mt.shrink(trained(), TRAIN, 0.5)

    def command(self, *flags, **keys):
        config = {"model": "tests.on_jax.models:classifier", "data": "tests.on_jax.models:data"}
        config |= {"budget": 0.4, "epochs": 8, "out": str(self.folder / "out")}
        (path := self.folder / "run.yaml").write_text(json.dumps(config | keys))
        with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
            return main.main(["shrink", str(path), *flags]), said.getvalue()

    def test_the_command_trains_on_every_device(self):
        self.assertIn("by the saliency method", self.command("--dry_run")[1])
        for keys, message in (({"tpu": "local"}, "finds no TPU"), ({"tpu": "a"}, "own machine")):
            self.assertIn(message, self.command(**keys)[1])
        status, said = self.command(precision="mixed_bfloat16")
        self.assertFalse(status, said)
        self.assertEqual(keras.distribution.distribution().device_mesh.shape, (2,))
        small = mt.load(self.folder / "out/model.keras")
        self.assertEqual(small.get_layer("a").compute_dtype, "bfloat16")
        metrics = json.loads((self.folder / "out/metrics.json").read_text())["after"]
        self.assertEqual(metrics["flops"], flops(small))
        self.assertAlmostEqual(metrics["metrics"]["acc"], accuracy(small), delta=0.02)
        self.assertGreater(accuracy(small), 0.85)


if __name__ == "__main__":
    absltest.main()
