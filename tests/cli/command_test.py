import dataclasses
import json
import os
import pathlib
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from morphtools._util import folder_lock, size_limits
from morphtools.cloud import strategy
from morphtools.shrinking import shrink
from tests import formats, kit
from tests.cli.running import run

# Dark images are class 0, and bright ones class 1.
LABELS = np.arange(40) % 2
IMAGES = (
    np.random.default_rng(0).integers(100, size=(40, 4, 4, 1)) + 150 * LABELS[:, None, None, None]
).astype("uint8")


def tiny_model(activation=None):
    keras.utils.set_random_seed(0)
    x = image = keras.Input((4, 4, 1))
    x = layers.Flatten()(kit.conv(x, 8, "conv"))
    return keras.Model(image, layers.Dense(2, activation, name="logits")(x))


class CommandCase(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir().full_path)
        self.out = self.folder / "out"
        model = tiny_model("softmax")
        model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        model.save(self.folder / "net.keras")
        self.save_arrays(x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:9] + 1, y_test=LABELS[:9])
        self.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        self.addCleanup(sys.modules.pop, "my_nets", None)

    def save_arrays(self, **arrays):
        np.savez(self.folder / "data.npz", **arrays)

    def save_images(self, subfolder, names=("dark", "light"), images=IMAGES):
        for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
            path = self.folder / subfolder / names[label] / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tf.io.encode_png(image).numpy())
        for stray in ("notes.txt", "._0.png", "../.DS_Store", "../.ipynb_checkpoints/0.png"):
            (path.parent / stray).parent.mkdir(exist_ok=True)
            (path.parent / stray).touch()

    def command(self, *flags, **settings):
        defaults = {"model": "net.keras", "data": "data.npz", "budget": "50%", "out": "out"}
        settings = defaults | {"epochs": 3, "batch_size": 4} | settings
        config = self.folder / "run.yaml"
        config.write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
        return run("shrink", config, *flags)

    def succeed(self, *flags, scale=1.0, **settings):
        status, output = self.command(*flags, **settings)
        self.assertEqual(status, 0, output)
        model = keras.saving.load_model(self.out / "model.keras")
        metrics = json.loads((self.out / "metrics.json").read_text())
        self.assertEqual(metrics["after"]["flops"], kit.count_flops(model))
        self.assertEqual(model.get_layer("conv").filters, 4)
        self.assertAllEqual(np.argmax(model(IMAGES * scale), 1), LABELS)
        self.assertEqual(metrics["after"]["metrics"]["accuracy"], 1)
        return metrics

    def fail_with(self, message, **settings):
        status, output = self.command(**settings)
        self.assertEqual(status, 2)
        self.assertRegex(output, f"(?s)morphtools: error: .*{message}")
        self.assertFalse((self.out / "model.keras").exists())


