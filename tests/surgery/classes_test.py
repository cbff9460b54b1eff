import json
import pathlib
import subprocess
import sys
import warnings
import zipfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import morphtools as mt
from tests.surgery import own_classes
from tests.surgery.own_classes import X

ROOT = pathlib.Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "samples" / "cut_classes_v1.keras"
RELOAD = """
import sys, numpy as np, morphtools as mt
from tests.surgery.own_classes import X
np.save(sys.argv[2], mt.load(sys.argv[1])(X))
"""


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def chain(shape, *body, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *body])


def normed(x, width, name=None):
    return layers.ReLU()(layers.BatchNormalization()(layers.Dense(width, name=name)(x)))


class OwnModelTest(tf.test.TestCase):
    def test_a_subclass_keeps_its_loss(self):
        class Fined(keras.Model):
            def __init__(self, **options):
                x = keras.Input((8,))
                super().__init__(x, layers.Dense(1)(normed(x, 32)), **options)

            def compute_loss(self, *args, **options):
                return super().compute_loss(*args, **options) + 100

        model = Fined()
        model.compile("adam", "mse")
        for copy in (mt.prune(model, 0.5).model, mt.add_gates(model)):
            self.assertIs(type(copy), Fined)
            self.assertGreater(copy.evaluate(noise(8, 8), noise(8, 1), verbose=0), 100)

    def test_tied_weights_stay_tied(self):
        class Decoder(layers.Layer):
            def __init__(self, encoder, **options):
                super().__init__(**options)
                self.encoder = encoder

            def call(self, x):
                return ops.matmul(x, ops.transpose(self.encoder.kernel))

        given, encoder = keras.Input((12,)), layers.Dense(16, name="encoder")
        x = normed(normed(layers.BatchNormalization()(encoder(given)), 16), 16)
        model = keras.Model(given, Decoder(encoder, name="decoder")(x))
        small = mt.prune(model, 0.85).model
        self.assertIs(small.get_layer("decoder").encoder.kernel, small.get_layer("encoder").kernel)
        self.assertLess(small.count_params(), model.count_params())

    def test_a_parameter_budget_counts_embedding_tables(self):
        body = layers.Embedding(2500, 32), layers.Flatten(), layers.Dense(128), layers.Dense(2)
        model = chain((2,), *body, dtype="int32")
        result = mt.prune(model, 0.5, cost="params")
        self.assertLessEqual(result.model.count_params(), 0.5 * model.count_params())

    def test_text_of_a_fixed_length_is_counted(self):
        words = layers.TextVectorization(100, output_sequence_length=8, vocabulary=["good", "bad"])
        body = layers.Embedding(100, 16), layers.Conv1D(32, 3), layers.GlobalMaxPool1D()
        model = chain((1,), words, *body, layers.Dense(2), dtype="string")
        self.assertEqual(mt.profile(model).macs, 6 * 3 * 16 * 32 + 64)

    def test_the_score_is_chosen_from_the_model(self):
        x = keras.Input((8,))
        plain = layers.Dense(8, "relu")
        hidden = {"group_lasso": plain(x), "gamma": normed(x, 8)}
        hidden["gamma+group_lasso"] = normed(plain(x), 8)
        for score, y in hidden.items():
            self.assertEqual(mt.prune(keras.Model(x, layers.Dense(2)(y)), 0.5).score, score)

    def test_quantized_and_lora_layers_are_told_the_way_out(self):
        changes = {"quantiz": lambda e: e.quantize("int8"), "LoRA": lambda e: e.enable_lora(2)}
        for word, change in changes.items():
            model = chain((16,), layers.Dense(32, name="hidden"), layers.Dense(4))
            change(model.layers[0])
            with self.assertRaisesRegex(mt.MorphtoolsError, f"hidden.*{word}"):
                mt.prune(model, 0.5)


