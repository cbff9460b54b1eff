import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from benchmarks import tpu_calibration, tpu_shapes
from morphtools.costs import tpu_cycles
from tests import kit


def net(*widths, inputs=256):
    """Returns 3x3 convolutions at 14x14, each with a batch norm."""

    def body(x):
        for index, width in enumerate(widths):
            x = kit.conv(x, width, f"conv{index}")
        return x

    keras.utils.set_random_seed(0)
    return kit.randomize(kit.keras_model((14, 14, inputs))(body)())


def on(chip, batch=128):
    return {"cost": "tpu_cycles", "hardware": chip, "inference_batch": batch}


def cycles(model, chip, batch=128):
    return mt.prune(model, 1.0, **on(chip, batch)).cost_before


class CyclesTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters("v4", "v5e", "v6e")
    def test_within_a_fifth_of_the_compiler_on_held_out_shapes(self, chip):
        held_out = tpu_shapes.read(chip, "held_out")
        self.assertLen(held_out, 100)
        self.assertNoCommonElements(
            held_out, [*tpu_shapes.read(chip, "calibration"), *tpu_shapes.read(chip, "steps")]
        )
        errors = abs(tpu_calibration.ratios(tpu_cycles.rates_of(chip), held_out) - 1)
        self.assertLess(np.median(errors), 0.2)

    @parameterized.parameters("v2", "v3", "v4", "v5e", "v5p", "v6e")
    def test_a_models_cost_is_that_of_its_convolutions(self, chip):
        convs = {tpu_shapes.Conv(32, 14, 3, 1, *pair): 1 for pair in ((256, 192), (192, 100))}
        expected = tpu_calibration.ratios(tpu_cycles.rates_of(chip), convs).sum()
        model = net(192, 100)
        self.assertAllClose(cycles(model, chip, 32), expected, rtol=1e-5)
        self.assertAllClose(mt.Regularizer(model, **on(chip, 32)).cost(), expected, rtol=1e-5)

    def test_narrower_is_slower_on_v6e_and_faster_on_v5e(self):
        self.assertGreater(*(cycles(net(256, n), "v6e") for n in (192, 256)))
        self.assertLess(*(cycles(net(256, n), "v5e") for n in (192, 256)))

    @parameterized.parameters(("v5e", 32, 200), ("v6e", 128, 256), ("v5e", 8, 64))
    def test_term_pushes_down_where_the_cost_is_flat_or_falling(self, chip, batch, width):
        model = net(width, 256)
        gamma = model.get_layer("conv0_bn").gamma
        regularizer = mt.Regularizer(model, **on(chip, batch))
        with tf.GradientTape() as tape:
            term = tf.function(regularizer.term, jit_compile=True)()
        slopes = tape.gradient(term, gamma) * np.sign(gamma.numpy())
        self.assertAllGreater(slopes, 0)
        if width > 128:
            saving = cycles(model, chip, batch) - cycles(net(width - 128, 256), chip, batch)
            self.assertAllClose(128 * slopes, np.full(width, saving), rtol=1e-4)

    @parameterized.parameters(("v5e", 32, 128), ("v5e", 128, 8))
    def test_widths_land_on_the_edges_of_the_steps(self, chip, batch, unit):
        result = mt.prune(net(500, 384, 256), 0.6, **on(chip, batch))
        for name, width in result.structure.items():
            self.assertTrue(
                width % unit == 0 or width == result.structure.original[name], result.structure
            )
        self.assertAllClose(result.cost_after, cycles(result.model, chip, batch))
        self.assertLessEqual(result.cost_after, 0.6 * result.cost_before)

    @parameterized.parameters(0.99, 0.9, 0.7, 0.5)
    def test_every_cut_saves_something(self, budget):
        widths = 384, 256, 512, 256
        result = mt.prune(net(*widths), budget, **on("v6e"))
        kept = [*result.structure.values()]
        for index in np.flatnonzero(np.less(kept, widths)):
            restored = [*kept[:index], widths[index], *kept[index + 1 :]]
            self.assertGreater(cycles(net(*restored), "v6e"), result.cost_after)

    def test_dead_channels_stay_where_their_removal_would_cost(self):
        model = net(256, 256)
        kit.kill(model.get_layer("conv0_bn"), range(64))
        self.assertEqual(mt.prune(model, **on("v6e")).structure["conv0"], 256)
        self.assertEqual(mt.prune(model, **on("v5e")).structure["conv0"], 192)


if __name__ == "__main__":
    tf.test.main()
