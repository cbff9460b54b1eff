"""The catalogue's properties. Each model goes to the child as few times as they allow."""

from tests.on_jax import backend  # noqa: F401

# isort: split
import os

import jax
import keras
import numpy as np
from absl.testing import absltest, parameterized

import morphtools as mt
from morphtools.on_jax.twin import state_of
from tests import catalogue, kit, own_layers

# Their classes call TensorFlow, and so cannot be built here.
OF_TENSORFLOW = (
    *("classes_within_classes", "subclassed", "transformer_class", "graph_with_a_spatial_gate"),
    *("spectral_norm_experts_and_dot_product", "packed_heads_and_a_hidden_norm"),
)
NAMES = [name for name in catalogue.MODELS if name not in OF_TENSORFLOW]


def flops(model):
    return kit.count_flops(model, run=lambda _, x: jax.eval_shape(outputs_of(model), x))


def outputs_of(model):
    return lambda x: keras.tree.flatten(model.stateless_call(*state_of(model), x)[0])


def every_third(width, rng):
    return [*range(1, width, 3), rng.integers(1, width)] if width > 1 else []


class CatalogueTest(parameterized.TestCase):
    def assert_same_outputs(self, first, second):
        pairs = jax.jit(lambda x: [outputs_of(each)(x) for each in (first, second)])
        for pair in zip(*pairs(kit.inputs_for(first)), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)

    @parameterized.named_parameters((name, name) for name in NAMES)
    def test_dead_channels_budgets_and_files(self, name):
        model, rng = catalogue.build(name), np.random.default_rng(0)
        for layer in kit.norms(model):
            kit.kill(layer, every_third(layer.gamma.shape[0], rng))
        before, whole = model.get_weights(), flops(model)
        regularizer, pruner = mt.Regularizer(model), mt.Pruner(model)
        alive = pruner.prune()
        self.assertLess(alive.cost_after, whole)
        self.assertEqual(flops(alive.model), alive.cost_after)
        self.assertEqual(regularizer.cost(), alive.cost_after)
        self.assertEqual(regularizer.structure(), alive.structure)
        theirs = regularizer.in_child(regularizer.REAL.term)
        np.testing.assert_allclose(regularizer.term(), theirs, rtol=1e-5)
        self.assert_same_outputs(model, alive.model)

        small = pruner.prune(0.6).model
        self.assertBetween(flops(small) / whole, 0.5, 0.6)
        small.save(path := os.path.join(self.create_tempdir(), "small.keras"))
        loaded = mt.load(path, custom_objects=vars(own_layers.of(keras)))
        np.testing.assert_equal(loaded.get_weights(), small.get_weights())

        def loss(weights, fixed, x):
            outputs = loaded.stateless_call(weights, fixed, x, training=True)[0]
            return sum((each**2).sum() for each in keras.tree.flatten(outputs))

        gradients = jax.eval_shape(jax.grad(loss), *state_of(loaded), kit.inputs_for(model))
        self.assertEqual([e.shape for e in gradients], [e.shape for e in small.trainable_weights])
        np.testing.assert_equal(model.get_weights(), before)

    # Keras hands an explicit training=True on to all later layers, so there gates stay random.
    @parameterized.named_parameters((name, name) for name in NAMES if name != "always_training")
    def test_gates_go_in_and_fold_away(self, name):
        gated, rng = mt.add_gates(catalogue.build(name)), np.random.default_rng(0)
        for layer in gated._flatten_layers():
            if isinstance(layer, mt.Gate):
                logits = rng.uniform(0.1, 3, layer.logits.shape)
                logits[every_third(len(logits), rng)] = -1
                layer.logits.assign(logits)
        result = mt.prune(gated, score="gate")
        self.assert_same_outputs(gated, result.model)
        self.assertEqual(flops(result.model), result.cost_after)
        self.assertLess(result.cost_after, result.cost_before)


if __name__ == "__main__":
    absltest.main()
