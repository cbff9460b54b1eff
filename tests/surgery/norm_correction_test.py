"""Hidden widths under a norm across channels, which only data can free."""

import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import morphtools as mt
from morphtools.surgery import norm_correction
from tests import kit


class CompetingChannels(layers.Layer):
    """Scales each channel by its energy over the mean energy, as ConvNeXt V2 does."""

    def call(self, x):
        energy = ops.sqrt(ops.sum(x * x, axis=1, keepdims=True) + 1e-6)
        return x + 0.1 * x * energy / ops.mean(energy, axis=-1, keepdims=True)


class OwnNorm(layers.Layer):
    """Divides by its width, and scales by one more than its weight."""

    def build(self, shape):
        self.scale = self.add_weight(shape=(1, shape[-1]), initializer="zeros")

    def call(self, x):
        return (1 + self.scale) * x * ops.rsqrt(ops.sum(x * x, -1, keepdims=True) / x.shape[-1])


def spatial_gate(x):
    left, right = ops.split(x, 2, -1)
    right = layers.Permute((2, 1))(layers.LayerNormalization()(right))
    return left * layers.Permute((2, 1))(layers.Dense(8, bias_initializer="ones")(right))


def block(middle):
    source = keras.Input((8, 16))
    stream = layers.LayerNormalization()(layers.Dense(16, name="stream")(source))
    hidden = middle(layers.Dense(64, "gelu", name="hidden")(stream))
    return keras.Model(source, layers.Dense(4)(stream + layers.Dense(16)(hidden)))


def error(model, small):
    x = kit.inputs_for(model, 256, seed=1)
    return np.mean((small(x) - model(x)) ** 2) / np.var(model(x))


class NormsTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.named_parameters(
        ("competing", lambda x: CompetingChannels()(x)),
        ("layer_norm", lambda x: layers.LayerNormalization()(x)),
        ("spatial_gate", spatial_gate),
    )
    def test_a_hidden_width_shrinks_with_data_and_the_stream_stays(self, middle):
        model = block(middle)
        result = mt.prune(model, 0.6, data=kit.inputs_for(model, 128), factor=False, verbose=False)
        self.assertLessEqual(kit.count_flops(result.model), 0.6 * kit.count_flops(model))
        self.assertLess(result.structure["hidden"], 64)
        (held,) = [each for each in result.frozen if "stream" in each.layers]
        self.assertEndsWith(held.reason, "normalizes across them in a residual stream")
        sliced = mt.prune(model, structure=result.structure).model
        self.assertLess(error(model, result.model), min(0.1, 0.8 * error(model, sliced)))
        result.model.save(path := os.path.join(self.get_temp_dir(), "small.keras"))
        loaded = mt.load(path, custom_objects={"CompetingChannels": CompetingChannels})
        self.assertEqual(error(result.model, loaded), 0)

    def test_it_stays_where_the_weights_rank_the_channels(self):
        model = block(layers.LayerNormalization())
        with self.assertRaisesRegex(mt.MorphtoolsError, "hidden: .*data= and no score"):
            mt.prune(model, 0.6, score="group_lasso", data=kit.inputs_for(model, 32))

    @parameterized.named_parameters(
        ("rms", "keras", lambda: layers.RMSNormalization()),
        ("own", "keras", OwnNorm),
        ("layer", "keras", layers.LayerNormalization),
        ("fused", "tf_keras", lambda: kit.layers.LayerNormalization()),
    )
    def test_the_scale_makes_up_for_dead_channels(self, library, make):
        with kit.using(library) as module:
            body = [kit.layers.Dense(32, name="hidden"), make(), kit.layers.Activation("tanh")]
            model = module.Sequential([module.Input((6, 16)), *body, kit.layers.Dense(4)])
        # The live channels have a mean of zero, so only the spread changes when the others go.
        kernel = model.layers[0].kernel.numpy()
        kernel[:, :16], kernel[:, 16:] = kernel[:, :16] - kernel[:, :16].mean(1, keepdims=True), 0
        model.layers[0].kernel.assign(kernel)
        x = kit.inputs_for(model, 64)
        result = mt.prune(model, 0.5, data=x, factor=False, verbose=False)
        self.assertEqual(list(result.structure.kept["hidden"]), list(range(16)))
        self.assertLess(error(model, result.model), 1e-6)
        with mock.patch.object(norm_correction, "correct"):
            uncorrected = mt.prune(model, structure=result.structure, data=x, verbose=False).model
        self.assertGreater(error(model, uncorrected), 1e-3)


if __name__ == "__main__":
    tf.test.main()
