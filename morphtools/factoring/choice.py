"""Spends one budget on ranks and on channels, by the harm of each for what it saves.

A rank's saving is not convex, since a mild split costs more than the whole layer. So each layer
takes the form and rank with the least harm + multiplier * cost, and the multiplier is bisected.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from morphtools.channels.channel_map import Axis, full_size
from morphtools.costs.cost import Cost
from morphtools.costs.op_widths import OpWidths
from morphtools.costs.products import Width
from morphtools.factoring.candidates import Candidate, Split, Splits
from morphtools.factoring.prices import Prices
from morphtools.factoring.rank_harms import Harms
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.selector import Selector

# A split must save this share of its layer, to be worth a second op.
_LEAST_SAVING = 0.1
# Where a pair pays up to this rank or more, ranks are multiples of the step, as kernels like.
_WIDE, _STEP = 48, 8
# The harm of a layer that no data reached, which is split only if nothing else meets the budget.
_UNKNOWN = 1e9
_BISECTIONS, _ROUNDS, _REWEIGHTINGS = 24, 3, 4
_MULTIPLIERS = 1e-12, 1e15
WHOLE = -1


class Menu:
    """Every split of every layer, with its price under each of a target's costs.

    A pick is an array with one index into these for each layer, or `WHOLE`.
    """

    def __init__(self, analysis: Analysis, selector: Selector, found: Sequence[Candidate]) -> None:
        self.candidates, target = found, selector.target
        pricers = [Prices(analysis, name, found) for name in target.costs]
        self.splits: list[Split] = []
        owners, sizes, columns = list[int](), list[tuple[int, int]](), []
        columns.append(np.zeros((len(pricers), 2, 0)))
        self._whole = np.zeros((len(pricers), len(found)))
        for owner, each in enumerate(found):
            for form in each.forms:
                shape = each.layout(form).shape(*each.shape)
                if len(ranks := _ranks(*shape, target.round_to, target.min_width)):
                    prices = [pricer.of(each, form, ranks) for pricer in pricers]
                    self._whole[:, owner] = [price.whole for price in prices]
                    parts = [np.outer([p.first, 1 - p.first], p.by_rank) for p in prices]
                    columns.append(np.array(parts))
                    self.splits += [Split(form, rank) for rank in ranks.tolist()]
                    owners, sizes = owners + [owner] * len(ranks), sizes + [shape] * len(ranks)
        self.owners, self._sizes = np.array(owners, int), np.array(sizes).reshape(-1, 2).T
        self._ranks = np.array([each.rank for each in self.splits])
        self._first, self._second = np.concatenate(columns, 2).swapaxes(0, 1)
        widths = [_widths(analysis, each) for each in found]
        self._widths = OpWidths(widths, len(analysis.channels.sizes))
        self._full = np.array([list(map(full_size, each)) for each in widths]).reshape(-1, 2).T

    def savings(self, counts: np.ndarray, at: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns what some splits save under each cost. One that is wider than its layer loses."""
        owners = self.owners[at]
        x, y = (np.array(self._widths(counts)) / self._full)[:, owners]
        saved = self._whole[:, owners] * x * y - self._first[:, at] * x - self._second[:, at] * y
        fits = self._ranks[at] < np.minimum(self._sizes[0, at] * x, self._sizes[1, at] * y)
        return np.where(fits, saved, np.minimum(saved, 0))

    def slopes(self, counts: np.ndarray, at: np.ndarray, cost: int) -> np.ndarray:
        """Returns the gradient of the sum of some splits' savings under one cost."""
        owners, by_width = self.owners[at], np.zeros(self._full.shape)
        x, y = (np.array(self._widths(counts)) / self._full)[:, owners]
        whole = self._whole[cost, owners]
        by_width[:, owners] = whole * y - self._first[cost, at], whole * x - self._second[cost, at]
        return self._widths.by_group(*by_width / self._full)

    def worthwhile(
        self, counts: np.ndarray, weights: np.ndarray, at: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Returns the weighted savings, with 0 for those that are too small."""
        shares = np.prod(np.array(self._widths(counts)) / self._full, 0)
        saved, whole = weights @ self.savings(counts, at), weights @ self._whole * shares
        return np.where(saved >= _LEAST_SAVING * whole[self.owners[at]], saved, 0)

    def best(self, gains: np.ndarray) -> np.ndarray:
        """Returns for each layer the split with the largest gain, if that is above 0."""
        order = np.lexsort((gains, self.owners))
        lasts = order[np.diff(self.owners[order], append=-1) != 0]
        return lasts[gains[lasts] > 0]

    def named(self, pick: np.ndarray) -> Splits:
        """Returns the splits of a pick."""
        return {self.candidates[self.owners[at]]: self.splits[at] for at in pick}


@dataclasses.dataclass(frozen=True)
class SplitCost:
    """As much of a `Cost` as a selector needs, with some layers factored where that still pays."""

    base: Cost
    menu: Menu
    pick: np.ndarray
    index: int
    weights: np.ndarray

    def paying(self, counts: np.ndarray) -> np.ndarray:
        """Returns those of the pick that save anything at these counts."""
        return self.pick[self.weights @ self.menu.savings(counts, self.pick) > 0]

    def __call__(self, counts: np.ndarray) -> float:
        saved = self.menu.savings(counts, self.pick)
        return self.base(counts) - saved[self.index, self.weights @ saved > 0].sum()

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        slopes = self.menu.slopes(counts, self.paying(counts), self.index)
        return np.maximum(self.base.gradient(counts) - slopes, 0)


class Selection(NamedTuple):
    """The channels that stay, the splits, and the loss that they should come to."""

    keep: np.ndarray
    splits: Splits
    harm: float
    costs: Sequence[float]


class Chooser:
    """Picks masks and splits for one analysis and target."""

    def __init__(self, analysis: Analysis, selector: Selector, found: Sequence[Candidate]) -> None:
        self._analysis, self._selector, self._channels = analysis, selector, analysis.channels
        self._menu, self._floors = Menu(analysis, selector, found), selector.widths.floors

    def most_saved(self) -> list[float]:
        """Returns for each cost what splits can save in the narrowest model."""
        costs, menu = np.eye(len(self._selector.target.costs)), self._menu
        gains = (menu.worthwhile(self._floors, weights) for weights in costs)
        return [float(each[menu.best(each)].sum()) for each in gains]

    def choose(
        self, limits: Sequence[Limit], harms: Harms
    ) -> tuple[Selection | None, Selection | None]:
        """Returns selections within the limits: the best with splits, and the best with none."""
        menu, self._scores = self._menu, self._analysis.scores()
        self._harms = np.array(
            [
                harms[key][rank] if (key := (menu.candidates[owner], form)) in harms else _UNKNOWN
                for owner, (form, rank) in zip(menu.owners, menu.splits, strict=True)
            ]
        )
        self._steps = np.hstack([np.zeros((2, 0)), *self._channel_steps()])
        weights, found = np.array([1 / (each.full or 1) for each in limits]), list[Selection]()
        for trial in range(_REWEIGHTINGS if len(limits) > 1 else 1):
            own = [self._settled(pick, limits, weights) for pick in self._picks(limits, weights)]
            found += filter(None, own)
            if len(limits) > 1 and (last := own[-1]) is not None:
                # A cost with room to spare should count for less.
                rooms = np.array(
                    [(e.budget - c) / e.full for e, c in zip(limits, last.costs, strict=True)]
                )
                weights = weights * np.where(rooms > rooms.min() + 0.005, 0.1 ** (0.7**trial), 1)
        split = min((e for e in found if e.splits), key=lambda each: each.harm, default=None)
        return split, self._settled(np.zeros(0, int), limits, weights)

    def _channel_steps(self) -> Iterator[np.ndarray]:
        """Yields for each family its number, over the harm of each removal that it allows."""
        channels = self._channels
        for family in self._selector.widths.families:
            spans = map(channels.span, np.flatnonzero(channels.families == family).tolist())
            harms = np.sum([np.sort(self._scores[span]) for span in spans], 0)
            harms = harms[: channels.sizes[family] - self._floors[family]]
            yield np.array([np.full(len(harms), family), harms])

    def _picks(self, limits: Sequence[Limit], weights: np.ndarray) -> list[np.ndarray]:
        """Returns those just short of the limits, and just within them."""
        (low, high), picks = np.log(_MULTIPLIERS), {}
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            counts, pick = self._at(np.exp(middle), limits, weights)
            fits = all(each.room(counts) >= 0 for each in self._limits(pick, limits, weights))
            low, high = (low, middle) if fits else (middle, high)
            picks[fits] = pick
        picks.setdefault(True, self._menu.best(self._menu.worthwhile(self._floors, weights)))
        return [picks[fits] for fits in sorted(picks)]

    def _at(
        self, multiplier: float, limits: Sequence[Limit], weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lets ranks and channels answer each other. Each goes first once, and the better wins."""
        menu, sizes, found = self._menu, self._channels.sizes, []
        families, harms = self._steps[0].astype(int), self._steps[1]
        for ranks_first in (False, True):
            counts, pick = sizes, np.zeros(0, int)
            for turn in range(ranks_first, 2 * _ROUNDS):
                if turn % 2:
                    pick = menu.best(multiplier * menu.worthwhile(counts, weights) - self._harms)
                    continue
                costs = [each.cost for each in self._limits(pick, limits, weights)]
                slopes = weights @ np.array([each.gradient(counts) for each in costs])
                goes = harms < multiplier * np.bincount(self._channels.families, slopes)[families]
                counts = (
                    sizes
                    - np.bincount(families[goes], minlength=len(sizes))[self._channels.families]
                )
            spent = weights @ [each.cost(counts) for each in self._limits(pick, limits, weights)]
            total = harms[goes].sum() + self._harms[pick].sum() + multiplier * spent
            found.append((total, counts, pick))
        return min(found, key=lambda each: each[0])[1:]

    def _limits(
        self, pick: np.ndarray, limits: Sequence[Limit], weights: np.ndarray
    ) -> list[Limit]:
        return [
            dataclasses.replace(
                each, cost=cast(Cost, SplitCost(each.cost, self._menu, pick, index, weights))
            )
            for index, each in enumerate(limits)
        ]

    def _settled(
        self, pick: np.ndarray, limits: Sequence[Limit], weights: np.ndarray
    ) -> Selection | None:
        """Lets the channels land on the limits, and gives what is left over back to the ranks."""
        own, keep = self._limits(pick, limits, weights), np.ones(self._channels.count, bool)
        if any(each.room(self._floors) < 0 for each in own):
            return None
        keep = self._selector.fit(self._scores, keep, own if len(pick) else limits)
        counts = self._channels.counts(keep)
        pick = pick[weights @ self._menu.savings(counts, pick) > 0]
        pick = self._raised(pick, counts, limits, weights)
        costs = [each.cost(counts) for each in self._limits(pick, limits, weights)]
        if any(cost > each.budget for cost, each in zip(costs, limits, strict=True)):
            return None
        harm = self._scores[~keep].sum() + self._harms[pick].sum()
        return Selection(keep, self._menu.named(pick), float(harm), costs)

    def _raised(
        self, pick: np.ndarray, counts: np.ndarray, limits: Sequence[Limit], weights: np.ndarray
    ) -> np.ndarray:
        menu = self._menu
        # One more entry stands for a layer that is whole.
        saved = np.pad(menu.savings(counts), ((0, 0), (0, 1)))
        harms, is_open = np.append(self._harms, 0), menu.worthwhile(counts, weights) > 0
        needed = np.array([each.cost(counts) - each.budget for each in limits])
        while len(pick):
            now = np.full(len(menu.candidates), WHOLE)
            now[menu.owners[pick]] = pick
            news = np.flatnonzero(is_open & (now[menu.owners] != WHOLE))
            olds, news = (
                np.append(now[menu.owners[news]], pick),
                np.append(news, [WHOLE] * len(pick)),
            )
            spent, gains = saved[:, olds] - saved[:, news], harms[olds] - harms[news]
            fits = (spent <= (saved[:, pick].sum(1) - needed)[:, None]).all(0)
            if not (fits := fits & ((gains > 0) | (news == WHOLE))).any():
                break
            move = np.where(fits, gains / np.maximum(weights @ spent, 1e-12), -1).argmax()
            pick = np.where(pick == olds[move], news[move], pick)
            pick = pick[pick != WHOLE]
        return pick


def _ranks(rows: int, columns: int, round_to: int, min_width: int) -> np.ndarray:
    most = min(rows * columns // (rows + columns), rows - 1, columns - 1)
    step = round_to if round_to > 1 or most < _WIDE else _STEP
    ranks = np.arange(step, most + 1, step)
    return ranks[ranks >= min_width]


def _widths(analysis: Analysis, candidate: Candidate) -> tuple[Width, Width]:
    """Returns the axis among a kernel's inputs that may shrink, and that among its outputs."""
    axes, prunable = analysis.channels.weights[candidate.weight], set(analysis.prunable)
    free: dict[int, Axis] = {at: axis for at, axis in axes.items() if axis.groups & prunable}
    x, y = (next((free[at] for at in side if at in free), 1) for side in candidate.axes)
    return x, y
