import json
import pathlib

import keras
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, formats, kit
from tests.cli.running import run
from tests.kit import conv, layers

SAMPLES = pathlib.Path(__file__).parents[1] / "samples"


@kit.keras_model((None, None, 3))
def open_sized(x):
    x = conv(conv(x, 4, strides=2), 6, dilation_rate=2, groups=2)
    x = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2DTranspose(5, 3, strides=2)(x))
    x = layers.Dense(7)(layers.SeparableConv2D(4, 3)(layers.UpSampling2D()(x)))
    x = layers.GRU(3, return_sequences=True)(layers.Reshape((-1, 7))(layers.MaxPooling2D(8)(x)))
    return layers.Dense(2)(layers.MultiHeadAttention(2, 2)(x, x))


class ProfileTest(parameterized.TestCase, tf.test.TestCase):
    def reload(self, model, kind):
        return mt.load(formats.write(model, kind, self.create_tempdir()))

    @parameterized.parameters(
        ("VGG19", 19_632_062_464), ("ResNet50", 3_857_973_248), ("MobileNetV2", 300_774_272)
    )
    def test_published_figures(self, name, macs):
        model = getattr(keras.applications, name)(weights=None)
        found = mt.profile(model)
        self.assertEqual((found.macs, found.flops), (macs, 2 * macs))
        self.assertEqual((found.params, found.uncounted), (model.count_params(), ()))

    @parameterized.parameters(formats.FORMATS)
    def test_open_sizes_in_every_format(self, library, kind):
        with kit.using(library):
            model = open_sized()
        loaded = self.reload(model, kind)
        with self.assertRaisesRegex(mt.MorphtoolsError, "--input_shape"):
            mt.profile(loaded)
        found = mt.profile(loaded, (9, 12, 3))
        self.assertEqual(found.flops, kit.count_flops(model, (9, 12, 3)))
        self.assertEqual((found.params, found.uncounted), (model.count_params(), ()))
        self.assertEqual(found.macs_by_bits, {32: found.macs})
        self.assertEqual(found.macs, sum(each.macs for each in found.layers))

    @parameterized.product(
        ({"library": "keras", "kind": "export"}, {"library": "tf_keras", "kind": "plain"}),
        name=["recurrent", "one_dimension", "three_dimensions", "shared_and_nested", "detector"],
    )
    def test_ops_alone_give_the_count_of_the_layers(self, library, kind, name):
        model = catalogue.build(name, library=library)
        found = mt.profile(self.reload(model, kind))
        self.assertEqual(
            (found.flops, found.params), (kit.count_flops(model), model.count_params())
        )

    @parameterized.parameters(formats.FORMATS)
    def test_each_layers_figures(self, library, kind):
        @kit.keras_model((4, 4, 3))
        def net(x):
            x = layers.Conv2D(8, 3, name="wide")(x)
            x = layers.Dropout(0.1)(layers.BatchNormalization(name="norm")(x))
            return layers.Dense(2, name="last")(x)

        with kit.using(library):
            found = mt.profile(self.reload(net(), kind), hardware="FLOP_LATENCY", batch_size=3)
        wide, norm, last = (
            next(each for each in found.layers if name in each.name)
            for name in ("wide", "norm", "last")
        )
        self.assertEqual((wide.output_shapes, last.output_shapes), (((2, 2, 8),), ((2, 2, 2),)))
        self.assertEqual([each.params for each in (wide, norm, last)], [224, 32, 18])
        self.assertEqual((wide.weight_bytes, wide.activation_bytes), (4 * 224, 4 * 32))
        self.assertEqual((wide.macs, norm.macs, last.macs), (4 * 216, 0, 4 * 16))
        self.assertEqual(found.activation_bytes, 4 * (32 + 32 + 8))
        self.assertAllClose([wide.latency, found.latency], [3 * 2 * wide.macs, 3 * found.flops])

    @parameterized.parameters(*kit.LIBRARIES)
    def test_recurrent_convolutions_and_embeddings(self, library):
        with kit.using(library) as module:
            frames = kit.keras_model((3, 5, 5, 2))(
                lambda x: layers.ConvLSTM2D(4, 3, padding="same")(x)
            )()
            body = [layers.Embedding(10, 4, mask_zero=True), layers.LSTM(2), layers.Dense(1)]
            words = module.Sequential([module.Input((6,), dtype="int32"), *body])
        self.assertEqual(mt.profile(frames).macs, 3 * 25 * 9 * (2 + 4) * 16)
        for each in (words, self.reload(words, "export")):
            found = mt.profile(each)
            self.assertEqual((found.macs, found.params), (6 * 6 * 8 + 2, words.count_params()))

    def test_bits_follow_the_dtype(self):
        body = [layers.Dense(4, dtype=kind) for kind in ("mixed_bfloat16", "float16", "float64")]
        found = mt.profile(keras.Sequential([keras.Input((3,)), *body]))
        self.assertEqual(found.macs_by_bits, {16: 12 + 16, 64: 16})
        self.assertEqual(found.weight_bits, 32 * 16 + 16 * 20 + 64 * 20)

    def test_what_cannot_be_counted_is_listed_and_not_zero(self):
        def hidden(x):
            return tf.reshape(tf.numpy_function(abs, [x], x.dtype), (-1, 3))

        def branching(x):
            return tf.cond(tf.reduce_sum(x) > 0, lambda: x @ tf.eye(3), lambda: x)

        body = [tf_keras.layers.Lambda(f, name=f.__name__) for f in (hidden, branching)]
        found = mt.profile(
            tf_keras.Sequential([tf_keras.Input((3,)), *body, tf_keras.layers.Dense(2)])
        )
        self.assertEqual((found.uncounted, found.macs), (("hidden", "branching"), 6))
        self.assertEqual([each.macs for each in found.layers], [None, None, 6])
        self.assertIn("in no total: hidden, branching", str(found))

    def test_size_at_which_a_saved_model_cannot_run(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "does not run at this input shape"):
            body = [keras.Input((None, 3)), layers.Conv1D(2, 5)]
            mt.profile(self.reload(keras.Sequential(body), "export"), (2, 3))


class CommandTest(tf.test.TestCase):
    def test_table_json_and_comparison(self):
        model = catalogue.build("chain")
        small = mt.prune(model, 0.5).model
        first, second = (formats.write(m, "keras", self.create_tempdir()) for m in (model, small))
        macs = [kit.count_flops(each) // 2 for each in (model, small)]

        self.assertRegex(run("profile", first)[1], rf"Total .* {macs[0]:,}")
        self.assertRegex(
            run("profile", first, "--compare", second)[1],
            rf"macs +{macs[0]:,} +{macs[1]:,} +4\d\.\d%",
        )
        status, text = run("profile", first, "--compare", second, "--json")
        content = json.loads(text)
        self.assertEqual((status, content["macs"], content["other"]["macs"]), (0, *macs))

    def test_stored_sample(self):
        text = run("profile", SAMPLES / "larq/mixed", "--json")[1]
        self.assertEqual(json.loads(text), json.loads((SAMPLES / "profile_v1.json").read_text()))

    def test_open_size_asks_for_the_flag(self):
        path = formats.write(open_sized(), "keras", self.create_tempdir())
        status, text = run("profile", path)
        self.assertEqual((status, "--input_shape" in text), (2, True))
        self.assertEqual(run("profile", path, "--input_shape", "9x12x3")[0], 0)


if __name__ == "__main__":
    tf.test.main()