class ShrinkCommandTest(CommandCase):
    def test_file_and_npz_give_files_of_the_stored_formats(self):
        self.assertEqual(self.succeed()["evaluated_on"], "validation")
        names = sorted(path.name for path in self.out.iterdir())
        self.assertEqual(
            names, ["metrics.json", "model.keras", "report.html", "structure.json", "tensorboard"]
        )
        for name in ("metrics", "structure"):
            written = json.loads((self.out / f"{name}.json").read_text())
            self.assertEqual(formats.outline(written), formats.stored_outline(f"{name}_v1.json"))
            self.assertEqual((written["format"], written["version"]), (f"morphtools.{name}", 1))
        self.assertLen(written["layers"]["conv"]["kept"], 4)

    def test_functions_and_a_loss_from_the_config(self):
        (self.folder / "my_nets.py").write_text(
            "from tests.cli.command_test import IMAGES, LABELS, tiny_model\n"
            "def data(): return IMAGES, LABELS\n"
        )
        metrics = self.succeed(
            model="my_nets:tiny_model", data="my_nets:data", loss="SparseCategoricalCrossentropy"
        )
        self.assertEqual(metrics["evaluated_on"], "training")
        loss = keras.saving.load_model(self.out / "model.keras").loss
        self.assertTrue(loss.get_config()["from_logits"])

    def test_npz_without_a_channel_axis_for_a_one_hot_loss(self):
        self.save_arrays(x=IMAGES[..., 0], y=LABELS)
        settings = {"loss": "categorical_crossentropy", "validation_split": "20%"}
        metrics = self.succeed(scale=1 / 255, rescale="1/255", **settings)
        self.assertEqual(metrics["evaluated_on"], "validation")

    def test_folder_of_classes(self):
        self.save_images("images")
        self.succeed(data="images", scale=1 / 255, rescale="1/255", validation_split=0.2)

    def test_folder_with_splits(self):
        self.save_images("images/train")
        self.save_images("images/val", images=IMAGES + 1)
        self.assertEqual(self.succeed(data="images")["evaluated_on"], "validation")

    def test_fitted_examples_are_not_called_validation(self):
        self.save_arrays(x=IMAGES, y=LABELS, x_val=np.float32(IMAGES[:9]), y_val=LABELS[:9])
        status, output = self.command(epochs=1)
        self.assertEqual(status, 0, output)
        self.assertIn("Training accuracy", output)
        written = [(self.out / name).read_text() for name in ("metrics.json", "report.html")]
        self.assertNotRegex("".join([output, *written]), '[Vv]alidation[ <"]|val_(loss|acc)')
        self.assertIn("fitted_accuracy", json.loads(written[0])["history"][0])
        self.assertIn("after each epoch", written[1])

    def test_figures_that_are_not_finite_are_written_as_null(self):
        carry_out, lost = shrink.carry_out, {"loss": np.inf, "accuracy": np.nan}

        def without_figures(*arguments):
            figures = {"metrics_after": lost, "history": [lost], "output_shift": np.nan}
            return dataclasses.replace(carry_out(*arguments), **figures)

        with mock.patch.object(shrink, "carry_out", without_figures):
            status, output = self.command(epochs=1)
        self.assertEqual(status, 0, output)
        metrics = json.loads((self.out / "metrics.json").read_text())
        self.assertIsNone(metrics["output_shift"])
        self.assertEqual(
            [metrics["after"]["metrics"], *metrics["history"]], [dict.fromkeys(lost)] * 2
        )

    def test_a_finished_run_is_replaced_only_when_asked(self):
        self.out.mkdir()
        (self.out / "metrics.json").write_text("earlier")
        self.fail_with("already holds metrics.json")
        self.assertEqual((self.out / "metrics.json").read_text(), "earlier")
        self.succeed("--overwrite")

    def test_a_failed_save_leaves_the_old_model(self):
        def fill_the_disk(_, path):
            path.write_text("part")
            raise OSError(28, "No space left on device")

        self.out.mkdir()
        (self.out / "model.keras").write_text("earlier")
        with mock.patch.object(keras.Model, "save", fill_the_disk):
            status, output = self.command("--overwrite", epochs=1)
        self.assertEqual(status, 2)
        self.assertIn("No space left", output)
        self.assertEqual([path.read_text() for path in self.out.glob("*.*")], ["earlier"])

    def test_never_replaces_the_model_that_it_was_given(self):
        (self.folder / "net.keras").rename(self.folder / "model.keras")
        status, output = self.command("--overwrite", model="model.keras", out=".")
        self.assertEqual(status, 2)
        self.assertIn("would replace the model", output)

    @parameterized.parameters(
        ({"budget": "1%"}, "budget 0.01 .* lowest cost possible is 352 FLOPs"),
        ({"model": "data.npz"}, "holds only weights"),
        ({"model": "absent:build"}, "no module 'absent'"),
        ({"model": "tests.catalogue:chian"}, "Did you mean 'chain'"),
        ({"model": "tests.catalogue:conv"}, "failed with TypeError"),
        ({"model": "tests.catalogue:chain"}, "not compiled with a loss"),
        ({"model": "os:getcwd"}, "Expected a Keras 3 model"),
        ({"data": "net.keras"}, "Expected arrays named x_train"),
        ({"data": "run.yaml"}, "no whole .npz"),
        ({"data": "."}, "needs 2 subfolders"),
        ({"loss": "sparse_categorical_entropy"}, "Did you mean 'sparse_categorical_crossentropy'"),
        ({"metrics": "acuracy"}, "Did you mean 'accuracy'"),
        ({"validation_split": 0.1}, "validation data of its own"),
        ({"out": "net.keras/out"}, "Cannot write to the folder"),
    )
    def test_bad_input(self, settings, message):
        self.fail_with(message, **settings)

    def test_model_file_that_was_cut_short(self):
        path = self.folder / "net.keras"
        path.write_bytes(path.read_bytes()[:500])
        self.fail_with("net.keras is cut short")

    def test_npz_with_pickles_or_a_missing_array(self):
        self.save_arrays(x=np.array([{}]), y=LABELS)
        self.fail_with("Object arrays")
        self.save_arrays(x=IMAGES, y=LABELS, x_val=IMAGES)
        self.fail_with("has no y_val")

    def test_image_folders_that_differ_or_hold_a_broken_file(self):
        self.save_images("images/train")
        self.save_images("images/test", ("dark", "bright"))
        self.fail_with("differ in: bright, light", data="images")
        (self.folder / "images/train/dark/0.png").write_text("no image")
        self.fail_with("0.png is no image", data="images/train")

    def test_dry_run_prints_the_config_with_its_flags_and_writes_nothing(self):
        status, output = self.command("--dry_run", "--budget", "40%", "--keep", "logits")
        config, end = json.JSONDecoder().raw_decode(output)
        self.assertEqual((status, config["budget"], config["keep"]), (0, 0.4, ["logits"]))
        self.assertEqual((config["epochs"], config["out"]), (3, str(self.out)))
        self.assertIn("30 steps would take the cost from 2,816 to 1,126 FLOPs", output[end:])
        self.assertFalse(self.out.exists())

    @parameterized.parameters("local", "name", "grpc://127.0.0.1:1", None)
    def test_dry_run_leaves_the_tpu_and_the_workers_of_a_running_job_alone(self, tpu):
        config = {"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 0}}
        self.enter_context(mock.patch.dict(os.environ, TF_CONFIG=json.dumps(config)))
        self.enter_context(mock.patch.object(tf.distribute.cluster_resolver, "TPUClusterResolver"))
        contacts = [
            self.enter_context(mock.patch.object(strategy, name))
            for name in ("Node", "_check_local_install", "_start", "_workers")
        ]
        flags = "--dry_run", *(("--tpu", tpu) if tpu else ())
        with folder_lock.locked(self.out):
            status, output = self.command(*flags)
            self.assertEqual((status, "30 steps would take" in output), (0, True), output)
            self.save_arrays(x=IMAGES, y=LABELS + 1)
            self.assertRegex(self.command(*flags)[1], "tells 2 classes apart.* the label 2")
            self.assertIn("not both", self.command("--dry_run", tpu="local", devices="CPU")[1])
        self.assertFalse(any(each.called for each in contacts))

    def test_dry_run_names_a_mismatch(self):
        self.save_arrays(x=IMAGES, y=LABELS + 1)
        self.assertRegex(self.command("--dry_run")[1], "tells 2 classes apart.* the label 2")
        self.save_arrays(x=IMAGES[:, :3], y=LABELS)
        self.assertRegex(self.command("--dry_run")[1], r"\(None, 4, 4, 1\), but train gives")
        self.assertRegex(self.command("--epochs", "1,5")[1], r"(?s)--epochs.*Write 1\.5")

    def test_float_images_with_one_hot_labels_for_a_sparse_loss(self):
        self.save_arrays(x=IMAGES[:39] / 255, y=np.eye(2)[LABELS[:39]])
        self.succeed(scale=1 / 255)

    def test_npz_that_unpacks_past_the_limit(self):
        self.save_arrays(x=np.zeros(2**20), y=LABELS)
        with mock.patch.object(size_limits, "UNPACKED_BYTES", 2**20):
            self.fail_with("data.npz unpacks to")


if __name__ == "__main__":
    tf.test.main()