class ShiftTest(tf.test.TestCase):
    def test_it_is_not_measured_on_what_was_fitted(self):
        keras.utils.set_random_seed(0)
        image, norm = keras.Input((8, 8, 3)), layers.BatchNormalization()
        x = layers.Activation("swish")(norm(layers.Conv2D(16, 3, use_bias=False)(image)))
        gate = layers.Conv2D(4, 1, activation="swish")(ops.mean(x, (1, 2), True))
        x = layers.Conv2D(8, 1)(x * layers.Conv2D(16, 1, activation="sigmoid")(gate))
        model = keras.Model(image, layers.Dense(4)(layers.GlobalAveragePooling2D()(x)))
        norm.gamma.assign([0.0] * 8 + [1.0] * 8)
        norm.beta.assign(np.ones(16))
        images, result = noise(256, 1, 1, 3) + 0.5 * noise(256, 8, 8, 3), mt.prune(model)
        old, new = model(images).numpy(), result.model(images).numpy()
        self.assertGreater(result.output_shift, 0.01 * np.abs(new - old).max() / np.abs(old).max())

    def test_a_shared_tower_takes_over_what_dead_channels_passed_on(self):
        norm = layers.BatchNormalization()
        tower = chain((6,), layers.Dense(16), norm, layers.ReLU(), layers.Dense(8))
        pair = [keras.Input((6,)) for _ in "ab"]
        model = keras.Model(pair, layers.Dense(1)(tower(pair[0]) * tower(pair[1])))
        norm.gamma.assign([0.0] * 4 + [1.0] * 12)
        norm.beta.assign([1.0] * 4 + [0.0] * 12)
        x, result = list(noise(2, 16, 6)), mt.prune(model)
        self.assertLess(result.cost_after, result.cost_before)
        self.assertAllClose(result.model(x), model(x), atol=1e-5)

    def test_a_cut_that_wrecks_the_outputs_warns_at_the_call(self):
        keras.utils.set_random_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mt.prune(chain((8,), layers.Dense(64, "relu"), layers.Dense(16)), 0.2)
        self.assertIn(__file__, [each.filename for each in caught if "data=" in str(each.message)])


class SavingTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.path = self.folder / "small.keras"

    def test_whole_heads_go_and_another_process_loads_the_result(self):
        model = own_classes.encoder()
        small = mt.prune(model, 0.5, data=X, verbose=False).model
        self.assertEqual(model.describe(), "4 heads and 16 units")
        self.assertLess(small.attention.heads, 4)
        self.assertEqual(small.attention.parts["v"].units, 2 * small.attention.heads)
        small.save(self.path)
        command = [sys.executable, "-c", RELOAD, self.path, self.folder / "y.npy"]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        self.assertAllClose(np.load(self.folder / "y.npy"), small(X))

    def test_a_second_cut_of_a_loaded_model_loads_and_exports(self):
        mt.prune(own_classes.encoder(), 0.7).model.save(self.path)
        smaller = mt.prune(mt.load(self.path), 0.6).model
        smaller.save(self.path)
        self.assertAllClose(mt.load(self.path)(X), smaller(X))
        smaller.export(str(self.folder / "export"), verbose=False)
        exported = tf.saved_model.load(str(self.folder / "export"))
        self.assertAllClose(exported.serve(X), smaller(X))

    def test_the_stock_loader_fails_and_names_the_way_out(self):
        with self.assertRaisesRegex((TypeError, ValueError), "open_with_morphtools_load"):
            keras.saving.load_model(SAMPLE)

    def test_a_stored_file_loads(self):
        stored = json.loads(SAMPLE.with_suffix(".json").read_text())
        model = mt.load(SAMPLE)
        self.assertEqual(model.describe(), stored["widths"])
        self.assertAllClose(model(X)[0, 0], stored["outputs"], atol=1e-5)

    def test_a_newer_record_is_refused(self):
        with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(self.path, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(rb"\"version\":1", rb"\"version\":2"))
        with self.assertRaisesRegex(mt.MorphtoolsError, "newer morphtools"):
            mt.load(self.path)


if __name__ == "__main__":
    tf.test.main()
