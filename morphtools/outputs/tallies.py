"""Sums up, batch by batch, how well one output agrees with the given model's.

Examples are dealt into groups, over which the intervals are worked out.
"""

import math
from typing import Protocol

import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf

from morphtools._util import figures
from morphtools._util.figures import Figure
from morphtools.outputs.kinds import Kind

GROUPS = 64
_NEIGHBOURS, _MOST_VECTORS = 10, 4096
# Probabilities are taken to be at least this. Single precision resolves no less beside 1.
_TINY, _TINY_BESIDE_ONE = 1e-12, 1e-7
# A variance under this share of a column's mean square is rounding.
_ROUNDING = 1e-10


class Tally(Protocol):
    """Arrays are (example, position, column). `real` is (example, position), false at padding."""

    def add(self, old: np.ndarray, new: np.ndarray, real: np.ndarray, groups: np.ndarray) -> None:
        """Takes in a batch, with the group of each example."""

    def figures(self, examples: int) -> dict[str, Figure]:
        """Returns those that are defined."""


class Classes:
    """The agreement of the top class, and the KL divergence."""

    def __init__(self, kind: Kind | None, are_chances: bool = False) -> None:
        """A `kind` of None is for ids of classes. `are_chances` is for the values of a sigmoid."""
        self._kind, self._are_chances = kind, are_chances
        # For each group: the decisions, those that agree, and the divergence.
        self._sums = np.zeros((GROUPS, 3))
        self._entropy, self._chances, self._winners = 0.0, np.zeros(()), np.zeros(())

    def add(self, old: np.ndarray, new: np.ndarray, real: np.ndarray, groups: np.ndarray) -> None:
        rows = np.broadcast_to(groups[:, None], real.shape)[real]
        old, new = (a.reshape(-1, a.shape[2]) if real.all() else a[real] for a in (old, new))
        if self._kind is None:
            agrees, divergence = old == new, np.zeros(old.shape)
        else:
            before, after = self._logs(old), self._logs(new)
            chances, best = tf.exp(before), np.argmax(before, -1)
            agrees = best == np.argmax(after, -1)
            terms = tf.math.multiply_no_nan(before - after, chances)
            divergence = np.asarray(tf.reduce_sum(terms, -1), float)
            self._entropy -= float(tf.reduce_sum(tf.math.multiply_no_nan(before, chances)))
            self._chances = self._chances + np.asarray(tf.reduce_sum(chances, 0), float)
            winners = np.zeros(chances.shape[1:])
            np.add.at(winners, (np.arange(best.shape[1]), best), 1)
            self._winners = self._winners + winners
        found = np.full(len(rows), agrees.shape[1]), agrees.sum(1), divergence.sum(1)
        np.add.at(self._sums, rows, np.stack(found, 1))

    def figures(self, examples: int) -> dict[str, Figure]:
        sums = self._sums[self._sums[:, 0] > 0]
        if not len(sums):
            return {}
        found = {"agreement": _share(sums[:, 1], sums[:, 0], examples)}
        if self._kind is not None:
            value, draws = _ratio(sums[:, 2], sums[:, 0])
            value = max(value, 0.0)
            found["kl"] = Figure(value, examples, figures.around(value, draws, (0, math.inf)))
        return found

    def chance(self) -> tuple[float, float]:
        """Returns the disagreement and the divergence of the best constant answer."""
        count = self._sums[:, 0].sum()
        mean = self._chances / self._chances.sum(-1, keepdims=True)
        information = scipy.special.entr(mean).sum(-1).mean() - self._entropy / count
        return 1 - self._winners.max(-1).sum() / count, information

    def _logs(self, rows: np.ndarray) -> tf.Tensor:
        """Returns log-probabilities as (row, decision, class)."""
        values = tf.cast(rows, tf.float32)
        if self._kind is Kind.PROBABILITIES:
            return tf.math.log(tf.maximum(values, _TINY))[:, None]
        if self._kind is not Kind.BINARY_LOGITS:
            return tf.nn.log_softmax(values)[:, None]
        if self._are_chances:
            return tf.math.log(tf.maximum(tf.stack([1 - values, values], -1), _TINY_BESIDE_ONE))
        return tf.math.log_sigmoid(tf.stack([-values, values], -1))


