"""The command leaves the user's files alone, and goes on only with the run that was stopped."""

import json
import os
import pathlib
import random
import shutil
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from morphtools._util import files, folder_lock
from morphtools._util.tensorboard import Scalars
from tests.cli.command_test import IMAGES, LABELS, CommandCase
from tests.shrinking.checkpoints_test import SAMPLES, X, perceptron
from tests.shrinking.steps import before_steps, stopped_after

OUTPUTS = ["model.keras", "structure.json", "report.html", "metrics.json"]
TOKEN = "0123456789abcdef"
NAMES = [
    "notes.txt",
    "seed.keras",
    ".lock",
    *(f"{name}.writing-{tag}" for name in OUTPUTS[:2] for tag in (TOKEN, TOKEN * 2)),
    *(
        f"{folder}/{name}"
        for folder in ("checkpoints", "checkpoints-2")
        for name in (
            "checkpoint",
            "best.keras",
            "ckpt-4.index",
            "ckpt-4.data-00000-of-00001",
            "ckpt-4_temp/part",
            f"run-{TOKEN}.json",
            f"run-{TOKEN}.ckpt-4.index",
        )
    ),
    "tensorboard/events.out.tfevents.1.x",
    "tensorboard/train/events.out.tfevents.1.x.v2",
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class OutFolderTest(CommandCase):
    def command(self, *flags, **settings):
        return super().command(*flags, **{"epochs": 2, "batch_size": 10} | settings)

    def stop(self, *flags, **settings):
        with stopped_after(5):
            self.assertEqual(self.command(*flags, **settings)[0], 130)

    def assert_intact(self, theirs):
        self.assertEqual({path: contents(self.out).get(path) for path in theirs}, theirs)

    @parameterized.parameters(range(3))
    def test_strangers_files_outlive_every_kind_of_run(self, seed):
        rng = random.Random(seed)
        if seed == 0:
            checkpoint = tf.train.Checkpoint(weight=tf.Variable(1))
            tf.train.CheckpointManager(checkpoint, self.out / "checkpoints", 1).save()
        Scalars(str(self.out / "tensorboard")).close()
        taken = rng.sample(OUTPUTS, 2)
        for name in [*rng.sample(NAMES, len(NAMES) * 2 // 3), *taken]:
            if not (self.out / name).exists():
                (self.out / name).parent.mkdir(parents=True, exist_ok=True)
                (self.out / name).write_bytes(rng.randbytes(20))
        theirs = contents(self.out)
        self.assertEqual(self.command()[0], 2)
        self.assertEqual(contents(self.out), theirs)

        # What a kill would leave is what is there at that moment.
        killed = self.folder / "killed"

        def look(step, count, loop):
            self.assert_intact(theirs)
            if step >= 4:
                shutil.copytree(self.out, killed)
                raise KeyboardInterrupt

        with before_steps(look):
            self.assertEqual(self.command("--overwrite")[0], 130)
        shutil.rmtree(self.out)
        killed.rename(self.out)

        status, output = self.command()
        self.assertEqual((status, "Resuming from step 4" in output), (0, True), output)
        self.assert_intact({path: text for path, text in theirs.items() if path.name not in taken})
        added = [path.name for path in contents(self.out).keys() - theirs.keys()]
        self.assertContainsSubset([name for name in added if "tfevents" not in name], OUTPUTS)

    def test_the_input_model_in_checkpoints_survives(self):
        (self.folder / "checkpoints").mkdir()
        model = (self.folder / "net.keras").rename(self.folder / "checkpoints/best.keras")
        self.assertEqual(self.command(model="checkpoints/best.keras", out=".")[0], 0)
        self.assertEqual(list(model.parent.iterdir()), [model])

    def test_overwrite_replaces_neither_the_data_nor_a_folder(self):
        (self.out / "report.html").mkdir(parents=True)
        self.assertIn("report.html as a folder", self.command("--overwrite")[1])
        (self.folder / "data.npz").rename(self.out / "metrics.json")
        self.assertIn("replace the data", self.command("--overwrite", data="out/metrics.json")[1])

    def test_a_stopped_run_goes_on_only_as_it_was(self):
        self.stop()
        stopped = contents(self.out)
        x, y = IMAGES[:9], LABELS[:9]
        np.savez(self.folder / "other.npz", x=IMAGES, y=1 - LABELS, x_val=x, y_val=1 - y)
        for flags, settings, message in (
            ([], {"data": "other.npz"}, "training data: 40 examples"),
            ([], {"data": "other.npz"}, "validation data: 9 examples"),
            ([], {"rescale": 0.5}, "training data: "),
            ([], {"loss": "categorical_crossentropy"}, "loss: sparse_categorical_crossentropy in"),
            (["--dry_run"], {"seed": 1}, "seed: 0 in the checkpoint, 1 here"),
            (["--overwrite"], {"budget": "1%"}, "lowest cost possible"),
        ):
            status, output = self.command(*flags, **settings)
            self.assertEqual((status, message in output), (2, True), output)
            self.assertEqual(contents(self.out), stopped)
        (self.out / "model.keras").write_text("mine")
        self.assertIn("did not write that", self.command()[1])

        status, output = self.command("--overwrite", data="other.npz")
        self.assertEqual((status, "Resuming" in output), (0, False), output)
        before = json.loads((self.out / "metrics.json").read_text())["before"]["metrics"]["loss"]
        model = keras.saving.load_model(self.folder / "net.keras")
        self.assertAllClose(before, model.evaluate(x, 1 - y, verbose=0)[0], rtol=1e-3)
        self.assertLen(os.listdir(self.out / "tensorboard"), 1)

    def test_other_starting_weights_need_the_flag(self):
        (self.folder / "my_nets.py").write_text(
            "import keras\nfrom keras.layers import Dense, Flatten\ndef build(): return "
            "keras.Sequential([keras.Input((4, 4, 1)), Flatten(), Dense(8), Dense(2)])\n"
        )
        settings = {"model": "my_nets:build", "loss": "sparse_categorical_crossentropy"}
        self.stop(**settings)
        self.assertEqual(self.command("--dry_run", **settings)[0], 0)  # It is seeded.
        sys.modules["my_nets"].build().save(self.folder / "other.keras")
        settings["model"] = "other.keras"
        for flags in ([], ["--dry_run"]):
            status, output = self.command(*flags, **settings)
            self.assertEqual(status, 2, output)
            self.assertRegex(output, "other weights.* another folder.* pass --resume")
        self.assertEqual(self.command("--resume", "--overwrite", **settings)[0], 2)
        status, output = self.command("--resume", **settings)
        self.assertEqual((status, "Resuming from step" in output), (0, True), output)

    def test_images_may_move_but_not_change(self):
        self.save_images("images")
        self.stop(data="images")
        (self.folder / "images").rename(self.folder / "moved")
        self.assertEqual(self.command("--dry_run", data="moved")[0], 0)
        shutil.copy(self.folder / "moved/dark/2.png", self.folder / "moved/dark/0.png")
        self.assertIn("training data: 40 examples", self.command(data="moved")[1])

    def test_a_run_stopped_between_its_outputs_goes_on_in_a_folder_with_brackets(self):
        out = self.folder / "run [1]"
        with mock.patch("morphtools.shrinking.shrink.write_report", side_effect=KeyboardInterrupt):
            self.assertEqual(self.command("--out", out)[0], 130)
        [marker] = (out / "checkpoints").glob("run-*.json")
        token = json.loads(marker.read_text())["token"]
        pathlib.Path(files.draft_of(out / "report.html", token)).write_text("part")
        status, output = self.command("--out", out)
        self.assertEqual((status, "Resuming from step 8" in output), (0, True), output)
        self.assertCountEqual(os.listdir(out), [*OUTPUTS, "tensorboard"])

    def test_a_run_of_version_1_goes_on(self):
        shutil.copytree(SAMPLES / "run_v1", self.out / "checkpoints")
        (self.out / "checkpoints/notes.txt").write_text("mine")
        perceptron().save(self.folder / "net.keras")
        self.save_arrays(x=X, y=X[:, :2])
        status, output = self.command(budget=0.4, epochs=5, batch_size=8)
        self.assertEqual((status, "Resuming from step 8" in output), (0, True), output)
        self.assertEqual(os.listdir(self.out / "checkpoints"), ["notes.txt"])

    def test_a_second_run_into_a_busy_folder_is_refused_at_its_start(self):
        (self.folder / "link").symlink_to("out")
        loading = mock.patch("morphtools.cli.shrink_command.load_model")
        with folder_lock.locked(self.out), loading as load:
            status, output = self.command("--overwrite", out="link")
        self.assertEqual((status, load.called), (2, False))
        self.assertIn("Another run is using", output)
        self.assertEmpty(os.listdir(self.out))


if __name__ == "__main__":
    tf.test.main()
