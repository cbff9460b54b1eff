"""Budgets of time, against a fake runtime whose formula gives the independent answer."""

import contextlib
import functools
import io
import warnings
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import morphtools as mt
from morphtools.calibration.calibration import Calibration
from tests import catalogue, fake_runtime, kit
from tests.fake_runtime import Fake, seconds

wide_net = functools.cache(fake_runtime.wide_net)


def prune(budget, model=None, runtime="fake", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cut moved")
        options = {"cost": "time", "verbose": False} | options
        return mt.prune(model or wide_net(), budget, runtime=runtime, **options)


def widths(model):
    return [model.get_layer(name).filters for name in "abce"]


class TimedTest(parameterized.TestCase):
    @parameterized.parameters(8, 32)
    def test_meets_the_budget_on_the_kernels_steps(self, step):
        Fake(self, step)
        result, before = prune(0.5), seconds(wide_net(), step)
        after = seconds(result.model, step)
        self.assertBetween(after / before, 0.45, 0.5)
        for old, new in zip(widths(wide_net()), widths(result.model), strict=True):
            self.assertTrue(new == old or new % step == 0, new)
        self.assertEqual(result.timing.runtime, "a fake")
        np.testing.assert_allclose(result.timing[1:], [before, after, 0], atol=1e-9)
        np.testing.assert_allclose(
            result.costs["time"], 1e9 * np.array([before, after, before / 2])
        )
        self.assertRegex(result._repr_html_(), r"Time on a fake.*\d ms.*% ± 0.0% left")

    def test_holds_on_a_noisy_machine(self):
        Fake(self).make_noisy()
        result = prune(0.5)
        self.assertBetween(seconds(result.model) / seconds(wide_net()), 0.45, 0.51)
        self.assertBetween(result.timing.spread, 0.001, 0.2)

    @parameterized.named_parameters(
        ("overhead", lambda time: time + 0.02), ("caches", lambda time: time**1.5)
    )
    def test_corrects_where_the_whole_is_not_the_sum(self, distort):
        Fake(self, 8).distort = distort
        after, before = (distort(seconds(each, 8)) for each in (prune(0.6).model, wide_net()))
        self.assertBetween(after / before, 0.55, 0.6)

    def test_second_budget_times_only_whole_models(self):
        fake = Fake(self)
        prune(0.5)
        fake.prepared.clear()
        result = prune(f"{400 * seconds(wide_net())} ms")
        self.assertEqual(set(fake.prepared), {4})
        self.assertBetween(seconds(result.model) / seconds(wide_net()), 0.35, 0.4)
        fake.versions = {"fake": "2"}
        prune(1)
        self.assertIn(1, fake.prepared)

    def test_beside_other_budgets_and_limits(self):
        Fake(self, 8)
        model = prune({"time": 0.8, "flops": 0.3}, cost="flops", round_to=12, keep=["a"]).model
        self.assertLessEqual(kit.count_flops(model), 0.3 * kit.count_flops(wide_net()))
        self.assertLessEqual(seconds(model, 8), 0.8 * seconds(wide_net(), 8))
        self.assertEqual([each % 12 for each in widths(model)], [0] * 4)
        self.assertEqual(widths(model)[0], 72)

    def test_with_data_only_the_last_cut_is_refitted(self):
        fake = Fake(self, 8)
        fake.distort = lambda time: time**1.5
        spy = mock.patch.object(Calibration, "refit", autospec=True, side_effect=Calibration.refit)
        with spy as refit:
            result = prune(0.5, data=kit.inputs_for(wide_net(), 32))
        self.assertGreater(fake.prepared.count(4), 2)
        self.assertEqual(refit.call_count, 1)
        self.assertBetween((seconds(result.model, 8) / seconds(wide_net(), 8)) ** 1.5, 0.44, 0.5)

    def test_largest_drop_stops_at_the_lowest_time(self):
        model = catalogue.build("chain")
        model.compile(loss="mse")
        x, before = kit.inputs_for(model, 16), seconds(model, 1)
        pair = x, np.asarray(model(x))
        options = {"data": x, "validation_data": pair, "max_drop": 1e6, "metric": "loss"}
        result = prune(None, model, lambda each: 2 * before + seconds(each, 1), **options)
        self.assertBetween(result.timing.after / result.timing.before, 2 / 3, 0.72)

    def test_batch(self):
        Fake(self)
        result = prune(0.5, inference_batch=4)
        self.assertAlmostEqual(result.timing.after, seconds(result.model, batch=4))
        self.assertEqual(result.timing.runtime, "a fake, batch 4")

    def test_budget_out_of_reach_names_the_lowest_time_and_its_ops(self):
        Fake(self)
        message = r"lowest time possible is [\d.]+ ms, or 0\.\d+ of.* mostly on Conv2D in 'b' \("
        with self.assertRaisesRegex(mt.BudgetError, message) as caught:
            prune(0.05, keep=["a", "b"])
        narrowest = prune(caught.exception.lowest * 1.0001, keep=["a", "b"]).model
        self.assertAlmostEqual(seconds(narrowest) * 1e9 / caught.exception.lowest, 1, delta=1e-4)

    def test_own_function_is_called_sparingly(self):
        calls = []

        def phone(model):
            calls.append(model)
            return 0.01 + seconds(model, 8)

        result = prune(0.5, runtime=phone)
        self.assertBetween(len(calls), 3, 6)
        self.assertEqual(result.timing.runtime, "the runtime phone")
        self.assertBetween(phone(result.model) / phone(wide_net()), 0.45, 0.5)

    def test_time_that_ignores_the_widths_is_an_error(self):
        with self.assertRaisesRegex(mt.BudgetError, "lowest time possible is 10 ms, or 1 of"):
            prune(0.5, catalogue.build("chain"), runtime=lambda model: 0.01)

    @parameterized.parameters(
        ("subclassed", "keras"), ("transformer_class", "keras"), ("residual", "tf_keras")
    )
    def test_other_kinds_of_model(self, name, library):
        Fake(self, 1)
        model = catalogue.build(name, library=library)
        result = prune(0.8, model)
        self.assertIs(type(result.model), type(model))
        result.model.example_shape = kit.inputs_for(model).shape[1:]
        self.assertBetween(seconds(result.model, 1) / seconds(model, 1), 0.6, 0.8)

    def test_shows_progress_unless_told_not_to(self):
        Fake(self)
        for verbose, expected in ((True, r"(?s)distinct ops: 0 of.*A cut takes"), (False, "^$")):
            with contextlib.redirect_stderr(io.StringIO()) as shown:
                prune(0.7, catalogue.build("chain"), verbose=verbose)
            self.assertRegex(shown.getvalue(), expected)

    def test_regularizer_gives_the_time(self):
        Fake(self, 1)
        regularizer = mt.Regularizer(wide_net(), cost="time", runtime="fake", verbose=False)
        self.assertAlmostEqual(float(regularizer.cost()) / seconds(wide_net(), 1) / 1e9, 1, 3)

    @parameterized.parameters(
        ({"budget": "8ms"}, "is a time, but the cost is 'flops'"),
        ({"budget": "8,5ms", "cost": "time"}, "Write 8.5"),
        ({"budget": "0ms", "cost": "time"}, "above 1ns"),
        ({"budget": "fast", "cost": "time"}, "budget must be"),
        ({"runtime": "litert"}, "runtime applies to 'time' only"),
        ({"cost": "time", "runtime": "lite"}, "Did you mean 'litert'"),
        ({"cost": "time", "threads": 2}, "threads applies to runtime='litert' only"),
        ({"cost": "time", "runtime": "litert", "threads": 0}, "threads must be"),
        ({"cost": "time", "runtime": "litert", "xla": True}, "xla applies to"),
        ({"cost": "time", "runtime": lambda model: None}, "must return a model's seconds"),
        ({"cost": "time", "timed_run": 1}, "Unknown argument"),
    )
    def test_mistakes(self, arguments, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.prune(catalogue.build("chain"), **{"budget": 0.5} | arguments)


if __name__ == "__main__":
    absltest.main()
