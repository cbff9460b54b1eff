"""Chooses which channels to keep: the alive ones, or the best that fit a budget."""

import bisect

import numpy as np

from morphtools.errors import check_count
from morphtools.regularizers import budgets
from morphtools.regularizers.analysis import Analysis

# Landing further than this share of the full cost under the budget is worth a second try.
_TOLERANCE = 0.002

# Takes this many channels from this group.
Step = tuple[int, int]


class Selector:
    """Picks masks over an analysis's channels. No layer is ever emptied.

    A group that loses channels keeps a multiple of `round_to`.
    """

    def __init__(self, analysis: Analysis, round_to: int) -> None:
        check_count("round_to", round_to)
        self._analysis = analysis
        self._channels = analysis.channels
        self._round_to = int(round_to)
        self._threshold = analysis.threshold
        self._floors = self._find_floors(analysis.scores())

    def absolute(self, budget: float) -> float:
        """Returns the cost that a budget stands for, once it is known to be reachable."""
        analysis = self._analysis
        rounding = f" with round_to={self._round_to}" if self._round_to > 1 else ""
        advice = f"Raise the budget, or free the frozen channels:{analysis.describe_frozen()}"
        target = budgets.absolute(analysis, budget, analysis.cost(self._floors), rounding, advice)
        return min(target, analysis.full_cost)

    def alive(self, scores: np.ndarray) -> np.ndarray:
        """Keeps the channels that score above the threshold."""
        counts = self._channels.counts(scores > self._threshold)
        counts = np.minimum(-(-counts // self._round_to) * self._round_to, self._channels.sizes)
        return self._best(scores, np.ones(len(scores), bool), np.maximum(counts, self._floors))

    def approach(self, scores: np.ndarray, keep: np.ndarray, target: float) -> np.ndarray:
        """Drops the least useful of `keep` for as long as the cost stays at `target` or above."""
        counts = self._channels.counts(keep)
        steps = self._steps(scores, keep)
        taken = self._steps_needed(counts, steps, target)
        return self._best(scores, keep, _after(counts, steps[: max(taken - 1, 0)]))

    def fit(self, scores: np.ndarray, keep: np.ndarray, target: float) -> np.ndarray:
        """Drops the least useful of `keep` until the cost is just at or under `target`."""
        cost = self._analysis.cost
        start = self._channels.counts(keep)
        steps = self._steps(scores, keep)
        taken = steps[: self._steps_needed(start, steps, target)]
        counts = self._give_back(_after(start, taken), taken, target)
        if taken and target - cost(counts) > _TOLERANCE * self._analysis.full_cost:
            # The steps are coarse here. Try smaller ones from further down the order, and try
            # one more step in each group, which may make room for channels of the others.
            crept = self._creep(_after(start, taken[:-1]), steps[len(taken) - 1 :], target)
            trials = [(crept, -1)] + [
                (_after(counts, [step]), step[0]) for step in _next_steps(start, counts, steps)
            ]
            for trial, spared in trials:
                undo = [step for step in _taken_between(start, trial, steps) if step[0] != spared]
                counts = max(counts, self._give_back(trial, undo, target), key=cost)
                if target - cost(counts) <= _TOLERANCE * self._analysis.full_cost:
                    break
        return self._best(scores, keep, counts)

    def _find_floors(self, scores: np.ndarray) -> np.ndarray:
        """Returns the fewest channels that each group may keep."""
        sizes = self._channels.sizes
        floors = sizes.copy()
        floors[self._analysis.prunable] = 0
        axes = {axis: None for each in self._channels.weights.values() for axis in each.values()}
        for groups in sorted((sorted(axis.groups) for axis in axes), key=len):
            if not floors[groups].any():
                best = max(groups, key=lambda group: scores[self._channels.span(group)].max())
                floors[best] = min(self._round_to, sizes[best])
        return floors

    def _steps(self, scores: np.ndarray, keep: np.ndarray) -> list[Step]:
        """Lists every removal that is still possible, the least harmful for its saving first."""
        counts = self._channels.counts(keep)
        savings = self._analysis.cost.gradient(counts)
        ranked = []
        for group in self._analysis.prunable:
            span = self._channels.span(group)
            ascending = np.sort(scores[span][keep[span]]).astype(float)
            # Gammas of different layers are on different scales. So a channel's harm is its share
            # of the energy left in its group (Lee et al., LAMP, arXiv 2010.07611).
            energy = ascending**2
            harm = energy / np.maximum(np.cumsum(energy[::-1])[::-1], np.finfo(float).tiny)
            harm /= max(savings[group], np.finfo(np.float32).tiny)
            done, rank = 0, (False, 0.0)
            while counts[group] - done > self._floors[group]:
                size = int((counts[group] - done) % self._round_to or self._round_to)
                done += size
                is_alive = bool(ascending[done - 1] > self._threshold)
                rank = max(rank, (is_alive, float(harm[done - size : done].mean())))
                # Among equals, all groups shrink at the same pace.
                ranked.append((*rank, done / counts[group], group, size))
        return [(group, size) for *_, group, size in sorted(ranked)]

    def _steps_needed(self, counts: np.ndarray, steps: list[Step], target: float) -> int:
        def fits(taken: int) -> bool:
            return self._analysis.cost(_after(counts, steps[:taken])) <= target

        return bisect.bisect_left(range(len(steps)), True, key=fits)

    def _give_back(self, counts: np.ndarray, taken: list[Step], target: float) -> np.ndarray:
        """Undoes the steps that the target leaves room for, the most harmful first."""
        counts, full = counts.copy(), set()
        for group, size in reversed(taken):
            if group not in full:
                counts[group] += size
                if self._analysis.cost(counts) > target:
                    counts[group] -= size
                    full.add(group)
        return counts

    def _creep(self, counts: np.ndarray, steps: list[Step], target: float) -> np.ndarray:
        """Takes the steps that stay above the target, then the one that passes it by the least."""
        cost = self._analysis.cost
        blocked: dict[int, int] = {}
        for group, size in steps:
            if group not in blocked:
                trial = _after(counts, [(group, size)])
                if cost(trial) > target:
                    counts = trial
                else:
                    blocked[group] = size
        endings = [_after(counts, [step]) for step in blocked.items()]
        return max(endings, key=cost)

    def _best(self, scores: np.ndarray, keep: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Narrows `keep` to the highest-scoring `counts[group]` channels of each group."""
        best = keep.copy()
        for group in self._analysis.prunable:
            span = self._channels.span(group)
            order = np.argsort(-np.where(keep[span], scores[span], -1), kind="stable")
            best[span.start + order[counts[group] :]] = False
        return best


def _after(counts: np.ndarray, steps: list[Step]) -> np.ndarray:
    groups, sizes = np.array(steps, int).reshape(-1, 2).T
    return counts - np.bincount(groups, sizes, len(counts)).astype(int)


def _taken_between(start: np.ndarray, end: np.ndarray, steps: list[Step]) -> list[Step]:
    """Returns the steps, in order, that lead from one set of counts to another."""
    left, taken = start - end, []
    for group, size in steps:
        if left[group] > 0:
            left[group] -= size
            taken.append((group, size))
    return taken


def _next_steps(start: np.ndarray, end: np.ndarray, steps: list[Step]) -> list[Step]:
    """Returns, in order, each group's first step beyond those that lead from `start` to `end`."""
    left, following = start - end, []
    for group, size in steps:
        if left[group] == 0:
            following.append((group, size))
        left[group] -= size
    return following
