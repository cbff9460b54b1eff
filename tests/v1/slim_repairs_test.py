import sys
import types
from unittest import mock

import numpy as np
import tensorflow as tf
import tf_slim as slim
from absl.testing import parameterized
from tensorflow.python.framework import ops

from morphtools.v1 import _slim_repairs


class SlimRepairsTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.product(shape=[(6, 3), (6, 2, 2, 3)], fused=[False, True])
    def test_batch_norm_normalizes(self, shape, fused):
        x = np.random.default_rng(0).normal(3, 2, shape).astype("float32")
        axes = tuple(range(x.ndim - 1))
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            y = slim.batch_norm(tf.constant(x), scale=True, fused=fused, epsilon=1e-3)
            session.run(tf.compat.v1.global_variables_initializer())
            expected = (x - x.mean(axes)) / np.sqrt(x.var(axes) + 1e-3)
            self.assertAllClose(session.run(y), expected, atol=1e-4)

    def test_batch_norm_of_a_dense_layer_takes_a_placeholder(self):
        x = np.float32([[1], [3]])
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            is_training = tf.compat.v1.placeholder(tf.bool, [])
            y = slim.batch_norm(tf.constant(x), is_training=is_training, epsilon=1e-4)
            session.run(tf.compat.v1.global_variables_initializer())
            self.assertAllClose(session.run(y, {is_training: False}), x, atol=1e-3)
            self.assertAllClose(session.run(y, {is_training: True}), x - 2, atol=1e-3)

    def test_names_that_exist_are_left_alone(self):
        name = "tf_keras.legacy_tf_layers.normalization"
        module = types.ModuleType(name)
        with mock.patch.dict(sys.modules, {name: module}), mock.patch.object(ops, "Tensor", int):
            _slim_repairs.apply()
            self.assertIs(sys.modules[name], module)
            self.assertIs(ops.Tensor, int)


if __name__ == "__main__":
    tf.test.main()
