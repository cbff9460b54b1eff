"""The properties that hold for every model."""

import json
import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.channels import rules
from morphtools.graph import keras_adapter
from tests import catalogue

EVERY_MODEL = [(name, name) for name in catalogue.MODELS]


def snapshot(model):
    config = json.dumps(model.get_config(), default=str)
    calls = [len(layer._inbound_nodes) for layer in catalogue.all_layers(model)]
    return config, calls, [variable.numpy().tobytes() for variable in model.variables]


def infer(model, x):
    with keras.StatelessScope():
        return model(x)


class CatalogueTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(EVERY_MODEL)
    def test_dead_channels_go_and_outputs_stay(self, name):
        model = catalogue.build(name)
        regularizer = mt.Regularizer(model)
        self.assertEqual(regularizer.cost(), catalogue.count_flops(model))
        # Zeroing by width keeps tied layers in step. The stray zeros must not count as dead.
        rng = np.random.default_rng(0)
        for layer in catalogue.norms(model):
            width = layer.gamma.shape[0]
            if width > 1:
                catalogue.kill(layer, [*range(1, width, 3), rng.integers(1, width)])
        x = catalogue.inputs_for(model)
        before, expected = snapshot(model), infer(model, x)

        result = mt.prune(model)

        self.assertEqual(snapshot(model), before)
        self.assertLess(result.model.count_params(), model.count_params())
        self.assertAllClose(infer(result.model, x), expected, rtol=1e-5, atol=1e-5)
        self.assertLess(result.output_shift, 1e-5)
        self.assertEqual(result.cost_after, catalogue.count_flops(result.model))
        self.assertEqual(regularizer.cost(), result.cost_after)
        self.assertEqual(regularizer.structure(), result.structure)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_meets_a_budget_reloads_and_trains(self, name):
        model = catalogue.build(name)
        small = mt.prune(model, budget=0.6).model
        self.assertBetween(catalogue.count_flops(small) / catalogue.count_flops(model), 0.5, 0.6)

        path = os.path.join(self.get_temp_dir(), "small.keras")
        small.save(path)
        loaded = keras.saving.load_model(path)
        x = catalogue.inputs_for(model)
        self.assertAllClose(infer(loaded, x), infer(small, x))
        self.assertEqual(loaded.output_shape, model.output_shape)
        self.assertEqual(
            [(layer.name, layer.trainable) for layer in catalogue.all_layers(loaded)],
            [(layer.name, layer.trainable) for layer in catalogue.all_layers(model)],
        )

        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(y**2) for y in tf.nest.flatten(loaded(x, training=True)))
        self.assertBetween(tf.linalg.global_norm(tape.gradient(loss, loaded.weights)), 1e-6, 1e9)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_term_is_the_first_order_change_of_the_cost(self, name):
        # With every gamma at 1 the term is the derivative of the cost as all free widths scale.
        # The cost is quadratic in that scale, so scales 0 and 1 and the slope at 0 settle it.
        model = catalogue.MODELS[name]()
        none_alive = mt.Regularizer(model, threshold=2.0)
        regularizer = mt.Regularizer(model)
        slope_at_zero = float(none_alive.term())
        expected = 2 * (catalogue.count_flops(model) - float(none_alive.cost())) - slope_at_zero
        self.assertAllClose(regularizer.term(), expected, rtol=1e-6)

    def test_every_rule_has_a_model(self):
        graphs = [keras_adapter.trace(build()) for build in catalogue.MODELS.values()]
        seen = {node.type for graph in graphs for node in graph.nodes}
        self.assertEmpty(set(rules.RULES) - seen)


if __name__ == "__main__":
    tf.test.main()
