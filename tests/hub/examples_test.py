import pathlib

from absl.testing import absltest
from ai_edge_litert.interpreter import Interpreter

from tests import examples

WORDS = {1: "wonderful moving brilliant delightful superb", 0: "dull awful boring dreadful clumsy"}


class ExamplesTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def test_text_classifier(self):
        for split, things in (("train", "film plot cast script ending"), ("dev", "story movie")):
            lines = [
                f"the {thing} is {word}\t{label}\n"
                for label, words in WORDS.items()
                for word in words.split()
                for thing in things.split()
            ]
            (self.folder / f"{split}.tsv").write_text("".join(lines))
        shown = examples.run("text_classifier", self.folder, self.folder, "--tokens", 8)
        self.assertBetween(shown["FLOPs left"][0], 49, 50)
        self.assertGreaterEqual(min(shown["Accuracy"]), 90)

    def test_image_latency(self):
        flags = "--examples 32 --epochs 1 --size 32 --budget 0.7"
        shown = examples.run("image_latency", self.folder, *flags.split())
        self.assertLen(shown["Time on LiteRT"], 2)
        interpreter = Interpreter(str(path := self.folder / "small.tflite"))
        self.assertEqual(interpreter.get_output_details()[0]["shape"].tolist(), [1, 10])
        self.assertLess(path.stat().st_size, 4 * 11_000_000)  # The weights of a whole ResNet-18.


if __name__ == "__main__":
    absltest.main()
