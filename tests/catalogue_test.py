"""The properties that hold for every model."""

import json
import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.channels import rules
from morphtools.graph import adapters, keras_adapter
from tests import catalogue
from tests.graph import graph_kinds

BUILT_IN_RULES = set(rules.RULES)  # Before any test registers its own.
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

    @parameterized.named_parameters(EVERY_MODEL)
    def test_other_costs_predict_the_pruned_model(self, name):
        model = catalogue.build(name)
        result = mt.prune(model, 0.7, cost="params", score="group_lasso")
        kernels = [w for w in result.model.weights if "kernel" in w.name]
        self.assertEqual(result.cost_after, sum(np.prod(w.shape) for w in kernels))
        self.assertLessEqual(result.cost_after, 0.7 * result.cost_before)

        result = mt.prune(model, 0.8, cost="latency", score="group_lasso", hardware="P4")
        recounted = mt.Regularizer(result.model, "group_lasso", "latency", 0.0, hardware="P4")
        self.assertAllClose(recounted.cost(), result.cost_after, rtol=1e-5)
        self.assertLessEqual(result.cost_after, 0.8 * result.cost_before)

    # Keras hands an explicit training=True on to all later layers, so there gates stay random.
    @parameterized.named_parameters(case for case in EVERY_MODEL if case[0] != "always_training")
    def test_gates_go_in_and_fold_away(self, name):
        gated = mt.add_gates(catalogue.build(name))
        rng = np.random.default_rng(0)
        for layer in catalogue.all_layers(gated):
            if isinstance(layer, mt.Gate) and layer.logits.shape[0] > 1:
                logits = rng.uniform(0.1, 3, layer.logits.shape)
                logits[[*range(1, len(logits), 3), rng.integers(1, len(logits))]] = -1
                layer.logits.assign(logits)
        x = catalogue.inputs_for(gated)

        result = mt.prune(gated, score="gate")

        self.assertAllClose(infer(result.model, x), infer(gated, x), rtol=1e-5, atol=1e-5)
        self.assertLess(result.cost_after, result.cost_before)
        self.assertEqual(mt.Regularizer(gated, "gate").cost(), catalogue.count_flops(result.model))
        self.assertNotIn("morphtools", json.dumps(result.model.get_config(), default=str))

    def test_every_rule_has_a_model(self):
        graphs = [keras_adapter.trace(build()) for build in catalogue.MODELS.values()]
        graphs += [adapters.flatten(build()) for build in graph_kinds.GRAPH_ONLY_MODELS.values()]
        seen = {node.type for graph in graphs for node in graph.nodes}
        self.assertEmpty(BUILT_IN_RULES - seen)


if __name__ == "__main__":
    tf.test.main()
