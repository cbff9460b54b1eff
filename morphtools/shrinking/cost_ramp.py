"""Brings the cost down a ramp to the budget, by choosing channels to fade."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from morphtools.cutting import timed
from morphtools.cutting.cut import Cut
from morphtools.selection import masks
from morphtools.selection.analysis import WeightAnalysis
from morphtools.selection.budgets import Limit
from morphtools.selection.ranking import Ranking
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.shrinking.fader import Fader
from morphtools.shrinking.saliency import Saliency, SlopeMeter
from morphtools.shrinking.strength import Strength
from morphtools.trainer.run import Status
from morphtools.trainer.workers import Workers

_ROUNDS = 50
_FADE_STEPS = 30
_SALIENCY_STEPS = 30


class Ramp(Status, Protocol):
    """What a run needs of a `CostRamp`, which may be in another process."""

    def schedule(self, step: int) -> float:
        """Runs the round that is due before this step, if any. Returns the steps until the next."""

    def jump(self, step: int) -> None:
        """Goes to the budget at once, with no fade."""

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, besides the variables."""

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from a checkpoint."""


class CostRamp:
    """Runs the part of training that comes before the cut.

    In each round the least useful channels are chosen until the cost of the rest is on a geometric
    ramp, and fade out. So the budget is met on time, whatever the training does.

    Args:
        steps: The number of training steps until the cut.
        method: "saliency" or "regularizer".

    Attributes:
        keep: The mask of channels that have not been chosen.
        ranks: What ranked each channel when it was last considered.
        costs: The step of each round, and the cost that it left.
        saliency: What ranks the channels under that method.
        strength: What drives the scores down, which then rank the channels, under the other.
    """

    def __init__(
        self,
        analysis: WeightAnalysis,
        target: Target,
        steps: int,
        method: str,
    ) -> None:
        self._analysis = analysis
        fade_steps = max(1, min(_FADE_STEPS, steps // 4))
        self._ramp_steps = steps - fade_steps
        self._interval = max(1, self._ramp_steps // _ROUNDS)
        self.keep = np.ones(analysis.channels.count, bool)
        self.ranks = analysis.scores().astype(float)
        self.costs: list[tuple[int, float]] = []
        self._saved = 0.0
        self.saliency, self.strength = None, None
        strategy = analysis.graph.model.distribute_strategy
        self._workers = Workers(strategy)
        with strategy.scope():
            self.fader = Fader(analysis, fade_steps)
            if method == "saliency":
                span = max(_SALIENCY_STEPS, self._interval)
                self.saliency = Saliency(analysis, span)
            else:
                self.strength = Strength(analysis)
        self.ranking: Ranking = self.saliency or analysis.ranking
        self._selector = self._on_the_way = Selector(analysis, target, self.ranking)
        self.limits: list[Limit] = []

    @classmethod
    def aimed(cls, analysis: WeightAnalysis, target: Target, steps: int, method: str) -> "CostRamp":
        """Returns a ramp with its limits. A budget of time is tried out, so that it will hold."""
        ramp = cls(analysis, target, steps, method)
        is_timed = timed.is_timed(analysis, target)
        ramp.limits = ramp._fit(ramp.ranks)[1] if is_timed else ramp._selector.limits()
        ramp._on_the_way = ramp._selector_for(ramp.limits)
        if ramp.strength and not ramp._has_work:
            ramp.strength.stop()
        return ramp

    @property
    def meter(self) -> SlopeMeter | None:
        """The part of the saliency that works within a step."""
        return self.saliency.meter if self.saliency else None

    @property
    def _has_work(self) -> bool:
        return any(each.budget < each.full for each in self.limits)

    @property
    def cost(self) -> float:
        """The cost of the channels that have not been chosen."""
        return self._analysis.cost_of(self.keep) - self._saved

    def logs(self) -> dict[str, float]:
        """Returns the cost, and the regularizer's strength."""
        return {"cost": self.cost, "strength": self.strength.value if self.strength else 0.0}

    def targets(self) -> dict[str, float]:
        """Returns the budget."""
        return {"budget": self.limits[0].budget}

    def status(self) -> str:
        """Returns the cost against the budget, as shares of the full cost."""
        full = self._analysis.full_cost
        return f"cost {self.cost / full:.1%} (budget {self.limits[0].budget / full:.1%})"

    def variables(self) -> dict[str, list[tf.Variable]]:
        """Returns what a step changes."""
        saliency = {"saliency": [self.meter.mean]} if self.meter else {}
        return {"fading": [self.fader.steps_left]} | saliency

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, besides the variables."""
        chosen, ranks = np.flatnonzero(~self.keep).tolist(), self.ranks[np.isfinite(self.ranks)]
        own = {"chosen": chosen, "ranks": ranks.tolist(), "costs": self.costs}
        return own | (self.strength.state() if self.strength else {})

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from a checkpoint."""
        self.keep = ~np.isin(np.arange(len(self.keep)), state["chosen"])
        self.ranks[np.isfinite(self.ranks)] = state["ranks"]
        self.costs = [(step, cost) for step, cost in state["costs"]]
        if self.strength:
            self.strength.set_state(state)

    def schedule(self, step: int) -> float:
        """Runs the round that is due before this step, if any. Returns the steps until the next."""
        if not self._has_work or step > self._ramp_steps:
            return math.inf
        if step == self._ramp_steps or (step and step % self._interval == 0):
            self.run_round(step)
        left = self._ramp_steps - step
        return min(self._interval - step % self._interval, left) if left else math.inf

    def run_round(self, step: int) -> None:
        """Sets the strength, and chooses the channels that start to fade at this step."""
        scores, is_last = self._analysis.scores(self.ranking.scores()), step == self._ramp_steps
        if self.strength and is_last:
            self.strength.stop()
        elif self.strength:
            alive = masks.alive_counts(self._analysis, np.where(self.keep, scores, 0))
            last, now = self._ramp(step - self._interval), self._ramp(step)
            self.strength.steer(alive, last, now, self._interval / self._ramp_steps)
        if is_last:
            keep = self._fit(scores)[0]
        else:
            keep = self._on_the_way.approach(scores, self.keep, self._ramp(step))
        self.ranks[self.keep] = scores[self.keep]
        self.keep = self._workers.agree(keep)
        self.costs.append((step, self.cost))
        self.fader.fade_all_but(self.keep)

    def count_splits(self, done: Cut) -> None:
        """Takes what a cut's factored layers save off the cost."""
        if done.result.structure.ranks:
            self._saved = self._analysis.cost_of(done.choice.keep) - done.result.cost_after

    def jump(self, step: int, keep: np.ndarray | None = None) -> None:
        """Goes to the budget at once, with no fade: to the mask `keep`, or by the ranking."""
        if keep is None:
            scores = self._analysis.scores(self.ranking.scores())
            keep = self._fit(scores)[0]
        self.keep = self._workers.agree(keep)
        self.costs.append((step, self.cost))
        if self.strength:
            self.strength.stop()

    def _fit(self, scores: np.ndarray) -> tuple[np.ndarray, list[Limit]]:
        def fit(limits: Sequence[Limit]) -> np.ndarray:
            return self._selector_for(limits).fit(scores, self.keep, limits)

        return timed.settle(self._analysis, self._selector, fit)

    def _selector_for(self, limits: Sequence[Limit]) -> Selector:
        return self._selector.sparing_bottlenecks(limits) if self.saliency else self._selector

    def _ramp(self, step: int) -> list[Limit]:
        progress = step / self._ramp_steps
        return [
            dataclasses.replace(each, budget=each.full * (each.budget / each.full) ** progress)
            for each in self.limits
            if each.budget < each.full
        ]
