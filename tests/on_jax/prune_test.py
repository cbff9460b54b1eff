"""The entry points whose work the child does, and `shrink`."""

from tests.on_jax import backend  # noqa: F401

# isort: split
import contextlib
import functools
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
from tests import catalogue, converting, kit
from tests.on_jax.models import X, Y, classifier, flops

# Their classes call TensorFlow, and so cannot be built here.
OF_TENSORFLOW = (
    *("classes_within_classes", "subclassed", "transformer_class", "graph_with_a_spatial_gate"),
    *("spectral_norm_experts_and_dot_product", "packed_heads_and_a_hidden_norm"),
)
WHOLE = [name for name in catalogue.MODELS if name not in OF_TENSORFLOW]
SAMPLE = ["two_inputs_two_outputs", "shared_and_nested", "own_code"]


@functools.cache
def trained():
    model = classifier()
    model.fit(X, Y, epochs=25, verbose=0)
    return model


def ending_in(*stack):
    return keras.Sequential([keras.Input((8,)), layers.Dense(16), *stack, layers.Dense(2)])


class CatalogueTest(parameterized.TestCase):
    @parameterized.parameters(WHOLE if os.environ.get("MORPHTOOLS_WHOLE_CATALOGUE") else SAMPLE)
    def test_dead_channels_go_and_outputs_stay(self, name):
        model = catalogue.build(name)
        for layer in kit.norms(model):
            kit.kill(layer, list(range(1, layer.gamma.shape[0], 3)))
        x, before = kit.inputs_for(model), model.get_weights()
        result = mt.prune(model)
        np.testing.assert_equal(model.get_weights(), before)
        self.assertLess(result.model.count_params(), model.count_params())
        result.model.save(path := os.path.join(self.create_tempdir(), "small.keras"))
        own = {type(each).__name__: type(each) for each in kit.all_layers(model)}
        own |= {type(each).__name__: type(each) for each in model.layers}
        expected, found = (
            keras.tree.flatten(each.predict_on_batch(x))
            for each in (model, mt.load(path, custom_objects=own))
        )
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)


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


class ShrinkTest(parameterized.TestCase):
    def test_it_trains_on_the_users_devices(self):
        self.addCleanup(keras.distribution.set_distribution, None)
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = classifier()
        before = model.get_weights()
        result = mt.shrink(model, (X[:-1], Y[:-1]), 0.3, 6, validation_split=0.25, verbose=False)
        np.testing.assert_equal(model.get_weights(), before)
        small = result.model
        self.assertLen(small.weights[0].value.devices(), 2)
        self.assertLessEqual(flops(small), 0.3 * flops(model))
        right = np.argmax(small(X[383:-1]), 1) == Y[383:-1]
        self.assertAlmostEqual(result.metrics_after["acc"], right.mean(), 5)
        self.assertGreater(right.mean(), 0.85)
        self.assertAlmostEqual(result.history[-1]["val_acc"], right.mean(), 5)
        self.assertEqual(result.caveat, "")

    def test_a_run_that_does_harm_gives_the_cut(self):
        train = ((X[i : i + 64], 3 - Y[i : i + 64]) for _ in range(9) for i in range(0, 384, 64))
        options = {"steps_per_epoch": 6, "learning_rate": 0.1, "verbose": False}
        result = mt.shrink(trained(), train, 0.5, 3, (X[400:], Y[400:]), **options)
        self.assertLess(result.history[-1]["val_acc"], 0.5)
        self.assertGreater(np.mean(np.argmax(result.model(X), 1) == Y), 0.9)
        self.assertIn("had a say", result.caveat)

    @parameterized.parameters(
        ({"method": "saliency"}, "method='saliency' under the JAX backend"),
        ({"checkpoint_dir": "run"}, "checkpoint_dir='run' under the JAX backend"),
        ({"train": X}, "needs labels"),
        ({"train": iter([(X, Y)])}, "Pass steps_per_epoch"),
    )
    def test_refusals(self, options, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.shrink(trained(), **{"train": (X, Y), "budget": 0.5} | options)


if __name__ == "__main__":
    absltest.main()
