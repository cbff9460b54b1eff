import ast
import importlib.util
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


# Of names that are put together, of files' own formats, and of named tuples.
PARTS_OF_NAMES = {
    *("_a", "_b", "_conv", "_dense", "_gate", "_kernel", "_mask", "_norm", "_self_", "_shape"),
    *("_train", "_type", "_asdict", "_fields", "_make", "_replace", "_repr_html_", "_full_name"),
    *("_tf_keras_network", "_tf_keras_sequential", "_size_in_bytes", "_proj"),
    *("_initializer", "_input"),
}


TENSORFLOW = ("tensorflow", "python"), ("tensorflow", "lite")


def private_names(path):
    """Returns those that a file reads from other objects than `self`, or holds as texts."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)}


def private_names_of_libraries():
    found = set()
    for name, part in (("keras", "src"), ("tf_keras", "src"), *TENSORFLOW):
        for path in (pathlib.Path(importlib.util.find_spec(name).origin).parent / part).rglob(
            "*.py"
        ):
            if not path.name.startswith("gen_"):
                found.update(re.findall(r"""(?:def |[."])(_[a-z]\w*)""", path.read_text("utf-8")))
    return found


class PackageTest(absltest.TestCase):
    def test_public_names(self):
        names = "BudgetError MorphtoolsError Pruner Regularizer Result Structure load prune shrink"
        names += " tpu_util"
        names += (
            " Gate RebuildError add_gates callback check cloud explain extend gate profile restore"
        )
        self.assertCountEqual(mt.__all__, names.split())
        for name in mt.__all__:
            self.assertEndsWith(getattr(mt, name).__name__, name)

    def test_each_package_imports_only_from_those_before_it(self):
        order = """
            errors options _util tpu_util graph keras_compat frontend data readers outputs trainer
            channels runtimes costs selection surgery calibration factoring tf1_graphs io shipping
            regularizer cloud inspection report cutting pruning teaching shrinking extend on_jax
            demo cli v1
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

    def test_no_package_is_large(self):
        for package in filter(pathlib.Path.is_dir, (ROOT / "morphtools").iterdir()):
            lines = sum(path.read_text().count("\n") for path in package.rglob("*.py"))
            self.assertLessEqual(lines, 2500, package.name)

    def test_private_names_of_keras_and_tensorflow_stay_in_their_places(self):
        used = {path: private_names(path) for path in (ROOT / "morphtools").rglob("*.py")}
        theirs, own = private_names_of_libraries(), set()
        for path in used:
            own.update(re.findall(r"(?:def |self\.|^    )(_\w+)", path.read_text(), re.M))
        for path, names in used.items():
            if re.search(r"keras_compat|_util/tf_\w*internals|_slim_repairs", path.as_posix()):
                # One that has been renamed is in neither.
                names -= own | theirs | {n for n in names if n.startswith("_morphtools")}
                self.assertEmpty(names - PARTS_OF_NAMES, path)
            else:
                self.assertEmpty((names - own) & theirs - PARTS_OF_NAMES, path)
                self.assertNotRegex(
                    path.read_text(), r"import.*\.src|from (\w*keras\.src|tensorflow\.p)"
                )

    def test_import_changes_no_global_setting(self):
        done = python("-c", SETTINGS)
        self.assertEqual(done.returncode, 0, done.stderr)
        before, after = done.stdout.splitlines()
        self.assertEqual(after, before)

    def test_other_backend_is_named(self):
        done = python("-m", "morphtools", "profile", "m.keras", KERAS_BACKEND="openvino")
        self.assertEqual(done.returncode, 2)
        self.assertRegex(done.stderr, "^morphtools: error: .*tensorflow backend, found 'openvino'")
        backend = mock.patch.object(keras.backend, "backend", lambda: "torch")
        with backend, self.assertRaisesRegex(mt.MorphtoolsError, "found 'torch'"):
            mt.prune(None)

    def test_every_config_key_is_documented(self):
        documented = re.findall(r"(?:^\||,) `(\w+)`", (ROOT / "docs/command.md").read_text(), re.M)
        self.assertContainsSubset(RunConfig.model_fields, documented)


if __name__ == "__main__":
    absltest.main()
