import sys
from unittest import mock

import tensorflow as tf

import morphtools as mt
from morphtools._util import size_limits


def nested(levels, calls):
    """Returns a function that, inlined, holds calls ** levels matrix products."""
    kernel, spec = tf.Variable(tf.eye(2)), [tf.TensorSpec((1, 2))]

    def around(inner):
        def outer(x):
            for _ in range(calls):
                x = inner(x)
            return x

        traced = tf.function(outer, input_signature=spec, autograph=False)
        traced.get_concrete_function()
        return traced

    function = around(lambda x: x @ kernel)
    for _ in range(levels - 1):
        function = around(function)
    return function


class LimitsTest(tf.test.TestCase):
    def test_chain_of_5000_layers(self):
        with tf.Graph().as_default():
            x = tf.compat.v1.placeholder("float32", (1, 2))
            kernel = tf.Variable(tf.eye(2))
            for _ in range(5000):
                x = tf.nn.relu(x @ kernel)
            self.assertLess(sys.getrecursionlimit(), 5000)
            self.assertEqual(mt.profile(x).macs, 5000 * 4)

    @mock.patch.object(size_limits, "GRAPH_OPS", 500)
    def test_ops_are_counted_as_if_inlined(self):
        self.assertEqual(mt.profile(nested(3, 2)).macs, 2**3 * 4)
        with self.assertRaisesRegex(mt.MorphtoolsError, "more than 500 ops"):
            mt.profile(nested(9, 2))

    def test_calls_at_the_limit_and_past_it(self):
        self.assertEqual(mt.profile(nested(98, 1)).macs, 4)
        with self.assertRaisesRegex(mt.MorphtoolsError, "nested more than 100 deep"):
            mt.profile(nested(102, 1))


if __name__ == "__main__":
    tf.test.main()
