import json
import os
import pathlib
import zipfile

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, formats, kit, own_layers
from tests.cli.running import run
from tests.frontend import graph_kinds

KERAS_FILES = [case for case in formats.FORMATS if case[1] in ("keras", "h5")]


class LoadCase(parameterized.TestCase, tf.test.TestCase):
    def write(self, model, kind):
        return formats.write(model, kind, self.create_tempdir())


class FormatTest(LoadCase):
    @parameterized.parameters(formats.FORMATS)
    def test_loads_whatever_the_name_and_fails_clearly_when_cut_short(self, library, kind):
        model = catalogue.build("residual", library=library)
        path = self.write(model, kind)
        path = path.rename(path.with_name("modèle"))
        loaded, x = mt.load(path), kit.inputs_for(model)
        self.assertAllClose(loaded(x), model(x))
        if kind not in ("export", "plain"):
            self.assertIsInstance(loaded, kit.library_of(model).Model)

        for part in (
            [path] if path.is_file() else [*path.glob("*/*.data*"), path / "saved_model.pb"]
        ):
            part.write_bytes(part.read_bytes()[: part.stat().st_size // 2])
            with self.assertRaisesRegex(mt.MorphtoolsError, "modèle is cut short or damaged"):
                mt.load(path)

    def test_paths_that_hold_no_model(self):
        folder, model = pathlib.Path(self.create_tempdir()), catalogue.build("chain")
        (folder / "empty.keras").touch()
        (folder / "text.h5").write_text("<html>Not found</html>")
        (folder / "hollow").mkdir()
        model.save_weights(folder / "model.weights.h5")
        tf.train.Checkpoint(model=model).save(folder / "run" / "ckpt")
        np.savez(folder / "arrays.npz", *model.get_weights())
        causes = {
            "absent.keras": "There is no model",
            "empty.keras": "is empty",
            "text.h5": "is not a model",
            "hollow": "empty folder",
            ".": "no saved_model.pb",
            **dict.fromkeys(
                ["model.weights.h5", "run", "run/ckpt-1", "arrays.npz"], "only weights"
            ),
        }
        for name, cause in causes.items():
            with self.assertRaisesRegex(mt.MorphtoolsError, cause) as caught:
                mt.load(folder / name)
            self.assertIn(str(folder / name), str(caught.exception))

    def test_path_that_only_tensorflow_can_reach(self):
        model = catalogue.build("chain")
        tf.io.gfile.copy(self.write(model, "keras"), "ram://models/m.keras", overwrite=True)
        self.assertAllClose(mt.load("ram://models/m.keras").get_weights(), model.get_weights())

    def test_choice_of_signature(self):
        module, folder = graph_kinds.Module(), self.create_tempdir().full_path
        head = tf.function(lambda x: x @ module.kernels["out"], [tf.TensorSpec((None, 72))])
        tf.saved_model.save(module, folder, {"whole": module.__call__, "head": head})
        with self.assertRaisesRegex(mt.MorphtoolsError, r"\['head', 'whole'\].*--signature"):
            mt.load(folder)
        with self.assertRaisesRegex(mt.MorphtoolsError, "Did you mean 'head'"):
            mt.load(folder, signature="heads")
        self.assertEqual(mt.profile(mt.load(folder, signature="head")).macs, 72 * 4)
        whole = mt.load(os.path.join(folder, "saved_model.pb"), signature="whole")
        self.assertEqual(mt.Regularizer(whole).term(), mt.Regularizer(module).term())

    @parameterized.parameters(KERAS_FILES)
    def test_class_that_is_not_installed_is_named(self, library, kind):
        model = catalogue.build("own_code", library=library)
        path = self.write(model, kind)
        with self.assertRaisesRegex(mt.MorphtoolsError, "needs .*(Scale|Block).*custom_objects"):
            mt.load(path)
        loaded = mt.load(path, custom_objects=vars(own_layers.of(kit.library_of(model))))
        self.assertEqual(mt.profile(loaded).macs, mt.profile(model).macs)

    # From an .h5 file, Keras 3 looks the loss up only when it is first used.
    @parameterized.parameters(case for case in KERAS_FILES if case != ("keras", "h5"))
    def test_loss_that_is_not_installed_is_left_out(self, library, kind):
        def own_loss(y, predictions):
            return tf.abs(predictions)

        model = catalogue.build("chain", library=library)
        model.compile("sgd", own_loss)
        with self.assertWarnsRegex(UserWarning, "without its loss"):
            self.assertAllClose(mt.load(self.write(model, kind)).get_weights(), model.get_weights())


class TrustTest(LoadCase):
    def model_that_leaves_a_mark(self, library):
        with kit.using(library) as module:
            marking = module.layers.Lambda(
                lambda x: (__import__("os").environ.update(MORPHTOOLS_MARK="1"), 2 * x)[1], (3,)
            )
            return module.Sequential([module.Input((3,)), marking, module.layers.Dense(2)])

    def has_mark(self):
        return os.environ.pop("MORPHTOOLS_MARK", None) is not None

    @parameterized.parameters(KERAS_FILES)
    def test_lambda_runs_only_when_trusted(self, library, kind):
        path = self.write(self.model_that_leaves_a_mark(library), kind)
        self.has_mark()
        with self.assertRaisesRegex(mt.MorphtoolsError, "Lambda.*trust=True"):
            mt.load(path)
        self.assertFalse(self.has_mark())
        self.assertEqual(run("profile", path, "--trust")[0], 0)
        self.assertTrue(self.has_mark())

    def test_lambda_of_a_saved_model_comes_back_as_its_ops(self):
        model, x = self.model_that_leaves_a_mark("tf_keras"), np.ones((1, 3), "float32")
        path, expected = self.write(model, "legacy"), model(x)
        self.has_mark()
        self.assertAllClose(mt.load(path)(x), expected)
        self.assertFalse(self.has_mark())

    @parameterized.parameters(*kit.LIBRARIES)
    def test_config_cannot_import_a_module(self, library):
        path = self.write(catalogue.build("chain", library=library), "keras")
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        config = json.loads(parts["config.json"])
        function = {"module": "textwrap", "class_name": "function", "config": "dedent"}
        config["config"]["layers"][1]["config"]["activation"] = function
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (parts | {"config.json": json.dumps(config)}).items():
                archive.writestr(name, content)
        with self.assertRaisesRegex(mt.MorphtoolsError, "dedent from the module textwrap"):
            mt.load(path)

    @parameterized.parameters("keras", "h5", "legacy")
    def test_ordinary_ops_need_no_trust(self, kind):
        model = catalogue.build("gated_halves", library="tf_keras")
        x = kit.inputs_for(model)
        self.assertAllClose(mt.load(self.write(model, kind))(x), model(x))


class RebuildTest(LoadCase):
    @parameterized.parameters(
        ("keras", "export", "no layer configs"), ("tf_keras", "legacy", "Scale")
    )
    def test_offers_the_structure_file(self, library, kind, cause):
        model = catalogue.build("own_code" if kind == "legacy" else "chain", library=library)
        expected, path = mt.prune(model, 0.5).structure, self.write(model, kind)
        with self.assertRaisesRegex(mt.RebuildError, f"{cause}.*structure file") as caught:
            mt.prune(mt.load(path), 0.5)
        self.assertEqual([*caught.exception.structure.kept.values()], [*expected.kept.values()])

        out = path.with_name("structure.json")
        self.assertEqual(run("prune", path, "--budget", 0.5, "--out", f"{out}.keras")[0], 2)
        self.assertEqual(run("prune", path, "--budget", 0.5, "--save_structure", out)[0], 0)
        self.assertEqual(mt.Structure.load(out), caught.exception.structure)

    def test_legacy_vgg19_nests_prunes_and_trains(self):
        tf_keras.utils.set_random_seed(0)
        base = tf_keras.applications.VGG19(False, None, input_shape=(32, 32, 3))
        loaded = mt.load(self.write(base, "legacy"))
        layers = tf_keras.layers
        model = tf_keras.Sequential([loaded, layers.Flatten(), layers.Dense(4)])
        model.compile("adam", "mse")
        small = mt.prune(model, 0.25, score="group_lasso").model
        self.assertBetween(kit.count_flops(small) / kit.count_flops(model), 0.245, 0.25)
        losses = small.fit(kit.inputs_for(model), np.ones((4, 4)), epochs=2, verbose=0).history[
            "loss"
        ]
        self.assertLess(losses[1], losses[0])

    def test_subclassed_model_of_a_legacy_saved_model(self):
        model = graph_kinds.subclassed(tf_keras)
        loaded = mt.load(self.write(model, "legacy"))
        self.assertEqual(mt.profile(loaded).macs, mt.profile(graph_kinds.functional(keras)).macs)
        self.assertEqual(mt.Regularizer(loaded).term(), mt.Regularizer(model).term())


del LoadCase

if __name__ == "__main__":
    tf.test.main()
