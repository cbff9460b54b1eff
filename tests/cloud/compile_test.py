"""The real TPU compiler, on a CPU."""

import json
import sys
import unittest
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.cloud import _compiler_process, compiler
from tests import catalogue, formats
from tests.cli.running import run
from tests.shrinking import steps


@unittest.skipUnless(compiler.is_installed(), "needs the compile extra")
class CompileTest(parameterized.TestCase, tf.test.TestCase):
    def test_whole_shrink_step_on_three_chips(self):
        model = catalogue.build("residual")
        model.compile("sgd", "mse", metrics=["mae"], jit_compile=True)
        with compiler.running() as compile_for:
            for chip, method in (("v4", "regularizer"), ("v5e", "saliency"), ("v6e", "saliency")):
                loop, batch, _ = steps.before_the_cut(model, "tpu_cycles", method=method)
                compiled = compile_for(chip, loop.train_step, batch)
                self.assertTrue(compiled.ok, compiled)
                self.assertEqual(compiled.unestimated, 0)
                self.assertGreater(compiled.cycles, 0)

    def test_command_compares_with_hbm_and_leaves_the_model_alone(self):
        model = keras.Sequential(
            [keras.Input((256,)), layers.Dense(512, "relu"), layers.Dense(256)]
        )
        path = formats.write(model, "export", self.create_tempdir())
        status, text = run("tpu", "compile", path, "--chip", "v5e", "--batch_size", 128, "--json")
        inference = json.loads(text)
        self.assertEqual((status, inference["fits"]), (0, True))
        self.assertEqual(formats.outline(inference), formats.stored_outline("compile_v1.json"))
        self.assertBetween(
            inference["hbm_bytes"] / (4 * (model.count_params() + 128 * 512)), 1, 1.5
        )

        before = model.get_weights()
        training = mt.cloud.compile_model(model, "v5e", 128, train=True)
        self.assertGreater(training.cycles, inference["cycles"])
        self.assertGreater(training.hbm_bytes, 3 * 4 * model.count_params())
        self.assertAllClose(model.get_weights(), before, rtol=0, atol=0)

        status, text = run("tpu", "compile", path, "--batch_size", 2**24)
        self.assertEqual((status, "does not fit in HBM" in text), (1, True))

    def test_check_uses_it(self):
        model = keras.Sequential([keras.Input((256,)), layers.Dense(256)])
        self.assertIn("It compiles for v6e", str(mt.check(model, chip="v6e")))
        report = mt.check(model, batch_size=2**24)
        self.assertEqual((report.ok, "HBM" in report.problems[0].cause), (False, True))

    def test_host_call_does_not_compile(self):
        host = layers.Lambda(lambda x: tf.numpy_function(np.abs, [x], x.dtype), (4,))
        compiled = mt.cloud.compile_model(keras.Sequential([keras.Input((4,)), host]))
        self.assertFalse(compiled.compiles)
        self.assertIn("PyFunc", compiled.error)


class WithoutTheCompilerTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ("v4", "v4:2x2x1", {"chip_config_name": "megacore"}, True), ("v3", "v3:2x2", {}, False)
    )
    def test_v4_is_one_device_of_two_cores(self, chip, topology, options, fits_20_gib):
        jax = mock.MagicMock()

        def ask(request):
            _compiler_process._device.__wrapped__(request["topology"], request["chip_config"])
            return {"hlo": "", "bytes": 20 * 2**30}

        function = tf.function(lambda x: x + 1, jit_compile=True)
        with mock.patch.dict(sys.modules, {"jax": jax, "jax.experimental": jax}):
            compiled = compiler._compile(ask, chip, function, [tf.ones([2])])
        jax.topologies.get_topology_desc.assert_called_once_with(
            platform="tpu", topology_name=topology, **options
        )
        self.assertEqual(compiled.fits, fits_20_gib)

    def test_names_the_extra_and_the_chips(self):
        model = catalogue.build("chain")
        with mock.patch.object(compiler, "is_installed", lambda: False):
            with self.assertRaisesRegex(mt.MorphtoolsError, r"morphtools\[compile\]"):
                mt.cloud.compile_model(model)
            with self.assertRaisesRegex(mt.MorphtoolsError, "Unknown chip 'v7'"):
                mt.cloud.compile_model(model, "v7")


if __name__ == "__main__":
    tf.test.main()
