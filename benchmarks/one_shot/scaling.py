"""Times `prune(data=)` on thin residual nets, as their depth and the data grow tenfold."""

import functools
import sys
import time
import warnings
from typing import Any

from benchmarks import timing

_IMAGE, _WIDTH = (16, 16, 3), 8


def net(blocks: int) -> Any:
    """Each block is x + BN(conv(relu(BN(conv(x)))))."""
    import keras
    from keras import layers

    def normed(x: Any, **options: Any) -> Any:
        return layers.BatchNormalization(**options)(layers.Conv2D(_WIDTH, 3, padding="same")(x))

    keras.utils.set_random_seed(0)
    # So that the values stay finite at any depth.
    small = keras.initializers.Constant(blocks**-0.5)
    x = normed(images := keras.Input(_IMAGE))
    for _ in range(blocks):
        x = layers.Add()([x, normed(layers.ReLU()(normed(x)), gamma_initializer=small)])
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def main() -> None:
    timing.use_one_thread()
    import numpy as np

    import morphtools as mt

    warnings.simplefilter("ignore")  # That a cut with no data does harm.
    sys.setrecursionlimit(20_000)  # Keras builds a model by recursion.
    x = np.random.default_rng(0).normal(size=(640, *_IMAGE)).astype("float32")
    shallow, usual, deep = map(net, (3, 30, 300))

    def call(model: Any, examples: int = 0, factor: bool = True) -> Any:
        data = x[:examples] if examples else None
        return functools.partial(mt.prune, model, 0.5, data=data, factor=factor, verbose=False)

    medians = functools.partial(timing.medians, clock=time.process_time)
    calls = call(usual), call(shallow, 64), call(usual, 64), call(usual, 640)
    none, few, base, more, plain = medians(*calls, call(usual, 64, factor=False), rounds=3)
    again, deeper = medians(call(usual, 64), call(deep, 64), rounds=1)
    for title, (first, second) in {
        "30 blocks from 64 examples, against no data": (base, none),
        "The same with channels alone": (plain, none),
        "30 blocks against 3": (base, few),
        "300 blocks against 30": (deeper, again),
        "640 examples against 64": (more, base),
    }.items():
        print(f"{title}: {first:.2f} s / {second:.2f} s = {first / second:.1f}")


if __name__ == "__main__":
    main()
