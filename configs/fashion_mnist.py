"""The data and the nets of fashion_mnist.yaml, and of the accuracy benchmark.

Fashion-MNIST is by H. Xiao, K. Rasul and R. Vollgraf of Zalando Research (arXiv 1708.07747).
"""

import gzip
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import layers

Examples = tuple[np.ndarray, np.ndarray]

BATCH_SIZE = 128
SEED_EPOCHS = 4
RESNET = {"stem": 16, "a1": 16, "a2": 32, "b2": 32, "a3": 64, "b3": 64}
DEPTHWISE = {"stem": 16, "point1": 32, "point2": 64, "point3": 64, "point4": 128}

_DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
_VALIDATION_SHARE = 0.1


def read(split: str) -> Examples:
    """Reads "train" or "t10k" from the folder $FASHION_MNIST, or else from Debian's."""
    folder = pathlib.Path(os.environ.get("FASHION_MNIST") or _DEBIAN_FOLDER).expanduser()

    def content(name: str, header: int) -> np.ndarray:
        path = folder / f"{split}-{name}-ubyte.gz"
        if not path.exists():
            raise FileNotFoundError(
                f"{path} does not exist. Install Debian's dataset-fashion-mnist, or set "
                "FASHION_MNIST to a folder with the four .gz files"
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = content("images-idx3", 16).reshape(-1, 28, 28, 1)
    return images / np.float32(255), content("labels-idx1", 8).astype("int32")


def data() -> tuple[Examples, Examples]:
    """Returns the first 54,000 training images, and the other 6,000 to validate on."""
    x, y = read("train")
    end = len(x) - round(len(x) * _VALIDATION_SHARE)
    return (x[:end], y[:end]), (x[end:], y[end:])


def resnet(widths: Mapping[str, int] = RESNET) -> keras.Model:
    """Returns a strided stem and three basic blocks, the last two with a stride of 2."""
    image = keras.Input((28, 28, 1), name="image")
    x = layers.ReLU()(_conv(image, "stem", widths["stem"], 3, 2))
    for block, stride in [(1, 1), (2, 2), (3, 2)]:
        width = widths.get(f"b{block}", widths["stem"])
        y = layers.ReLU()(_conv(x, f"a{block}", widths[f"a{block}"], 3, stride))
        y = _conv(y, f"b{block}", width, 3)
        if stride > 1:
            x = _conv(x, f"shortcut{block}", width, 1, stride)
        x = layers.ReLU()(layers.Add()([x, y]))
    return _classifier(image, x, "resnet")


def depthwise(widths: Mapping[str, int] = DEPTHWISE) -> keras.Model:
    """Returns a strided stem and four depthwise-separable blocks, as in MobileNet."""
    image = keras.Input((28, 28, 1), name="image")
    x = layers.ReLU()(_conv(image, "stem", widths["stem"], 3, 2))
    for block, stride in enumerate([1, 2, 1, 2], 1):
        x = layers.DepthwiseConv2D(3, stride, "same", use_bias=False, name=f"depth{block}")(x)
        x = layers.ReLU()(_norm(x, f"depth{block}"))
        x = layers.ReLU()(_conv(x, f"point{block}", widths[f"point{block}"], 1))
    return _classifier(image, x, "depthwise")


def fit(model: keras.Model, train: Examples, epochs: int, rate: float = 0.01) -> keras.Model:
    """Trains with Adam from `rate` down a cosine, and returns the model ready for more training."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    steps = epochs * -(-len(train[0]) // BATCH_SIZE)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)), loss)
    model.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
    model.compile("adam", loss, metrics=["accuracy"])
    model.optimizer.build(model.trainable_weights)
    return model


def trained_resnet() -> keras.Model:
    """Returns the ResNet after four epochs."""
    return fit(resnet(), data()[0], SEED_EPOCHS)


NETS: dict[str, tuple[Callable[..., keras.Model], dict[str, int]]] = {
    "resnet": (resnet, RESNET),
    "depthwise": (depthwise, DEPTHWISE),
}


def _conv(x: Any, name: str, width: int, size: int, stride: int = 1) -> Any:
    return _norm(layers.Conv2D(width, size, stride, "same", use_bias=False, name=name)(x), name)


def _norm(x: Any, name: str) -> Any:
    return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)


def _classifier(image: Any, features: Any, name: str) -> keras.Model:
    pooled = layers.GlobalAveragePooling2D()(features)
    return keras.Model(image, layers.Dense(10, name="logits")(pooled), name=name)
