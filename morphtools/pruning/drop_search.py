"""Finds the smallest model that stays within a bound, by bisection on the budget."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from morphtools._util import figures
from morphtools._util.progress_bar import ProgressBar
from morphtools.cutting.cut import Cut
from morphtools.errors import BudgetError, MorphtoolsError, look_up
from morphtools.outputs.fidelity import Fidelity, Judge
from morphtools.pruning.baseline import Baseline
from morphtools.report.result import Point
from morphtools.selection.analysis import Analysis
from morphtools.selection.target import Target

# With so many examples, one half chooses and the other gives the figures.
ENOUGH_TO_HALVE = 800
# The search ends when the budgets that hold and that fail are this close, relative to the first.
_PRECISION = 0.04
_MOST_TRIES, _MOST_RETREATS = 8, 3
# Metrics are sums in single precision.
_ROUNDING = 1e-6
# A loss of fidelity must be under this many times the bound, even at the end of its interval.
_LEEWAY = 1.5
# A metric must pass by so many standard errors, to hold on the other half too.
_MARGIN = 1.5


class Trial(NamedTuple):
    """How one model did: its figures, the key of the worst, and whether it is within the bound.

    Attributes:
        is_safe: Whether it is so by enough to be so on other examples.
    """

    figures: Mapping[str, float]
    metric: str
    holds: bool
    is_safe: bool


class Bound(Protocol):
    """A limit on how much worse a model may be."""

    def given(self) -> Mapping[str, float] | None:
        """Returns the given model's figures, unless they go without saying."""

    def trial(self, cut: Cut) -> Trial:
        """Measures a cut."""


@dataclasses.dataclass(frozen=True)
class MetricBound:
    """Bounds a compiled metric. With a `direction` of 0 it may not move either way."""

    baseline: Baseline
    metric: str
    direction: int
    max_drop: float
    is_checked: bool = False

    def given(self) -> Mapping[str, float]:
        return self.baseline.metrics

    def trial(self, cut: Cut) -> Trial:
        metrics = cut.metrics_on(self.baseline.data)
        before, after = self.baseline.metrics[self.metric], metrics[self.metric]
        drop = self.direction * (before - after) if self.direction else abs(before - after)
        margin = 0.0
        if self.is_checked and len(before.draws) == len(after.draws):
            error = figures.standard_error(np.subtract(before.draws, after.draws))
            margin = min(_MARGIN * error, self.max_drop / 2)
        most = self.max_drop + _ROUNDING * abs(before)
        return Trial(metrics, self.metric, drop <= most, drop + margin <= most)


@dataclasses.dataclass(frozen=True)
class FidelityBound:
    """Bounds one key of the fidelity, or by default that of every output."""

    judge: Judge
    metric: str | None
    max_drop: float

    def given(self) -> None:
        return None

    def trial(self, cut: Cut) -> Trial:
        return self.of(cut.fidelity_by(self.judge))

    def of(self, found: Fidelity) -> Trial:
        """Judges a fidelity that has been measured."""
        if self.metric is not None:
            look_up("metric", self.metric, found)
        if not (keys := [self.metric] if self.metric else found.bounded):
            raise MorphtoolsError(
                "max_drop has nothing to bound: the model's outputs are the same for all examples."
            )
        losses = {key: np.nan_to_num(found.loss(key), nan=np.inf) for key in keys}
        most = self.max_drop + _ROUNDING
        # Of few examples, no more can be asked than that all agree.
        flawless = 1 - figures.wilson(1, found.examples)[0] + _ROUNDING
        holds = all(loss <= most for loss, _ in losses.values())
        is_sure = all(
            worst <= max(_LEEWAY * most, flawless * found[key].is_share)
            for key, (_, worst) in losses.items()
        )
        return Trial(found, max(keys, key=lambda key: losses[key][0]), holds, holds and is_sure)


