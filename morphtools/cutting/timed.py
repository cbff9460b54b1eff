"""Meets a budget of measured time: chooses widths, times that cut, and corrects."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from morphtools._util import amounts
from morphtools.costs.cost import Cost
from morphtools.costs.measured_time import NANOSECONDS, MeasuredTime, Timing
from morphtools.errors import BudgetError, MorphtoolsError, RebuildError
from morphtools.keras_compat.protocols import Model
from morphtools.selection import masks
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery import gate_edits, obstacles, proof
from morphtools.surgery.planning import Shapes

# Returns the mask of the channels that stay under some limits.
Chooser = Callable[[Sequence[Limit]], np.ndarray]

# As shares of the budget. The aim is under it, so that it also holds when others time the result.
_AIM, _NEAR_ENOUGH = 0.965, 0.925
# The same where the very file that ships is timed.
_FOR_A_FILE = 0.975, 0.95
# The tries to get near the budget, and those to get under it at all.
_TRIES, _MOST_TRIES = 4, 8


def is_timed(analysis: Analysis, target: Target) -> bool:
    """Returns whether any of a target's costs is measured on a runtime."""
    return any(isinstance(analysis.cost_named(name), MeasuredTime) for name in target.costs)


def margins(cost: Cost) -> tuple[float, float]:
    """Returns the share of a budget to aim for, and the one that is near enough."""
    if not isinstance(cost, MeasuredTime):
        return 1, _NEAR_ENOUGH
    return _FOR_A_FILE if cost.bench.times_files else (_AIM, _NEAR_ENOUGH)


def settle(
    analysis: Analysis, selector: Selector, choose: Chooser
) -> tuple[np.ndarray, list[Limit]]:
    """Returns what `choose` keeps under the selector's budgets, and the limits that they stand for.

    Under a budget of time it is called a few times, and each choice is timed as a plain cut.
    """
    if not is_timed(analysis, selector.target):
        limits = selector.limits()
        return choose(limits), limits
    if obstacles.obstacle(getattr(analysis.graph, "model", None)) is not None:
        warnings.warn(
            "The model cannot be cut here, so the widths meet the budget by the times of single "
            "ops only. Time the model that you build from them.",
            stacklevel=2,
        )
        limits = selector.limits()
        return choose(limits), limits
    search = _Search(analysis, selector, choose)
    try:
        return search.run(), search.limits
    except RebuildError:
        # The caller's own cut fails in the same way, and knows what to do about it.
        return search.tried, search.limits


def timing_of(
    analysis: Analysis, keep: np.ndarray, limits: Sequence[Limit], model: Model
) -> Timing | None:
    """Returns the time before and after the cut to `model`, if time is among the costs."""
    for cost in (analysis.cost, *(limit.cost for limit in limits)):
        if isinstance(cost, MeasuredTime):
            return cost.confirm(analysis.channels.counts(keep), lambda: model)
    return None


class _Search:
    """The tries for one budget.

    Attributes:
        tried: The mask that was cut to last.
    """

    def __init__(self, analysis: Analysis, selector: Selector, choose: Chooser) -> None:
        self._analysis, self._selector, self._choose = analysis, selector, choose
        cost = analysis.cost_named("time")
        assert isinstance(cost, MeasuredTime)
        self._cost, self._floors = cost, selector.widths.floors
        given = selector.target.budget_of("time")
        self._most = given * cost.full if given <= 1 else given
        self.tried = np.ones(analysis.channels.count, bool)
        self.limits: list[Limit] = []

    def run(self) -> np.ndarray:
        cost, most = self._cost, self._most
        share, near_enough = margins(cost)
        aim = most * share if most < cost.full else math.inf
        fitting: dict[float, np.ndarray] = {}
        for tries in range(1, _MOST_TRIES + 1):
            if cost(self._floors) > most:
                if fitting:
                    break
                self._check_floors()
            self.limits = self._selector.limits()
            reachable = max(aim, cost(self._floors))
            keep = self._choose(
                [
                    dataclasses.replace(each, budget=min(reachable, each.full))
                    if each.cost is cost
                    else each
                    for each in self.limits
                ]
            )
            if aim == math.inf:
                return keep
            expected, taken = cost(self._analysis.channels.counts(keep)), self._time(keep)
            if taken <= most:
                fitting[taken] = keep
                # If the table was right, then coarse steps or another budget keep it this low.
                if taken >= min(near_enough * most, 0.98 * expected):
                    break
            if tries >= _TRIES:
                if fitting:
                    break
                aim *= 0.9
        if not fitting:
            return self._check_floors(is_last_resort=True)
        return fitting[max(fitting)]

    def _time(self, keep: np.ndarray) -> float:
        analysis, self.tried = self._analysis, keep

        def build() -> Model:
            shapes = Shapes(analysis.channels, keep)
            surgery = gate_edits.cut(analysis.graph, shapes)
            proof.prove(analysis.graph, shapes, surgery)
            return surgery.model

        timing = self._cost.confirm(analysis.channels.counts(keep), build)
        self._cost.bench.say(
            f"A cut takes {timing.after / timing.before:.1%} of the time, ± {timing.spread:.1%}. "
            f"The budget is {self._most / self._cost.full:.1%}."
        )
        return timing.after * NANOSECONDS

    def _check_floors(self, is_last_resort: bool = False) -> np.ndarray:
        """Times the narrowest model, and raises unless it meets the budget."""
        analysis, cost = self._analysis, self._cost
        everything = np.ones(analysis.channels.count, bool)
        keep = masks.best(analysis, analysis.scores(), everything, self._floors)
        lowest = self._time(keep)
        if lowest > self._most:
            raise self._unreachable(lowest)
        if is_last_resort:
            raise MorphtoolsError(
                f"None of {_MOST_TRIES} cuts met the budget of {amounts.duration(self._most)} on "
                f"{cost.bench.description}, although the narrowest model takes "
                f"{amounts.duration(lowest)}. The times do not follow the widths, or are too "
                "noisy. Try again on a quiet machine, or with a lower budget."
            )
        return keep

    def _unreachable(self, lowest: float) -> BudgetError:
        cost = self._cost
        by_op: dict[str, float] = collections.defaultdict(float)
        for node, time in zip(cost.nodes, cost.each(self._floors), strict=True):
            by_op[f"{node.type} in {node.layer!r}"] += time
        total = sum(by_op.values()) or 1
        holders = sorted(by_op, key=lambda op: -by_op[op])[:5]
        listed = ", ".join(f"{op} ({by_op[op] / total:.0%})" for op in holders)
        return BudgetError(
            f"The budget of {amounts.duration(self._most)} cannot be reached on "
            f"{cost.bench.description}. The lowest time possible"
            f"{self._selector.target.describe_widths()} is {amounts.duration(lowest)}, or "
            f"{lowest / cost.full:.3g} of the model's {amounts.duration(cost.full)}. "
            f"{'It is spent' if cost.bench.runtime else 'By their sizes, it is spent'} mostly on "
            f"{listed}, each with the ops around it. Raise the budget, or free the frozen "
            f"channels:{self._analysis.describe_frozen()}",
            budget=self._most,
            lowest=lowest,
        )
