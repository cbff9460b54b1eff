"""The demo's data and model: a small ResNet on 8x8 handwritten digits.

The data is the copy in scikit-learn of the UCI Optical Recognition of Handwritten Digits test set,
by E. Alpaydin and C. Kaynak.
"""

import keras
import numpy as np
from keras import layers

from morphtools.errors import MorphtoolsError

Examples = tuple[np.ndarray, np.ndarray]

_EPOCHS = 20
_BATCH_SIZE = 64


def digits() -> tuple[Examples, Examples]:
    """Returns 1,347 training and 450 held-out images, scaled to [0, 1], with their labels."""
    try:
        from sklearn import datasets, model_selection
    except ImportError as error:
        raise MorphtoolsError(
            "The demo needs scikit-learn. Install morphtools with its demo extra: "
            'pip install ".[demo]"'
        ) from error
    data = datasets.load_digits()
    images = (data.images[..., None] / 16).astype("float32")
    x_train, x_test, y_train, y_test = model_selection.train_test_split(
        images, data.target, test_size=0.25, random_state=0, stratify=data.target
    )
    return (x_train, y_train), (x_test, y_test)


def resnet() -> keras.Model:
    """Returns an untrained ResNet with three basic blocks, of 16, 32 and 64 channels."""

    def conv(x: keras.KerasTensor, name: str, width: int, size: int, stride: int = 1) -> object:
        x = layers.Conv2D(width, size, stride, "same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)

    image = keras.Input((8, 8, 1), name="image")
    x = layers.ReLU()(conv(image, "stem", 16, 3))
    for block, (width, stride) in enumerate([(16, 1), (32, 2), (64, 2)], 1):
        y = layers.ReLU()(conv(x, f"block{block}_a", width, 3, stride))
        y = conv(y, f"block{block}_b", width, 3)
        if stride > 1:
            x = conv(x, f"block{block}_shortcut", width, 1, stride)
        x = layers.ReLU()(layers.Add()([x, y]))
    logits = layers.Dense(10, name="logits")(layers.GlobalAveragePooling2D()(x))
    return keras.Model(image, logits, name="digits_resnet")


def trained_resnet() -> keras.Model:
    """Trains the ResNet on the training digits, and returns it compiled."""
    (x, y), _ = digits()
    model = resnet()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    steps = _EPOCHS * -(-len(x) // _BATCH_SIZE)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps)), loss)
    model.fit(x, y, batch_size=_BATCH_SIZE, epochs=_EPOCHS, verbose=0)
    # A constant rate, so that whoever loads the model can go on training it.
    model.compile("adam", loss, metrics=["accuracy"])
    model.optimizer.build(model.trainable_weights)
    return model