def check(max_drop: float | None, metric: str | None, has_data: bool, has_size: bool) -> None:
    """Raises unless a search can be made with these arguments, or none is asked for."""
    if max_drop is None:
        if metric is not None:
            raise MorphtoolsError("metric names what max_drop bounds, and there is no max_drop.")
        return
    is_number = isinstance(max_drop, numbers.Real) and not isinstance(max_drop, bool)
    if not is_number or not 0 <= max_drop < math.inf:
        raise MorphtoolsError(
            "max_drop must be a number from 0 up, such as 0.01 for one point of accuracy. "
            f"Found {max_drop!r}."
        )
    if has_size:
        raise MorphtoolsError("max_drop takes the place of a budget or a structure. Pass only one.")
    if not has_data:
        raise MorphtoolsError(
            "max_drop needs data or validation_data, on which to measure the drop."
        )


class Found(NamedTuple):
    """A search's result, and the figures to report of it.

    Attributes:
        is_fresh: Whether those are of examples that had no part in the choice.
    """

    cut: Cut
    figures: Mapping[str, float]
    is_fresh: bool


class DropSearch:
    """One search. `target` gives the cost and the widths, and has no budget.

    Args:
        lowest: The least that a cut can cost.
        finish: Turns a cut into what ships, and its costs into those to report.
    """

    def __init__(
        self,
        cut: Callable[[Target], Cut],
        analysis: Analysis,
        target: Target,
        lowest: float,
        bar: ProgressBar,
        finish: Callable[[Cut], Cut],
    ) -> None:
        self._finish = finish
        self._cut, self._analysis, self._target, self._bar = cut, analysis, target, bar
        self._lowest, self._curve = lowest, dict[float, Point]()

    def run(self, bound: Bound, check: Bound | None) -> Found:
        """Chooses by `bound`. `check` is the same on other examples, if there are enough."""
        analysis = self._analysis
        given = bound.given()
        fails, holds = min(1.0, self._lowest / analysis.full_cost * (1 + 1e-6)), 1.0
        lowest, best = fails, None
        for _ in range(_MOST_TRIES):
            if holds - fails <= _PRECISION * holds:
                break
            share = (holds + fails) / 2
            tried, trial, reached = self._try(share, bound)
            if trial.is_safe:
                best, holds = (tried, trial), max(lowest, min(share, reached))
            else:
                fails = share
        chosen, trial = best or self._try(1.0, bound)[:2]
        is_fresh = check is not None
        for left in reversed(range(_MOST_RETREATS + 1)) if check else ():
            assert check is not None
            if (trial := check.trial(chosen)).holds or holds == 1:
                break
            # The bound comes first, although the other half has then had a say.
            holds, is_fresh = holds**0.8 if left > 1 else 1.0, False
            chosen = self._try(holds, bound)[0]
        if holds == 1 and not trial.holds and chosen.result.quantization:
            raise MorphtoolsError(
                f"Quantizing alone loses more than max_drop: {trial.metric} is then "
                f"{trial.figures[trial.metric]:.4g}. Raise max_drop, or leave quantize out."
            )
        if given is not None:
            self._curve.setdefault(1.0, Point(1.0, chosen.result.cost_before, given))
        if holds == 1:
            chosen = chosen.warning(
                f"No cut that was tried is sure to keep {trial.metric} within max_drop, so the "
                "result is as large as the model. Its curve shows what each cut loses."
            )
        curve = sorted(self._curve.values(), key=lambda point: point.cost)
        return Found(chosen.with_result(metric=trial.metric, curve=curve), trial.figures, is_fresh)

    def _try(self, share: float, bound: Bound) -> tuple[Cut, Trial, float]:
        try:
            tried = self._cut(dataclasses.replace(self._target, budget=share))
        except BudgetError as error:
            # The lowest time is known only once the narrowest model has been timed.
            share = min(1.0, error.lowest / self._analysis.full_cost * (1 + _ROUNDING))
            tried = self._cut(dataclasses.replace(self._target, budget=share))
        reached, tried = _share_of(tried), self._finish(tried)
        trial, share = bound.trial(tried), _share_of(tried)
        self._curve[share] = Point(share, tried.result.cost_after, trial.figures)
        value = trial.figures[trial.metric]
        self._bar.say(f"At {share:.1%} of the cost, {trial.metric} is {value:.4g}.")
        return tried, trial, reached


def _share_of(cut: Cut) -> float:
    return cut.result.cost_after / cut.result.cost_before
