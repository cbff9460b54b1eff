import itertools
from unittest import mock

import keras
import numpy as np
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import morphtools as mt
from morphtools.runtimes import stopwatch
from morphtools.shipping import quantizer, tflite_file
from morphtools.shipping.file_kind import Recipe, Session
from tests import catalogue, kit
from tests.cli.running import run
from tests.shipping import exporting, reading
from tests.shipping.exporting import X

FITTED, JUDGED = X[:200], X[200:]


def int8_pruner(**arguments):
    return mt.Pruner(exporting.classifier()[0], data=FITTED, quantize="int8", **arguments)


class QuantizeTest(exporting.Case):
    @parameterized.parameters(".tflite", ".onnx")
    def test_every_figure_is_of_the_quantized_file(self, suffix):
        model, y = exporting.classifier()
        before, y = model.get_weights(), y[200:]
        result = int8_pruner(validation_data=(JUDGED, y), file_format=suffix).prune(0.7)
        exported = result.export(path := self.folder / f"m{suffix}")
        self.assertLess(exported.bytes, 1.6 * result.model.count_params())
        found, given = reading.output(path, exported, JUDGED), model(JUDGED).numpy()
        if suffix == ".onnx":  # Weights alone scale each batch as a whole.
            found = np.concatenate([reading.output(path, exported, x[None]) for x in JUDGED])

        def loss(probabilities):
            probabilities = np.clip(probabilities, 1e-7, 1 - 1e-7)
            probabilities /= probabilities.sum(1, keepdims=True)  # As Keras does.
            return -np.log(probabilities[np.arange(len(y)), y]).mean()

        self.assertAlmostEqual(result.metrics_after["loss"], loss(found), delta=1e-5)
        self.assertNotAlmostEqual(loss(result.model(JUDGED).numpy()), loss(found), delta=2e-5)
        self.assertAlmostEqual(
            result.fidelity["agreement"], np.mean(found.argmax(1) == given.argmax(1))
        )
        self.assertEqual(exported.fidelity, result.fidelity)
        self.assertIn(f"of a {suffix} file", str(result))
        np.testing.assert_equal(model.get_weights(), before)
        # The model is its own again.
        own = result.model.evaluate(JUDGED, y, verbose=0)[0]
        self.assertAlmostEqual(own, loss(result.model(JUDGED).numpy()), delta=1e-5)
        with self.assertRaisesRegex(mt.MorphtoolsError, "written in float"):
            result.export(self.folder / "m.keras")

    def test_metrics_of_a_class_of_tf_keras(self):
        model = catalogue.build("subclassed", library="tf_keras")
        x = kit.inputs_for(model, 64)
        model.compile("sgd", "mse")
        judged = x[40:], model(x[40:]).numpy()
        result = mt.prune(model, data=x[:40], validation_data=judged, quantize="int8")
        exported = result.export(path := self.folder / "m.tflite")
        error = np.mean((reading.output(path, exported, judged[0]) - judged[1]) ** 2)
        self.assertGreater(error, 1e-10)
        np.testing.assert_allclose(result.metrics_after["loss"], error, 1e-3)

    def test_max_drop_bounds_the_file(self):
        model, pruner = exporting.classifier()[0], int8_pruner(validation_data=JUDGED, cost="bytes")
        with self.assertRaisesRegex(mt.MorphtoolsError, "Quantizing alone loses more"):
            pruner.prune(max_drop=0, metric="kl", min_width=155)
        result = pruner.prune(max_drop=0.05)
        exported = result.export(path := self.folder / "m.tflite")
        found = reading.output(path, exported, JUDGED).argmax(1)
        self.assertGreaterEqual(np.mean(found == np.argmax(model(JUDGED), 1)), 0.95)
        self.assertLess(exported.bytes, 0.8 * model.count_params())
        self.assertIn(exported.bytes, [point.cost for point in result.curve])

    @parameterized.parameters(".tflite", ".onnx")
    def test_a_layer_that_would_be_ruined_stays_in_float(self, suffix):
        keras.utils.set_random_seed(0)
        parts = [layers.Dense(48, name=name) for name in ("touchy", "b", "c")]
        model, x = keras.Sequential([keras.Input((48,)), *parts]), X.copy()
        # Beside a weight this large, whose input is always 0, int8 rounds all others to 0.
        parts[0].kernel.assign(np.vstack([np.full((1, 48), 1e3), parts[0].kernel[1:]]))
        x[:, 0] = 0
        result = mt.prune(model, data=x, quantize="int8", file_format=suffix)
        self.assertEqual(result.quantization.float_layers, ("touchy",))
        exported = result.export(path := self.folder / f"m{suffix}")
        found, given = reading.output(path, exported, x), model(x).numpy()
        self.assertLess(np.mean((found - given) ** 2), 0.01 * given.var())
        self.assertLess(exported.bytes, 3 * model.count_params())

    def test_a_model_with_nothing_to_prune_is_still_quantized(self):
        model = keras.Sequential([keras.Input((48,)), layers.Dense(200)])
        exported = mt.prune(model, data=X, quantize="int8").export(self.folder / "m.tflite")
        self.assertLess(exported.bytes, 2 * model.count_params())

    @parameterized.parameters(
        ({"quantize": "int4"}, 'must be "int8"'),
        ({"quantize": "int8", "data": None}, "needs some examples"),
        ({"quantize": "int8", "file_format": ".keras"}, "written in float"),
        ({"quantize": "int8", "cost": "time", "runtime": "tensorflow"}, "Leave runtime out"),
        ({"file_format": ".tflit"}, "Did you mean '.tflite'"),
        ({"budget": "40MB"}, 'Choose cost="bytes"'),
        ({"budget": "8ms", "cost": "bytes"}, 'Choose cost="time"'),
        ({"budget": "1,5MB", "cost": "bytes"}, "is no size"),
        ({"budget": "0MB", "cost": "bytes"}, "above 1"),
        ({"uniform": True}, "neither a task nor a backbone"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.prune(exporting.classifier()[0], **{"budget": 0.5, "data": X} | arguments)


class ChoiceTest(parameterized.TestCase):
    """On a kind of file whose times and harms are given."""

    @parameterized.parameters(
        ((2, 0.01), (1, 0.05), True),
        ((1, 0.05), (2, 0.01), False),
        ((2, 0.01), (1, 0.5), False),
        ((1, 0.01), (1.05, 0.001), True),
        ((1, 0.01), (1.05, 0.05), False),
        ((1, 0.01), (1.05, 0.05), True, True),
        ((1, 0.01), (1.05, 0.5), False, True),
    )
    def test_the_faster_way_unless_it_harms(
        self, weights, activations, expected, is_for_time=False
    ):
        now, figures = [0], {b"0": weights, b"1": activations}

        def opened(content):
            def call():
                now[0] += figures[content][0]

            return Session(content, lambda: now[0], 1, None, lambda _: call)

        kind = mock.Mock(
            open=opened, content=lambda r: b"%d" % r.activations, layers=lambda activations: ["a"]
        )
        chooser = quantizer.Quantizer(kind, lambda s: figures[s.description][1], [], print)
        self.assertEqual(chooser.choose(is_for_time).recipe, Recipe(expected))


class BytesTest(exporting.Case):
    @parameterized.parameters(
        ("60kB", 60_000, {}),
        ("40 KiB", 40_960, {"file_format": "onnx"}),
        ("0.08MB", 80_000, {"file_format": ".keras"}),
        (20_000, 20_000, {"quantize": "int8", "data": X}),
        ({"bytes": "30kB", "flops": 0.5}, 30_000, {}),
    )
    def test_the_file_lands_just_under_the_budget(self, budget, most, arguments):
        result = mt.prune(exporting.classifier()[0], budget, "bytes", **arguments)
        path = self.folder / f"m.{arguments.get('file_format', 'tflite')}"
        result.export(path)
        self.assertBetween(path.stat().st_size, 0.9 * most, most)
        self.assertEqual((result.cost_after, result.budget), (path.stat().st_size, most))

    def test_a_table_of_tokens_counts_and_is_factored(self):
        keras.utils.set_random_seed(0)
        # The norm holds the table's width.
        parts = layers.Embedding(2000, 64), layers.LayerNormalization(), layers.Dense(32, "relu")
        model = keras.Sequential([keras.Input((8,), dtype="int32"), *parts, layers.Dense(3)])
        rng = np.random.default_rng(0)
        parts[0].set_weights([rng.normal(size=(2000, 8)) @ rng.normal(size=(8, 64))])
        ids = rng.integers(2000, size=(300, 8), dtype="int32")
        result = mt.prune(model, "60kB", "bytes", data=ids[:250], quantize="int8")
        exported = result.export(path := self.folder / "m.tflite")
        self.assertBetween(path.stat().st_size, 54_000, 60_000)
        found, given = reading.output(path, exported, ids[250:]), model(ids[250:]).numpy()
        self.assertLess(np.mean((found - given) ** 2), 0.02 * given.var())

    def test_a_share_is_of_the_float_file_and_quantizing_alone_may_meet_it(self):
        model, result = exporting.classifier()[0], int8_pruner(cost="bytes").prune(0.5)
        np.testing.assert_equal(result.model.get_weights(), model.get_weights())
        self.assertIn("Quantizing alone meets the budget, so nothing was cut", str(result))
        self.assertBetween(result.cost_before / model.count_params(), 4, 4.1)
        self.assertEqual(result.export(self.folder / "m.tflite").bytes, result.cost_after)

    def test_the_lowest_size_is_named_and_holds_for_no_other_format(self):
        pruner = mt.Pruner(exporting.classifier()[0], "bytes")
        with self.assertRaisesRegex(mt.BudgetError, "smallest .tflite file") as caught:
            pruner.prune("1kB")
        result = pruner.prune(caught.exception.lowest)
        self.assertEqual(result.export(self.folder / "m.tflite").bytes, caught.exception.lowest)
        with self.assertRaisesRegex(mt.MorphtoolsError, "file_format='.keras'"):
            result.export(self.folder / "m.keras")
        self.assertFalse((self.folder / "m.keras").exists())


def seconds_of(content):
    """A time that follows from a file: a nanosecond for each byte of its tensors."""
    tensors = Interpreter(model_content=content).get_tensor_details()
    return 1e-9 * sum(np.prod(each["shape"]) * np.dtype(each["dtype"]).itemsize for each in tensors)


class TimeTest(exporting.Case):
    def setUp(self):
        super().setUp()
        now, invoke = [0.0], Interpreter.invoke
        opened = tflite_file.litert.LiteRt.open

        def timed_open(runtime, content):
            interpreter, taken = opened(runtime, content), seconds_of(content)

            def timed():
                now[0] += taken
                invoke(interpreter)

            interpreter.invoke = timed
            return interpreter

        self.enter_context(mock.patch.object(tflite_file.litert.LiteRt, "open", timed_open))
        self.enter_context(mock.patch.object(stopwatch, "thread_clock", lambda: lambda: now[0]))

    def test_a_budget_of_time_is_of_the_int8_file(self):
        pruner, path = int8_pruner(cost="time"), self.folder / "m.tflite"
        whole = pruner.prune(0.5)
        self.assertIn("nothing was cut", str(whole))
        self.assertBetween(whole.timing.after / whole.timing.before, 0.25, 0.3)
        for budget, most in (("20us", 20e-6), (0.1, 0.1 * whole.timing.before)):
            result = pruner.prune(budget)
            result.export(path)
            self.assertBetween(taken := seconds_of(path.read_bytes()), 0.9 * most, most)
            np.testing.assert_allclose([result.timing.after, result.cost_after / 1e9], taken, 1e-6)

    def test_a_budget_of_time_on_onnx_runtime(self):
        ticks = itertools.count()
        self.enter_context(mock.patch.object(stopwatch, "thread_clock", lambda: ticks.__next__))
        with self.assertRaisesRegex(mt.BudgetError, "cannot be reached on ONNX Runtime"):
            mt.prune(exporting.classifier()[0], 0.5, "time", file_format=".onnx")

    def test_the_command_goes_from_a_model_to_a_quantized_file(self):
        exporting.classifier()[0].save(model := self.folder / "m.keras")
        np.savez(data := self.folder / "x.npz", x=X)
        flags = "prune", model, "--data", data, "--quantize", "int8", "--out"
        status, text = run(*flags, path := self.folder / "s.tflite", "--budget=20us", "--cost=time")
        self.assertEqual(status, 0, text)
        self.assertBetween(seconds_of(path.read_bytes()), 16e-6, 20e-6)
        self.assertIn(f"{path.stat().st_size:,} bytes, with int8", text)
        self.assertEqual(run(*flags, path := self.folder / "s.onnx", "--budget=bytes=25kB")[0], 0)
        self.assertBetween(path.stat().st_size, 22_500, 25_000)
        for name in ("s.keras", "s.h5"):
            status, text = run(*flags, self.folder / name)
            self.assertEqual(status, 2)
            self.assertIn(".tflite or .onnx", text)


if __name__ == "__main__":
    absltest.main()
