"""The layers that no path goes around, and what `shrink` leaves of them."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.frontend import keras_adapter
from morphtools.selection import bottlenecks
from morphtools.selection.analysis import by_weights
from tests import kit


def chain(x):
    return kit.head(kit.conv(kit.conv(x, 4), 5))


def residual(x):
    x = kit.conv(x, 4)
    return kit.head(kit.conv(x + kit.conv(kit.conv(x, 5), 4), 6))


def around_the_input(x):
    return x + layers.Conv2D(3, 1)(kit.conv(kit.conv(x, 4), 5))


def skip(x):
    x = kit.conv(x, 4)
    return kit.head(kit.conv(layers.Concatenate()([x, kit.conv(kit.conv(x, 5), 6)]), 7))


def early_output(x):
    early = kit.conv(kit.conv(x, 4), 8)
    return early, kit.head(kit.conv(early, 5))


def attention(x):
    x = layers.Embedding(9, 8)(keras.ops.cast(keras.ops.abs(x[:, :, 0, 0]), "int32"))
    x = x + layers.MultiHeadAttention(4, 2)(x, x)
    return x + layers.Dense(8)(layers.Dense(5, "relu")(x))


def shrunk_widths(first, second, budget, **options):
    """Only one unit of the first layer is of use, and the run is too slow to change that."""
    keras.utils.set_random_seed(0)
    body = [layers.Dense(first, "tanh"), layers.Dense(second, "tanh"), layers.Dense(32)]
    model = keras.Sequential([keras.Input((32,)), *body])
    body[1].kernel.assign(body[1].kernel * np.where(np.arange(first), 1e-4, 1)[:, None])
    model.compile("sgd", "mse")
    x = kit.inputs_for(model, 64)
    options |= {"learning_rate": 1e-7, "batch_size": 4, "distill": False, "verbose": False}
    small = mt.shrink(model, (x, x), budget, **options).model
    assert kit.count_flops(small) <= budget * kit.count_flops(model)
    return [layer.units for layer in small.layers[:2]]


class BottlenecksTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        (chain, [4, 5]),
        (residual, [4, 6]),
        (around_the_input, [4, 5]),
        (skip, [4, 7]),
        (early_output, [4]),
        (attention, []),
    )
    def test_are_the_layers_with_no_way_around(self, body, widths):
        model = kit.keras_model((4, 4, 3))(body)()
        analysis = by_weights(keras_adapter.trace(model), "group_lasso", "flops")
        self.assertCountEqual(analysis.channels.sizes[bottlenecks.families_of(analysis)], widths)

    def test_a_thin_one_stays_near_its_width_in_an_even_cut(self):
        # Half of each width leaves 32 * 10 + 10 * 10 + 10 * 32 of 1,680 products, or 44%.
        self.assertEqual(shrunk_widths(20, 20, 0.45)[0], 9)

    def test_a_wide_one_follows_the_ranking_down_to_sixteen(self):
        self.assertEqual(shrunk_widths(128, 32, 0.15)[0], 16)

    @parameterized.parameters({"min_width": 3, "budget": 0.12}, {"round_to": 8, "budget": 0.35})
    def test_the_lowest_budgets_are_still_met(self, **options):
        least = options.get("min_width") or options["round_to"]
        self.assertEqual(shrunk_widths(20, 20, **options), [least, least])


if __name__ == "__main__":
    tf.test.main()
