import math

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from morphtools.channels.channel_map import full_size
from morphtools.costs import measured_time, pieces
from morphtools.costs.network import Network
from morphtools.costs.piece_programs import Sized
from morphtools.frontend import dispatch
from morphtools.options import Options
from tests import catalogue, fake_runtime, kit

KINDS = """
    channels_first concat decoder densenet depthwise flatten gated_halves group_norms grouped
    grouped_queries masked_text one_dimension pixel_shuffle squeeze_excite stacked_cells
    three_dimensions transformer_class
"""


class PiecesTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in KINDS.split())
    def test_each_product_has_a_piece_that_builds_at_other_widths(self, name):
        network = Network.of(dispatch.flatten(catalogue.build(name)))
        parts = pieces.divide(network)
        self.assertCountEqual([p.product for p in parts if p.product], network.products)
        for piece in parts:
            wanted = {width: math.ceil(full_size(width) / 2) for width in (piece.x, piece.y)}
            Sized(piece, network.channels, wanted, 1).program().trace()

    def test_piece_holds_the_ops_that_fuse_with_its_product(self):
        parts = pieces.divide(Network.of(dispatch.flatten(catalogue.build("chain"))))
        types = {p.head.layer: [node.type for node in p.nodes] for p in parts}
        self.assertCountEqual(types, ["a", "b", "c", "logits"])
        self.assertEqual(types["a"], ["Conv2D", "BiasAdd", "Mul", "AddV2", "Relu"])

    def test_table_foretells_the_time_of_widths_that_it_has_not_seen(self):
        fake_runtime.Fake(self)
        network = Network.of(dispatch.flatten(fake_runtime.wide_net()))
        cost = measured_time.measure(network, Options(runtime="fake", verbose=False))
        counts, widths = network.channels.sizes, {"a": 33, "b": 48, "c": 17, "e": 140}
        for name, width in widths.items():
            counts[list(network.layers[name].groups)] = width
        inputs = kit.library.Input((12, 12, 3))
        x = kit.conv(kit.conv(inputs, 33), 48, size=1)
        x = kit.conv(kit.conv(kit.norm(kit.layers.DepthwiseConv2D(3, 2)(x)), 17), 140, size=1)
        expected = fake_runtime.seconds(kit.library.Model(inputs, kit.head(x)))
        np.testing.assert_allclose(cost(counts), 1e9 * expected, rtol=0.03)

    def test_op_that_does_not_run_alone_is_guessed(self):
        fake = fake_runtime.Fake(self)
        prepare = fake.prepare

        def picky(program):
            if tf.TensorSpec((1, 5, 5, 100)) in program.specs:
                raise ValueError("not alone")
            return prepare(program)

        fake.prepare = picky
        network = Network.of(dispatch.flatten(fake_runtime.wide_net()))
        cost = measured_time.measure(network, Options(runtime="fake", verbose=False))
        times = cost.each(network.channels.sizes)
        self.assertEqual(cost.nodes[times.argmax()].layer, "c")


if __name__ == "__main__":
    absltest.main()
