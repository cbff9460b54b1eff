import keras
import keras_hub
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from benchmarks import pretrained_data
from tests.hub import checks, families


class HubTest(parameterized.TestCase, tf.test.TestCase):
    # `make sweep` has every family.
    @parameterized.parameters("BERT", "Llama", "ViT", "DeepLabV3")
    def test_shrinks_keeps_its_class_reloads_and_trains(self, name):
        small = checks.cut_and_check(name).model
        self.assertLess(small.count_params(), 0.9 * families.build(name)[0].count_params())

    @parameterized.parameters("GPT-2", "MobileNet", "EfficientNet")
    def test_zeroed_channels_leave_with_the_outputs_unchanged(self, name):
        checks.check_zeroed_channels_leave(name)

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
