"""With an open image size, every cost is that of the same model built at the size that is fed."""

import numpy as np
import tensorflow as tf
import tf_slim as slim
from absl.testing import parameterized

from morphtools.v1.network_regularizers import (
    cost_calculator,
    flop_regularizer,
    latency_regularizer,
    model_size_regularizer,
    resource_function,
)
from morphtools.v1.tools import expansion, structure_exporter
from tests.v1 import slim_models
from tests.v1_graphs import v1_graph

tf1 = tf.compat.v1
NORM = {"normalizer_fn": slim.batch_norm, "normalizer_params": {"scale": True}}
GammaFlops = flop_regularizer.GammaFlopsRegularizer


def conv(x, width=8, window=3, **options):
    return slim.conv2d(x, width, window, **NORM, **options)


def classifier(x):
    x = conv(conv(x, stride=2, padding="VALID"), 6, rate=2)
    x = slim.separable_conv2d(slim.max_pool2d(x, 2), 7, 3, **NORM)
    pooled = tf.squeeze(tf.reduce_mean(x, [1, 2], keepdims=True), [1, 2])
    return slim.fully_connected(pooled, 3)


def unet(x):
    skip = conv(x)
    low = conv(skip, 6, stride=2)
    up = slim.conv2d_transpose(low, 5, 2, 2, **NORM)
    resized = tf1.image.resize_bilinear(conv(low), tf.shape(x)[1:3])
    return conv(tf.concat([skip + resized, up], 3), 4)


def attention(x):
    rows = tf.reshape(conv(x), [tf.shape(x)[0], -1, 8])
    keys = slim.fully_connected(rows, 6)
    return slim.conv1d(tf.matmul(tf.matmul(keys, keys, transpose_b=True), rows), 5, 3, **NORM)


def flattened(x):
    return slim.fully_connected(tf.reshape(conv(x, 5), [-1, 12 * 20 * 5]), 3)


def flattened_to_an_open_width(x):
    rows = tf.nn.relu(tf.reshape(conv(x, 5), [tf.shape(x)[0], -1]))
    return rows @ tf1.get_variable("weights", [12 * 20 * 5, 3])


def one_image(x):
    return conv(conv(tf.expand_dims(x, 0), padding="VALID"))


def plain(x):
    return conv(tf.nn.conv2d(x, tf1.get_variable("weights", [3, 3, 3, 4]), 2, "SAME"))


def switched_norm(x):
    is_training = tf1.placeholder_with_default(False, [])
    return conv(tf.nn.relu(slim.batch_norm(conv(x), scale=True, is_training=is_training)))


def measure(build, shape, fed):
    with v1_graph(), tf1.Session() as session:
        image = tf1.placeholder(tf.float32, shape)
        ends = [build(image).op]
        regularizers = [
            GammaFlops(ends, 0.1),
            flop_regularizer.GroupLassoFlopsRegularizer(ends, 0.01),
            latency_regularizer.GammaLatencyRegularizer(ends, 0.1, "P4", 4),
        ]
        manager = regularizers[0].op_regularizer_manager
        regularizers.append(
            cost_calculator.CostCalculator(manager, resource_function.flop_function)
        )
        tensors = [(each.get_cost(), each.get_regularization_term()) for each in regularizers]
        exporter = structure_exporter.StructureExporter(manager)
        slim_models.fill_variables(session)
        exporter.populate_tensor_values(session.run(exporter.tensors))
        return session.run(tensors, {image: np.ones(fed)}), exporter.get_alive_counts()


class OpenSizesTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("classifier", classifier, [None, None, None, 3]),
        ("unet", unet, [2, None, None, 3]),
        ("attention", attention, [None, 12, None, 3]),
        ("flattened", flattened, [None, None, None, 3]),
        ("flattened_to_an_open_width", flattened_to_an_open_width, [None, None, None, 3]),
        ("one_image", one_image, [None, None, 3], [12, 20, 3]),
        ("open_channels", plain, [None] * 4),
        ("open_rank", plain, None),
        ("switched_norm", switched_norm, [None, None, None, 3]),
    )
    def test_as_at_a_fixed_size(self, build, shape, fed=(2, 12, 20, 3)):
        (found, counts), (expected, fixed_counts) = (measure(build, s, fed) for s in (shape, fed))
        self.assertAllGreater(expected, 0)
        self.assertAllClose(found, expected, rtol=1e-5)
        self.assertEqual(counts, fixed_counts)

    def start(self, build=conv):
        self.graph = self.enter_context(v1_graph())
        self.image = tf1.placeholder(tf.float32, [1, None, None, 3])
        self.ends = [build(self.image).op]
        self.run_ = self.enter_context(tf1.Session()).run
        self.run_(tf1.global_variables_initializer())

    def test_flops_follow_each_feed(self):
        self.start()
        regularizer, op = (
            GammaFlops(self.ends, 0.01),
            self.graph.get_operation_by_name("Conv/Conv2D"),
        )
        tensors = regularizer.get_cost(), regularizer.get_regularization_term()
        tensors += regularizer.get_cost([op]), 3 * 8 * resource_function.flop_coeff(op)
        for height, width in ((10, 10), (7, 33)):
            found = self.run_(tensors, {self.image: np.ones([1, height, width, 3])})
            self.assertEqual(found, (2 * height * width * 9 * 3 * 8,) * 4)
        self.assertEqual(self.run_(regularizer.get_cost(self.ends)), 0)

    def test_model_size_and_exporter_need_no_feed(self):
        self.start()
        regularizer = model_size_regularizer.GammaModelSizeRegularizer(self.ends, 0.01)
        exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
        self.assertEqual(self.run_(regularizer.get_cost()), 9 * 3 * 8)
        self.assertEqual(list(self.run_(exporter.tensors)), ["Conv/Conv2D"])

    def test_cost_with_nothing_to_regularize(self):
        self.start(lambda x: slim.conv2d(x, 8, 1))
        with self.assertWarnsRegex(UserWarning, "no batch-norm gamma"):
            cost = GammaFlops(self.ends, 0.01).get_cost()
        self.assertEqual(self.run_(cost, {self.image: np.ones([1, 2, 5, 3])}), 2 * 10 * 3 * 8)

    def test_size_that_cannot_be_measured_is_reported(self):
        inner = tf.function(lambda x: tf.nn.relu(tf.nn.conv2d(x, tf.ones([1, 1, 3, 4]), 2, "SAME")))
        self.start(lambda x: conv(inner(x)))
        with self.assertWarnsRegex(UserWarning, "is not counted"):
            cost = GammaFlops(self.ends, 0.01).get_cost()
        self.assertEqual(self.run_(cost, {self.image: np.ones([1, 4, 4, 3])}), 2 * 4 * 9 * 4 * 8)

    def test_expansion_takes_only_a_share(self):
        self.start()
        manager = GammaFlops(self.ends, 0.01).op_regularizer_manager
        counts = {"Conv/Conv2D": 2}
        self.assertEqual(expansion.expand_structure(manager, counts, 0.5), {"Conv/Conv2D": 4})
        with self.assertRaisesRegex(ValueError, "depends on the size that is fed"):
            expansion.expand_structure(manager, counts, 1e6)


if __name__ == "__main__":
    tf.test.main()
