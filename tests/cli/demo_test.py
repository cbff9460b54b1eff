import gzip
import json
import os
import pathlib
from unittest import mock

from absl.testing import absltest

from morphtools.cli import shrink_command
from morphtools.cli.config import RunConfig, read_config
from tests.cli.running import python, run

ROOT = pathlib.Path(__file__).parents[2]

# Measures saved models with Keras, NumPy and scikit-learn alone.
MEASURE = """
import json, sys
import keras, numpy as np
from sklearn import datasets, model_selection

digits = datasets.load_digits()
_, x, _, y = model_selection.train_test_split(
    digits.images[..., None] / 16, digits.target, test_size=0.25, random_state=0,
    stratify=digits.target)
found = []
for path in sys.argv[1:]:
    model = keras.saving.load_model(path)
    kernels = [layer for layer in model.layers if hasattr(layer, "kernel")]
    macs = sum(np.prod(k.kernel.shape) * np.prod(k.output.shape[1:-1]) for k in kernels)
    found.append({
        "flops": 2 * int(macs),
        "accuracy": float(np.mean(np.argmax(model(x), 1) == y)),
        "widths": {layer.name: layer.output.shape[-1] for layer in kernels},
    })
assert "morphtools" not in sys.modules
print(json.dumps(found))
"""


class DemoTest(absltest.TestCase):
    def test_demo_meets_its_budget_and_keeps_its_accuracy(self):
        folder = pathlib.Path(self.create_tempdir().full_path)
        done = python("-m", "morphtools", "demo", "--out", "run", cwd=folder)
        self.assertEqual(done.returncode, 0, done.stderr)

        measured = python("-c", MEASURE, "run/seed.keras", "run/model.keras", cwd=folder)
        self.assertEqual(measured.returncode, 0, measured.stderr)
        self.assertNotIn("UserWarning", done.stderr + measured.stderr)
        seed, small = json.loads(measured.stdout)
        self.assertBetween(small["flops"] / seed["flops"], 0.24, 0.25)
        self.assertGreater(seed["accuracy"], 0.98)
        self.assertGreaterEqual(small["accuracy"], seed["accuracy"] - 0.01)

        metrics = json.loads((folder / "run/metrics.json").read_text())
        for side, model in (("before", seed), ("after", small)):
            self.assertEqual(metrics[side]["flops"], model["flops"])
            self.assertAlmostEqual(metrics[side]["metrics"]["accuracy"], model["accuracy"], 5)
        layers = json.loads((folder / "run/structure.json").read_text())["layers"]
        self.assertEqual({name: layer["width"] for name, layer in layers.items()}, small["widths"])
        self.assertRegex(done.stdout, f"FLOPs +{seed['flops']:,} +{small['flops']:,}")

    def test_example_config_is_the_demo(self):
        example = read_config(ROOT / "configs/digits.yaml")
        self.assertEqual(str(example.model), "morphtools.demo:trained_resnet")
        settings = shrink_command.DEMO_SETTINGS | {
            "model": str(example.model),
            "out": "runs/digits",
        }
        demo = RunConfig.model_validate(settings, context={"folder": ROOT / "configs"})
        self.assertEqual(example, demo)

    def test_fashion_mnist_config_on_a_folder_of_the_users(self):
        folder = self.create_tempdir()
        for name, size in (("images-idx3", 16 + 20 * 28 * 28), ("labels-idx1", 8 + 20)):
            content = gzip.compress(bytes(index % 7 for index in range(size)))
            folder.create_file(f"train-{name}-ubyte.gz", content, "wb")
        with mock.patch.dict(os.environ, FASHION_MNIST=folder.full_path):
            flags = "--dry_run", "--model", "fashion_mnist:resnet", "--out", folder.full_path
            config = ROOT / "configs/fashion_mnist.yaml"
            status, text = run(
                "shrink", config, *flags, "--loss", "sparse_categorical_crossentropy"
            )
        self.assertEqual((status, "3 steps would take" in text), (0, True), text)

    def test_help_and_config_errors_come_without_tensorflow(self):
        for arguments, status in (
            (["--help"], 0),
            (["--version"], 0),
            (["shrink", "no.yaml"], 2),
            ([], 2),
        ):
            done = python("-X", "importtime", "-m", "morphtools", *arguments)
            self.assertEqual(done.returncode, status)
            self.assertIn("morphtools.cli", done.stderr)
            self.assertNotIn("tensorflow", done.stderr)
            self.assertNotIn("Traceback", done.stderr)


if __name__ == "__main__":
    absltest.main()
