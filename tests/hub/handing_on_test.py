"""KerasHub's own ways to hand a model on."""

import copy
import functools
import json
import os
import pathlib

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras_hub import models, tokenizers

import morphtools as mt

IDS = np.random.default_rng(0).integers(1, 100, (96, 12)).astype("int32")
TEXT = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}


def llama():
    backbone = models.Llama3Backbone(
        100, 2, num_query_heads=8, num_key_value_heads=4, hidden_dim=32, intermediate_dim=64
    )
    return models.Llama3CausalLM(backbone, preprocessor=None)


@functools.cache
def pruner():
    return mt.Pruner(llama(), data=TEXT, verbose=False)


class HandingOnTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = self.create_tempdir().full_path

    def test_a_quantized_result_loads_from_a_file_and_a_preset(self):
        (small := pruner().prune(0.6).model).quantize("int8")
        small.save(path := f"{self.folder}/q.keras")
        small.save_to_preset(preset := f"{self.folder}/preset")
        for place in (path, preset):
            self.assertAllClose(mt.load(place)(TEXT), small(TEXT), atol=1e-5)

    def test_a_preset_in_shards_loads_as_its_task_with_lora_merged(self):
        small = pruner().prune(0.6).model
        small.backbone.enable_lora(2)
        for weight in small.trainable_weights:
            weight.assign_add(np.full(weight.shape, 0.05, "float32"))
        small.save_to_preset(self.folder, max_shard_size=2e-5)
        shards = sorted(pathlib.Path(self.folder).glob("model_*.weights.h5"))
        self.assertGreater(len(shards), 1)
        loaded = mt.load(self.folder)
        self.assertIs(type(loaded), type(small))
        self.assertAllClose(loaded(TEXT), small(TEXT), atol=1e-5)
        self.assertAllClose(copy.deepcopy(loaded.backbone)(TEXT), small.backbone(TEXT), atol=1e-5)

        index = pathlib.Path(self.folder, "model.weights.json")
        outside = shards[0].rename(pathlib.Path(self.create_tempdir(), "other.h5"))
        with self.assertRaisesRegex(mt.MorphtoolsError, f"lacks its weights {shards[0].name}"):
            mt.load(self.folder)
        index.write_text(index.read_text().replace(f'"{shards[0].name}"', json.dumps(str(outside))))
        with self.assertRaisesRegex(mt.MorphtoolsError, "outside its own folder"):
            mt.load(self.folder)

    def test_a_preset_has_its_head_and_its_tokenizer(self):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
        tokenizer = tokenizers.BertTokenizer(vocabulary=words)
        preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
        backbone = models.BertBackbone(12, 1, 4, 16, 32, max_sequence_length=8)
        model = models.BertTextClassifier(backbone, 3, preprocessor=preprocessor)
        texts = [" ".join(each) for each in np.random.default_rng(0).choice(words[5:], (48, 5))]
        small = mt.prune(model, 0.6, data=texts, verbose=False).model
        small.save_to_preset(self.folder)
        found, expected = (m.predict(texts, verbose=0) for m in (mt.load(self.folder), small))
        self.assertAllClose(found, expected, atol=1e-5)

    def test_outputs_of_the_backbone_keep_their_width(self):
        backbone = models.BertBackbone(100, 2, 4, 32, 64, max_sequence_length=16)
        data = TEXT | {"segment_ids": 0 * IDS}
        small = mt.prune(models.BertTextEmbedder(backbone, preprocessor=None), 0.6, data=data).model
        self.assertEqual(small.backbone(data)["pooled_output"].shape[-1], 32)

    def test_an_uneven_model_is_not_exported_under_the_old_config(self):
        small = pruner().prune(0.6).model
        for model in (small, small.backbone):
            with self.assertRaisesRegex(mt.MorphtoolsError, "uniform"):
                model.export_to_transformers(self.folder)
        self.assertEmpty(os.listdir(self.folder))


if __name__ == "__main__":
    tf.test.main()
