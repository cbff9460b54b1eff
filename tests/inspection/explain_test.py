import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit
from tests.kit import conv, layers


@kit.keras_model((4, 4, 3))
def net(x):
    x = layers.Add(name="first")([conv(x, 6, "a"), conv(x, 6, "b")])
    x = layers.Multiply(name="second")([x, conv(x, 6, "c")])
    x = layers.Add(name="third")([conv(x, 4, "d"), conv(x, 4, "e")])
    x = conv(layers.Softmax(name="soft")(x), 8, "f")
    return kit.head(layers.Conv2D(2, 1, name="bare")(x))


def share(macs_per_pixel):
    return 2 * 16 * macs_per_pixel / kit.count_flops(net())


class ExplainTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(*kit.LIBRARIES)
    def test_names_the_ops_between_two_tied_layers(self, library):
        with kit.using(library):
            answer = mt.explain(net(), "b", "c")
        self.assertTrue(answer.holds)
        self.assertEqual(answer.ops, (("AddV2", "first"), ("Mul", "second")))
        self.assertAllClose(answer.cost_share, share(9 * (2 * 3 * 6 + 6 * 6 + 2 * 6 * 4)))
        self.assertRegex(str(answer), "'b' and 'c' keep the same.*AddV2 in 'first', then Mul in")

    def test_layers_that_are_not_tied(self):
        answer = mt.explain(net(), "a", "f")
        self.assertEqual((answer.holds, answer.ops, answer.cost_share), (False, (), 0))

    def test_frozen_through_a_tie(self):
        answer = mt.explain(net(), "e")
        self.assertEqual(answer.ops, (("AddV2", "third"), ("Softmax", "soft")))
        self.assertAllClose(answer.cost_share, share(9 * (2 * 6 * 4 + 4 * 8)))
        self.assertIn("4 of the 4 channels of 'e' are held by the Softmax op", str(answer))

    def test_frozen_only_under_one_score(self):
        self.assertIn("without a batch-norm gamma", str(mt.explain(net(), "bare", score="gamma")))
        self.assertFalse(mt.explain(net(), "bare", score="group_lasso").holds)

    def test_free_layer_lists_its_partners(self):
        self.assertRegex(str(mt.explain(net(), "c")), "can shrink, together with '[ab]', '[ab]'")

    def test_equal_counts_and_the_users_own_ties(self):
        @kit.keras_model((4, 4, 3))
        def grouped(x):
            x = layers.Concatenate()([conv(x, 4, "left"), conv(x, 4, "right")])
            return kit.head(conv(conv(x, 4, "groups", groups=2), 4, "last"))

        answer = mt.explain(grouped(), "left", "right")
        self.assertEqual(answer.ops, (("Conv2D", "groups"),))
        self.assertIn("equally many", str(answer))
        self.assertIn("kept whole by request", str(mt.explain(grouped(), "left", keep=["right"])))
        self.assertIn(
            "tie option", str(mt.explain(grouped(), "left", "last", tie=[["left", "last"]]))
        )

    def test_heads_and_layer_norm(self):
        model = catalogue.build("transformer")
        self.assertFalse(mt.explain(model, "one_attention/heads", score="group_lasso").holds)
        self.assertIn("normalizes across them", str(mt.explain(model, "one_attention")))

    def test_unknown_layer(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "Did you mean 'logits'"):
            mt.explain(net(), "logit")


if __name__ == "__main__":
    tf.test.main()
