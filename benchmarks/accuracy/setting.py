"""What every method is given: the data, the epochs, the trained seed and the way of counting."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from configs import fashion_mnist

TOTAL_EPOCHS = 7
EPOCHS_AFTER_SEED = TOTAL_EPOCHS - fashion_mnist.SEED_EPOCHS
CACHE = pathlib.Path("runs/accuracy")

data = functools.cache(fashion_mnist.data)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A trained model as a function from images to logits, and what else is to be stored."""

    predict: Callable[[np.ndarray], np.ndarray]
    flops: int
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def accuracy(self, examples: fashion_mnist.Examples) -> float:
        """Returns the share of right answers, in percent."""
        x, y = examples
        logits = np.concatenate([self.predict(x[at : at + 500]) for at in range(0, len(x), 500)])
        return round(100 * float(np.mean(logits.argmax(1) == y)), 3)


def flops(model: keras.Model) -> int:
    """Counts from the layers' shapes, and so does not rest on what is being measured."""
    kernels = [layer for layer in model.layers if hasattr(layer, "kernel")]
    return 2 * sum(int(np.prod([*k.kernel.shape, *k.output.shape[1:-1]])) for k in kernels)


def outcome_of(model: keras.Model, **details: Any) -> Outcome:
    """Describes a Keras model."""
    widths = {layer.name: layer.filters for layer in model.layers if hasattr(layer, "filters")}
    return Outcome(model.predict_on_batch, flops(model), {"widths": widths, **details})


def seed_model(net: str, seed: int) -> keras.Model:
    """Returns the full net after its first epochs, which is trained once and then kept."""
    path = CACHE / f"{net}-{seed}.keras"
    if not path.exists():
        keras.utils.set_random_seed(seed)
        model = fashion_mnist.NETS[net][0]()
        fashion_mnist.fit(model, data()[0], fashion_mnist.SEED_EPOCHS)
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.keras")
        model.save(draft)
        draft.replace(path)
    return keras.saving.load_model(path)


def from_scratch(
    net: str, shape: Mapping[str, int], budget: float, epochs: int, seed: int, rate: float
) -> keras.Model:
    """Scales all widths of `shape` by the largest factor that fits the budget, and trains that."""
    build = fashion_mnist.NETS[net][0]
    limit = budget * flops(build())

    def scaled(factor: float) -> dict[str, int]:
        return {name: max(1, round(factor * width)) for name, width in shape.items()}

    low, high = 0.0, 4.0
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (middle, high) if flops(build(scaled(middle))) <= limit else (low, middle)
    widths = scaled(low)
    # Rounding leaves some of the budget over, and the rival gets that too.
    for name in sorted(widths, key=lambda name: widths[name] / max(shape[name], 1)):
        if flops(build(wider := widths | {name: widths[name] + 1})) <= limit:
            widths = wider
    keras.utils.set_random_seed(seed)
    return fashion_mnist.fit(build(widths), data()[0], epochs, rate)
