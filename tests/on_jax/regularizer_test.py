"""The regularizer in JAX's own step."""

from tests.on_jax import backend  # noqa: F401

# isort: split
import os
import pathlib
import runpy
import warnings
from unittest import mock

import jax
import keras
import numpy as np
from absl.testing import absltest, parameterized
from keras import distribution

import morphtools as mt
from morphtools import extend
from morphtools.on_jax import child
from morphtools.selection import scores
from tests import catalogue, kit
from tests.on_jax.models import X, Y, classifier


def term_of(regularizer, model):
    def term(values):
        with keras.StatelessScope(list(zip(model.trainable_variables, values, strict=True))):
            return regularizer.term()

    return term, [each.value for each in model.trainable_variables]


def under_tensorflow(path, options):
    """Runs in the child, on a model that Keras itself has loaded."""

    def compute():
        import tensorflow as tf

        model = keras.saving.load_model(path)
        regularizer = mt.Regularizer(model, **options)
        with tf.GradientTape() as tape:
            term = regularizer.term()
        weights = [each.value for each in model.trainable_weights]
        found = tape.gradient(term, weights, unconnected_gradients="zero")
        return float(regularizer.cost()), float(term), [each.numpy() for each in found]

    return child.current().call(compute)


class AgreementTest(parameterized.TestCase):
    @parameterized.parameters(
        ("residual", {"cost": "flops"}),
        ("grouped", {"cost": "latency", "hardware": "TPUv4"}),
        ("norm_after_flatten", {"cost": "params"}),
        ("densenet", {"cost": "tpu_cycles"}),
        ("depthwise", {"score": "group_lasso", "cost": "activations", "l1_fraction": 0.3}),
        ("residual", {"score": "gate", "cost": "bit_ops"}),
        ("residual", {"score": "own"}),
    )
    def test_cost_term_and_gradient_are_tensorflows(self, name, options):
        self.enter_context(mock.patch.dict(scores.SCORES))
        self.enter_context(mock.patch.object(extend, "CALLS", []))
        extend.register_score("own", lambda w: keras.ops.max(keras.ops.abs(w[1:]), 0), 0.01)
        model = catalogue.build(name)
        model = mt.add_gates(model) if options.get("score") == "gate" else model
        for weight in model.trainable_weights:
            kit.zero(weight, [1] if weight.shape[-1] > 1 else [])
        model.save(path := os.path.join(self.create_tempdir(), "model.keras"))
        regularizer = mt.Regularizer(model, **options)
        cost, term, gradients = under_tensorflow(path, options)

        function, values = term_of(regularizer, model)
        step = jax.jit(jax.value_and_grad(function))
        own_term, own_gradients = step(values)
        np.testing.assert_allclose([regularizer.cost(), own_term], [cost, term], rtol=1e-5)
        self.assertGreater(largest := max(np.abs(each).max() for each in gradients), 0)
        for own, expected in zip(own_gradients, gradients, strict=True):
            np.testing.assert_allclose(own, expected, rtol=1e-5, atol=1e-7 * largest)
        lowered = step.trace(values).lower(lowering_platforms=("tpu",)).as_text()
        self.assertNotRegex(lowered, "gather|scatter")


