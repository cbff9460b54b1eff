"""`shrink` on KerasHub's tasks, which take raw input."""

import pathlib

import keras_hub
import numpy as np
import tensorflow as tf
from PIL import Image

import morphtools as mt
from morphtools.data import feed
from morphtools.readers import user_files

MODELS = keras_hub.models


class ShrinkTest(tf.test.TestCase):
    def test_texts_with_labels(self):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
        tokenizer = MODELS.DistilBertTokenizer(vocabulary=words)
        model = MODELS.DistilBertTextClassifier(
            MODELS.DistilBertBackbone(len(words), 1, 2, 16, 64, max_sequence_length=8),
            2,
            MODELS.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=6),
        )
        data = ["good film", "bad film"] * 16, np.array([1, 0] * 16)
        result = mt.shrink(model, data, 0.6, 20, data, batch_size=16, verbose=False)
        self.assertIs(type(result.model), type(model))
        self.assertLess(result.model.count_params(), model.count_params())
        expected = result.model.evaluate(*data, verbose=0, return_dict=True)
        self.assertAllClose(result.metrics_after, expected, atol=1e-5)
        self.assertAllEqual(result.model.predict(data[0], verbose=0).argmax(1), data[1])

        (path := pathlib.Path(self.create_tempdir(), "pairs.tsv")).write_text(
            "good film\tbad bad\t1\nbad film\tfilm good\t0\ngood good\tbad film\t1"
        )
        pairs = ["good film", "bad film", "good good"], ["bad bad", "film good", "bad film"]
        read, _ = user_files.read(path, model, 1)
        found = next(iter(feed.read(model, read, read, 3, None).validation))
        self.assertAllEqual(
            found[0]["token_ids"], model.preprocessor(pairs, [1, 0, 1])[0]["token_ids"]
        )

    def test_pixels_with_no_labels(self):
        converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
        model = MODELS.ResNetImageClassifier(
            MODELS.ResNetBackbone([64], [3], [64, 16], [1, 1], [1, 2], "basic_block"),
            num_classes=3,
            preprocessor=MODELS.ResNetImageClassifierPreprocessor(image_converter=converter),
        )
        pixels = np.random.default_rng(0).integers(256, size=(64, 20, 20, 3), dtype="uint8")
        result = mt.shrink(model, pixels, 0.8, 1, learning_rate=1e-4, verbose=False)
        self.assertLessEqual(result.cost_after, 0.8 * result.cost_before)
        given, found = (each.predict(pixels, verbose=0) for each in (model, result.model))
        self.assertLess(np.mean((found - given) ** 2), 0.05 * np.mean(given**2))

        # The converter crops a wide photo, and does not squash it.
        wide, folder = np.hstack(pixels[:3]), pathlib.Path(self.create_tempdir())
        Image.fromarray(wide).save(folder / "wide.png")
        (read,), _ = user_files.read(folder, model, 1, labelled=False)
        self.assertAllClose(converter(read[:]), converter(np.float32([wide])))


if __name__ == "__main__":
    tf.test.main()
