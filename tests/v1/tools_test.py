import json
import os
import pathlib
import types

import numpy as np
import tensorflow as tf
import tf_slim as slim
from absl.testing import parameterized

import morphtools as mt
from morphtools.v1.network_regularizers import flop_regularizer
from morphtools.v1.probabilistic_gating import activation_gating
from morphtools.v1.tools import checkpoints, configurable_ops, expansion, structure_exporter
from tests.v1_graphs import v1_graph

tf1 = tf.compat.v1
IMAGES = np.random.default_rng(0).normal(size=(8, 8, 8, 3)).astype("float32")


def resnet(ops, is_training, use_resource=True):
    """Returns the logits of a ResNet that is built with slim, or with `ConfigurableOps`."""
    norm = {"scale": True, "is_training": is_training, "decay": 0.5}
    layers = [ops.conv2d, ops.separable_conv2d, ops.conv2d_transpose, ops.fully_connected]
    with (
        tf1.variable_scope("net", use_resource=use_resource),
        slim.arg_scope(layers, normalizer_fn=slim.batch_norm, normalizer_params=norm),
    ):
        x = ops.conv2d(tf1.placeholder_with_default(IMAGES, (None, 8, 8, 3)), 9, 3)
        for block, (width, stride) in enumerate([(9, 1), (12, 2)]):
            with tf1.variable_scope(f"block{block}"):
                y = ops.conv2d(ops.conv2d(x, 6, 3, stride), width, 3, activation_fn=None)
                if stride > 1:
                    x = ops.conv2d(x, width, 1, stride, activation_fn=None, scope="shortcut")
                x = tf.nn.relu(x + y)
        x = ops.conv2d_transpose(ops.separable_conv2d(x, 6, 3, depth_multiplier=2), 3, 2)
        x = ops.fully_connected(slim.flatten(x), 12, scope="hidden")
        return ops.fully_connected(x, 4, None, normalizer_fn=None, scope="logits")


def train_op(loss):
    with tf.control_dependencies(tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)):
        step = tf1.train.AdamOptimizer(0.01).minimize(loss, tf1.train.create_global_step())
    with tf.control_dependencies([step]):
        return tf1.train.ExponentialMovingAverage(0.5).apply(tf1.trainable_variables())


class RoundTripTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(True, False)
    def test_regularize_export_rebuild_restore(self, use_resource):
        folder = self.create_tempdir().full_path
        wide, narrow, saved = (os.path.join(folder, name) for name in ("wide", "narrow", "s.json"))

        with v1_graph(control_flow_v2=use_resource), tf1.Session() as session:
            logits = resnet(slim, True, use_resource)
            regularizer = flop_regularizer.GammaFlopsRegularizer([logits.op], 1e-3)
            exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
            # Targets that differ by image, so that the outputs depend on the input.
            loss = tf.reduce_mean((logits - IMAGES[:, 0, :4, 0]) ** 2)
            step = train_op(loss + 1e-6 * regularizer.get_regularization_term())
            session.run(tf1.global_variables_initializer())
            for _ in range(5):
                session.run(step)
            for variable in tf1.trainable_variables():
                if variable.op.name.endswith(("gamma", "beta")):
                    used = np.arange(variable.shape[0]) % 3 != 1
                    variable.load(session.run(variable) * used, session)
            exporter.get_structure(session).save(saved)
            cost = session.run(regularizer.get_cost())
            tf1.train.Saver().save(session, wide, write_meta_graph=False)
            checkpoints.prune_checkpoint([logits.op], saved, wide, narrow)

        def outputs(ops, checkpoint):
            with v1_graph(control_flow_v2=use_resource), tf1.Session() as session:
                logits = resnet(ops, False, use_resource)
                tf1.train.Saver().restore(session, checkpoint)
                everything = flop_regularizer.GammaFlopsRegularizer([logits.op], 0.0)
                return session.run([logits, everything.get_cost()])

        with configurable_ops.decorator_from_parameterization_file(saved) as ops:
            after, recounted = outputs(ops, narrow)
        before, _ = outputs(slim, wide)
        self.assertEqual(ops.constructed_ops["net/block1/Conv_1/Conv2D"], 8)
        self.assertEqual(ops.constructed_ops["net/hidden/MatMul"], 8)
        self.assertGreater(before.std(0).min(), 0.01)
        self.assertAllClose(after, before, atol=1e-5)
        self.assertEqual(recounted, cost)

        with v1_graph(control_flow_v2=use_resource), tf1.Session() as session:
            ops = configurable_ops.ConfigurableOps(mt.Structure.load(saved))
            step = train_op(tf.reduce_mean(resnet(ops, True, use_resource) ** 2))
            tf1.train.Saver().restore(session, narrow)
            session.run(step)
            self.assertEqual(session.run(tf1.train.get_global_step()), 6)
        slot = "net/block1/shortcut/weights/Adam_1"
        rows, columns = np.arange(9) % 3 != 1, np.arange(12) % 3 != 1
        expected = tf.train.load_variable(wide, slot)[:, :, rows][..., columns]
        self.assertAllEqual(tf.train.load_variable(narrow, slot), expected)


