"""Brings the cost down a ramp to the budget, by steering the strength and choosing channels."""

import math

import numpy as np
import tensorflow as tf

from morphtools.pruning.selection import Selector
from morphtools.regularizers.analysis import Analysis
from morphtools.regularizers.dense_term import DenseTerm
from morphtools.training.fading import Fader

# The strength times the model's cost, as a share of the loss's scale.
_START, _LEAST, _MOST = 0.5, 0.001, 2.0
# The most that the strength can grow or fall by over the whole ramp.
_RANGE = 1000
_ROUNDS = 50
_FADE_STEPS = 30


class Steering:
    """Runs the part of training that comes before the cut.

    In each round the cost of the channels that the regularizer has left alive is compared with a
    geometric ramp. The strength rises while it is above the ramp, and falls while it is below.
    The weakest channels are then chosen until the cost of the rest is on the ramp, and fade out.
    So the budget is met on time, however far the regularizer gets.

    Args:
        steps: The number of training steps until the cut.
        loss_scale: The size of the loss, which the strength is measured against.

    Attributes:
        keep: The mask of channels that have not been chosen.
    """

    def __init__(
        self, analysis: Analysis, selector: Selector, budget: float, steps: int, loss_scale: float
    ) -> None:
        self._analysis, self._selector, self._budget = analysis, selector, budget
        fade_steps = max(1, min(_FADE_STEPS, steps // 4))
        self._ramp_steps = steps - fade_steps
        self._interval = max(1, self._ramp_steps // _ROUNDS)
        self._unit = loss_scale / analysis.full_cost
        self._level = _START if budget < analysis.full_cost else 0.0
        self._strength = tf.Variable(self.strength, dtype=tf.float32, trainable=False)
        self._term = DenseTerm(analysis)
        self.fader = Fader(analysis, fade_steps)
        self.keep = np.ones(analysis.channels.count, bool)

    @property
    def strength(self) -> float:
        """What the term is multiplied by now."""
        return self._level * self._unit

    @property
    def cost(self) -> float:
        """The cost of the channels that have not been chosen."""
        return self._analysis.cost_of(self.keep)

    def status(self) -> str:
        """Returns the cost against the budget, as shares of the full cost."""
        full = self._analysis.full_cost
        return f"cost {self.cost / full:.1%} (budget {self._budget / full:.1%})"

    def penalty(self) -> tf.Tensor:
        """Returns what to add to the loss."""
        return self._strength * self._term.term()

    def is_due(self, step: int) -> bool:
        """Returns whether a round comes before the training step with this index."""
        is_on_ramp = 0 < step < self._ramp_steps and step % self._interval == 0
        return self._level > 0 and (is_on_ramp or step == self._ramp_steps)

    def run_round(self, step: int) -> None:
        """Sets the strength, and chooses the channels that start to fade at this step."""
        scores = self._analysis.scores()
        if step == self._ramp_steps:
            self.keep = self._selector.fit(scores, self.keep, self._budget)
            self._level = 0.0
        else:
            self._steer(scores, step)
            self.keep = self._selector.approach(scores, self.keep, self._ramp(step))
        self._strength.assign(self.strength)
        self.fader.fade_all_but(self.keep)

    def _ramp(self, step: int) -> float:
        full = self._analysis.full_cost
        return full * (self._budget / full) ** (step / self._ramp_steps)

    def _steer(self, scores: np.ndarray, step: int) -> None:
        alive = self._analysis.cost_of(self.keep & (scores > self._analysis.threshold))
        target = self._ramp(step)
        # In rounds of the ramp: 1 when the regularizer has done nothing since the last one.
        lag = np.clip((alive - target) / (self._ramp(step - self._interval) - target), -1, 1)
        change = math.pow(_RANGE, lag * self._interval / self._ramp_steps)
        self._level = min(max(self._level * change, _LEAST), _MOST)