class Columns:
    """One minus the squared error over the variance, as a mean over the columns."""

    def __init__(self) -> None:
        # For each group and column: the count, the sum, the sum of squares, the squared error.
        self._sums, self._origin = np.zeros(()), np.zeros(())

    def add(self, old: np.ndarray, new: np.ndarray, real: np.ndarray, groups: np.ndarray) -> None:
        if not self._sums.ndim:
            self._sums = np.zeros((GROUPS, 4, old.shape[2]))
            self._origin = np.nan_to_num(old[0, real[0].argmax()], posinf=0, neginf=0)
        counts = real[..., None] & np.isfinite(old)
        with np.errstate(invalid="ignore"):
            values, errors = (np.where(counts, a, 0) for a in (old - self._origin, new - old))
        found = (counts, values, np.square(values), np.square(errors))
        np.add.at(self._sums, groups, np.stack([a.sum(1, np.float64) for a in found], 1))

    def figures(self, examples: int) -> dict[str, Figure]:
        if not self._sums.ndim:
            return {}
        sums = self._sums[self._sums[:, 0].any(1)]
        total = sums.sum(0)
        varies = _variation(total) > _ROUNDING * (total[2] + total[0] * np.square(self._origin))
        if not varies.any():
            return {}
        sums, total = sums[..., varies], total[:, varies]
        # A column that varies in one group alone would have no variance without it.
        least = _variation(total) / len(sums)

        def r2(part: np.ndarray) -> float:
            return 1 - float(np.mean(part[3] / np.maximum(_variation(part), least)))

        draws = figures.pseudo_values(value := r2(total), lambda g: r2(total - sums[g]), len(sums))
        return {"r2": Figure(value, examples, figures.around(value, draws, (-math.inf, 1)))}


class Ranks:
    """The rank correlation of a single score."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []

    def add(self, old: np.ndarray, new: np.ndarray, real: np.ndarray, groups: np.ndarray) -> None:
        self._rows.append(np.stack([old.ravel(), new.ravel(), groups]))

    def figures(self, examples: int) -> dict[str, Figure]:
        if not self._rows or not np.ptp((rows := np.hstack(self._rows))[0]):
            return {}

        def spearman(pairs: np.ndarray) -> float:
            """It is 0 for scores that are all the same, which are in no order."""
            is_ordered = np.ptp(pairs, axis=1).all()
            return np.corrcoef(scipy.stats.rankdata(pairs, axis=1))[0, 1] if is_ordered else 0.0

        value, groups = spearman(rows[:2]), min(GROUPS, examples)
        draws = figures.pseudo_values(value, lambda g: spearman(rows[:2, rows[2] != g]), groups)
        return {"spearman": Figure(value, examples, figures.around(value, draws, (-1, 1)))}


class Vectors:
    """The mean cosine, and for one vector in each example the share of its nearest that stay."""

    def __init__(self) -> None:
        self._sums = np.zeros((GROUPS, 2))
        self._units: list[np.ndarray] = []

    def add(self, old: np.ndarray, new: np.ndarray, real: np.ndarray, groups: np.ndarray) -> None:
        old, new = (np.nan_to_num(a, posinf=0, neginf=0, nan=np.nan) for a in (old, new))
        sizes = [np.sqrt(np.einsum("...c,...c", a, a)) for a in (old, new)]
        cosines = np.einsum("...c,...c", old, new) / np.maximum(sizes[0] * sizes[1], _TINY)
        real = real & (sizes[0] > 0)
        found = np.where(real, cosines, 0).sum(1, np.float64), real.sum(1)
        np.add.at(self._sums, groups, np.stack(found, 1))
        if old.shape[1] == 1 and sum(each.shape[1] for each in self._units) < _MOST_VECTORS:
            # Single precision cannot order vectors that are nearly parallel.
            pair = np.stack([old[:, 0], new[:, 0]], dtype=np.float64)
            self._units.append(pair / np.maximum(np.linalg.norm(pair, axis=2)[..., None], _TINY))

    def figures(self, examples: int) -> dict[str, Figure]:
        if not len(sums := self._sums[self._sums[:, 1] > 0]):
            return {}
        value, draws = _ratio(*sums.T)
        value = min(value, 1.0)
        found = {"cosine": Figure(value, examples, figures.around(value, draws, (-1, 1)))}
        if self._units and (units := np.hstack(self._units)).shape[1] > 2 * _NEIGHBOURS:
            old, new = map(_nearest, units[:, :_MOST_VECTORS])
            kept = (old[:, :, None] == new[:, None]).sum((1, 2))
            found["neighbours"] = _share(kept, np.full(len(kept), _NEIGHBOURS), len(kept))
        return found


def _nearest(units: np.ndarray) -> np.ndarray:
    cosines = units @ units.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argpartition(cosines, -_NEIGHBOURS)[:, -_NEIGHBOURS:]


def _variation(sums: np.ndarray) -> np.ndarray:
    return sums[2] - np.square(sums[1]) / np.maximum(sums[0], 1)


def _ratio(tops: np.ndarray, bottoms: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns a ratio of two sums over groups, and what each group alone suggests."""
    value = tops.sum() / bottoms.sum()
    return float(value), value + (tops - value * bottoms) / bottoms.mean()


def _share(hits: np.ndarray, trials: np.ndarray, examples: int) -> Figure:
    """Trials in one example go together, so they count for fewer (Kish, 1965)."""
    value, draws = _ratio(hits, trials)
    error = figures.standard_error(draws)
    worth = value * (1 - value) / error**2 if error > 0 else examples
    interval = figures.wilson(value, float(np.clip(worth, examples, max(trials.sum(), examples))))
    return Figure(value, examples, interval, is_share=True)
