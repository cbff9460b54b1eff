import json
import pathlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.cloud import compiler
from tests import catalogue, formats, kit
from tests.cli.running import run
from tests.kit import conv, head, layers

ROOT = pathlib.Path(__file__).parents[2]
SEQUENTIAL, BRANCHING = (ROOT / f"configs/targets/{n}.yaml" for n in ("sequential", "branching"))
OPS_ONLY = [("keras", None), ("tf_keras", None), ("keras", "export"), ("tf_keras", "plain")]


def chain(*functions, library="keras", dtype="float32"):
    with kit.using(library) as module:
        x = features = module.Input((128,), dtype=dtype, name="features")
        for function in functions:
            x = module.layers.Lambda(function, (128,), name=function.__name__)(x)
        return module.Model(features, module.layers.Dense(2)(x))


def by_numpy(x):
    return tf.ensure_shape(tf.numpy_function(np.sinh, [x], x.dtype), x.shape)


def by_python(x):
    return tf.ensure_shape(tf.py_function(tf.sinh, [x], x.dtype), x.shape)


def printing(x):
    tf.print(x)
    return x


def through_text(x):
    return tf.strings.to_number(tf.strings.as_string(x))


def in_a_loop(x):
    return tf.map_fn(
        lambda row: tf.cast(tf.math.real(tf.linalg.eigvals(tf.linalg.diag(row))), x.dtype), x
    )


def masking(x):
    return x + tf.reduce_sum(tf.boolean_mask(x, x > 0))


def harmless(x):
    tf.debugging.assert_all_finite(x, "not finite")
    return tf.sort(tf.cumsum(x, 1)) * tf.one_hot(tf.argmax(x, 1), 128)


def errors(report):
    return {each.layer: each.cause for each in report.problems if each.severity == "error"}


class Case(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        # The compiler takes seconds for each model. tests/cloud has the tests with it.
        self.enter_context(mock.patch.object(compiler, "is_installed", lambda: False))

    def through(self, model, kind):
        return model if kind is None else mt.load(formats.write(model, kind, self.create_tempdir()))


class TpuTest(Case):
    @parameterized.parameters(*kit.LIBRARIES)
    def test_every_problem_in_one_pass(self, library):
        causes = {
            by_numpy: "calls Python",
            by_python: "calls Python",
            printing: "prints",
            through_text: "strings",
            in_a_loop: "no kernel for Eig",
            masking: "depends on the data",
        }
        report = mt.check(chain(harmless, *causes, library=library))
        self.assertFalse(report.ok)
        self.assertCountEqual(errors(report), [each.__name__ for each in causes])
        for function, cause in causes.items():
            self.assertIn(cause, errors(report)[function.__name__])

    @parameterized.parameters(harmless, by_python, through_text, in_a_loop)
    def test_agrees_with_a_trial_compile(self, function):
        model = chain(function)
        try:
            tf.function(model, jit_compile=True)(tf.ones((1, 128)))
            compiles = True
        except tf.errors.OpError:
            compiles = False
        self.assertEqual(mt.check(model).ok, compiles)

    @parameterized.product(
        library=kit.LIBRARIES, name=["recurrent", "unet", "transformer", "grouped"]
    )
    def test_ordinary_models_pass(self, library, name):
        model = catalogue.build(name, library=library)
        self.assertEmpty(errors(mt.check(model, training=True)))
        self.assertEmpty(errors(mt.check(self.through(model, "export"))))

    @parameterized.parameters(("keras", "export"), ("tf_keras", "legacy"), ("tf_keras", "plain"))
    def test_command_names_two_host_calls_and_exits_with_1(self, library, kind):
        path = formats.write(
            chain(by_numpy, by_python, library=library), kind, self.create_tempdir()
        )
        status, text = run("check", path, "--target", "tpu")
        self.assertEqual(status, 1, text)
        self.assertRegex(text, "(?s)2 errors.*by_numpy.*by_python")
        self.assertLen(json.loads(run("check", path, "--json")[1])["problems"], 2)

    def test_augmentation_shows_only_in_training(self):
        model = kit.keras_model((8, 8, 3))(lambda x: layers.RandomRotation(0.1, name="turn")(x))()
        self.assertTrue(mt.check(model).ok)
        self.assertIn("ImageProjectiveTransform", errors(mt.check(model, training=True))["turn"])

    def test_emulated_types_and_wasted_tiles_are_warnings(self):
        widths = {"narrow": 16, "half": 64, "double": 128, "last": 3}
        body = [
            layers.Dense(n, name=k, dtype="float64" if k == "double" else None)
            for k, n in widths.items()
        ]
        model = keras.Sequential([keras.Input((8,)), *body])

        def warned(**options):
            report = mt.check(model, **options)
            self.assertTrue(report.ok)
            return {each.layer: each.cause for each in report.problems}

        self.assertCountEqual(warned(), ["narrow", "double"])
        self.assertIn("16 channels fill 12%", warned()["narrow"])
        self.assertCountEqual(warned(batch_size=128), ["double"])
        self.assertIn("batch of 2 fills 25%", warned(batch_size=2)[""])
        path = formats.write(model, "keras", self.create_tempdir())
        self.assertEqual([run("check", path, *more)[0] for more in ([], ["--strict"])], [0, 1])


class PrunableTest(Case):
    def test_frozen_channels_missing_gammas_and_the_lowest_cost(self):
        @kit.keras_model((4, 4, 3))
        def net(x):
            x = layers.LayerNormalization()(conv(conv(x, 8, "free"), 4, "normalized"))
            return head(layers.Conv2D(6, 1, name="bare")(x))

        report = mt.check(net(), "prunable", score="gamma")
        causes = {each.layer: f"{each.cause} {each.remedy}" for each in report.problems}
        self.assertTrue(report.ok)
        self.assertCountEqual(causes, ["normalized", "bare"])
        self.assertRegex(causes["bare"], "without a batch-norm gamma.*group_lasso")
        self.assertEqual(report.lowest_cost, 2 * (16 * (27 + 9 * 4 + 4 * 6) + 6 * 5))
        self.assertIn(f"{report.lowest_cost:,.0f} FLOPs", str(report))

    def test_no_gamma_at_all_fails_under_that_score_only(self):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.Dense(2)])
        self.assertIn("no batch-norm gamma", errors(mt.check(model, "prunable", score="gamma"))[""])
        self.assertTrue(mt.check(model, "prunable").ok)
        report = mt.check(self.through(model, "export"), "prunable", score="group_lasso")
        self.assertEqual((report.ok, "cannot be rebuilt" in str(report)), (True, True))

    def test_stored_sample(self):
        samples = ROOT / "tests/samples"
        text = run("check", samples / "larq/mixed", "--target", SEQUENTIAL, "--json")[1]
        self.assertEqual(json.loads(text), json.loads((samples / "check_v1.json").read_text()))


