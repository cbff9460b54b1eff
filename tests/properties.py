"""The properties that hold for every model."""

import functools
import json
import os

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit, own_layers, zeroing

EVERY_MODEL = [(name, name) for name in catalogue.MODELS]


def has_own_classes(model):
    return any(type(each).__module__.startswith("tests") for each in model._flatten_layers())


@functools.cache
def shared(name, library):
    """Returns a model that no test changes, and its FLOPs."""
    model = catalogue.build(name, library=library)
    return model, kit.count_flops(model)


def snapshot(model):
    config = json.dumps(model.get_config(), default=str)
    calls = [len(layer._inbound_nodes) for layer in kit.all_layers(model)]
    return config, calls, [variable.numpy().tobytes() for variable in model.variables]


class Properties(parameterized.TestCase, tf.test.TestCase):
    """Each library has a subclass."""

    __test__ = False
    library = ""

    def build(self, name):
        return catalogue.build(name, library=self.library)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_dead_channels_go_and_outputs_stay(self, name):
        model = self.build(name)
        regularizer = mt.Regularizer(model)
        self.assertEqual(regularizer.cost(), shared(name, self.library)[1])
        # Zeroing by width keeps tied layers in step. The stray zeros must not count as dead.
        rng = np.random.default_rng(0)
        for layer in kit.norms(model):
            width = layer.gamma.shape[0]
            if width > 1:
                kit.kill(layer, [*range(1, width, 3), rng.integers(1, width)])
        x = kit.inputs_for(model)
        before, expected = snapshot(model), kit.infer(model, x)

        result = mt.prune(model)

        self.assertEqual(snapshot(model), before)
        self.assertLess(result.model.count_params(), model.count_params())
        self.assertAllClose(kit.infer(result.model, x), expected, rtol=1e-5, atol=1e-5)
        self.assertLess(result.output_shift, 1e-5)
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        self.assertEqual(regularizer.cost(), result.cost_after)
        self.assertEqual(regularizer.structure(), result.structure)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_zeroed_channels_of_any_layer_go_and_outputs_stay(self, name):
        model = self.build(name)
        left = zeroing.zero_a_third(model)
        x = kit.inputs_for(model)
        small = mt.prune(model, score="group_lasso").model
        self.assertIs(type(small), type(model))
        self.assertEqual(kit.count_flops(small), left)
        self.assertLess(left, shared(name, self.library)[1])
        self.assertAllClose(kit.infer(small, x), kit.infer(model, x), rtol=1e-5, atol=1e-5)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_meets_a_budget_reloads_and_trains(self, name):
        model, flops = shared(name, self.library)
        small = mt.prune(model, budget=0.6).model
        self.assertBetween(kit.count_flops(small) / flops, 0.5, 0.6)

        # tf_keras cannot write x[..., :3] to a .keras file.
        is_h5 = self.library == "tf_keras" and "Ellipsis" in snapshot(model)[0]
        path = os.path.join(self.get_temp_dir(), "small.h5" if is_h5 else "small.keras")
        small.save(path)
        library = kit.library_of(model)
        load = mt.load if has_own_classes(model) else library.models.load_model
        loaded = load(path, custom_objects=vars(own_layers.of(library)))
        x = kit.inputs_for(model)
        self.assertAllClose(kit.infer(loaded, x), kit.infer(small, x))
        self.assertEqual(*(getattr(each, "output_shape", None) for each in (loaded, model)))
        # A class names its sublayers anew each time that it is built.
        label = type if has_own_classes(model) else lambda layer: layer.name
        self.assertEqual(
            [(label(layer), layer.trainable) for layer in kit.all_layers(loaded)],
            [(label(layer), layer.trainable) for layer in kit.all_layers(model)],
        )

        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(y**2) for y in tf.nest.flatten(loaded(x, training=True)))
        self.assertBetween(
            tf.linalg.global_norm(tape.gradient(loss, loaded.trainable_weights)), 1e-6, 1e9
        )

    @parameterized.named_parameters(EVERY_MODEL)
    def test_term_is_the_first_order_change_of_the_cost(self, name):
        # With every gamma at 1 the term is the derivative of the cost as all free widths scale.
        # The cost is quadratic in that scale, so scales 0 and 1 and the slope at 0 settle it.
        with kit.using(self.library):
            model = catalogue.MODELS[name]()
        none_alive = mt.Regularizer(model, threshold=2.0)
        regularizer = mt.Regularizer(model)
        slope_at_zero = float(none_alive.term())
        expected = 2 * (shared(name, self.library)[1] - float(none_alive.cost())) - slope_at_zero
        self.assertAllClose(regularizer.term(), expected, rtol=1e-6)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_other_costs_predict_the_pruned_model(self, name):
        model, _ = shared(name, self.library)
        result = mt.prune(model, 0.7, cost="params", score="group_lasso")
        self.assertEqual(result.cost_after, result.model.count_params())
        self.assertLessEqual(result.cost_after, 0.7 * result.cost_before)

        result = mt.prune(model, 0.8, cost="latency", score="group_lasso", hardware="P4")
        recounted = mt.Regularizer(result.model, "group_lasso", "latency", 0.0, hardware="P4")
        self.assertAllClose(recounted.cost(), result.cost_after, rtol=1e-5)
        self.assertLessEqual(result.cost_after, 0.8 * result.cost_before)

    @parameterized.named_parameters(EVERY_MODEL)
    def test_rounded_widths_and_their_structure_file(self, name):
        model, flops = shared(name, self.library)
        pruner = mt.Pruner(model)  # One trace for the two budgets.
        with self.assertRaises(mt.BudgetError) as lowest:
            pruner.prune(1e-6, round_to=3, min_width=2)
        budget = (lowest.exception.lowest + flops) / 2
        result = pruner.prune(budget, round_to=3, min_width=2)
        self.assertLessEqual(kit.count_flops(result.model), budget)
        for old, new in zip(kit.all_layers(model), kit.all_layers(result.model), strict=True):
            for key in ("filters", "units"):
                if "Depthwise" not in type(old).__name__ and hasattr(old, key):
                    width, groups = getattr(new, key), getattr(old, "groups", 1)
                    follows = groups > 1 and old.kernel.shape[-2] == 1
                    self.assertTrue(width == getattr(old, key) or width % 3 == 0 or follows, new)

        path = os.path.join(self.get_temp_dir(), "structure.json")
        result.structure.save(path)
        again = mt.prune(model, structure=path).model
        for first, second in zip(result.model.weights, again.weights, strict=True):
            self.assertAllEqual(first, second)

    # Keras hands an explicit training=True on to all later layers, so there gates stay random.
    @parameterized.named_parameters(case for case in EVERY_MODEL if case[0] != "always_training")
    def test_gates_go_in_and_fold_away(self, name):
        gated = mt.add_gates(shared(name, self.library)[0])
        rng = np.random.default_rng(0)
        for layer in gated._flatten_layers():
            if type(layer).__name__ == "Gate" and layer.logits.shape[0] > 1:
                logits = rng.uniform(0.1, 3, layer.logits.shape)
                logits[[*range(1, len(logits), 3), rng.integers(1, len(logits))]] = -1
                layer.logits.assign(logits)
        x = kit.inputs_for(gated)

        result = mt.prune(gated, score="gate")

        self.assertAllClose(kit.infer(result.model, x), kit.infer(gated, x), rtol=1e-5, atol=1e-5)
        self.assertLess(result.cost_after, result.cost_before)
        self.assertEqual(mt.Regularizer(gated, "gate").cost(), kit.count_flops(result.model))
        self.assertNotIn("Gate", [type(each).__name__ for each in result.model._flatten_layers()])
        if not has_own_classes(gated):
            self.assertNotIn("morphtools", json.dumps(result.model.get_config(), default=str))
