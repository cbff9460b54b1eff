import contextlib
import os
import re
import warnings

import numpy as np
import tensorflow as tf
import tf_slim as slim
from absl.testing import parameterized
from sklearn import datasets

import morphtools as mt
from morphtools.v1.network_regularizers import flop_regularizer
from morphtools.v1.probabilistic_gating import activation_gating
from morphtools.v1.tools import checkpoints, configurable_ops, structure_exporter
from tests.v1_graphs import v1_graph

tf1 = tf.compat.v1
IMAGES = np.random.default_rng(0).normal(size=(16, 6, 6, 3)).astype("float32")
concat = configurable_ops.ConfigurableOps().concat  # It leaves out a layer that has vanished.
BARE = {"normalizer_fn": None, "activation_fn": None}


def head(ops, x, classes=4):
    return ops.fully_connected(tf.reduce_mean(x, [1, 2]), classes, scope="logits", **BARE)


def unpadded(ops, x):
    x = ops.conv2d(x, 6, 3, scope="stem")
    y = ops.conv2d(ops.conv2d(x, 6, 1, scope="a"), 6, 1, activation_fn=None, scope="b")
    x = tf.nn.relu(x + y)
    x = concat([x, ops.conv2d(x, 3, 1, scope="c")], 3)
    x = ops.separable_conv2d(x, None, 2, depth_multiplier=2, padding="VALID", scope="depthwise")
    x = ops.separable_conv2d(x, 6, 2, rate=2, padding="VALID", scope="separable")
    x = ops.fully_connected(slim.dropout(slim.flatten(x)), 9, scope="hidden")
    return ops.fully_connected(slim.dropout(x), 4, scope="logits", **BARE)


def chain(ops, x, size=1):
    return head(ops, ops.conv2d(ops.conv2d(x, 6, 1, scope="a"), 6, size, scope="b"))


def padded(ops, x):
    return chain(ops, x, 3)


def dense_block(ops, x):
    x = ops.conv2d(x, 6, 1, scope="a")
    parts = [ops.conv2d(x, 3, 1, biases_initializer=None, scope=name, **BARE) for name in "pq"]
    return head(ops, ops.batch_norm(concat(parts, 3), activation_fn=tf.nn.relu, scope="norm"))


def no_bias(ops, x):
    x = tf.reduce_mean(ops.conv2d(x, 6, 1, scope="a"), [1, 2])
    return tf.nn.softmax(ops.fully_connected(x, 4, biases_initializer=None, scope="last", **BARE))


def branches(join):
    def body(ops, x):
        x = ops.conv2d(x, 6, 1, scope="stem")
        y = ops.conv2d(ops.conv2d(x, 3, 1, scope="a"), 6, 1, scope="b")
        return head(ops, x + y if join == "sum" else concat([x, y], 3))

    return body


def placeholder():
    return tf1.placeholder(tf.float32, (None, 6, 6, 3), "images")


def open_sizes():
    return tf1.placeholder(tf.float32, (None, None, None, 3))


def iterator():
    dataset = tf.data.Dataset.from_tensors((IMAGES, np.zeros(16)))
    return tf1.data.make_one_shot_iterator(dataset).get_next()[0]


def queue():
    return tf.queue.FIFOQueue(32, tf.float32, (6, 6, 3)).dequeue_many(16) * 1.0


def files():
    def decode(text):
        return tf.ensure_shape(tf.io.decode_png(text, 3), (6, 6, 3))

    texts = tf1.placeholder(tf.string, [None])
    return tf.cast(tf.map_fn(decode, texts, fn_output_signature=tf.uint8), tf.float32)


@contextlib.contextmanager
def scopes(ops, is_training, is_legacy=False, **norm):
    layers = [ops.conv2d, ops.separable_conv2d, ops.fully_connected]
    with (
        tf1.variable_scope("net", use_resource=not is_legacy),
        slim.arg_scope([slim.batch_norm, slim.dropout], is_training=is_training),
        slim.arg_scope([slim.batch_norm], **{"scale": True} | norm),
        slim.arg_scope(layers, normalizer_fn=slim.batch_norm),
    ):
        yield


