"""Reads a budget, and widens a structure up to one."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from morphtools.channels.channel_map import Axis, size_at
from morphtools.costs.cost import Cost
from morphtools.errors import BudgetError, MorphtoolsError, amount
from morphtools.selection.analysis import Analysis
from morphtools.selection.target import checked


@dataclasses.dataclass(frozen=True)
class Limit:
    """A cost, what it is for the whole model, and what it may be at most."""

    name: str
    cost: Cost
    full: float
    budget: float

    def room(self, counts: np.ndarray) -> float:
        """Returns how far these counts are under the budget, as a share of the full cost."""
        return (self.budget - self.cost(counts)) / (self.full or 1)


def absolute(
    budget: float | None, full: float, unit: str, lowest: float, condition: str, advice: str
) -> float:
    """Returns the cost that a budget stands for, once it is known to be `lowest` or more."""
    budget = checked(budget)
    target = budget * full if budget <= 1 else budget
    if target < lowest:
        # Rounded up, so that the share in the message is itself a budget that works.
        share = math.ceil(lowest / full * 1e4) / 1e4
        raise BudgetError(
            f"The budget {budget:g} ({amount(target)} {unit}) cannot be reached. The lowest cost "
            f"possible{condition} is {amount(lowest)} {unit}, or {share:g} of the model's "
            f"{amount(full)}. {advice}",
            budget=target,
            lowest=lowest,
        )
    return target


def expand(
    analysis: Analysis, layers: Mapping[str, Axis | int], keep: np.ndarray, budget: float
) -> dict[str, int]:
    """Returns the widths after scaling what `keep` keeps by the largest factor that fits."""
    analysis.check_bounded(analysis.cost_name, checked(budget))
    start = analysis.channels.counts(keep)
    advice = "Expanding only widens: raise the budget."
    full, lowest = analysis.full_cost, analysis.cost(start)
    target = absolute(budget, full, analysis.unit, lowest, " with this structure", advice)
    if math.isinf(target):
        raise MorphtoolsError("Expanding needs a finite budget.")

    def scaled(factor: float) -> np.ndarray:
        counts = start.astype(float)
        counts[analysis.prunable] = np.floor(factor * counts[analysis.prunable])
        return counts

    low, high = 1.0, 2.0
    while analysis.cost(scaled(low)) < analysis.cost(scaled(high)) <= target:
        low, high = high, 2 * high
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if analysis.cost(scaled(middle)) <= target else (low, middle)
    counts = scaled(low)
    return {name: size_at(width, counts) for name, width in layers.items()}
