import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers
from PIL import Image

import morphtools as mt
from morphtools._util import size_limits
from tests import catalogue, kit
from tests.cli.running import run


class PruneCommandTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.model, self.path = catalogue.build("residual"), self.folder / "model.keras"
        self.model.save(self.path)
        self.out = self.folder / "new folder" / "small.keras"

    def test_budgets_then_their_structure_file(self):
        structure, again = self.folder / "structure.json", self.folder / "again.h5"
        budgets = "--budget", "50%", "--budget", "params=0.4"
        status, text = run(
            "prune", self.path, *budgets, "--out", self.out, "--save_structure", structure
        )
        self.assertEqual(status, 0, text)
        small = keras.saving.load_model(self.out)
        self.assertLessEqual(kit.count_flops(small), 0.5 * kit.count_flops(self.model))
        self.assertLessEqual(small.count_params(), 0.4 * self.model.count_params())
        self.assertIn(f"{kit.count_flops(small):,}", text)
        self.assertIn("moved the outputs by", text)

        self.assertEqual(run("prune", self.path, "--structure", structure, "--out", again)[0], 0)
        self.assertAllClose(mt.load(again).get_weights(), small.get_weights())

    def test_flags_reach_the_selection(self):
        flags = "--budget 0.6 --round_to 3 --min_width 6 --keep b --score Group_Lasso"
        self.assertEqual(run("prune", self.path, *flags.split(), "--out", self.out)[0], 0)
        self.assertEqual([mt.load(self.out).get_layer(name).filters for name in "ab"], [6, 9])

    @parameterized.parameters(
        ("--budget 0,5", "has a comma"),
        ("--budget 0.001", "cannot be reached"),
        ("--budget 0.5 --budget 0.4", "given twice"),
        ("--budget flop=0.5", "Did you mean 'flops'"),
        ("--structure absent.json", "Cannot read"),
        ("--input_shape 8,8,4", "takes examples of shape"),
        ("--input_shape big", "such as 224,224,3"),
        ("--budget 0.5 --data absent.npz", "does not exist"),
        ("--max_drop 0.1", "--max_drop needs data or --validation_data"),
        ("--out small.txt", "must end in"),
    )
    def test_bad_input(self, flags, message):
        status, text = run("prune", self.path, "--out", self.out, *flags.split())
        self.assertEqual((status, self.out.exists()), (2, False))
        self.assertIn(message, text)

    def test_nothing_is_overwritten_unasked(self):
        self.assertIn(
            "would be lost", run("prune", self.path, "--out", self.path, "--overwrite")[1]
        )
        self.assertEqual(run("prune", self.path, "--out", self.out)[0], 0)
        self.assertIn("pass --overwrite", run("prune", self.path, "--out", self.out)[1])
        self.assertEqual(run("prune", self.path, "--out", self.out, "--overwrite")[0], 0)

    def pruned(self, *flags, model=None):
        status, text = run("prune", model or self.path, "--out", self.out, "--overwrite", *flags)
        self.assertEqual(status, 0, text)
        return mt.load(self.out).get_weights(), text

    def test_arrays_and_images_without_labels(self):
        pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
        expected = mt.prune(self.model, 0.5, data=pixels * np.float32(0.01), verbose=False)
        np.savez(self.folder / "x.npz", pixels)
        (photos := self.folder / "photos").mkdir()
        for index, image in enumerate(pixels):
            Image.fromarray(image).save(photos / f"{index:02}.PNG")
        for source in (self.folder / "x.npz", photos):
            weights, text = self.pruned("--budget", "0.5", "--data", source, "--rescale", "0.01")
            self.assertAllClose(weights, expected.model.get_weights(), atol=1e-4)
            self.assertIn("on 3 examples that were not fitted", text)

    def test_text_and_max_drop(self):
        words = layers.TextVectorization(output_sequence_length=2, vocabulary=list("abcé"))
        body = [words, layers.Embedding(6, 4), layers.Flatten(), layers.Dense(16, "relu")]
        model = keras.Sequential(
            [keras.Input((), dtype="string"), *body, layers.Dense(2, "softmax")]
        )
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.save(path := self.folder / "text.keras")
        lines = [f"{a} {b}" for a in "abcé" for b in "abcé"]
        expected = mt.prune(model, 0.5, data=lines, verbose=False).model.get_weights()
        labelled = "sentence\tlabel\n" + "".join(f"{line}\t1\n" for line in lines)
        for text in ("\ufeff" + "\r\n\r\n".join(lines), labelled):
            (file := self.folder / "lines.TXT").write_bytes(text.encode())
            weights, _ = self.pruned("--budget", "0.5", "--data", file, model=path)
            self.assertAllClose(weights, expected)
        (other := self.folder / "other.tsv").write_text("a b c\t1\nb\t0\n")
        flags = "--data", file, "--validation_data", other, "--max_drop", "100%"
        self.assertRegex(self.pruned(*flags, model=path)[1], "(?s)chosen.*Validation accuracy")
        file.write_bytes(labelled.encode("utf-16"))
        status, text = run("prune", path, "--out", self.folder / "other.keras", *flags)
        self.assertEqual(status, 2)
        self.assertIn("is not UTF-8", text)

    def test_validation_arrays(self):
        self.model.compile("sgd", "mse")
        self.model.save(self.path)
        x, y = kit.inputs_for(self.model, 40), np.zeros((40, 5))
        np.savez(file := self.folder / "held out.npz", x_test=x, y_test=y)
        _, text = self.pruned("--budget", "0.5", "--validation_data", file)
        self.assertIn(f"{self.model.evaluate(x, y, verbose=0):.4g}", text)

    def test_validation_data_needs_no_labels(self):
        pixels = np.random.default_rng(0).integers(256, size=(12, *self.model.input_shape[1:]))
        np.save(file := self.folder / "x.npy", pixels)
        for index, each in enumerate(np.uint8(pixels[:9])):
            (folder := self.folder / "images" / ("val" if index else "train")).mkdir(0o777, 1, 1)
            Image.fromarray(each).save(folder / f"{index}.png")
        for source, count in ((file, 12), (self.folder / "images", 8)):
            _, text = self.pruned("--budget", "0.5", "--validation_data", source)
            self.assertIn(f"Fidelity is to the given model, on {count} examples", text)

    def test_fitted_examples_are_not_called_validation(self):
        self.model.compile("sgd", "mse")
        self.model.save(self.path)
        x, y = np.asarray(kit.inputs_for(self.model, 40)), np.zeros((40, 5))
        np.savez(fitted := self.folder / "a.npz", x=x[:30])
        np.savez(other := self.folder / "b.npz", x=x[20:], y=y[20:])
        flags = "--data", fitted, "--validation_data", other, "--log_dir", self.folder
        _, text = self.pruned("--budget", "0.5", *flags)
        for shown in (text, (self.folder / "report.html").read_text()):
            self.assertIn("Training loss", shown)
            self.assertNotIn("Validation", shown)

    def test_a_structure_file_that_is_nested_too_deep(self):
        for depth in (size_limits.JSON_DEPTH + 1, 100_000):
            (file := self.folder / "deep.json").write_text("[" * depth + "]" * depth)
            status, text = run("prune", self.path, "--structure", file, "--out", self.out)
            self.assertEqual(status, 2)
            self.assertIn(f"nested more than {size_limits.JSON_DEPTH} deep", text)

    def test_explain(self):
        status, text = run("explain", self.path, "a", "c")
        self.assertEqual(status, 0)
        self.assertIn("keep the same channels, because of AddV2", text)


if __name__ == "__main__":
    tf.test.main()
