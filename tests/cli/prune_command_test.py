import pathlib

import keras
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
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

    def test_explain(self):
        status, text = run("explain", self.path, "a", "c")
        self.assertEqual(status, 0)
        self.assertIn("keep the same channels, because of AddV2", text)


if __name__ == "__main__":
    tf.test.main()
