"""Steers the regularizer's strength."""

import math

import numpy as np
import tensorflow as tf

from morphtools.regularizer.dense_term import DenseTerm
from morphtools.selection.analysis import WeightAnalysis
from morphtools.selection.budgets import Limit

# The strength times the model's cost, as a share of the loss's scale.
_START, _LEAST, _MOST = 0.5, 0.001, 2.0
# The most that the strength can grow or fall by over the whole ramp.
_RANGE = 1000


class Strength:
    """Rises while the cost of the alive channels is above a ramp, and falls while it is below."""

    def __init__(self, analysis: WeightAnalysis) -> None:
        self.term, self._full_cost = DenseTerm(analysis).term, analysis.full_cost
        self._level, self._unit = _START, 1 / analysis.full_cost
        self.variable = tf.Variable(self.value, dtype=tf.float32, trainable=False)

    @property
    def value(self) -> float:
        """What the term is multiplied by now."""
        return self._level * self._unit

    def scale_to(self, loss: float) -> None:
        """Measures the strength against a loss of this size."""
        self._unit = loss / self._full_cost
        self._set(self._level)

    def penalty(self) -> tf.Tensor:
        """Returns what to add to the loss."""
        return self.variable * self.term()

    def state(self) -> dict[str, float]:
        """Returns what a checkpoint needs."""
        return {"level": self._level, "unit": self._unit}

    def set_state(self, state: dict[str, float]) -> None:
        """Goes on from a checkpoint."""
        self._unit = state["unit"]
        self._set(state["level"])

    def stop(self) -> None:
        """Sets the strength to zero."""
        self._set(0.0)

    def steer(self, alive: np.ndarray, last: list[Limit], now: list[Limit], share: float) -> None:
        """Takes the alive counts, and the ramp's last two points, `share` of its length apart."""
        # In rounds of the ramp: 1 when the regularizer has done nothing since the last one.
        lags = [
            (new.cost(alive) - new.budget) / (old.budget - new.budget)
            for old, new in zip(last, now, strict=True)
        ]
        change = math.pow(_RANGE, np.clip(max(lags), -1, 1) * share)
        self._set(min(max(self._level * change, _LEAST), _MOST))

    def _set(self, level: float) -> None:
        self._level = level
        self.variable.assign(self.value)
