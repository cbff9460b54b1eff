"""Finds the smallest model whose metric stays within a bound, by bisection on the budget."""

import dataclasses
import warnings

from morphtools._util.progress_bar import ProgressBar
from morphtools.errors import BudgetError, MorphtoolsError
from morphtools.one_shot.validation import Validation, direction
from morphtools.pruning.pruner import Pruner
from morphtools.pruning.result import Point, Result
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery.surgery import Surgery

# The search ends when the budgets that hold and that fail are this close, relative to the first.
_PRECISION = 0.04
_MOST_TRIES = 8
# Metrics are sums in single precision.
_ROUNDING = 1e-6


class DropSearch:
    """One search. `target` gives the cost and the widths, and has no budget."""

    def __init__(
        self, pruner: Pruner, target: Target, validation: Validation, metric: str, bar: ProgressBar
    ) -> None:
        self._pruner, self._target, self._validation = pruner, target, validation
        self._metric, self._bar = metric, bar
        self._curve = {1.0: Point(1.0, pruner.analysis.full_cost, validation.before)}

    def run(self, max_drop: float) -> tuple[Result, Surgery]:
        """Returns the smallest of the models tried that loses at most `max_drop`."""
        analysis, before = self._pruner.analysis, self._validation.before[self._metric]
        floors = Selector(analysis, self._target).widths.floors
        fails, holds = min(1.0, analysis.cost(floors) / analysis.full_cost * (1 + 1e-6)), 1.0
        lowest, sign = fails, direction(self._metric) or self._observed_direction(fails)
        best = None
        for _ in range(_MOST_TRIES):
            if holds - fails <= _PRECISION * holds:
                break
            share = (holds + fails) / 2
            tried = self._try(share)
            drop = sign * (before - tried[0].metrics_after[self._metric])
            if drop <= max_drop + _ROUNDING * abs(before):
                best, keep = tried, self._pruner.keep
                holds = max(lowest, min(share, tried[0].cost_after / tried[0].cost_before))
            else:
                fails = share
        if best is None:
            warnings.warn(
                f"Every cut that was tried changes {self._metric} by more than max_drop, so the "
                "result is as large as the model. Its curve shows what each cut loses.",
                stacklevel=3,
            )
            best = self._try(1.0)
        else:
            self._pruner.keep = keep
        curve = sorted(self._curve.values(), key=lambda point: point.cost)
        return dataclasses.replace(best[0], metric=self._metric, curve=curve), best[1]

    def _try(self, share: float) -> tuple[Result, Surgery]:
        try:
            result, surgery = self._pruner.cut(dataclasses.replace(self._target, budget=share))
        except BudgetError as error:
            # The lowest time is known only once the narrowest model has been timed.
            share = min(1.0, error.lowest / self._pruner.analysis.full_cost * (1 + _ROUNDING))
            result, surgery = self._pruner.cut(dataclasses.replace(self._target, budget=share))
        metrics = self._validation.evaluate(result.model)
        share = result.cost_after / result.cost_before
        self._curve[share] = Point(share, result.cost_after, metrics)
        self._bar.say(f"At {share:.1%} of the cost, {self._metric} is {metrics[self._metric]:.4g}.")
        return dataclasses.replace(result, metrics_after=metrics), surgery

    def _observed_direction(self, lowest: float) -> int:
        """The narrowest model is taken to be worse than the given one."""
        before = self._validation.before[self._metric]
        wrecked = self._try(lowest)[0].metrics_after[self._metric]
        if not (wrecked < before or wrecked > before):
            raise MorphtoolsError(
                f"Neither its name nor a deep cut tells whether a higher {self._metric} is better. "
                'Name another metric, such as metric="loss".'
            )
        return 1 if wrecked < before else -1
