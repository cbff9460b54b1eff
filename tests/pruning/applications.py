"""One net of each keras.applications family, and a transformer encoder."""

from tests import catalogue, kit

_WITH_GAMMAS = "ResNet50 ResNet50V2 MobileNet MobileNetV2 MobileNetV3Large EfficientNetB0"
_WITH_GAMMAS += " EfficientNetV2B0 Xception DenseNet121 NASNetMobile"
_WITHOUT = "VGG16 InceptionV3 InceptionResNetV2 ConvNeXtTiny Transformer"
SCORES = dict.fromkeys(_WITH_GAMMAS.split(), "gamma") | dict.fromkeys(
    _WITHOUT.split(), "group_lasso"
)


@kit.keras_model((128, 64))
def transformer(x):
    x = kit.layers.Dense(256)(x)
    for index in range(4):
        x = catalogue.encoder_block(x, 8, 32, 1024, f"block{index}")
    return kit.layers.Dense(10)(kit.layers.GlobalAveragePooling1D()(x))


def build(name, size=None, library="keras"):
    """Returns a net with random weights, at its own input size unless given, and its score."""
    with kit.using(library) as module:
        module.utils.set_random_seed(0)
        if name == "Transformer":
            return kit.randomize(transformer()), SCORES[name]
        size = size or (299 if "ception" in name else 224)
        model = getattr(module.applications, name)(weights=None, input_shape=(size, size, 3))
        return kit.randomize(model), SCORES[name]
