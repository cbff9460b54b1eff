"""Fine-tunes a pretrained ResNet-18, and prunes it to a share of its time on LiteRT.

    pip install ".[hub,demo,litert]"
    python examples/image_latency.py

The data is scikit-learn's copy of the handwritten digits of E. Alpaydin and C. Kaynak.
"""

import argparse
import pathlib

import huggingface_hub
import keras
import keras_hub
import tensorflow as tf

import morphtools as mt
from morphtools.demo import digits

MODEL = "timm/resnet18.a1_in1k"


def fine_tuned(train, size, epochs):
    files = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    backbone = keras_hub.models.Backbone.from_preset(files)
    image = keras.Input((size, size, 3))
    features = keras.layers.GlobalAveragePooling2D()(backbone(image))
    model = keras.Model(image, keras.layers.Dense(10, "softmax")(features))
    model.compile(
        keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(*train, epochs=epochs, verbose=2)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", type=float, default=0.5, help="the share of the time to keep")
    parser.add_argument("--examples", type=int, default=1347)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=48, help="of the images, in pixels")
    parser.add_argument("--out", type=pathlib.Path, default="small.tflite")
    arguments = parser.parse_args()
    size, count = arguments.size, arguments.examples

    train, test = (
        (tf.image.resize(x[:count].repeat(3, -1), (size, size)).numpy(), y[:count])
        for x, y in digits()
    )
    model = fine_tuned(train, size, arguments.epochs)
    result = mt.prune(
        model, arguments.budget, cost="time", runtime="litert", data=train[0], validation_data=test
    )

    timing = result.timing
    print(f"Time on LiteRT: {1000 * timing.before:.2f} ms -> {1000 * timing.after:.2f} ms")
    before, after = result.metrics_before["accuracy"], result.metrics_after["accuracy"]
    print(f"Accuracy: {before:.1%} -> {after:.1%}")
    print(f"Wrote {result.export(arguments.out).path}.")


if __name__ == "__main__":
    main()
