import pathlib
import re
from unittest import mock

import keras
from absl.testing import absltest

import morphtools as mt
from morphtools.cli.config import RunConfig
from tests.cli.running import python

ROOT = pathlib.Path(__file__).parents[1]

SETTINGS = """
import logging, os, signal, sys, warnings
import keras, tensorflow as tf, tf_keras

def show():
    print([
        tf.executing_eagerly(), tf.config.functions_run_eagerly(), tf.config.optimizer.get_jit(),
        tf.config.get_soft_device_placement(), tf.config.optimizer.get_experimental_options(),
        tf.config.threading.get_intra_op_parallelism_threads(), tf.get_logger().level,
        tf.compat.v1.control_flow_v2_enabled(), tf.compat.v1.resource_variables_enabled(),
        tf.debugging.is_traceback_filtering_enabled(),
        keras.config.is_traceback_filtering_enabled(),
        keras.config.floatx(), keras.config.image_data_format(), keras.config.dtype_policy().name,
        tf_keras.mixed_precision.global_policy().name, logging.root.level, sys.getrecursionlimit(),
        signal.getsignal(signal.SIGTERM), sorted(os.environ.items()),
    ])

show()
import morphtools
for name in morphtools.__all__:
    getattr(morphtools, name)
# This fails once anything has started TensorFlow's runtime.
tf.config.threading.set_inter_op_parallelism_threads(1)
show()
"""


class PackageTest(absltest.TestCase):
    def test_public_names(self):
        names = (
            "BudgetError MorphtoolsError Regularizer Result Structure load prune shrink tpu_util"
        )
        names += (
            " Gate RebuildError add_gates callback check cloud explain extend gate profile restore"
        )
        self.assertCountEqual(mt.__all__, names.split())
        for name in mt.__all__:
            self.assertEndsWith(getattr(mt, name).__name__, name)

    def test_each_package_imports_only_from_those_before_it(self):
        order = """
            errors options _util tpu_util graph keras_compat frontend channels runtimes costs
            selection surgery calibration io regularizer pruning cloud inspection report one_shot
            training extend demo cli v1
        """.split()  # noqa: SIM905
        source = ROOT / "morphtools"
        for path in source.rglob("*.py"):
            if path.parent == source and path.stem.startswith("__"):
                continue
            index = order.index(path.relative_to(source).parts[0].removesuffix(".py"))
            text = path.read_text()
            imports = re.findall(r"(?:from|import) morphtools\.(\w+)", text)
            for names in re.findall(r"from morphtools import ([\w, ]+)", text):
                imports += names.split(", ")
            self.assertNoCommonElements(imports, order[index + 1 :], str(path))

    def test_import_changes_no_global_setting(self):
        done = python("-c", SETTINGS)
        self.assertEqual(done.returncode, 0, done.stderr)
        before, after = done.stdout.splitlines()
        self.assertEqual(after, before)

    def test_other_backend_is_named(self):
        done = python("-m", "morphtools", "profile", "m.keras", KERAS_BACKEND="openvino")
        self.assertEqual(done.returncode, 2)
        self.assertRegex(done.stderr, "^morphtools: error: .*tensorflow backend, found 'openvino'")
        backend = mock.patch.object(keras.backend, "backend", lambda: "jax")
        with backend, self.assertRaisesRegex(mt.MorphtoolsError, "found 'jax'"):
            mt.prune(None)

    def test_every_config_key_is_documented(self):
        documented = re.findall(r"(?:^\||,) `(\w+)`", (ROOT / "docs/command.md").read_text(), re.M)
        self.assertContainsSubset(RunConfig.model_fields, documented)


if __name__ == "__main__":
    absltest.main()
