import itertools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit
from tests.pruning import applications


class SelectionTest(parameterized.TestCase, tf.test.TestCase):
    def test_several_budgets_hold_at_once(self):
        model = catalogue.build("unet")
        flops, params = kit.count_flops(model), model.count_params()
        self.assertGreater(mt.prune(model, 0.4).model.count_params(), 0.3 * params)
        result = mt.prune(model, {"params": 0.3, "flops": 0.4})
        self.assertLessEqual(kit.count_flops(result.model), 0.4 * flops)
        self.assertBetween(result.model.count_params() / params, 0.29, 0.3)
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        self.assertEqual(
            result.costs["params"], (params, result.model.count_params(), 0.3 * params)
        )

    def test_shrink_meets_several_budgets(self):
        model = catalogue.build("chain")
        model.compile("sgd", "mse")
        data = kit.inputs_for(model, 16), np.ones((16, 5))
        budget = {"flops": 0.6, "params": 0.3}
        small = mt.shrink(model, data, budget, 2, batch_size=2, min_width=3, verbose=False).model
        self.assertLessEqual(kit.count_flops(small), 0.6 * kit.count_flops(model))
        self.assertLessEqual(small.count_params(), 0.3 * model.count_params())
        self.assertGreaterEqual(min(small.get_layer(name).filters for name in "abc"), 3)

    @parameterized.parameters(
        ({}, "found none"),
        ({"flop": 0.5}, "Did you mean 'flops'"),
        ({"params": 1e-6}, "parameters"),
    )
    def test_bad_budgets(self, budget, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.prune(catalogue.build("chain"), budget)

    def test_min_width_and_kept_layers(self):
        model = catalogue.build("chain")
        kit.kill(model.get_layer("b_bn"), slice(None))
        self.assertEqual(mt.prune(model, min_width=5).structure["b"], 5)
        self.assertEqual(mt.prune(model, min_width=5, round_to=4).structure["b"], 8)
        self.assertEqual(mt.prune(model, min_width=50).structure["b"], 12)
        with self.assertRaisesRegex(mt.BudgetError, "with min_width=6"):
            mt.prune(model, 0.2, min_width=6)
        self.assertEqual(mt.prune(model, 0.5, keep=["a"], min_width=2).structure["a"], 8)

    def test_round_to_counts_a_layers_whole_width(self):
        model = kit.keras_model((4, 4, 3))(
            lambda x: kit.head(kit.conv(kit.conv(x, 32, "a"), 32, "b", groups=8))
        )()
        structure = mt.prune(kit.randomize(model), 0.5, round_to=8).structure
        self.assertContainsSubset([structure["a"], structure["b"]], [8, 16, 24])

    @parameterized.parameters(np.linspace(0.2, 0.9, 8))
    def test_coarse_steps_land_as_near_as_any_choice_can(self, budget):
        def flops(a, b, c):
            return 2 * (9 * 144 * 3 * a + 15 * 36 * a * b + 9 * 16 * b * c + 5 * c)

        choices = itertools.starmap(
            flops, itertools.product(*(range(2, n + 1, 2) for n in (8, 12, 10)))
        )
        full = flops(8, 12, 10)
        best = max(each for each in choices if each <= budget * full)
        landed = mt.prune(catalogue.build("chain"), budget, round_to=2).cost_after
        self.assertBetween(landed, best - 0.01 * full, best)


class StructureTest(parameterized.TestCase, tf.test.TestCase):
    def test_applies_to_other_weights_and_needs_no_score(self):
        structure = mt.prune(catalogue.build("residual"), 0.5).structure
        other = catalogue.build("residual", seed=1)
        result = mt.prune(other, structure=structure, score="gate")
        self.assertEqual(result.structure.kept, structure.kept)
        kernel = other.get_layer("a").kernel.numpy()[..., structure.kept["a"]]
        self.assertAllEqual(result.model.get_layer("a").kernel, kernel)

    @parameterized.parameters(
        ("chain", {"a": []}, 8, "leaves 'a' with no channel"),
        ("equal_split", {"whole": range(1, 16)}, 16, "equally many"),
        ("chain", {"logits": [0]}, 5, "model's output"),
    )
    def test_refusals(self, name, kept, width, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.prune(
                catalogue.build(name), structure=mt.Structure(kept, dict.fromkeys(kept, width))
            )

    def test_refuses_a_budget_beside_it_and_bare_widths(self):
        model = catalogue.build("chain")
        with self.assertRaisesRegex(mt.MorphtoolsError, "settles every width"):
            mt.prune(model, 0.5, structure=mt.Regularizer(model).structure())
        with self.assertRaisesRegex(mt.MorphtoolsError, "which channels stay"):
            mt.prune(model, structure={"a": 3})


class LargeNetTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ("MobileNetV3Large", "keras", "flops"),
        ("MobileNetV3Large", "tf_keras", "params"),
        ("NASNetMobile", "keras", "flops"),
        ("ConvNeXtTiny", "tf_keras", "flops"),
        ("Transformer", "keras", "flops"),
    )
    def test_lands_just_under_the_budget(self, name, library, cost):
        model, score = applications.build(name, 64, library)
        count = kit.count_flops if cost == "flops" else lambda each: each.count_params()
        result = mt.prune(model, 0.5, cost, score, round_to=8)
        self.assertBetween(count(result.model) / count(model), 0.495, 0.5)
        for layer, width in result.structure.items():
            if "depthwise" not in layer and not layer.endswith("/heads"):
                self.assertTrue(width % 8 == 0 or width == result.structure.original[layer], layer)


if __name__ == "__main__":
    tf.test.main()