class GatedCheckpointTest(tf.test.TestCase):
    def test_narrower_gated_model_restores(self):
        def build(width):
            gate = activation_gating.gated_relu_activation()
            x = slim.conv2d(tf.ones([1, 1, 1, 2]), width, 1, activation_fn=gate, scope="a")
            return [slim.conv2d(x, 3, 1, scope="b").op]

        wide, narrow = (os.path.join(self.create_tempdir().full_path, name) for name in "wn")
        with v1_graph(), tf1.Session() as session:
            ends = build(4)
            session.run(tf1.global_variables_initializer())
            tf1.train.Saver().save(session, wide)
            structure = mt.Structure({"a/Conv2D": [0, 3]}, {"a/Conv2D": 4})
            checkpoints.prune_checkpoint(ends, structure, wide, narrow)
        with v1_graph():
            build(2)
            expected = {v.op.name: v.shape.as_list() for v in tf1.global_variables()}
        self.assertEqual(dict(tf.train.list_variables(narrow)), expected)


class SmallGraphTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir().full_path)
        self.enter_context(v1_graph())
        x = slim.conv2d(tf.ones([1, 1, 1, 2]), 4, 1, scope="net/a")
        self.ends = [slim.conv2d(x, 3, 1, scope="net/b").op]
        regularizer = flop_regularizer.GroupLassoFlopsRegularizer(
            self.ends, 0.0, regularizer_blacklist=["net/b"]
        )
        self.manager = regularizer.op_regularizer_manager

    def test_exporter_writes_morphnets_file(self):
        exporter = structure_exporter.StructureExporter(self.manager, remove_common_prefix=True)
        with self.assertRaises(RuntimeError):
            exporter.get_alive_counts()
        with self.assertRaisesRegex(ValueError, "differ in: net/a/Conv2D, other"):
            exporter.populate_tensor_values({"other": []})
        exporter.populate_tensor_values({"net/a/Conv2D": [True, False, True, True]})
        exporter.create_file_and_save_alive_counts(str(self.folder), 19)
        (path,) = (self.folder / "learned_structure").iterdir()
        self.assertEqual((path.name, path.read_text()), ("alive_19", '{\n  "a/Conv2D": 3\n}'))
        ops = configurable_ops.decorator_from_parameterization_file(str(path))
        self.assertEqual(ops.conv2d(tf.ones([1, 1, 1, 2]), 4, 1, scope="a").shape[-1], 3)

    def test_expand(self):
        for budget, width in ((1.0, 4), (79, 7), (80, 8)):
            widths = expansion.expand_structure(self.manager, {"net/a/Conv2D": 2}, budget)
            self.assertEqual(widths, {"net/a/Conv2D": width})
        with self.assertRaisesRegex(ValueError, "Did you mean 'net/a/Conv2D'"):
            expansion.expand_structure(self.manager, {"net/a/Conv2d": 2}, 1.0)

    def test_checkpoint_mistakes(self):
        structure = mt.Structure({"net/a/Conv2D": [0]}, {"net/a/Conv2D": 4})
        whole, part, out = (str(self.folder / name) for name in ("whole", "part", "out"))
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            tf1.train.Saver().save(session, whole)
            tf1.train.Saver(tf1.global_variables()[:2]).save(session, part)
        misspelt = mt.Structure({"a/Conv2D": [0]}, {"a/Conv2D": 4})
        for arguments, message in [
            ((dict(structure), whole, out), "do not say which channels"),
            ((misspelt, whole, out), "Did you mean 'net/a/Conv2D'"),
            ((structure, part, out), "Expected net/b/weights of shape"),
            ((structure, out, part), "Cannot read a checkpoint"),
            ((structure, whole, whole), "already"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                checkpoints.prune_checkpoint(self.ends, *arguments)
        self.assertEmpty(list(self.folder.glob("out*")))


class ConfigurableOpsTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(v1_graph())
        self.x = tf.ones([1, 4, 4, 2])

    def test_vanished_layers_drop_out_and_later_names_stay(self):
        ops = configurable_ops.ConfigurableOps({"Conv/Conv2D": 0, "Conv_2/Conv2D": 3})
        gone = ops.batch_norm(ops.max_pool2d(ops.conv2d(ops.conv2d(self.x, 5, 1), 5, 1), 2))
        left = ops.conv2d(self.x, num_outputs=5, kernel_size=1)
        self.assertTrue(configurable_ops.is_vanished(ops.add_n([gone, gone])))
        self.assertEqual(ops.concat([gone, left, self.x], axis=3).shape[-1], 5)
        self.assertEqual(left.op.name, "Conv_2/Relu")
        self.assertEqual(list(ops.constructed_ops.values()), [0, 5, 3])

    def test_fallback_rules(self):
        def build(rule):
            return configurable_ops.ConfigurableOps({"b/Conv2D": 1}, None, rule).conv2d(
                self.x, 5, 1
            )

        self.assertEqual(build("pass_through").shape[-1], 5)
        self.assertEqual(build(configurable_ops.FallbackRule.zero), configurable_ops.VANISHED)
        with self.assertRaisesRegex(KeyError, "Conv/Conv2D"):
            build("strict")
        with self.assertRaisesRegex(ValueError, "fallback_rule"):
            build(3)

    def test_unknown_key(self):
        with (
            self.assertRaisesRegex(ValueError, "'cnov/Conv2D'.* Did you mean 'conv/Conv2D'"),
            configurable_ops.ConfigurableOps({"cnov/Conv2D": 3}) as ops,
        ):
            ops.conv2d(self.x, 5, 1, scope="conv")

    def test_mistakes(self):
        ops = configurable_ops.ConfigurableOps(function_dict={"conv2d": lambda x, n: x})
        with self.assertRaisesRegex(ValueError, "Pass a scope"):
            ops.conv2d(self.x, 1)
        with self.assertRaisesRegex(ValueError, "slash"):
            ops.conv2d(self.x, 1, scope="a/")
        with self.assertRaisesRegex(ValueError, "rank 2"):
            ops.fully_connected(self.x, 1)
        with self.assertRaisesRegex(KeyError, "concat"):
            ops.concat([self.x], 0)
        file = self.create_tempfile(content=json.dumps({"a/Conv2D": 2.5}))
        with self.assertRaisesRegex(ValueError, "whole number"):
            configurable_ops.decorator_from_parameterization_file(file.full_path)

    @parameterized.parameters(
        (lambda inputs, depth, **kwargs: depth,),
        (lambda *args, **kwargs: args[1],),
        (lambda inputs, *, num_outputs, scope: num_outputs,),
        (lambda inputs, **kwargs: kwargs["num_outputs"],),
    )
    def test_users_function_gets_the_width_as_it_takes_it(self, conv):
        ops = configurable_ops.ConfigurableOps({"c/Conv2D": 3}, function_dict={"conv2d": conv})
        self.assertEqual(ops.conv2d(self.x, num_outputs=9, scope="c"), 3)
        self.assertEqual(ops.conv2d(inputs=self.x, num_outputs=9, scope="c"), 3)

    def test_hijacked_module_keeps_its_arg_scopes(self):
        module = types.SimpleNamespace(conv2d=slim.conv2d)
        ops = configurable_ops.ConfigurableOps({"a/Conv2D": 3})
        originals = configurable_ops.hijack_module_functions(ops, module)
        with slim.arg_scope([module.conv2d], stride=2):
            self.assertEqual(module.conv2d(self.x, 5, 1, scope="a").shape, (1, 2, 2, 3))
        configurable_ops.recover_module_functions(originals, module)
        self.assertEqual(vars(module), {"conv2d": slim.conv2d})


class ConfigurableLayersTest(tf.test.TestCase):
    def test_hijacked_keras_module(self):
        names = ["Conv2D", "SeparableConv2D", "Dense", "Concatenate", "BatchNormalization"]
        module = types.SimpleNamespace(**{name: getattr(tf.keras.layers, name) for name in names})
        widths = {"m/a/Conv2D": 0, "m/b/separable_conv2d": 3, "m/c/MatMul": 2}
        built, originals = configurable_ops.hijack_keras_module(
            widths, module, remove_common_prefix=True, keep_first_channel_alive=False
        )
        x = tf.keras.Input((4, 4, 2))
        gone = module.BatchNormalization()(module.Conv2D(5, 1, name="a")(x))
        y = module.Concatenate()(
            [gone, module.SeparableConv2D(filters=5, kernel_size=1, name="b")(x)]
        )
        model = tf.keras.Model(x, module.Dense(5, name="c")(y))
        self.assertEqual([w.shape[-1] for w in model.weights], [1, 3, 3, 2, 2])
        self.assertEqual(model(np.ones((1, 4, 4, 2))).shape, (1, 4, 4, 2))
        self.assertEqual(built, {name[2:]: width for name, width in widths.items()})
        configurable_ops.recover_module_functions(originals, module)
        self.assertIs(module.Dense, tf.keras.layers.Dense)

    def test_numbered_names_in_a_graph(self):
        options = {"parameterization": {"c": 2, "c_1": 5}, "filters": 9, "kernel_size": 1}
        with tf.Graph().as_default():
            layers = [configurable_ops.ConfigurableConv2D(name=n, **options) for n in ("c", "c_1")]
            self.assertEqual([each(tf.ones([1, 1, 1, 2])).shape[-1] for each in layers], [2, 5])

    def test_two_widths_for_one_layer(self):
        widths = {"c/Conv2D": 1, "c/ConfigurableConv2D": 2}
        layer = configurable_ops.ConfigurableConv2D(
            parameterization=widths, filters=9, kernel_size=3, name="c"
        )
        with self.assertRaisesRegex(KeyError, "several widths"):
            layer(tf.zeros([1, 8, 8, 3]))

    def test_strict_layer_in_a_name_scope(self):
        def build(name):
            options = {"parameterization": {"net/a/Conv2D": 3}, "is_strict": True, "name": name}
            with tf.name_scope("net"):
                layer = configurable_ops.ConfigurableConv2D(filters=5, kernel_size=1, **options)
                return layer(tf.ones([1, 1, 1, 2]))

        with tf.Graph().as_default():
            self.assertEqual(build("a").shape[-1], 3)
        with self.assertRaisesRegex(KeyError, "net/b/Conv2D"):
            build("b")


if __name__ == "__main__":
    tf.test.main()
