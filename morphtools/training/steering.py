"""Brings the cost down a ramp to the budget, by steering the strength and choosing channels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.pruning.selection import Selector
from morphtools.regularizers.analysis import Analysis
from morphtools.regularizers.budgets import Limit
from morphtools.regularizers.dense_term import DenseTerm
from morphtools.training.fading import Fader
from morphtools.training.workers import Workers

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
        self,
        analysis: Analysis,
        selector: Selector,
        limits: Sequence[Limit],
        steps: int,
        loss_scale: float,
    ) -> None:
        self._analysis, self._selector, self._limits = analysis, selector, limits
        fade_steps = max(1, min(_FADE_STEPS, steps // 4))
        self._ramp_steps = steps - fade_steps
        self._interval = max(1, self._ramp_steps // _ROUNDS)
        self._unit = loss_scale / analysis.full_cost
        self._level = _START if any(each.budget < each.full for each in limits) else 0.0
        self._term = DenseTerm(analysis)
        strategy = analysis.graph.model.distribute_strategy
        self._workers = Workers(strategy)
        with strategy.scope():
            self._strength = tf.Variable(self.strength, dtype=tf.float32, trainable=False)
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
        return f"cost {self.cost / full:.1%} (budget {self._limits[0].budget / full:.1%})"

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, besides the fader's variable."""
        chosen = np.flatnonzero(~self.keep).tolist()
        return {"level": self._level, "unit": self._unit, "chosen": chosen}

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from a checkpoint."""
        self._level, self._unit = state["level"], state["unit"]
        self._strength.assign(self.strength)
        self.keep = ~np.isin(np.arange(len(self.keep)), state["chosen"])

    def penalty(self) -> tf.Tensor:
        """Returns what to add to the loss."""
        return self._strength * self._term.term()

    def is_due(self, step: int) -> bool:
        """Returns whether a round comes before the training step with this index."""
        is_on_ramp = 0 < step < self._ramp_steps and step % self._interval == 0
        return self._level > 0 and (is_on_ramp or step == self._ramp_steps)

    def steps_until_due(self, step: int) -> float:
        """Returns how many steps can be taken from this one before a round comes."""
        if self._level <= 0 or step >= self._ramp_steps:
            return math.inf
        return min(self._interval - step % self._interval, self._ramp_steps - step)

    def run_round(self, step: int) -> None:
        """Sets the strength, and chooses the channels that start to fade at this step."""
        scores = self._analysis.scores()
        if step == self._ramp_steps:
            self.keep = self._selector.fit(scores, self.keep, self._limits)
            self._level = 0.0
        else:
            self._steer(scores, step)
            self.keep = self._selector.approach(scores, self.keep, self._ramp(step))
        self.keep = self._workers.agree(self.keep)
        self._strength.assign(self.strength)
        self.fader.fade_all_but(self.keep)

    def _ramp(self, step: int) -> list[Limit]:
        progress = step / self._ramp_steps
        return [
            dataclasses.replace(each, budget=each.full * (each.budget / each.full) ** progress)
            for each in self._limits
            if each.budget < each.full
        ]

    def _steer(self, scores: np.ndarray, step: int) -> None:
        alive = self._analysis.alive_counts(np.where(self.keep, scores, 0))
        # In rounds of the ramp: 1 when the regularizer has done nothing since the last one.
        lags = [
            (now.cost(alive) - now.budget) / (last.budget - now.budget)
            for now, last in zip(self._ramp(step), self._ramp(step - self._interval), strict=True)
        ]
        lag = np.clip(max(lags), -1, 1)
        change = math.pow(_RANGE, lag * self._interval / self._ramp_steps)
        self._level = min(max(self._level * change, _LEAST), _MOST)
