import pathlib

from absl.testing import absltest, parameterized

import morphtools as mt
from tests import catalogue

SAMPLE = pathlib.Path(__file__).parents[1] / "samples" / "structure_v1.json"


class StructureFileTest(parameterized.TestCase):
    def test_stored_sample_of_version_1(self):
        structure = mt.Structure.load(SAMPLE)
        self.assertEqual(structure, {"conv": 4, "logits": 2})
        self.assertEqual(structure.original, {"conv": 8, "logits": 2})
        path = self.create_tempfile().full_path
        structure.save(path)
        self.assertEqual(pathlib.Path(path).read_text(), SAMPLE.read_text())

    @parameterized.parameters("utf-8-sig", "utf-16")
    def test_as_windows_saves_it(self, encoding):
        file = self.create_tempfile()
        text = SAMPLE.read_text().replace("width", "Width").replace("morphtools", "MorphTools")
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        self.assertEqual(mt.Structure.load(file.full_path).kept, mt.Structure.load(SAMPLE).kept)

    @parameterized.parameters(
        ('"width": 4', '"width": 3', "layers.conv: .*different indices"),
        ('"original_width": 8', '"original_width": 2', "below original_width"),
        ('"version": 1', '"version": 3', "At version"),
        ('"logits"', '"conv"', "'conv' is repeated"),
        ("}", "", "not valid JSON"),
        ('"kept"', '"kpet"', "layers.conv: unknown key 'kpet'. Did you mean 'kept'"),
        ('"width": 4', '"width": 4, "Width": 4', "'width' is repeated"),
        ('"width": 4', '"width": 4,5', 'write "width": 4.5'),
    )
    def test_damage(self, old, new, message):
        file = self.create_tempfile("s.json", SAMPLE.read_text().replace(old, new))
        with self.assertRaisesRegex(mt.MorphtoolsError, f"s.json.*{message}"):
            mt.Structure.load(file.full_path)

    @parameterized.parameters(
        ({"logit": [0]}, {"logit": 5}, "Did you mean 'logits'"),
        ({"b": [0]}, {"b": 4}, "the model has 9"),
        ({"logits": [0]}, {"logits": 5}, "part of the model's output"),
        ({"a": [0], "c": [1]}, {"a": 12, "c": 12}, "tied to"),
    )
    def test_structure_of_another_model(self, kept, original, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.Regularizer(catalogue.build("residual")).expand(mt.Structure(kept, original), 1.0)


if __name__ == "__main__":
    absltest.main()
