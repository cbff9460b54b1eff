"""Kinds of model whose channels do not run straight from one kernel to the next."""

import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import morphtools as mt
from tests import kit, own_layers, zeroing


class AlwaysTraining(keras.Model):
    example_shape = (16,)

    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.norm = layers.Dense(32), layers.BatchNormalization()
        self.last = layers.Dense(3)

    def call(self, x):
        return self.last(ops.relu(self.norm(self.first(x), training=True)))


class Neighbours(layers.Layer):
    def call(self, nodes, links):
        sent = tf.gather(nodes, links[:, 0])
        return tf.math.unsorted_segment_sum(sent, links[:, 1], tf.shape(nodes)[0])


def discriminator():
    wrapped = [layers.SpectralNormalization(layers.Conv2D(16, 3, activation="relu")) for _ in "ab"]
    return keras.Sequential([keras.Input((6, 6, 3)), *wrapped, layers.Flatten(), layers.Dense(1)])


def next_frame():
    cells = [layers.ConvLSTM2D(8, 3, padding="same", return_sequences=s) for s in (True, False)]
    return keras.Sequential([keras.Input((2, 4, 4, 1)), *cells, layers.Conv2D(1, 1)])


def experts():
    return keras.Sequential([keras.Input((16,)), own_layers.of(keras).Experts()])


def packed_heads():
    return keras.Sequential([keras.Input((6, 16)), own_layers.of(keras).PackedHeads()])


def always_training():
    (model := AlwaysTraining())(np.zeros((2, 16)))
    return model


def graph_net():
    nodes, links = keras.Input((10,)), keras.Input((2,), dtype="int32")
    summed = Neighbours()(layers.Dense(32, "relu", name="message")(nodes), links)
    return keras.Model([nodes, links], layers.Dense(3)(layers.Dense(32, "relu")(summed)))


def graph(nodes=40, links=90, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(nodes, 10)).astype("f4"), rng.integers(
        nodes, size=(links, 2), dtype="i4"
    )


def recommender(after=lambda product: product):
    user, item = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    product = layers.Embedding(300, 16, name="users")(user) * layers.Embedding(300, 16)(item)
    return keras.Model([user, item], layers.Dense(1)(ops.sum(after(product), -1, keepdims=True)))


def macs(model):
    return mt.profile(model, input_shape=kit.inputs_for(model).shape[1:]).macs


class KindsTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.named_parameters(
        (build.__name__, build)
        for build in (discriminator, next_frame, experts, packed_heads, always_training)
    )
    def test_meets_a_budget_with_data(self, build):
        model = build()
        x, fresh = kit.inputs_for(model, 128), kit.inputs_for(model, 256, seed=1)
        result = mt.prune(model, 0.6, data=x, factor=False, verbose=False)
        self.assertLessEqual(macs(result.model), 0.6 * macs(model))
        self.assertLess(result.model.count_params(), model.count_params())
        old, new = (kit.infer(each, fresh).numpy() for each in (model, result.model))
        self.assertLess(np.mean((new - old) ** 2), 0.6 * old.var())

    @parameterized.named_parameters(("packed", packed_heads), ("training", always_training))
    def test_zeroed_channels_leave_with_the_outputs_unchanged(self, build):
        model = build()
        left, x = zeroing.zero_a_third(model), kit.inputs_for(model)
        result = mt.prune(model, score="group_lasso")
        self.assertEqual(result.cost_after, left)
        self.assertLess(result.cost_after, result.cost_before)
        self.assertAllClose(result.model(x), model(x), atol=1e-5)

    def test_an_indexed_packed_projection_loses_whole_heads(self):
        small = mt.prune(packed_heads(), 0.6).model.layers[0]
        self.assertEqual((small.heads, small.packed.units), (3, 18))

    def test_experts_get_narrower_and_all_stay(self):
        small = mt.prune(experts(), 0.6).model.layers[0]
        self.assertEqual((small.up.shape, small.down.shape), ((2, 16, 6), (2, 6, 6)))

    def test_a_spectral_norm_still_bounds_its_cut_kernel_after_a_reload(self):
        mt.prune(discriminator(), 0.5).model.save(
            path := os.path.join(self.get_temp_dir(), "d.keras")
        )
        small = keras.models.load_model(path)
        for _ in range(30):
            small(kit.inputs_for(small), training=True)
        kernel = small.layers[1].kernel.numpy()
        self.assertLess(kernel.size, 9 * 16 * 16)
        self.assertNear(np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), 2), 1, 0.05)

    def test_embeddings_under_a_dot_product_meet_a_budget_of_params(self):
        model, ids = recommender(), [np.arange(300), np.arange(300)[::-1]]
        kit.zero(model.get_layer("users").embeddings, range(0, 16, 2))
        small = mt.prune(model, 0.6, cost="params", data=ids, factor=False, verbose=False).model
        self.assertLessEqual(small.count_params(), 0.6 * model.count_params())
        self.assertAllClose(small(ids), model(ids), atol=1e-6)

    @parameterized.named_parameters(("sigmoid", ops.sigmoid), ("shifted", lambda x: x + 1))
    def test_a_sum_holds_channels_that_add_to_it_even_when_zeroed(self, after):
        with self.assertRaisesRegex(mt.MorphtoolsError, "users.*Sum op .* reduces across them"):
            mt.prune(recommender(after), 0.6, cost="params")

    def test_channels_pass_through_a_sum_over_neighbours(self):
        model, x = graph_net(), list(graph())
        kit.zero(model.get_layer("message").kernel, range(0, 32, 2))
        result = mt.prune(model)
        self.assertEqual(result.structure["message"], 16)
        self.assertAllClose(result.model(x), model(x), atol=1e-5)


