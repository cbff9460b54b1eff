"""Cuts that a config of KerasHub's describes."""

import json
import pathlib
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras_hub import models
from safetensors.numpy import load_file

import morphtools as mt
from tests.cli.running import python
from tests.hub import families
from tests.hub.handing_on_test import TEXT, llama

LOAD = """
import sys
import keras_hub, numpy as np

model = keras_hub.models.CausalLM.from_preset(".", preprocessor=None)
np.save("out.npy", model(dict(np.load("in.npz"))))
assert "morphtools" not in sys.modules
"""


def bert():
    return models.BertBackbone(
        100, 2, 4, hidden_dim=32, intermediate_dim=64, max_sequence_length=16
    )


class UniformTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def test_a_plain_preset_that_goes_to_transformers(self):
        result = mt.prune(model := llama(), 0.7, data=TEXT, uniform=True)
        small = result.model
        self.assertBetween(result.cost_after / result.cost_before, 0.68, 0.7)
        flops = mt.profile(small, dict.fromkeys(TEXT, (12,))).flops
        self.assertEqual((flops, model.backbone.intermediate_dim), (result.cost_after, 64))
        small.save_to_preset(str(self.folder))
        np.savez(self.folder / "in.npz", **TEXT)
        done = python("-c", LOAD, cwd=self.folder)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertAllClose(np.load(self.folder / "out.npy"), small(TEXT), atol=1e-5)

        small.backbone.export_to_transformers(str(other := self.folder / "transformers"))
        width = json.loads((other / "config.json").read_text())["intermediate_size"]
        weights = load_file(other / "model.safetensors")
        self.assertLess(width, 64)
        self.assertEqual([len(w) for name, w in weights.items() if "up_proj" in name], [width] * 2)

    @parameterized.named_parameters(
        ("gemma", families.gemma, families.TEXT, "intermediate_dim"),
        ("bert", lambda: models.BertTextClassifier(bert(), 2), families.PAIRS, "intermediate_dim"),
        ("mobilenet", families.mobilenet, families.IMAGES, "input_num_filters"),
    )
    def test_the_numbers_to_change_are_found_in_any_family(self, build, x, key):
        shape = keras.tree.map_structure(lambda each: each.shape[1:], x)
        model = build()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The cut moved")
            result = mt.prune(model, 0.75, uniform=True, input_shape=shape)
        self.assertLessEqual(result.cost_after, 0.75 * result.cost_before)
        old, new = (getattr(each, "backbone", each) for each in (model, result.model))
        self.assertNotEqual(new.get_config()[key], old.get_config()[key])
        self.assertEqual(result.model.compiled, model.compiled)
        result.model.save(path := self.folder / "m.keras")
        self.assertAllClose(keras.saving.load_model(path)(x), result.model(x), atol=1e-5)

    def test_a_budget_of_bytes_in_int8(self):
        pruner = mt.Pruner(llama(), "bytes", data=TEXT, uniform=True, quantize="int8")
        with self.assertRaisesRegex(mt.BudgetError, "smallest .tflite file") as caught:
            pruner.prune("1kB")
        most = 1.1 * caught.exception.lowest
        exported = pruner.prune(most).export(self.folder / "m.tflite")
        self.assertBetween(exported.bytes, 0.9 * most, most)
        self.assertCountEqual(exported.inputs, TEXT)

    def test_what_no_config_describes(self):
        with self.assertRaisesRegex(mt.BudgetError, "only .*intermediate_dim.* can change"):
            mt.prune(llama(), 0.3, data=TEXT, uniform=True)
        with self.assertRaisesRegex(mt.MorphtoolsError, "cut unevenly before"):
            mt.prune(mt.prune(llama(), 0.7, data=TEXT).model, 0.9, data=TEXT, uniform=True)


if __name__ == "__main__":
    tf.test.main()
