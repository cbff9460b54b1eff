"""Bit widths, with no Larq installed. The samples were written by Larq 0.14."""

import importlib.util
import json
import pathlib

import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from tests import formats

SAMPLES = pathlib.Path(__file__).parents[1] / "samples/larq"
# For each layer of every_kind: its MACs, their bits, and the bits of its weights.
EVERY_KIND = json.loads((SAMPLES / "every_kind.json").read_text())


class LarqTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ("binary_conv", {1: 1_179_648}, 1_312),
        ("mixed", {1: 55_296, 2: 73_728, 4: 82_944, 32: 5_760}, 192_792),
    )
    def test_figures_of_larqs_own_profile(self, name, macs_by_bits, weight_bits):
        self.assertIsNone(importlib.util.find_spec("larq"))
        model = mt.load(SAMPLES / name)
        found = mt.profile(model)
        self.assertEqual((found.macs_by_bits, found.weight_bits), (macs_by_bits, weight_bits))
        nested = tf_keras.Sequential([tf_keras.Input(model.input_shape[1:]), model])
        self.assertEqual(mt.profile(nested).macs_by_bits, macs_by_bits)

    @parameterized.parameters("every_kind", "every_kind.h5", "every_kind.keras")
    def test_every_layer_and_quantizer_in_every_format(self, name):
        model = mt.load(SAMPLES / name)
        rows = {each.name: each for each in mt.profile(model).layers}
        for layer, (macs_by_bits, weight_bits) in EVERY_KIND["layers"].items():
            expected = {int(bits): macs for bits, macs in macs_by_bits.items()}, weight_bits
            self.assertEqual((rows[layer].macs_by_bits, rows[layer].weight_bits), expected, layer)
        x = np.linspace(-1.5, 1.5, 128, dtype="float32").reshape(1, 4, 4, 4, 2)
        self.assertAllClose(model(x), EVERY_KIND["outputs"], atol=1e-4)

    @parameterized.parameters("keras", "h5", "legacy")
    def test_saving_again_changes_nothing(self, kind):
        model = mt.load(SAMPLES / "every_kind.h5")
        again = mt.load(formats.write(model, kind, self.create_tempdir()))
        self.assertEqual(mt.profile(again).macs_by_bits, mt.profile(model).macs_by_bits)

    def test_bit_ops_weigh_a_binary_layer_below_a_float_one(self):
        model = mt.load(SAMPLES / "mixed")
        regularizer = mt.Regularizer(model, "group_lasso", "bit_ops", threshold=0)
        self.assertEqual(regularizer.cost(), 55_296 + 2 * 73_728 + 4 * 82_944 + 32 * 5_760)

        def pressure(cost):
            kernel = next(each for each in model.weights if len(each.shape) == 4)
            with tf.GradientTape() as tape:
                term = mt.Regularizer(model, "group_lasso", cost, threshold=0).term()
            return tf.norm(tape.gradient(term, kernel))

        # Each of the first layer's channels is made at 1 bit, and read at 2.
        self.assertAllClose(
            pressure("bit_ops") / pressure("flops"), (55_296 + 2 * 73_728) / (2 * 129_024)
        )


if __name__ == "__main__":
    tf.test.main()
