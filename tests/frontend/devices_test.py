"""The analysis is the same whichever devices are visible. A GPU is only pretended here."""

import functools
import importlib
import re
import sys
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.graph.interpreter import Interpreter
from morphtools.report import cpu_latency
from tests import catalogue, devices, kit

RNN = importlib.import_module("keras.src.backend.tensorflow.rnn")


def recurrent(layer):
    return keras.Sequential(
        [keras.Input((20, 8)), layer, layers.Dense(32, "relu"), layers.Dense(2)]
    )


def prune_with_a_hook(hook, examples):
    """Calls `hook` whenever an op of a trace, or a dense layer, runs."""

    def hooked(owner, name):
        own = getattr(owner, name)

        @functools.wraps(own)
        def run(*args, **kwargs):
            if tf.executing_eagerly():
                hook()
            return own(*args, **kwargs)

        return mock.patch.object(owner, name, run)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(2)])
    data = kit.inputs_for(model, examples) if examples else None
    with hooked(Interpreter, "execute"), hooked(layers.Dense, "call"):
        mt.prune(model, 0.5, data=data, verbose=False)


class DevicesTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("lstm", lambda: layers.LSTM(64), 4, 1),
        ("gru_that_insists", lambda: layers.GRU(64, use_cudnn=True), 3, 1),
        ("bidirectional", lambda: layers.Bidirectional(layers.LSTM(64)), 4, 2),
    )
    def test_recurrent_layers_are_counted_and_shrink_where_a_gpu_is_visible(
        self, make, gates, directions
    ):
        model = recurrent(make())
        wishes = [vars(each).get("use_cudnn") for each in model._flatten_layers()]
        with mock.patch.object(RNN, "_is_gpu_available", return_value=True):
            result = mt.prune(model, 0.5, data=kit.inputs_for(model, 32), verbose=False)
            self.assertTrue(RNN._is_gpu_available())
        macs = directions * (20 * (8 + 64) * 64 * gates + 64 * 32) + 32 * 2
        self.assertEqual(result.cost_before, 2 * macs)
        self.assertLess(result.model.layers[0].output.shape[-1], 64 * directions)
        for each in (model, result.model):
            self.assertEqual([vars(e).get("use_cudnn") for e in each._flatten_layers()], wishes)

    def test_channels_first_gives_the_same_cut_with_the_kernels_of_a_gpu(self):
        first = {"data_format": "channels_first"}
        body = [layers.Conv2D(8, 3, **first), layers.SeparableConv2D(8, 3, **first)]
        model = keras.Sequential([keras.Input((3, 6, 6)), *body, layers.Flatten(), layers.Dense(2)])
        expected = mt.Regularizer(model, "group_lasso")
        name = r"keras\.src\.backend\.tensorflow(\.ops)?\.nn"
        (module,) = [each for key, each in sys.modules.items() if re.fullmatch(name, key)]
        with mock.patch.object(module, "_cpu_only", return_value=False):
            found = mt.Regularizer(model, "group_lasso")
        self.assertEqual((found.cost(), found.frozen), (kit.count_flops(model), expected.frozen))
        self.assertAllClose(found.term(), expected.term())

    @parameterized.parameters(32, 0)
    def test_a_full_device_is_named_and_not_taken_for_a_fault_of_the_model(self, examples):
        def fail():
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

        with self.assertRaisesRegex(mt.MorphtoolsError, "^The device ran out of memory.*OOM"):
            prune_with_a_hook(fail, examples)

    @parameterized.parameters(32, 0)
    def test_cuts_are_measured_without_tf32_which_then_is_as_it_was(self, examples):
        is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, set()
        prune_with_a_hook(lambda: seen.add(is_on()), examples)
        self.assertEqual((seen, is_on()), ({False}, True))

    def test_latency_is_measured_for_a_cut_class_whose_weights_are_elsewhere(self):
        with devices.mirrored_strategy().scope():
            model = catalogue.build("subclassed")
        small = mt.prune(model, 0.5, input_shape=model.example_shape).model
        found = cpu_latency.cpu_latency([model, small], tf.constant(kit.inputs_for(model)))
        self.assertEqual((found.problem, len(found.seconds)), ("", 2))


if __name__ == "__main__":
    tf.test.main()
