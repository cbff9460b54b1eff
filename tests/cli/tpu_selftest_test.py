import dataclasses
import json
import os
from unittest import mock

from absl.testing import absltest

import morphtools as mt
from morphtools.cloud import strategy
from tests import devices, formats
from tests.cli.running import run


class SelftestTest(absltest.TestCase):
    def test_every_stage_passes_on_two_replicas(self):
        folder = self.create_tempdir().full_path
        with mock.patch.object(strategy, "_local_devices") as local:
            local.return_value = devices.mirrored_strategy()
            status, text = run(
                "tpu", "selftest", "--devices", "CPU", "--checkpoint_dir", folder, "--json"
            )
        local.assert_called_once_with(["CPU"])
        self.assertEqual(status, 0, text)
        report = json.loads(text)
        verdicts = {stage["name"]: stage["verdict"] for stage in report["stages"]}
        self.assertEqual(
            verdicts, dict.fromkeys(["connect", "shrink", "resume", "compare"], "passed")
        )
        self.assertIn("replicas: 2", report["stages"][0]["detail"])
        self.assertEqual(formats.outline(report), formats.stored_outline("selftest_v1.json"))
        self.assertEmpty(os.listdir(folder))

    def test_lost_checkpoint_and_wrong_numbers_fail(self):
        shrink, results = mt.shrink, []

        def faulty(*args, **kwargs):
            if len(results) == 2:  # The CPU's turn.
                kernel = results[1].model.get_layer("out").kernel
                kernel.assign(2 * kernel)
                return dataclasses.replace(results[0], model=results[1].model)
            results.append(shrink(*args, **kwargs | {"checkpoint_dir": None}))
            return results[-1]

        with mock.patch.object(mt, "shrink", faulty):
            status, text = run("tpu", "selftest", "--devices", "CPU:0")
        self.assertEqual(status, 1)
        self.assertRegex(text, "shrink +passed.*\nresume +failed +The run started anew")
        self.assertRegex(text, "compare +failed +The outputs differ from the CPU's")

    def test_no_tpu_is_reported_with_the_versions(self):
        with mock.patch.object(strategy, "_is_installed", lambda name: name == "tensorflow"):
            status, text = run("tpu", "selftest")
        self.assertEqual(status, 1)
        self.assertRegex(text, f"morphtools +{mt.__version__}\n")
        self.assertRegex(text, "connect +failed +This TensorFlow has no TPU kernels")
        self.assertEqual(text.count("skipped"), 3)

    def test_bad_arguments(self):
        for arguments, message in (
            (["local", "--devices", "CPU"], "not both"),
            (["--devices", "GPU:7"], "no device 'GPU:7'"),
            (["--timeout", "-1"], "timeout must be"),
        ):
            status, text = run("tpu", "selftest", *arguments)
            self.assertEqual((status, message in text), (2, True), text)


if __name__ == "__main__":
    absltest.main()