def prune(*arguments, **options):
    """Returns the warnings of `prune_checkpoint`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoints.prune_checkpoint(*arguments, **options)
    return " ".join(str(each.message) for each in caught if each.filename == __file__)


class FoldTest(parameterized.TestCase, tf.test.TestCase):
    def cut(self, body, mode=False, source=placeholder, batches=None, empty="?", **options):
        """Kills every third channel and all of the layer `empty`, and returns the warnings."""
        folder, rng = self.create_tempdir().full_path, np.random.default_rng(0)
        self.wide, self.narrow = (os.path.join(folder, name) for name in "wn")
        self.body, self.options = body, options
        with v1_graph(not options.get("is_legacy")) as graph, tf1.Session() as session:
            x = source()
            with scopes(slim, tf1.placeholder(tf.bool, []) if mode is None else mode, **options):
                ends = [body(slim, x).op]
            tf1.train.ExponentialMovingAverage(0.5).apply(tf1.global_variables())
            values = {}
            for variable in tf1.global_variables():
                name, shape = variable.op.name, variable.shape
                is_positive = re.search("gamma|beta|variance|stddev", name)
                value = rng.uniform(0.5, 1, shape) if is_positive else rng.normal(0, 0.4, shape)
                if "gamma" in name:
                    period = 2 if "depthwise" in name else 1
                    value *= (np.arange(shape[0]) // period % 3 != 1) * (f"/{empty}/" not in name)
                values[variable.initializer.inputs[1]] = value
            regularizer = flop_regularizer.GammaFlopsRegularizer(ends, 1e-3)
            exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
            session.run(tf1.global_variables_initializer(), values)
            self.structure = exporter.get_structure(session)
            tf1.train.Saver().save(session, self.wide, write_meta_graph=False)
            graph.finalize()
        self.assertLess(sum(self.structure.values()), sum(self.structure.original.values()))
        return prune(ends, self.structure, self.wide, self.narrow, batches=batches and batches(x))

    def change(self, averaged=False):
        """Restores both models, and returns how far their outputs are apart."""
        outputs = []
        narrow = configurable_ops.ConfigurableOps(self.structure)
        for ops, checkpoint in ((slim, self.wide), (narrow, self.narrow)):
            with v1_graph(), tf1.Session() as session, scopes(ops, False, **self.options):
                output = self.body(ops, tf.constant(IMAGES))
                suffix = "/ExponentialMovingAverage" * averaged
                names = {each.op.name + suffix: each for each in tf1.global_variables()}
                tf1.train.Saver(names).restore(session, checkpoint)
                outputs.append(session.run(output))
        self.assertGreater(outputs[0].std(0).max(), 1e-3)
        return np.abs(outputs[1] - outputs[0]).max() / np.abs(outputs[0]).max()

    @parameterized.named_parameters(
        ("inference", False, {}),
        ("training", True, {}),
        ("either", None, {}),
        ("either_in_a_legacy_graph", None, {"is_legacy": True, "updates_collections": None}),
        ("unfused_training", True, {"fused": False}),
        ("unfused_either", None, {"fused": False}),
    )
    def test_is_exact_without_padding(self, mode, options):
        self.assertEqual(self.cut(unpadded, mode, **options), "")
        self.assertLess(self.change(), 1e-5)

    def test_moving_averages_get_their_own_constants(self):
        self.assertEqual(self.cut(chain, True), "")
        self.assertLess(self.change(averaged=True), 1e-5)

    @parameterized.parameters(iterator, queue, files, open_sizes)
    def test_needs_no_input(self, source):
        self.assertEqual(self.cut(chain, True, source), "")
        self.assertLess(self.change(), 1e-5)

    @parameterized.parameters((None,), (lambda _: [IMAGES],))
    def test_constant_reaches_a_norm_behind_a_concat(self, batches):
        self.assertEqual(self.cut(dense_block, True, batches=batches), "")
        self.assertLess(self.change(), 1e-5)

    def test_layer_that_vanishes_with_its_input_leaves_its_constant(self):
        self.assertEqual(self.cut(branches("concat"), empty="a"), "")
        self.assertLess(self.change(), 1e-5)

    @parameterized.named_parameters(
        ("arrays", placeholder, lambda _: np.split(IMAGES, 2), {}),
        ("one_example", placeholder, lambda _: IMAGES[:1], {"fused": False}),
        ("names", placeholder, lambda _: iter([{"images:0": IMAGES, "labels:0": 0}]), {}),
        ("iterator", iterator, lambda _: [IMAGES], {}),
        ("queue", queue, lambda x: {x: IMAGES}, {}),
    )
    def test_batches_leave_an_exact_cut_exact(self, source, batches, options):
        self.assertEqual(self.cut(chain, True, source, batches, **options), "")
        self.assertLess(self.change(), 1e-5)

    @parameterized.parameters(False, True, None)
    def test_padding_is_reported_as_measured(self, mode):
        message = self.cut(padded, mode, batches=lambda _: [IMAGES], fused=mode is not None)
        reported = float(re.search(r"given batches.*? up to ([\d.]+)%", message)[1]) / 100
        self.assertNear(reported, self.change(), 1e-4)

    @parameterized.named_parameters(
        ("padding", padded, "?", "made-up inputs.* Pass batches"),
        ("no_bias", no_bias, "?", "lost at 'net/last'"),
        ("residual_branch", branches("sum"), "a", "lost at 'net/b'"),
    )
    def test_what_is_lost_is_not_silent(self, body, empty, message):
        self.assertRegex(self.cut(body, empty=empty), message)
        self.assertGreater(self.change(), 1e-3)

    @parameterized.parameters(
        (lambda _: [], "at least one"),
        (lambda _: [{"other:0": IMAGES}], "none of the model's tensors"),
        (lambda _: [IMAGES[..., :2]], "does not run on batches.*shape"),
        (lambda _: [IMAGES * np.nan], "not finite"),
    )
    def test_bad_batches(self, batches, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            self.cut(chain, batches=batches)
        self.assertFalse(os.path.exists(f"{self.narrow}.index"))


class RefitTest(tf.test.TestCase):
    def test_channel_that_stays_takes_over_from_its_twin(self):
        tf1.disable_v2_tensorshape()  # As in most programs that use tf-slim.
        self.addCleanup(tf1.enable_v2_tensorshape)

        def build(ops):
            x = ops.conv2d(
                tf.constant(IMAGES), 2, 1, scope="a", weights_initializer=tf1.ones_initializer()
            )
            return ops.conv2d(x, 3, 3, activation_fn=None, scope="b")

        wide, narrow = (os.path.join(self.create_tempdir().full_path, name) for name in "wn")
        structure = mt.Structure({"a/Conv2D": [0]}, {"a/Conv2D": 2})
        with v1_graph(), tf1.Session() as session:
            output = build(slim)
            session.run(tf1.global_variables_initializer())
            tf1.train.Saver().save(session, wide)
            prune([output.op], structure, wide, narrow, batches=[{"Const:0": IMAGES}])
        both, one = (tf.train.load_variable(each, "b/weights") for each in (wide, narrow))
        self.assertAllClose(one, both.sum(2, keepdims=True), atol=0.01)

    def test_lost_outputs_are_not_silent(self):
        wide, narrow = (os.path.join(self.create_tempdir().full_path, name) for name in "wn")
        structure = mt.Structure({"logits/MatMul": [0]}, {"logits/MatMul": 4})
        with v1_graph(), tf1.Session() as session:
            ends = [head(slim, placeholder()).op]
            session.run(tf1.global_variables_initializer())
            tf1.train.Saver().save(session, wide)
        self.assertIn("regularizer_blacklist", prune(ends, structure, wide, narrow))


class GatesTest(tf.test.TestCase):
    def test_structure_keeps_what_passes_in_inference(self):
        def build(ops, is_training):
            gate = activation_gating.gated_relu_activation(is_training=is_training)
            return head(ops, ops.conv2d(tf.constant(IMAGES), 5, 1, activation_fn=gate, scope="a"))

        wide, narrow = (os.path.join(self.create_tempdir().full_path, name) for name in "wn")
        with v1_graph(), tf1.Session() as session:
            ends = [build(slim, True).op]
            regularizer = flop_regularizer.LogisticSigmoidFlopsRegularizer(ends)
            exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
            session.run(tf1.global_variables_initializer())  # The last mask is all zeros.
            (logits,) = tf1.global_variables(".*mask_logits")
            session.run(logits.assign([-9, 1, -9, 2, -9]))
            structure = exporter.get_structure(session)
            self.assertEqual(
                prune(ends, structure, tf1.train.Saver().save(session, wide), narrow), ""
            )
        self.assertEqual(structure.kept, {"a/Conv2D": (0, 1, 3)})
        outputs = []
        for ops, checkpoint in (
            (slim, wide),
            (configurable_ops.ConfigurableOps(structure), narrow),
        ):
            with v1_graph(), tf1.Session() as session:
                output = build(ops, False)
                tf1.train.Saver().restore(session, checkpoint)
                outputs.append(session.run(output))
        self.assertAllClose(*outputs)


def digits_net(ops, x, is_training):
    with scopes(ops, is_training, decay=0.9):
        x = ops.conv2d(x, 16, 3, scope="stem")
        y = ops.conv2d(ops.conv2d(x, 16, 3, scope="a"), 16, 3, activation_fn=None, scope="b")
        x = ops.max_pool2d(tf.nn.relu(x + y), 2)
        sides = ops.conv2d(x, 16, 1, scope="left"), ops.separable_conv2d(x, 16, 3, scope="right")
        return head(ops, ops.separable_conv2d(concat(sides, 3), 32, 3, scope="mix"), 10)


class DigitsTest(tf.test.TestCase):
    def test_trained_net_keeps_its_accuracy(self):
        digits, rng = datasets.load_digits(), np.random.default_rng(0)
        order = rng.permutation(len(digits.target))
        x, y = (digits.images[order, ..., None] / 16).astype("float32"), digits.target[order]
        folder = self.create_tempdir().full_path
        wide, folded, measured = (os.path.join(folder, name) for name in "wfm")
        with v1_graph(), tf1.Session() as session:
            images = tf1.placeholder(tf.float32, (None, 8, 8, 1))
            labels = tf1.placeholder(tf.int64, [None])
            logits = digits_net(slim, images, True)
            regularizer = flop_regularizer.GammaFlopsRegularizer([logits.op], 0.01)
            exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
            loss = tf1.losses.sparse_softmax_cross_entropy(labels, logits)
            loss += 1e-5 * regularizer.get_regularization_term()
            step = tf1.train.create_global_step()
            with tf.control_dependencies(tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)):
                rate = tf1.train.cosine_decay(0.03, step, 600)
                train = tf1.train.AdamOptimizer(rate).minimize(loss, step)
            session.run(tf1.global_variables_initializer())
            for chosen in rng.integers(1200, size=(600, 32)):
                session.run(train, {images: x[chosen], labels: y[chosen]})
            structure = exporter.get_structure(session)
            tf1.train.Saver().save(session, wide, write_meta_graph=False)
        self.assertIn("Pass batches", prune([logits.op], structure, wide, folded))
        prune([logits.op], structure, wide, measured, batches=np.split(x[:1200], 20))

        def accuracy(ops, checkpoint):
            with v1_graph(), tf1.Session() as session:
                output = digits_net(ops, tf.constant(x[1200:]), False)
                tf1.train.Saver().restore(session, checkpoint)
                return np.mean(session.run(output).argmax(1) == y[1200:])

        before = accuracy(slim, wide)
        self.assertGreater(before, 0.95)
        self.assertLess(sum(structure.values()), 0.7 * sum(structure.original.values()))
        after = accuracy(configurable_ops.ConfigurableOps(structure), measured)
        self.assertGreater(after, before - 0.01)


if __name__ == "__main__":
    tf.test.main()
