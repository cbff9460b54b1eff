"""The same net has the same cost and term, whatever built it."""

import functools
import itertools

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import tf_slim as slim
from absl.testing import parameterized

import morphtools as mt
from morphtools.regularizer.regularizer import parts_of
from tests.frontend import graph_kinds as kinds
from tests.v1_graphs import run_on_host, tpu_loop, v1_graph

tf1 = tf.compat.v1
SETTINGS = list(itertools.product(["gamma", "group_lasso"], ["flops", "activations", "latency"]))


def measures(model, **options):
    regularizers = [mt.Regularizer(model, *setting, **options) for setting in SETTINGS]
    return [(each.cost(), each.term()) for each in regularizers]


@functools.cache
def expected():
    return np.array(measures(kinds.functional(keras)))


class EagerKindsTest(parameterized.TestCase, tf.test.TestCase):
    def test_the_reference_by_hand(self):
        n, m = 5, 3
        self.assertEqual(expected()[0, 0], 2 * (36 * (27 * n + 9 * n * m + m * n) + 9 * n * 4))

    @parameterized.named_parameters(
        ("keras_subclassed", lambda: kinds.subclassed(keras)),
        ("keras_in_training", kinds.keras_in_training),
        ("tf_keras", lambda: kinds.functional(tf_keras)),
        ("tf_keras_subclassed", lambda: kinds.subclassed(tf_keras)),
        ("module", kinds.Module),
    )
    def test_same_values(self, build):
        self.assertAllClose(measures(build(), input_shape=kinds.SHAPE), expected(), rtol=1e-5)

    @parameterized.parameters(
        lambda: kinds.subclassed(keras), lambda: kinds.functional(tf_keras), kinds.Module
    )
    def test_params_are_all_the_weights(self, build):
        model = build()
        weights = getattr(model, "weights", None) or model.variables
        whole = mt.Regularizer(model, "gamma", "params", 0.0, input_shape=kinds.SHAPE)
        _, analysis = parts_of(whole)
        self.assertEqual(analysis.full_cost, sum(np.prod(each.shape) for each in weights))

    def test_a_functional_model_takes_a_spec_as_its_shape(self):
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
        for shape in (tf.TensorSpec((None, 5, 3)), tf.TensorShape((5, 3)), [5, 3], [(5, 3)]):
            self.assertEqual(mt.profile(model, input_shape=shape).macs, 5 * 3 * 2)

    def test_loaded_saved_model_and_its_signature(self):
        module = kinds.Module()
        tf.saved_model.save(module, self.get_temp_dir(), module.__call__)
        loaded = tf.saved_model.load(self.get_temp_dir())
        self.assertAllClose(measures(loaded, input_shape=kinds.SHAPE), expected(), rtol=1e-5)
        self.assertAllClose(measures(loaded.signatures["serving_default"]), expected(), rtol=1e-5)

    @parameterized.named_parameters(
        ("keras_subclassed", lambda: kinds.subclassed(keras)),
        ("tf_keras", lambda: kinds.functional(tf_keras)),
        ("tf_keras_subclassed", lambda: kinds.subclassed(tf_keras)),
    )
    def test_names_layers_and_attaches(self, build):
        model = build()
        regularizer = mt.Regularizer(model, input_shape=kinds.SHAPE)
        self.assertEqual(regularizer.structure(), {"a": 5, "b": 3, "c": 5, "out": 4})
        model.compile("sgd", lambda y, logits: 0 * logits[:, 0])
        data = np.zeros((2, *kinds.SHAPE)), np.zeros(2)
        self.assertEqual(model.evaluate(*data, verbose=0), 0)
        regularizer.attach(1e-9)
        regularizer.attach(1e-6)
        loss = model.fit(*data, verbose=0).history["loss"][0]
        self.assertAllClose(loss, 1e-6 * expected()[0, 1])
        self.assertLess(regularizer.term(), expected()[0, 1])
        regularizer.detach()
        self.assertEqual(model.evaluate(*data, verbose=0), 0)
        if type(model).__name__ == "Net":
            with self.assertRaisesRegex(mt.MorphtoolsError, "'net.*' reaches a weight through a"):
                mt.prune(model)

    def test_function_needs_a_shape_and_has_no_losses(self):
        module = kinds.Module()
        self.assertEqual(list(mt.Regularizer(module).structure().values()), [5, 3, 5, 4])
        with self.assertRaisesRegex(mt.MorphtoolsError, "no list of losses"):
            mt.Regularizer(module).attach(1.0)
        with self.assertRaisesRegex(mt.MorphtoolsError, "Pass input_shape"):
            mt.Regularizer(tf.function(lambda x: module(x)))

    @parameterized.named_parameters(kinds.GRAPH_ONLY_MODELS.items())
    def test_channels_pass_through(self, build):
        self.assertEqual(mt.Regularizer(build(), "group_lasso").cost(), 2 * 16 * (1 * 2 + 2 * 2))

    def test_a_product_along_another_axis_shrinks_with_the_channels(self):
        cost = mt.Regularizer(kinds.mixing_of_columns(), "group_lasso").cost()
        self.assertEqual(cost, 2 * 16 * (1 * 2 + 4 * 2 + 2 * 2))


