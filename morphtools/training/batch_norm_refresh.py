"""Measures batch-norm statistics anew.

A slow moving average still remembers the model as it was before its channels were cut, which
after a short run ruins the predictions of a model whose weights are fine.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from morphtools.keras_compat import layer_kinds, libraries
from morphtools.training.loop import Loop

# So large that an average that starts here shows its own decay and nothing else.
_HUGE = 2.0**60


def refresh(loop: Loop, batches: Iterator[Any], count: int) -> None:
    """Sets each moving statistic that training updates to its mean over `count` batches."""
    weights = [
        weight
        for layer in libraries.sublayers(loop.model)
        if layer_kinds.is_batch_norm(layer) and not getattr(layer, "renorm", False)
        for weight in (layer.moving_mean, layer.moving_variance)
    ]
    if not weights:
        return
    trained = [weight.numpy() for weight in weights]
    loop.forward_step(next(batches))
    # Frozen layers, and those that are called in inference mode, keep what they have.
    weights = [w for w, old in zip(weights, trained, strict=True) if (w.numpy() != old).any()]

    def average(start: float, steps: int) -> list[np.ndarray]:
        for weight in weights:
            weight.assign(np.full(weight.shape, start, np.float32))
        for _ in range(steps):
            loop.forward_step(next(batches))
        loop.average_replicas()
        return [weight.numpy().astype(float) for weight in weights]

    # Measured, not taken from `momentum`, since a shared layer updates several times in a step.
    decays = [value / _HUGE for value in average(_HUGE, 1)]
    for weight, value, decay in zip(weights, average(0, count), decays, strict=True):
        weight.assign(np.float32(value / (1 - decay**count)))