class FitTest(parameterized.TestCase):
    def test_channels_die_and_go(self):
        model, folder = classifier(), pathlib.Path(self.create_tempdir())
        regularizer = mt.Regularizer(model, threshold=0.05)
        full = float(regularizer.cost())
        regularizer.attach(2e-3)
        callback = mt.callback(regularizer, folder, 0.5)
        model.fit(X, Y, epochs=8, callbacks=[callback], verbose=0)
        self.assertLess(regularizer.cost(), 0.6 * full)
        self.assertIn("FLOPs", (folder / "report.html").read_text("utf-8"))

        structure = regularizer.structure()
        alive = np.abs(model.get_layer("a_bn").gamma.numpy()) > 0.05
        self.assertEqual(structure["a"], alive.sum())
        self.assertGreater(regularizer.expand(structure, 1.0)["a"], structure["a"])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Removing the channels under threshold")
            result = mt.prune(model, threshold=0.05)
        self.assertEqual(result.cost_after, regularizer.cost())
        # Neither a copy nor a file has the term, or its strength.
        model.save(folder / "model.keras")
        for other in (result.model, keras.saving.load_model(folder / "model.keras")):
            self.assertEmpty(other.losses)
            self.assertLen(other.variables, len(model.weights))

    @parameterized.parameters("one", "data", "model", "mixed")
    def test_it_is_counted_once_at_the_strength_of_the_moment(self, how):
        self.addCleanup(distribution.set_distribution, None)
        if how == "data":
            distribution.set_distribution(distribution.DataParallel())
        elif how == "model":
            mesh = distribution.DeviceMesh((1, 2), ["batch", "model"], distribution.list_devices())
            layouts = distribution.LayoutMap(mesh)
            layouts["a/kernel"], layouts["a_bn/gamma"] = (None, "model"), ("model",)
            distribution.set_distribution(distribution.ModelParallel(layout_map=layouts))
        model = classifier(dtype="mixed_bfloat16" if how == "mixed" else None)
        gamma = model.get_layer("a_bn").gamma
        self.assertLen(gamma.value.devices(), 1 + (how in ("data", "model")))
        model.compile(keras.optimizers.SGD(1.0), lambda y, p: 0 * p[:, 0])
        regularizer, strengths = mt.Regularizer(model), [1e-4, 3e-4, 0.0]
        regularizer.attach(1.0)
        steer = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: regularizer.attach(strengths[batch])
        )
        with mock.patch.object(child, "current", side_effect=AssertionError):
            model.fit(X[:96], Y[:96], callbacks=[steer], verbose=0)
        # A channel of the first layer reads 8 values, and 16 read it.
        np.testing.assert_allclose(gamma.numpy(), 1 - sum(strengths) * 2 * (8 + 16), rtol=1e-5)
        if how == "model":
            self.assertEqual(
                mt.prune(model, 0.5, data=X).model.predict(X, verbose=0).shape, (512, 4)
            )

    def test_a_stateless_step_of_the_users(self):
        model, strength = classifier(), keras.Variable(0.5, trainable=False)
        (regularizer := mt.Regularizer(model)).attach(strength)

        @jax.jit
        def penalty(*state):
            return sum(model.stateless_call(*state, X[:2], return_losses=True)[2])

        for value in (0.5, 2.0):
            strength.assign(value)
            state = [[v.value for v in model.trainable_variables]]
            state.append([v.value for v in model.non_trainable_variables])
            np.testing.assert_allclose(penalty(*state), value * 32 * (8 + 16 + 16 + 4), rtol=1e-6)
        with self.assertRaisesRegex(mt.MorphtoolsError, "StatelessScope"):
            jax.jit(regularizer.term)()
        with self.assertRaisesRegex(mt.MorphtoolsError, "trainable=False"):
            regularizer.attach(keras.Variable(1.0))
        regularizer.detach()
        self.assertEqual((model.losses, len(model.variables)), ([], len(model.weights)))

    def test_the_example_for_a_tpu(self):
        self.addCleanup(distribution.set_distribution, None)
        script = pathlib.Path(__file__).parents[2] / "examples/tpu_jax.py"
        path = os.path.join(self.create_tempdir(), "small.keras")
        result = runpy.run_path(str(script))["main"](path)
        self.assertLen(result.model.weights[0].value.devices(), 2)
        self.assertLess(result.cost_after, 0.5 * result.cost_before)
        self.assertGreater(result.metrics_after["accuracy"], 0.9)
        self.assertEqual(mt.load(path).count_params(), result.model.count_params())

    def test_gates_train(self):
        model = mt.add_gates(classifier())
        (regularizer := mt.Regularizer(model, "gate")).attach(0.01)
        model.optimizer.learning_rate = 0.1
        model.fit(X, Y, epochs=4, verbose=0)
        self.assertLess(sum(regularizer.structure().values()), 24)
        small = mt.prune(model, score="gate", threshold=0.5, min_width=1).model
        self.assertNotIn("Gate", [type(each).__name__ for each in small.layers])
        self.assertLess(small.count_params(), 0.6 * model.count_params())


if __name__ == "__main__":
    absltest.main()