class V1GraphTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.product(
        ({"batch": 1, "fused": True}, {"batch": None, "fused": False}, {"batch": 7, "fused": True}),
        is_training=[False, True],
        use_resource=[False, True],
    )
    def test_same_values(self, batch, **options):
        reference = expected()
        with v1_graph():
            logits = kinds.slim_net(tf1.placeholder(tf.float32, (batch, *kinds.SHAPE)), **options)
            self.assertAllClose(run_on_host(measures(logits)), reference, rtol=1e-5)

    @parameterized.parameters(False, True)
    def test_mode_chosen_at_run_time_after_gradients_exist(self, control_flow_v2):
        reference = expected()
        with v1_graph(control_flow_v2):
            x = tf1.placeholder(tf.float32, (None, *kinds.SHAPE))
            logits = kinds.slim_net(x, tf1.placeholder(tf.bool, []))
            tf.gradients(logits, tf1.trainable_variables())
            self.assertAllClose(run_on_host(measures(logits)), reference, rtol=1e-5)

    @parameterized.parameters(False, True)
    def test_built_inside_a_tpu_loop_and_read_on_the_host(self, control_flow_v2):
        reference, regularizers = expected(), []

        def step():
            logits = kinds.slim_net(tf.random.uniform((8, *kinds.SHAPE)), is_training=True)
            regularizers.extend(mt.Regularizer(logits, *setting) for setting in SETTINGS)
            loss = tf.reduce_sum(logits) + regularizers[0].term()
            with tf.control_dependencies([tf1.train.GradientDescentOptimizer(0.1).minimize(loss)]):
                return tf.identity(loss)

        with v1_graph(control_flow_v2):
            tpu_loop(step)
            values = run_on_host([(each.cost(), each.term()) for each in regularizers])
        self.assertAllClose(values, reference, rtol=1e-5)

    def test_structure_and_attach(self):
        term = expected()[0, 1]
        with v1_graph() as graph:
            regularizer = mt.Regularizer(kinds.slim_net(tf.zeros((1, *kinds.SHAPE))))
            regularizer.attach(1.0)
            regularizer.attach(2.0)
            losses = tf1.losses.get_regularization_losses()
            self.assertAllClose(run_on_host(losses), [2 * term])
            regularizer.detach()
            self.assertEmpty(tf1.losses.get_regularization_losses())
            initialize = tf1.global_variables_initializer()
        with self.assertRaisesRegex(mt.MorphtoolsError, "Pass session"):
            regularizer.structure()
        session = tf1.Session(graph=graph)
        session.run(initialize)
        self.assertEqual(regularizer.structure(session), {"a": 5, "b": 3, "c": 5, "out": 4})
        self.assertAllClose(session.run(regularizer.term()), term)

    @parameterized.parameters(None, 5)
    def test_cost_is_for_one_example_through_ops_that_move_the_batch(self, batch):
        with v1_graph():
            x = tf1.placeholder(tf.float32, (batch, 7, 7, 2))
            x = slim.fully_connected(slim.conv2d(x, 4, 3, rate=3), 6)
            x = slim.conv2d_transpose(tf.concat([x, x], 0), 3, 2, stride=2)
            cost = mt.Regularizer(slim.fully_connected(slim.flatten(x), 2), "group_lasso").cost()
            macs = 49 * (9 * 2 * 4 + 4 * 6) + 2 * (49 * 4 * 6 * 3 + 196 * 3 * 2)
            self.assertEqual(run_on_host(cost), 2 * macs)

    @parameterized.parameters(None, 2)
    def test_frames_folded_into_the_batch_all_count(self, batch):
        with v1_graph():
            frames = tf.reshape(tf1.placeholder(tf.float32, (batch, 6, 4, 4, 2)), [-1, 4, 4, 2])
            logits = slim.conv2d(slim.conv2d(frames, 3, 1), 5, 1)
            cost = mt.Regularizer(logits, "group_lasso").cost()
            self.assertEqual(run_on_host(cost), 2 * 6 * 16 * (2 * 3 + 3 * 5))

    @parameterized.parameters(False, True)
    def test_loop_inside_the_model_is_frozen_and_named(self, control_flow_v2):
        with v1_graph(control_flow_v2):
            x = slim.fully_connected(tf.zeros([1, 2]), 3, scope="free")
            x = slim.fully_connected(x, 4, scope="held")
            kernel = tf1.get_variable("kernel", [4, 4])
            y = tf1.while_loop(
                lambda y: y[0, 0] < 1, lambda y: [(x + y) @ kernel], [tf.zeros([1, 4])], name="cell"
            )
            with self.assertWarnsRegex(UserWarning, "cost of cell is not counted"):
                regularizer = mt.Regularizer(y, "group_lasso")
            self.assertEqual(run_on_host(regularizer.cost()), 2 * (2 * 3 + 3 * 4))
            self.assertEqual([each.layers for each in regularizer.frozen], [("held",)])


if __name__ == "__main__":
    tf.test.main()
