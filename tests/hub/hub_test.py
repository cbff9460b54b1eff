import keras
import keras_hub
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from benchmarks import pretrained_data
from morphtools.frontend import dispatch
from tests.factoring.low_rank import plant
from tests.hub import checks, families


class HubTest(parameterized.TestCase, tf.test.TestCase):
    # `make sweep` has every family.
    @parameterized.parameters("BERT", "Llama", "Mixtral", "ViT", "DeepLabV3")
    def test_shrinks_keeps_its_class_reloads_and_trains(self, name):
        small = checks.cut_and_check(name).model
        self.assertLess(small.count_params(), 0.9 * families.build(name)[0].count_params())

    @parameterized.parameters("GPT-2", "MobileNet", "EfficientNet")
    def test_zeroed_channels_leave_with_the_outputs_unchanged(self, name):
        checks.check_zeroed_channels_leave(name)

    def test_a_layer_of_gpt2_can_keep_one_head(self):
        body = keras_hub.models.GPT2Backbone(100, 2, 4, 32, 16, max_sequence_length=8)
        model = keras_hub.models.GPT2CausalLM(body, preprocessor=None)
        result = mt.prune(model, 0.6, input_shape=dict.fromkeys(families.TEXT, (8,)))
        self.assertLessEqual(result.cost_after, 0.6 * result.cost_before)
        blocks = result.model.backbone.transformer_layers
        self.assertIn(1, [each._self_attention_layer.num_heads for each in blocks])
        checks.check_generate(result.model)

    def test_a_language_model_with_a_factored_head_generates_loads_and_trains(self):
        keras.utils.set_random_seed(0)
        body = keras_hub.models.GPT2Backbone(400, 1, 2, 32, 32, max_sequence_length=8)
        model = keras_hub.models.GPT2CausalLM(body, preprocessor=None)
        plant(body.token_embedding.embeddings, [1], 8)
        ids = np.random.default_rng(0).integers(1, 400, (200, 8))
        data = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
        result = mt.prune(model, 0.55, data=data, verbose=False)
        self.assertIn("tied", result.structure.forms.values())
        self.assertGreater(result.fidelity["agreement"], 0.98)
        result.model.save(path := f"{self.create_tempdir().full_path}/small.keras")
        checks.assert_same((again := mt.load(path))(families.TEXT), result.model(families.TEXT))
        checks.check_generate(again)
        checks.check_trains(again, families.TEXT)

    @parameterized.parameters("GPT-2", "Llama")
    def test_attention_that_has_lost_a_head_and_rank_generates(self, name):
        model, x, shape = families.build(name)
        widths = mt.prune(model, 0.5, input_shape=shape).structure
        paths = dispatch.flatten(model, shape).weight_paths.values()
        roles = "query", "key", "value", "attention_output"
        ranks = {path: 4 for path in paths if path.endswith(roles)}
        self.assertLen(ranks, 8)
        small = mt.prune(
            model, structure=mt.Structure(widths.kept, widths.original, ranks), input_shape=shape
        ).model
        small.save(path := f"{self.create_tempdir().full_path}/small.keras")
        checks.assert_same((again := mt.load(path))(x), small(x))
        checks.check_generate(again)

    def test_pairs_of_texts_are_read_as_predict_reads_them(self):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
        tokenizer = keras_hub.tokenizers.BertTokenizer(vocabulary=words)
        preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 12)
        body = keras_hub.models.BertBackbone(len(words), 1, 2, 8, 32, max_sequence_length=12)
        model = keras_hub.models.BertTextClassifier(body, 1, preprocessor)
        texts = np.random.default_rng(0).choice(words[5:], (2, 60, 4))
        pairs = tuple([" ".join(each) for each in side] for side in texts)
        result = mt.prune(model, 0.7, data=pairs, verbose=False)
        self.assertEqual(result.fidelity.length, 4 + 4 + 3)

    def test_a_layer_that_keras_hub_does_not_register_loads(self):
        model = families.build("RetinaNet")[0]
        model.save(path := f"{self.create_tempdir().full_path}/detector.keras")
        self.assertIs(type(mt.load(path).label_encoder), type(model.label_encoder))

    def test_a_pretrained_classifier_keeps_its_preprocessor_and_is_refitted_through_it(self):
        files = pretrained_data.download(pretrained_data.RESNET)
        model = keras_hub.models.ImageClassifier.from_preset(files)
        model.preprocessor.image_size = (64, 64)
        small = np.random.default_rng(0).uniform(0, 255, (48, 6, 6, 3))
        images = keras.ops.image.resize(small, (80, 80)).numpy().astype("uint8")
        seen, unseen = images[:40], images[40:]
        expected = model.predict(unseen, verbose=0)
        # The last stage has too few positions here to be refitted.
        backbone = model.backbone.name
        keep = [f"{backbone}/stack{i}_block{j}_1_conv" for i in (2, 3) for j in (0, 1)]
        keep += [name.replace("_1_conv", "_2_conv") for name in keep]

        result = mt.prune(model, 0.85, data=seen, keep=keep, verbose=False)

        plain = mt.prune(model, structure=result.structure).model
        errors = [np.var(m.predict(unseen, verbose=0) - expected) for m in (result.model, plain)]
        self.assertLess(errors[0], 0.5 * errors[1])
        result.model.save(path := f"{self.create_tempdir().full_path}/small.keras")
        again = mt.load(path)
        self.assertIs(type(again), type(model))
        self.assertAllClose(*(m.predict(unseen, verbose=0) for m in (again, result.model)))


if __name__ == "__main__":
    tf.test.main()
