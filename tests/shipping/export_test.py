import os
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from keras import layers

import morphtools as mt
from morphtools.shipping import tflite_file
from tests import catalogue, kit
from tests.cli.running import python, run
from tests.shipping import exporting, reading
from tests.shipping.exporting import X

LACKING = {"three_dimensions": "MaxPool3D in 'max_pooling3d", "activations": "Erf in 'erf"}
NAMED = [name for name in catalogue.MODELS if not name.startswith("random")]


def inferred(model, name, x):
    if name != "always_training":
        return model(x, training=False)
    for layer in model.layers[1:]:  # A chain, whose layers by themselves run as in inference.
        x = layer(x)
    return x


class CatalogueTest(exporting.Case):
    @parameterized.parameters(0, 1)
    def test_every_model_in_every_format_runs_without_morphtools(self, half):
        cases = [(name, "keras") for name in NAMED]
        cases += [("residual", "tf_keras"), ("subclassed", "tf_keras")]
        expected = {}
        for name, library in cases[half::2]:
            result = mt.prune(model := catalogue.build(name, library=library), 0.8)
            x, stem = kit.inputs_for(model, 2), self.folder / f"{name}_{library}"
            wanted = keras.tree.flatten(inferred(result.model, name, x))
            for suffix in (".tflite", ".onnx", ".keras"):
                path = stem.with_suffix(suffix)
                if suffix == ".tflite" and name in LACKING:
                    with self.assertRaisesRegex(mt.MorphtoolsError, LACKING[name]):
                        result.export(path)
                    self.assertFalse(path.exists())
                    continue
                exported = result.export(path)
                self.assertEqual(exported.bytes, path.stat().st_size)
                if suffix != ".keras":
                    expected[path] = exported.outputs, wanted
            np.savez(stem, **dict(zip(exported.inputs, keras.tree.flatten(x), strict=True)))
        done = python(reading.__file__, cwd=self.folder)
        self.assertEqual(done.returncode, 0, done.stderr)
        for path, (names, wanted) in expected.items():
            found = np.load(f"{path}.npz")
            for name, each in zip(names, wanted, strict=True):
                np.testing.assert_allclose(found[name], each, 1e-3, 1e-4, err_msg=path.name)


