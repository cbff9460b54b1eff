import pathlib
import re
import runpy

import keras
import numpy as np
from absl.testing import absltest

import morphtools as mt
from morphtools.cli.config import RunConfig
from tests import catalogue, kit

ROOT = pathlib.Path(__file__).parents[1]


class PackageTest(absltest.TestCase):
    def test_public_names(self):
        names = (
            "BudgetError MorphtoolsError Regularizer Result Structure load prune shrink tpu_util"
        )
        names += " Gate RebuildError add_gates check cloud explain extend gate profile restore"
        self.assertCountEqual(mt.__all__, names.split())
        for name in mt.__all__:
            self.assertEndsWith(getattr(mt, name).__name__, name)

    def test_readme_example(self):
        code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
        folder = self.create_tempdir().full_path
        model = catalogue.build("chain")
        model.save(f"{folder}/model.keras")
        x, y = kit.inputs_for(model, 16), np.arange(16) % 5
        exec(
            re.sub(r'"(\w+\.keras)"', rf'"{folder}/\1"', code),
            {"x_train": x, "y_train": y, "x_val": x, "y_val": y},
        )
        small = keras.saving.load_model(f"{folder}/small.keras")
        self.assertLessEqual(kit.count_flops(small), kit.count_flops(model) / 4)

    def test_examples_in_the_manual(self):
        examples = [
            code
            for page in sorted((ROOT / "docs").glob("*.md"))
            for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
        ]
        self.assertNotEmpty(examples)
        for code in examples:
            # From a file, because AutoGraph reads a function's source.
            with self.subTest(code[:200]):
                runpy.run_path(self.create_tempfile(content=code).full_path)

    def test_every_config_key_is_documented(self):
        documented = re.findall(r"(?:^\||,) `(\w+)`", (ROOT / "docs/command.md").read_text(), re.M)
        self.assertContainsSubset(RunConfig.model_fields, documented)


if __name__ == "__main__":
    absltest.main()