def dense_graph_net():
    nodes, adjacency = keras.Input((10,)), keras.Input((None,))
    summed = ops.matmul(adjacency, layers.Dense(32, "relu")(nodes))
    return keras.Model([nodes, adjacency], layers.Dense(3)(layers.Dense(32, "relu")(summed)))


def dense_graph(seed=0):
    nodes, links = graph(seed=seed)
    adjacency = np.zeros((40, 40), "f4")
    np.add.at(adjacency, tuple(links.T), 1)
    return nodes, adjacency


def r2(model, small, graphs):
    old, new = (np.concatenate([each(list(x)) for x in graphs]) for each in (model, small))
    return 1 - np.mean(np.mean((new - old) ** 2, 0) / old.var(0))


class GraphsAsDataTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.named_parameters(
        ("links", graph_net, graph()),
        ("as_many_links_as_nodes", graph_net, graph(links=40)),
        ("adjacency", dense_graph_net, dense_graph()),
    )
    def test_a_single_graph_is_fitted_and_no_figure_is_claimed(self, build, x):
        model = build()
        with self.assertWarnsRegex(UserWarning, "too few examples: 1"):
            result = mt.prune(model, 0.6, data=tf.data.Dataset.from_tensors((x,)), verbose=False)
        self.assertLessEqual(result.cost_after, 0.6 * result.cost_before)
        self.assertLess(result.model.count_params(), model.count_params())
        self.assertGreater(r2(model, result.model, [x]), 0.97)
        self.assertEqual((result.held_out, dict(result.fidelity)), (0, {}))

    def test_graphs_of_many_sizes_are_fitted_and_judged_apart(self):
        model, graphs = graph_net(), [graph(20 + i % 7, 40 + i % 5, i) for i in range(60)]
        result = mt.prune(model, 0.6, data=((x,) for x in graphs[:40]), verbose=False)
        self.assertEqual(result.cost_before, 2 * 32 * (10 + 32 + 3))
        self.assertEqual(result.fidelity.examples, 8)
        self.assertNear(result.fidelity["r2"], r2(model, result.model, graphs[40:]), 0.03)
        self.assertGreater(result.fidelity["r2"], 0.9)

    def test_dead_channels_are_told_on_a_graph(self):
        model, x = graph_net(), graph()
        kit.zero(model.get_layer("message").kernel, range(0, 32, 2))
        result = mt.prune(model, data=tf.data.Dataset.from_tensors((x,)), verbose=False)
        self.assertEqual(result.structure["message"], 16)

    def test_arrays_of_unequal_lengths_are_refused_with_the_way_for_a_graph(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, r"\[40, 90\]. For a graph, pass a dataset"):
            mt.prune(graph_net(), 0.6, data=list(graph()))


if __name__ == "__main__":
    tf.test.main()
