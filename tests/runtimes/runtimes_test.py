"""The real runtimes. Nothing here depends on how long anything takes."""

import collections
import sys
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter

import morphtools as mt
from morphtools.frontend import dispatch
from morphtools.runtimes import litert, program, stopwatch
from tests import catalogue, converting, devices, formats, kit  # noqa: F401


def ops_of(content):
    details = Interpreter(model_content=content)._get_ops_details()
    return collections.Counter(op["op_name"] for op in details)


class Determinant(keras.layers.Layer):
    def call(self, x):
        return tf.linalg.det(tf.reshape(x, [-1, 2, 2]))


class Host(keras.layers.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), x.shape)


class RuntimesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.multiple(stopwatch, _MOST_SECONDS=0, _OP_SECONDS=0))

    @parameterized.parameters(
        ("residual", "keras", {"runtime": "litert", "threads": 2}, "LiteRT with 2 threads"),
        ("recurrent", "keras", {"runtime": "litert"}, "LiteRT with 1 thread"),
        ("subclassed", "tf_keras", {"runtime": "litert", "batch_size": 2}, "1 thread, batch 2"),
        ("two_inputs_two_outputs", "keras", {"runtime": "tensorflow"}, "TensorFlow on"),
        ("chain", "keras", {"runtime": "tensorflow", "xla": True}, "TensorFlow with XLA on"),
    )
    def test_profile_runs_every_product(self, name, library, options, description):
        model = catalogue.build(name, library=library)
        weights = [each.tolist() for each in model.get_weights()]
        profile = mt.profile(model, **options)
        self.assertIn(description, profile.runtime)
        self.assertTrue(all(layer.seconds > 0 for layer in profile.layers if layer.macs))
        self.assertAlmostEqual(sum(layer.seconds for layer in profile.layers), profile.seconds)
        self.assertEqual([each.tolist() for each in model.get_weights()], weights)

    @parameterized.parameters("litert", "tensorflow")
    def test_profile_of_a_saved_model(self, runtime):
        path = formats.write(catalogue.build("chain"), "export", self.create_tempdir())
        self.assertGreater(mt.profile(mt.load(path), runtime=runtime).seconds, 0)

    def test_prune_times_a_cut(self):
        model = catalogue.build("chain")
        structure = mt.prune(model, 0.5).structure
        result = mt.prune(model, structure=structure, cost="time", runtime="litert")
        self.assertNotEqual(result.timing.after, result.timing.before)
        self.assertGreater(result.timing.after, 0)

    @parameterized.parameters("squeeze_excite", "transformer", "large")
    def test_what_is_timed_has_the_ops_of_what_ships(self, name):
        large = kit.keras_model((8, 8, 64))(lambda x: kit.head(kit.conv(kit.conv(x, 64), 64)))
        model = kit.randomize(large()) if name == "large" else catalogue.build(name)
        timed = litert.convert(program.of_model(dispatch.flatten(model), 1).trace())
        shipped = converting.converter(model, self.create_tempdir().full_path).convert()
        self.assertEqual(ops_of(timed), ops_of(shipped))

    def test_converter_still_has_the_private_setting(self):
        function = tf.function(abs).get_concrete_function(tf.TensorSpec([1]))
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        self.assertIs(converter._experimental_use_buffer_offset, False)

    @parameterized.parameters(
        (Determinant, {"runtime": "litert"}, "LiteRT .* because of MatrixDeterminant in 'odd'"),
        (Host, {"runtime": "tensorflow", "xla": True}, "XLA .* because of PyFunc in 'odd'"),
    )
    def test_op_that_the_runtime_lacks_is_named(self, kind, options, message):
        layers = [keras.Input([3]), keras.layers.Dense(4), kind(name="odd")]
        with self.assertRaisesRegex(mt.MorphtoolsError, f"'net' does not run on .*{message}"):
            mt.profile(keras.Sequential(layers, name="net"), **options)

    def test_fixed_batch_is_named(self):
        model = keras.Sequential([keras.Input([3], batch_size=4), keras.layers.Dense(4)])
        with self.assertRaisesRegex(mt.MorphtoolsError, "inference_batch=4"):
            mt.profile(model, runtime="tensorflow")

    def test_missing_package_is_named(self):
        self.enter_context(mock.patch.dict(sys.modules, {"ai_edge_litert.interpreter": None}))
        with self.assertRaisesRegex(mt.MorphtoolsError, "needs the package ai-edge-litert"):
            mt.profile(catalogue.build("chain"), runtime="litert")


if __name__ == "__main__":
    absltest.main()
