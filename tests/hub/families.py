"""One small, untrained net from each of several KerasHub families, with inputs for it."""

import keras
import keras_hub
import numpy as np

M = keras_hub.models
SIZES = {"vocabulary_size": 100, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 128}
GROUPED = {"num_query_heads": 4, "num_key_value_heads": 2}
IDS = np.random.default_rng(0).integers(1, 100, (2, 8)).astype("int32")
TEXT = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}
PAIRS = TEXT | {"segment_ids": np.zeros_like(IDS)}
SHAPE = (64, 64, 3)
IMAGES = np.random.default_rng(0).random((2, *SHAPE), "float32")


def resnet():
    widths, strides = [64, 32, 32, 64], [1, 2, 2, 2]
    return M.ResNetBackbone([64], [7], widths, [1] * 4, strides, "basic_block", image_shape=SHAPE)


def mobilenet():
    return M.MobileNetBackbone(
        stackwise_expansion=[[48, 64], [96]],
        stackwise_num_blocks=[2, 1],
        stackwise_num_filters=[[16, 16], [24]],
        stackwise_kernel_size=[[3, 3], [5]],
        stackwise_num_strides=[[2, 1], [2]],
        stackwise_se_ratio=[[None, None], [0.25]],
        stackwise_activation=[["relu", "relu"], ["hard_swish"]],
        stackwise_padding=[[1, 1], [2]],
        output_num_filters=64,
        depthwise_filters=8,
        depthwise_stride=2,
        depthwise_residual=False,
        last_layer_filter=96,
        squeeze_and_excite=0.5,
        image_shape=SHAPE,
    )


def efficientnet():
    # Its config leaves num_features out, so that only a net with the default reloads, cut or not.
    return M.EfficientNetBackbone(
        stackwise_kernel_sizes=[3, 3],
        stackwise_num_repeats=[1, 2],
        stackwise_input_filters=[16, 16],
        stackwise_output_filters=[16, 24],
        stackwise_expansion_ratios=[2, 4],
        stackwise_squeeze_and_excite_ratios=[0.0, 0.25],
        stackwise_strides=[1, 2],
        stackwise_block_types=["fused", "unfused"],
        stackwise_width_coefficients=[1.0, 1.0],
        stackwise_depth_coefficients=[1.0, 1.0],
        stackwise_force_input_filters=[0, 0],
        stackwise_nores_option=[False, False],
        input_shape=SHAPE,
    )


def deeplab():
    body = M.DeepLabV3Backbone(
        resnet(),
        dilation_rates=[2, 4],
        upsampling_size=8,
        low_level_feature_key="P2",
        spatial_pyramid_pooling_key="P5",
        image_shape=SHAPE,
    )
    return M.DeepLabV3ImageSegmenter(body, num_classes=3, preprocessor=None)


def retinanet():
    body = M.RetinaNetBackbone(resnet(), min_level=3, max_level=5, use_p5=False, image_shape=SHAPE)
    return M.RetinaNetObjectDetector(body, num_classes=3, preprocessor=None)


def gemma():
    return M.GemmaCausalLM(
        M.GemmaBackbone(head_dim=8, **GROUPED, **SIZES | {"intermediate_dim": 256})
    )


def t5():
    return M.T5Backbone(num_heads=4, **SIZES)


def densenet():
    body = M.DenseNetBackbone([2, 2, 2, 2], image_shape=SHAPE, growth_rate=8)
    return M.DenseNetImageClassifier(body, 10, preprocessor=None)


def vit():
    body = M.ViTBackbone(SHAPE, (8, 8), 2, 4, 64, 256)
    return M.ViTImageClassifier(body, 10, preprocessor=None)


def deit():
    body = M.DeiTBackbone(SHAPE, (8, 8), 2, 4, 64, 256)
    return M.DeiTImageClassifier(body, 10, preprocessor=None)


def classifier(family, **sizes):
    task, body = getattr(M, f"{family}TextClassifier"), getattr(M, f"{family}Backbone")
    return lambda: task(body(num_heads=4, **SIZES, **sizes), 2)


def language_model(family, **sizes):
    task, body = getattr(M, f"{family}CausalLM"), getattr(M, f"{family}Backbone")
    return lambda: task(body(**SIZES, **sizes))


SEQUENCES = {f"{side}_{key}": each for side in ("encoder", "decoder") for key, each in TEXT.items()}
FAMILIES = {
    "BERT": (classifier("Bert"), PAIRS),
    "DistilBERT": (classifier("DistilBert"), TEXT),
    "RoBERTa": (classifier("Roberta"), TEXT),
    "ALBERT": (classifier("Albert", embedding_dim=16), PAIRS),
    "T5": (t5, SEQUENCES),
    "GPT-2": (language_model("GPT2", num_heads=4), TEXT),
    "OPT": (language_model("OPT", num_heads=4), TEXT),
    "Llama": (language_model("Llama", **GROUPED), TEXT),
    "Mistral": (language_model("Mistral", **GROUPED), TEXT),
    "Mixtral": (language_model("Mixtral", num_experts=4, **GROUPED), TEXT),
    "Qwen": (language_model("Qwen", **GROUPED), TEXT),
    "Gemma": (gemma, TEXT),
    "ViT": (vit, IMAGES),
    "DeiT": (deit, IMAGES),
    "ResNet": (lambda: M.ResNetImageClassifier(resnet(), 10, preprocessor=None), IMAGES),
    "MobileNet": (lambda: M.MobileNetImageClassifier(mobilenet(), 10, 64), IMAGES),
    "EfficientNet": (lambda: M.EfficientNetImageClassifier(efficientnet(), 10), IMAGES),
    "DenseNet": (densenet, IMAGES),
    "DeepLabV3": (deeplab, IMAGES),
    "RetinaNet": (retinanet, IMAGES),
}


def build(name):
    """Returns a model, a batch for it, and the shapes of one example."""
    keras.utils.set_random_seed(0)
    make, x = FAMILIES[name]
    return make(), x, keras.tree.map_structure(lambda each: each.shape[1:], x)
