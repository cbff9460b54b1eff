"""The entry points whose work the child does."""

from tests.on_jax import backend  # noqa: F401

# isort: split
import contextlib
import io
import os
import pathlib
import threading

import jax
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from keras import layers

import morphtools as mt
from morphtools.on_jax import child
from tests import converting
from tests.on_jax.models import X, Y, classifier, flops, trained


def ending_in(*stack):
    return keras.Sequential([keras.Input((8,)), layers.Dense(16), *stack, layers.Dense(2)])


class PruneTest(parameterized.TestCase):
    def test_it_is_the_cut_that_tensorflow_makes(self):
        trained().save(path := os.path.join(self.create_tempdir(), "model.keras"))

        def under_tensorflow(x):
            result = mt.prune(keras.saving.load_model(path), 0.4, data=x, verbose=False)
            return dict(result.structure), result.model.get_weights()

        widths, weights = child.current().call(under_tensorflow, X[:400])
        with contextlib.redirect_stderr(progress := io.StringIO()):
            data = jax.numpy.asarray(X[:400])
            result = mt.prune(trained(), 0.4, data=data, validation_data=(X[400:], Y[400:]))
        self.assertNotEmpty(progress.getvalue())
        small = result.model
        self.assertEqual(result.cost_after, flops(small))
        self.assertEqual(small.optimizer.iterations.numpy(), trained().optimizer.iterations.numpy())
        expected = small.evaluate(X[400:], Y[400:], verbose=0, return_dict=True)
        np.testing.assert_allclose(result.metrics_after["loss"], expected["loss"], rtol=1e-3)
        self.assertIn("Fidelity: agreement", str(result))
        self.assertIsInstance(result, mt.Result)
        small.fit(X, Y, verbose=0)
        exported = result.export(os.path.join(self.create_tempdir(), "small.tflite"))
        found = converting.outputs(pathlib.Path(exported.path).read_bytes(), X[:4])
        np.testing.assert_allclose(found, small(X[:4]), atol=1e-5)

        alone = mt.prune(trained(), 0.4, data=data, verbose=False)
        self.assertEqual(alone.structure, widths)
        for pair in zip(alone.model.get_weights(), weights, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)

    def test_a_pruner_reads_streams_and_follows_the_weights(self):
        (model := classifier()).set_weights(trained().get_weights())
        validation = tf.data.Dataset.from_tensor_slices((X[400:], Y[400:])).batch(32)
        data = (X[start : start + 50] for start in range(0, 400, 50))
        pruner = mt.Pruner(model, data=data, validation_data=validation, verbose=False)
        self.assertGreater(pruner.prune(0.5).metrics_after["acc"], 0.9)
        model.layers[-1].kernel.assign(-model.layers[-1].kernel)
        result = pruner.prune(budget=0.7)
        self.assertLess(result.metrics_after["acc"], 0.1)
        self.assertEqual(result.fidelity.examples, 112)

    def test_a_class_of_the_users_stays_and_loads_under_both_backends(self):
        shift = 0.25

        class Net(keras.Model):
            def __init__(self, width=4):  # It has no config.
                super().__init__()
                self.first = layers.Dense(width, lambda x: keras.ops.tanh(x + shift))
                self._rest = [Residual(layers.Dense(width)), layers.Dense(2)]

            def call(self, x):
                return self._rest[1](self._rest[0](self.first(x)))

        class Residual(keras.Layer):
            def __init__(self, inner):
                super().__init__()
                self.inner, self.seeds = inner, keras.random.SeedGenerator(0)

            def build(self, shape):
                self.scale = self.add_weight(shape[-1:], "uniform")

            def call(self, x):
                return x + self.scale * self.inner(x)

        class Saved(keras.Model):
            def __init__(self, width, **options):
                super().__init__(**options)
                self.width, self.first, self.last = width, layers.Dense(width), layers.Dense(2)

            def call(self, x):
                return self.last(keras.ops.relu(self.first(x)))

            def get_config(self):
                return super().get_config() | {"width": self.width}

        for kind in (Net, Saved):
            (model := kind(32))(X[:1])
            model.note = note = threading.Lock()
            small = (result := mt.prune(model, 0.5, data=X, verbose=False)).model
            self.assertEqual((type(small), small.note), (kind, note))
            self.assertIn(model.first.name, result.structure)
            self.assertLessEqual(flops(small), flops(model) / 2)
            self.assertGreater(np.corrcoef(np.ravel(small(X)), np.ravel(model(X)))[0, 1], 0.9)
        small.save(path := pathlib.Path(self.create_tempdir(), "small.keras"))

        def outputs(x):
            return np.asarray(mt.load(path, custom_objects={"Saved": Saved})(x))

        for found in (outputs(X), child.current().call(outputs, X)):
            np.testing.assert_allclose(found, small(X), atol=1e-5)

    def test_a_quantized_file_of_at_most_so_many_bytes(self):
        keras.utils.set_random_seed(0)
        model = ending_in(layers.Dense(128, "relu"), layers.Dense(128, "relu"))
        result = mt.prune(model, "15kB", "bytes", data=X, quantize="int8", verbose=False)
        result.export(path := pathlib.Path(self.create_tempdir(), "small.tflite"))
        self.assertBetween(path.stat().st_size, 13_500, 15_000)
        found = converting.outputs(path.read_bytes(), X[:64])
        self.assertGreater(np.corrcoef(np.ravel(found), np.ravel(model(X[:64])))[0, 1], 0.95)

    def test_profile_explain_warnings_and_errors(self):
        model = trained()
        self.assertEqual(2 * mt.profile(model).macs, flops(model))
        self.assertTrue(mt.explain(model, "out").holds)
        with self.assertWarnsRegex(UserWarning, "moved the outputs") as warned:
            mt.prune(model, 0.2)
        self.assertEqual(warned.filename, __file__)
        with self.assertRaises(mt.BudgetError) as raised:
            mt.prune(model, 0.001)
        self.assertEqual(raised.exception.lowest, 2 * (8 + 1 + 4))

    def test_what_cannot_be_analysed_is_named(self):
        lock = threading.Lock()

        class Native(keras.Layer):
            def call(self, x):
                return jax.nn.relu(x)

        class Locking(keras.Layer):
            def call(self, x):
                with lock:
                    return x

        class Given(keras.Layer):
            def __init__(self, thing):
                super().__init__()
                self.thing = thing

            def call(self, x):
                return x

        class Scaled(keras.Layer):
            factor = 1.0

            def call(self, x):
                return x * self.factor

            def get_config(self):
                return {}

        (scaled := Scaled()).factor = 2.0
        for layer, message in (
            (Native(name="n"), r"'n' \(Native\) calls JAX directly"),
            (layers.Lambda(lambda x: jax.numpy.sin(x), name="f"), "'f' .* calls JAX directly"),
            (Locking(), "Locking cannot be sent"),
            (Given(lock), r"\(Given\) cannot be sent"),
            (scaled, "outputs that differ by 0.5"),
        ):
            with self.subTest(message), self.assertRaisesRegex(mt.MorphtoolsError, message):
                mt.prune(ending_in(layer), 0.5)
        for refused in (mt.restore, mt.cloud.connect):
            with self.assertRaisesRegex(mt.MorphtoolsError, "not work under the JAX backend"):
                refused()


if __name__ == "__main__":
    absltest.main()