@kit.keras_model((12, 12, 3))
def plain_chain(x):
    x = layers.MaxPooling2D()(conv(layers.Rescaling(0.5, 1)(x), 4, "first"))
    x = layers.ReLU(6.0)(layers.BatchNormalization()(layers.SeparableConv2D(4, 3)(x)))
    x = layers.Reshape((1, 1, 4))(layers.GlobalAveragePooling2D()(layers.Dropout(0.1)(x)))
    return layers.Dense(2, "softmax")(layers.Flatten()(x))


class AcceleratorTest(Case):
    def target(self, text):
        return self.create_tempfile("chip.yaml", text).full_path

    @parameterized.parameters(OPS_ONLY)
    def test_blocks_are_the_same_from_layers_and_from_ops(self, library, kind):
        with kit.using(library):
            report = mt.check(self.through(plain_chain(), kind), SEQUENTIAL)
        self.assertTrue(report.ok, report)
        self.assertEqual(
            [(" ".join(block.steps), block.pattern) for block in report.blocks],
            [
                ("conv2d batch_norm relu max_pool", "image_conv"),
                ("separable_conv2d batch_norm relu6 global_avg_pool", "conv"),
                ("dense softmax", "dense"),
            ],
        )

    @parameterized.parameters(OPS_ONLY)
    def test_kinds_of_step(self, library, kind):
        @kit.keras_model((8, 8, 4))
        def net(x):
            x = layers.Conv2D(4, 3, dilation_rate=2, activation="gelu")(x)
            x = layers.Conv2DTranspose(4, 2)(layers.Conv2D(4, 1, groups=2, activation="swish")(x))
            x = layers.Reshape((-1, 4))(layers.UpSampling2D()(layers.DepthwiseConv2D(1)(x)))
            x = layers.LayerNormalization()(layers.Dense(4, "tanh")(layers.Conv1D(4, 1)(x)))
            return layers.LSTM(2)(layers.MultiHeadAttention(2, 2)(x, x))

        with kit.using(library):
            report = mt.check(self.through(net(), kind), self.target("blocks: {any: dense}"))
        self.assertEqual(
            [" ".join(block.steps) for block in report.blocks],
            [
                "dilated_conv2d gelu",
                "grouped_conv2d swish",
                "transposed_conv2d",
                "depthwise_conv2d resize reshape",
                "conv1d",
                "dense tanh layer_norm",
                "attention",
                "recurrent",
            ],
        )

    def test_branches(self):
        model = catalogue.build("residual")
        self.assertTrue(mt.check(model, BRANCHING).ok)
        causes = " ".join(each.cause for each in mt.check(model, SEQUENTIAL).problems)
        self.assertRegex(causes, "forks.*join.*`add relu6 global_avg_pool` matches no")

    @parameterized.parameters("ResNet50", "MobileNetV2")
    def test_real_nets_suit_the_branching_example(self, name):
        model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3))
        self.assertEmpty(mt.check(model, BRANCHING).problems)

    def test_first_block_has_its_own_patterns_on_1_or_3_channels(self):
        for channels, ok in ((1, False), (3, False), (4, True)):
            model = kit.keras_model((8, 8, channels))(lambda x: layers.SeparableConv2D(4, 3)(x))()
            self.assertEqual(mt.check(model, SEQUENTIAL).ok, ok)

    def test_mismatch_names_the_nearest_pattern(self):
        @kit.keras_model((8, 8, 4))
        def net(x):
            x = layers.MaxPooling2D()(layers.Conv2D(4, 1, name="odd")(x))
            return layers.Activation("tanh")(layers.BatchNormalization()(x))

        report = mt.check(net(), SEQUENTIAL)
        self.assertEqual(
            (report.blocks[0].pattern, report.blocks[0].matched), ("pool_first", False)
        )
        self.assertCountEqual(errors(report), ["odd"])

    def test_repeats_in_a_pattern(self):
        target = self.target("blocks:\n  many: [Dense, relu | tanh*, sigmoid]")
        for names, ok in (("sigmoid", True), ("relu tanh relu sigmoid", True), ("relu", False)):
            body = [layers.Dense(2), *map(layers.Activation, names.split())]
            self.assertEqual(mt.check(keras.Sequential([keras.Input((2,)), *body]), target).ok, ok)

    @parameterized.parameters(*kit.LIBRARIES)
    def test_limits_on_the_ends_and_the_layout(self, library):
        target = self.target("max_inputs: 1\nmax_outputs: 1\ninput_ranks: 4")
        report = mt.check(catalogue.build("two_inputs_two_outputs", library=library), target)
        self.assertRegex(
            " ".join(each.cause for each in report.problems), "2 inputs.*2 outputs.*rank 2"
        )
        model = catalogue.build("channels_first", library=library)
        self.assertLen(mt.check(model, self.target("data_format: channels_last")).problems, 3)
        self.assertTrue(mt.check(model, self.target("Data_Format: Channels_First")).ok)

    @parameterized.parameters(
        ("max_input: 1", "Did you mean 'max_inputs'"),
        ("blocks: {a: conv2d rellu}", "Did you mean 'relu'"),
        ("skip: drop_out", "Did you mean 'dropout'"),
        ("blocks: {a: }", "expected steps"),
        ("version: 2", "version"),
        ("max_inputs: 1,5", "max_inputs: 1,5 has a comma"),
        ("data_format: channel_last", "Did you mean 'channels_last'"),
    )
    def test_bad_target_file(self, text, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, f"(?s)chip.yaml is not a valid.*{message}"):
            mt.check(plain_chain(), self.target(text))

    @parameterized.parameters("utf-8-sig", "utf-16")
    def test_target_as_windows_saves_it(self, encoding):
        sample, file = ROOT / "tests/samples/target_v1.yaml", self.create_tempfile("mön chip.yaml")
        file.write_bytes(sample.read_text().upper().replace("\n", "\r\n").encode(encoding))
        model = plain_chain()
        self.assertEqual(*(mt.check(model, each).blocks for each in (file.full_path, sample)))

    def test_unknown_target(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "Did you mean 'prunable'"):
            mt.check(plain_chain(), "prunnable")

    def test_stored_sample(self):
        report = mt.check(plain_chain(), ROOT / "tests/samples/target_v1.yaml")
        self.assertEqual(
            [block.pattern for block in report.blocks], ["image_conv", "conv", "dense"]
        )


del Case

if __name__ == "__main__":
    tf.test.main()
