"""Measures batch-norm statistics anew.

A slow moving average still remembers the model as it was before a large change, which after a
short run ruins the predictions of a model whose weights are fine.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from morphtools.data.client_batches import distributed
from morphtools.data.datasets import TrainingData
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model, Nest, Variable
from morphtools.trainer.loop import Loop
from morphtools.trainer.workers import Workers

_BATCHES = 50
# So large that an average that starts here shows its own decay and nothing else.
_HUGE = 2.0**60


class Refresher:
    """Keeps the statistics of a run's model true wherever they are looked at.

    Training does not read them, so it goes on as if nothing had been measured.
    """

    def __init__(self, training: TrainingData, workers: Workers) -> None:
        self._training, self._workers = training, workers
        # Digests of the weights after each measurement. A callback may restore any of those.
        self._fresh: set[str] = set()

    def refresh(self, loop: Loop) -> None:
        """Sets each statistic that training updates to its mean over some batches."""
        weights = statistics_of(loop.model)
        if not weights or not loop.updates_statistics:
            return
        if not self._workers.any(libraries.digest(loop.model) not in self._fresh):
            return
        batches = distributed(self._workers.strategy, self._training.preview())
        with _rest_unchanged(loop, weights):
            measure(loop, weights, batches, min(_BATCHES, self._training.steps_per_epoch))
        self._fresh.add(libraries.digest(loop.model))


@contextlib.contextmanager
def _rest_unchanged(loop: Loop, weights: list[Variable]) -> Iterator[None]:
    """A forward step also draws random numbers, and one of the user's updates metrics."""
    skipped = {id(libraries.unwrapped(e)) for e in (*weights, *loop.model.trainable_weights)}
    parts = loop.variables()
    values = [(v, v.numpy()) for v in parts["model"] + parts["metrics"] if id(v) not in skipped]
    yield
    for variable, value in values:
        if not np.array_equal(variable.numpy(), value):
            variable.assign(value)


def statistics_of(model: Model) -> list[Variable]:
    """Returns the moving means and variances."""
    return [
        weight
        for layer in libraries.sublayers(model)
        if layer_kinds.is_batch_norm(layer) and not getattr(layer, "renorm", False)
        for weight in (layer.moving_mean, layer.moving_variance)
    ]


def measure(loop: Loop, weights: list[Variable], batches: Iterator[Nest], count: int) -> None:
    """Averages them over `count` batches."""
    trained = [weight.numpy() for weight in weights]
    loop.forward_step(next(batches))
    # Frozen layers, and those that are called in inference mode, keep what they have.
    weights = [w for w, old in zip(weights, trained, strict=True) if (w.numpy() != old).any()]
    if not weights:
        return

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
