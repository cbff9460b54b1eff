"""Chooses which channels to keep: the alive ones, or the best that fit some budgets."""

import bisect
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from morphtools.errors import BudgetError
from morphtools.selection import bottlenecks, budgets, masks
from morphtools.selection.allowed_widths import Widths
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.ranking import Ranking
from morphtools.selection.target import Target

# Landing further than this share of the full cost under the budget is worth more tries.
_TOLERANCE = 0.002
_TRIED_FAMILIES, _PASSES, _REACH = 24, 3, 3
_REWEIGHTINGS = 6


class _Order(NamedTuple):
    """Removals, the least harmful for its saving first. Each takes one family down to a level."""

    families: np.ndarray
    levels: np.ndarray
    harms: np.ndarray

    def only(self, mask: np.ndarray) -> "_Order":
        return _Order(*(column[mask] for column in self))


class Selector:
    """Picks masks over an analysis's channels, among the counts that `Widths` allows.

    Args:
        ranking: What the scores to come are from, if not from the analysis's own.

    Attributes:
        widths: The counts that are allowed.
    """

    def __init__(
        self, analysis: Analysis, target: Target | None = None, ranking: Ranking | None = None
    ) -> None:
        self._analysis, self._channels = analysis, analysis.channels
        self.target = target or Target(cost=analysis.cost_name)
        self._ranking = ranking or analysis.ranking
        self._costs = [analysis.cost_named(name) for name in self.target.costs]
        self.widths = Widths(analysis, self.target, self._costs)
        self._looser: Selector | None = None

    def limits(self, saved: Sequence[float] = ()) -> list[Limit]:
        """Returns the limits that the budget stands for, once they are known to be reachable.

        Args:
            saved: For each cost, what factoring can save beyond the channels.
        """
        condition = self.target.describe_widths()
        advice = "Raise the budget, or free what holds that cost:"
        limits = []
        for name, cost, more in itertools.zip_longest(self.target.costs, self._costs, saved):
            full, lowest = cost(self._channels.sizes), cost(self.widths.floors) - (more or 0)
            given = self.target.budget_of(name)
            self._analysis.check_bounded(name, given)
            unit = self._analysis.costs.kinds[name].unit
            try:
                most = budgets.absolute(given, full, unit, lowest, condition, advice)
            except BudgetError as error:
                analysis = self._analysis.variant(self._analysis.ranking, name, may_be_empty=True)
                message = f"{error}{analysis.describe_lowest(self.widths.floors)}"
                raise BudgetError(message, error.budget, error.lowest) from None
            limits.append(Limit(name, cost, full, min(most, full)))
        return limits

    def sparing_bottlenecks(self, limits: Sequence[Limit]) -> "Selector":
        """Returns a selector that leaves thin bottlenecks near their widths in an even cut."""
        floors = bottlenecks.floors(self._analysis, self.widths, limits)
        spared = self._with_floors(floors)
        # One channel less is allowed where that uses up the budget.
        spared._looser = self._with_floors(self.widths.round_up(floors - 1, floors))
        return spared

    def alive(self, scores: np.ndarray) -> np.ndarray:
        """Keeps the channels that score above the threshold, and as few others as it can."""
        counts = self.widths.round_up(
            masks.alive_counts(self._analysis, scores), self._channels.sizes
        )
        counts = self._undo_useless_cuts(counts, self._channels.sizes)
        return masks.best(self._analysis, scores, np.ones(len(scores), bool), counts)

    def approach(self, scores: np.ndarray, keep: np.ndarray, limits: Sequence[Limit]) -> np.ndarray:
        """Drops the least useful of `keep` for as long as some cost stays above its limit."""
        start = self._channels.counts(keep)
        excess = np.array([max(-limit.room(start), 1e-9) for limit in limits])
        order = self._order(scores, keep, limits, excess)
        taken = max(self._removals_needed(start, order, limits) - 1, 0)
        return masks.best(self._analysis, scores, keep, self._after(start, order, taken))

    def fit(self, scores: np.ndarray, keep: np.ndarray, limits: Sequence[Limit]) -> np.ndarray:
        """Drops the least useful of `keep` until every cost is at or just under its limit."""
        start = self._channels.counts(keep)
        if _room(limits, start) >= 0:
            return keep
        prices, trials = np.ones(len(limits)), []
        for trial in range(_REWEIGHTINGS if len(limits) > 1 else 1):
            order = self._order(scores, keep, limits, prices)
            counts = self._settle(start, start, order, limits)
            trials.append(
                (order.harms[order.levels >= counts[order.families]].sum(), counts, order)
            )
            # A cost with room to spare should count for less in the ranking.
            rooms = np.array([limit.room(counts) for limit in limits])
            prices *= np.where(rooms > rooms.min() + _TOLERANCE, 0.1 ** (0.7**trial), 1)
        _, counts, order = min(trials, key=lambda each: each[0])
        counts = self._tighten(counts, start, order, limits)
        if self._looser:
            order = self._looser._order(scores, keep, limits, prices)
            counts = self._looser._tighten(counts, start, order, limits)
        return masks.best(self._analysis, scores, keep, self._undo_useless_cuts(counts, start))

    def _with_floors(self, floors: np.ndarray) -> "Selector":
        changed = copy.copy(self)
        changed.widths = copy.copy(self.widths)
        changed.widths.floors = floors
        return changed

    def _undo_useless_cuts(self, counts: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
        """Undoes each family's cut that saves nothing, as can happen where a cost has steps."""
        is_settled = not any(cost.has_steps for cost in self._costs)
        if not is_settled and all(cost(ceiling) <= cost(counts) for cost in self._costs):
            return ceiling
        while not is_settled:
            is_settled = True
            for family in self.widths.families:
                for wider in self._wider(counts, family, ceiling):
                    if all(cost(wider) <= cost(counts) for cost in self._costs):
                        counts, is_settled = wider, False
                        break
        return counts

    def _wider(self, counts: np.ndarray, family: int, ceiling: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the counts with one family at each of its next allowed levels."""
        while counts[family] < ceiling[family]:
            counts = self._moved(counts, family, counts[family] + 1, ceiling)
            yield counts

    def _order(
        self, scores: np.ndarray, keep: np.ndarray, limits: Sequence[Limit], prices: np.ndarray
    ) -> _Order:
        channels, tiny = self._channels, np.finfo(np.float32).tiny
        counts = channels.counts(keep)
        by_group = sum(
            price * limit.cost.gradient(counts) / (limit.full or 1)
            for price, limit in zip(prices, limits, strict=True)
        )
        savings = np.maximum(np.bincount(channels.families, by_group), tiny)
        columns = []
        for family in self.widths.families:
            spans = map(channels.span, np.flatnonzero(channels.families == family).tolist())
            ascending = np.array([np.sort(scores[span][keep[span]]) for span in spans], float)
            levels = np.arange(counts[family])[::-1]
            harms, is_alive = self._harms(ascending)
            # Among equals, all families shrink at the same pace.
            keys = is_alive, harms / savings[family], 1 - levels / counts[family]
            table = np.array([np.full(len(levels), family), levels, harms, *keys])
            columns.append(table[:, levels >= self.widths.floors[family]])
        table = np.hstack(columns)
        families, levels, harms = table[:3, np.lexsort(table[:2:-1])]
        return _Order(families.astype(int), levels.astype(int), harms)

    def _harms(self, ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the harm of each removal from a family, and whether it takes an alive channel."""
        if self._ranking.compares_across_layers:
            return ascending.sum(0), np.ones(ascending.shape[1], bool)
        # Gammas of different layers are on different scales. So a channel's harm is its share of
        # the energy left in its family (Lee et al., LAMP, arXiv 2010.07611).
        energy = (ascending**2).sum(0)
        left = np.maximum(np.cumsum(energy[::-1])[::-1], np.finfo(np.float32).tiny)
        return energy / left, ascending.max(0) > self._ranking.threshold

    def _after(self, counts: np.ndarray, order: _Order, taken: int) -> np.ndarray:
        lowered = counts.copy()
        np.minimum.at(lowered, order.families[:taken], order.levels[:taken])
        return self.widths.round_up(lowered[self._channels.families], counts)

    def _removals_needed(self, counts: np.ndarray, order: _Order, limits: Sequence[Limit]) -> int:
        def fits(taken: int) -> bool:
            return _room(limits, self._after(counts, order, taken)) >= 0

        return bisect.bisect_left(range(len(order.levels)), True, key=fits)

    def _settle(
        self, counts: np.ndarray, ceiling: np.ndarray, order: _Order, limits: Sequence[Limit]
    ) -> np.ndarray:
        """Removes until the limits hold, then gives back what fits, the most harmful first."""
        counts = self._after(counts, order, self._removals_needed(counts, order, limits))
        removed, full = order.only(order.levels >= counts[order.families]), set()
        for family, level in zip(removed.families[::-1], removed.levels[::-1], strict=True):
            if family not in full and counts[family] <= level:
                trial = self._moved(counts, family, level + 1, ceiling)
                if _room(limits, trial) >= 0:
                    counts = trial
                else:
                    full.add(family)
        return counts

    def _tighten(
        self, counts: np.ndarray, ceiling: np.ndarray, order: _Order, limits: Sequence[Limit]
    ) -> np.ndarray:
        """Where the steps are coarse, moves single families a little, and settles the others."""
        is_gone = order.levels >= counts[order.families]
        # Those nearest to the border between what went and what stays are the least harm to move.
        distances = np.abs(np.arange(len(is_gone)) - is_gone.sum())
        nearest = dict.fromkeys(order.families[np.argsort(distances, kind="stable")].tolist())
        for family in (list(nearest) * _PASSES)[:_TRIED_FAMILIES]:
            others = order.only(order.families != family)
            for levels in (
                range(counts[family] + 1, ceiling[family] + 1),
                range(counts[family] - 1, self.widths.floors[family] - 1, -1),
            ):
                if _room(limits, counts) <= _TOLERANCE:
                    return counts
                moves = (self._moved(counts, family, level, ceiling) for level in levels)
                for moved in itertools.islice(_changes(moves, family, counts[family]), _REACH):
                    trial = self._settle(moved, ceiling, others, limits)
                    if 0 <= _room(limits, trial) < _room(limits, counts):
                        counts = trial
                        break
        return counts

    def _moved(
        self, counts: np.ndarray, family: int, level: int, ceiling: np.ndarray
    ) -> np.ndarray:
        wanted = np.where(self._channels.families == family, level, counts)
        return self.widths.round_up(wanted, ceiling)


def _changes(moves: Iterable[np.ndarray], family: int, count: int) -> Iterator[np.ndarray]:
    """Leaves out the moves that rounding makes the same as the one before."""
    for moved in moves:
        if moved[family] != count:
            count = moved[family]
            yield moved


def _room(limits: Sequence[Limit], counts: np.ndarray) -> float:
    return min(limit.room(counts) for limit in limits)
