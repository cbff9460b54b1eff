"""Time as the cost of `shrink`, of the commands and of a profile, on a fake runtime."""

import json
import os
import pathlib
import shutil
from unittest import mock

import keras
import numpy as np
from absl.testing import absltest, parameterized

import morphtools as mt
from morphtools.trainer.checkpoints import Checkpoints
from tests import catalogue, formats, kit
from tests.cli.running import run
from tests.fake_runtime import Fake, seconds


def model_and_data():
    model = catalogue.build("chain")
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, (kit.inputs_for(model, 32), np.arange(32) % 5)


def shrink(**options):
    settings = {"cost": "time", "runtime": "fake", "batch_size": 4, "verbose": False}
    return mt.shrink(*model_and_data(), 0.6, 4, **settings, **options)


class TimedRunTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.fake, self.folder = Fake(self, 4), pathlib.Path(self.create_tempdir())
        self.before = seconds(catalogue.build("chain"), 4)

    @parameterized.parameters("gamma", "gate")
    def test_shrink_meets_the_budget_and_reports_the_times(self, score):
        result = shrink(score=score, log_dir=self.folder)
        self.assertBetween(seconds(result.model, 4) / self.before, 0.45, 0.6)
        np.testing.assert_allclose(result.timing[1:3], [self.before, seconds(result.model, 4)])
        self.assertIn("Time on a fake", (self.folder / "report.html").read_text("utf-8"))

    def test_resumed_run_keeps_its_table(self):
        save, saves = Checkpoints.save, []

        def save_and_stop(checkpoints):
            saves.append(save(checkpoints))
            raise KeyboardInterrupt

        with (
            mock.patch.object(Checkpoints, "save", save_and_stop),
            self.assertRaises(KeyboardInterrupt),
        ):
            shrink(checkpoint_dir=self.folder)
        # On a slower machine, with no cache.
        shutil.rmtree(self.fake.cache)
        self.fake.slowness, self.fake.prepared = lambda: 3.0, []
        result = shrink(checkpoint_dir=self.folder)
        self.assertNotIn(1, self.fake.prepared)
        self.assertAlmostEqual(result.timing.before, self.before)
        self.assertLessEqual(seconds(result.model, 4), 0.6 * self.before)

    def test_commands(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)
        model, (x, y) = model_and_data()
        model.save("m.keras")
        np.savez("data.npz", x=x, y=y)
        budget = f"{600 * self.before:.4f}ms"
        flags = "--cost", "time", "--runtime", "fake", "--budget", budget
        status, text = run("prune", "m.keras", *flags, "--out", "s.keras")
        self.assertEqual(status, 0, text)
        self.assertBetween(seconds(mt.load("s.keras"), 4) / self.before, 0.45, 0.6)
        self.assertRegex(text, "Time on a fake .* ms ")

        status, text = run("profile", "m.keras", "--runtime", "fake", "--compare", "s.keras")
        self.assertRegex(text, r"(?s)time \(ns\).*On a fake, A takes .* B takes")

        pathlib.Path("own_board.py").write_text(
            "from tests.fake_runtime import seconds\ndef time(model): return seconds(model, 4)"
        )
        pathlib.Path("run.yaml").write_text(
            f"model: m.keras\ndata: data.npz\nbudget: {budget}\ncost: time\nruntime: own_board:time"
        )
        status, text = run("shrink", "run.yaml", "--batch_size", 8)
        self.assertEqual(status, 0, text)
        timing = json.loads(pathlib.Path("runs/run/metrics.json").read_text())["timing"]
        self.assertEqual(timing["runtime"], "the runtime own_board:time")
        self.assertAlmostEqual(timing["after"], seconds(mt.load("runs/run/model.keras"), 4))
        self.assertLessEqual(timing["after"], 0.6 * self.before)

    def test_profile(self):
        profile = mt.profile(catalogue.build("chain"), runtime="fake")
        self.assertAlmostEqual(profile.seconds, self.before)
        # The first convolution, and its bias, the two ops of its batch norm, and its ReLU.
        first = next(layer.seconds for layer in profile.layers if layer.name == "a")
        np.testing.assert_allclose(first, 1e-8 * 12 * 12 * 8 * (27 + 4 * 4), rtol=0.01)
        self.assertRegex(str(profile), r"(?s)Time \(µs\).*On a fake, the model takes")
        self.assertNotIn("roofline", str(profile))
        content = json.loads(json.dumps(profile.to_dict()))
        self.assertEqual(formats.outline(content), formats.stored_outline("profile_timed_v1.json"))


if __name__ == "__main__":
    absltest.main()