class ExportTest(exporting.Case):
    def test_names_and_fidelity_are_those_that_another_program_finds(self):
        inputs = {name: keras.Input((24,), name=name) for name in ("wide", "deep")}
        hidden = layers.Dense(32, "relu")(inputs["wide"]) * layers.Dense(32)(inputs["deep"])
        heads = {"price": layers.Dense(1)(hidden), "kind": layers.Dense(3, "softmax")(hidden)}
        model, x = keras.Model(inputs, heads), {"wide": X[:, :24], "deep": X[:, 24:]}
        fitted, judged = ({k: v[part] for k, v in x.items()} for part in np.s_[:300, 300:])
        result, given = mt.prune(model, 0.4, data=fitted, validation_data=judged), model(judged)
        for name in ("new folder/m.tflite", "m.onnx"):
            exported = result.export(path := self.folder / name)
            found = reading.outputs(path, judged)
            self.assertCountEqual(found, heads)
            np.testing.assert_allclose(found["price"], result.model(judged)["price"], atol=1e-4)
            agreement = np.mean(found["kind"].argmax(1) == np.argmax(given["kind"], 1))
            self.assertAlmostEqual(exported.fidelity["kind_agreement"], agreement)
            self.assertGreater(exported.seconds, 0)
            self.assertIn(f"{path.stat().st_size:,} bytes", str(exported))

    def test_sequences_of_any_length(self):
        parts = layers.Embedding(50, 16), layers.Dense(32, "gelu"), layers.GlobalMaxPooling1D()
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *parts, layers.Dense(3)])
        rng = np.random.default_rng(0)
        # Ranges that were taken on either length alone would miss the other's ids.
        batches = [rng.integers(n, n + 25, (40, 5 + n), "int32") for n in (0, 25)]
        other = rng.integers(50, size=(40, 12), dtype="int32")
        result = mt.prune(model, 0.7, data=iter(batches), quantize="int8")
        for name in ("m.tflite", "m.onnx"):
            exported = result.export(path := self.folder / name)
            found = reading.output(path, exported, other)
            np.testing.assert_allclose(found, result.model(other), atol=0.01)

    def test_a_keras_file_has_no_optimizer_and_the_model_keeps_its_own(self):
        result = mt.prune(exporting.classifier()[0], 0.5)
        exported = result.export(path := self.folder / "m.keras")
        self.assertLess(exported.bytes, 4 * result.model.count_params() + 25_000)
        np.testing.assert_allclose(keras.saving.load_model(path)(X), result.model(X), atol=1e-6)
        self.assertTrue(result.model.optimizer.built)

    @parameterized.parameters(False, True)
    def test_an_optimizer_that_has_taken_no_step_adds_nothing_to_a_file(self, is_loaded):
        model = keras.Sequential([keras.Input((48,)), layers.Dense(999, "relu"), layers.Dense(48)])
        model.compile(keras.optimizers.Adam(gradient_accumulation_steps=4), "mse")
        model.save(given := self.folder / "given.keras")
        small = mt.prune(mt.load(given) if is_loaded else model, 0.5).model
        small.save(path := self.folder / "small.keras")
        self.assertLess(path.stat().st_size, 0.6 * given.stat().st_size)
        small.fit(X[:256], X[:256], verbose=0)
        self.assertEqual(int(small.optimizer.iterations), 2)

    def test_a_result_that_was_trained_since_is_exported_as_it_is_now(self):
        result = mt.prune(exporting.classifier()[0], 0.5, "bytes")
        result.model.layers[-1].bias.assign([9, 0, 0, 0])
        exported = result.export(path := self.folder / "m.tflite")
        np.testing.assert_allclose(reading.output(path, exported, X), result.model(X), atol=1e-5)

    def test_layers_that_are_wired_to_train_are_named(self):
        result = mt.prune(catalogue.build("always_training"), 0.8)
        with self.assertWarnsRegex(UserWarning, "calls batch_normalization.* with training=True"):
            result.export(self.folder / "m.tflite")

    def test_a_result_of_shrink(self):
        model, y = exporting.classifier()
        result = mt.shrink(model, (X[:64], y[:64]), 0.5, epochs=1, verbose=0)
        exported = result.export(path := self.folder / "m.onnx")
        np.testing.assert_allclose(reading.output(path, exported, X), result.model(X), atol=1e-5)

    def test_a_file_that_is_not_the_model_does_not_replace_the_old_one(self):
        result, path = mt.prune(exporting.classifier()[0], 0.5), self.folder / "m.tflite"
        mt.prune(exporting.classifier()[0], 0.1).export(path)
        other = path.read_bytes()
        path.write_bytes(b"old")
        converter = mock.patch.object(tflite_file.TfliteFile, "content", return_value=other)
        with converter, self.assertRaisesRegex(mt.MorphtoolsError, "is not that model"):
            result.export(path)
        self.assertEqual((os.listdir(self.folder), path.read_bytes()), (["m.tflite"], b"old"))

    @parameterized.parameters(
        (".tflite", lambda: layers.Lambda(tf.math.bessel_i0e, name="odd"), "BesselI0e in 'odd'"),
        (".onnx", lambda: layers.Lambda(tf.math.bessel_i0e, name="odd"), "BesselI0e in 'odd'"),
        (
            ".tflite",
            lambda: layers.IntegerLookup(vocabulary=[1, 2], name="odd"),
            "Table.* in 'odd'",
        ),
    )
    def test_an_op_that_is_lacking_is_named_before_the_data_is_run(self, suffix, odd, message):
        parts = odd(), layers.Dense(8, "relu"), layers.Dense(2)
        model = keras.Sequential([keras.Input((48,)), *parts])
        measure = self.enter_context(mock.patch("morphtools.calibration.calibration.measure"))
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.prune(model, 0.5, data=np.abs(X), file_format=suffix)
        measure.assert_not_called()

    @parameterized.parameters("x.npy", "x.csv")
    def test_the_command_goes_from_ordinary_data_to_a_tflite_file(self, name):
        (model := exporting.classifier()[0]).save(given := self.folder / "m.keras")
        np.save(self.folder / "x.npy", X)
        header = ",".join(f"f{i}" for i in range(48))
        np.savetxt(self.folder / "x.csv", X, delimiter=",", header=header, comments="")
        flags = "--budget", 0.5, "--data", self.folder / name, "--out", self.folder / "s.tflite"
        status, text = run("prune", given, *flags)
        self.assertEqual(status, 0, text)
        (found,) = reading.outputs(flags[-1], {"x": X}).values()
        self.assertGreater(np.mean(found.argmax(1) == np.argmax(model(X), 1)), 0.97)

    def test_bad_paths_and_missing_packages(self):
        result = mt.prune(exporting.classifier()[0], 0.5)
        (self.folder / "taken.onnx").mkdir()
        self.enter_context(mock.patch.dict(sys.modules, tf2onnx=None))
        for name, message in (
            ("m.pb", "tflite, .onnx or .keras"),
            ("taken.onnx", "is a folder"),
            ("m.onnx", r"needs tf2onnx.*morphtools\[onnx\]"),
        ):
            with self.assertRaisesRegex(mt.MorphtoolsError, message):
                result.export(self.folder / name)


if __name__ == "__main__":
    absltest.main()
