"""A ridge regression that changes one kernel, and the bias after it."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg

from morphtools.calibration.moments import Moments

# Penalties to try, in units of the inputs' mean variance.
_PENALTIES = (1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRIED = 2
# Few large products are faster, since BLAS's threads spin for a while after each and hold
# TensorFlow up. One such block of rows is held out.
_BLOCK_ROWS = 8192
# For the fit through a ReLU. Over-relaxation converges for any factor under 2.
_ROUNDS, _RELAXATION, _KEPT_BYTES = 4, 1.8, 2**30

Solution = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass
class Rows:
    """Some rows, and the change that would make up for their errors. All are (group, row, column).

    Attributes:
        bounds: Where a ReLU follows, the least and the largest change that are as good.
    """

    inputs: np.ndarray
    errors: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    def fit(self, slope: np.ndarray, intercept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the change under a solution, and what that still lacks."""
        fitted = self.inputs @ slope + intercept
        return fitted, (np.clip(fitted, *self.bounds) if self.bounds else self.errors) - fitted


def _joined(parts: Sequence[Rows]) -> Rows:
    """A kernel that is shared may have a ReLU after some of its uses only."""
    arrays = ((each.inputs, each.errors, *(each.bounds or [each.errors] * 2)) for each in parts)
    inputs, errors, *bounds = (np.concatenate(each, 1) for each in zip(*arrays, strict=True))
    return Rows(inputs, errors, (bounds[0], bounds[1]) if any(p.bounds for p in parts) else None)


def _count(parts: Sequence[Rows]) -> int:
    return sum(each.inputs.shape[1] for each in parts)


class Regression:
    """Fits the errors that a kernel has before any change.

    The penalty pulls toward no change, and is chosen on rows that are held out.

    Attributes:
        slope: What to add to the kernel.
        intercept: What to add to its output.
    """

    def __init__(self, shape: tuple[int, int, int], has_intercept: bool) -> None:
        self.slope = np.zeros(shape, np.float32)
        self.intercept = np.zeros((shape[0], 1, shape[2]), np.float32)
        self._has_intercept, self._moments = has_intercept, Moments()
        self._waiting: list[Rows] = []
        self._held_out: list[Rows] = []
        self._rectified: list[Rows] = []
        self._penalty: float | None = None

    def add(self, rows: Rows, is_held_out: bool) -> None:
        """Takes in some rows, with the errors that are left under the last solution."""
        waiting = self._held_out if is_held_out else self._waiting
        if _count(waiting) < _BLOCK_ROWS:
            waiting.append(rows)
        if _count(self._waiting) >= _BLOCK_ROWS:
            self._take_in()

    def _take_in(self) -> None:
        rows, self._waiting = self._before_any_change(self._waiting), []
        self._moments.add(rows.inputs, rows.errors)
        kept = sum(each.inputs.nbytes + 3 * each.errors.nbytes for each in self._rectified)
        if rows.bounds and kept < _KEPT_BYTES:
            self._rectified.append(rows)

    def _before_any_change(self, parts: Sequence[Rows]) -> Rows:
        rows = _joined(parts)
        if not self.slope.any() and not self.intercept.any():
            return rows
        fitted = rows.inputs @ self.slope + self.intercept
        bounds = rows.bounds and (rows.bounds[0] + fitted, rows.bounds[1] + fitted)
        return Rows(rows.inputs, rows.errors + fitted, bounds)

    def solve(self) -> None:
        """Updates `slope` and `intercept`."""
        if self._waiting:
            self._take_in()
        if self._moments.count and self._penalty != np.inf:
            self._solve(self._moments.second(centred=self._has_intercept))
        self._rectified = []

    def _solve(self, second: np.ndarray) -> None:
        if is_tuned := bool(self._held_out):
            self._held_out = [self._before_any_change(self._held_out)]
            solver = self._tune(second)
        elif self._penalty is not None:
            # The penalty is a prior, so more rows outweigh it.
            solver = self._solver(second, max(self._penalty / self._moments.count, _PENALTIES[0]))
            self.slope, self.intercept = solver()
        else:
            return
        if solver and self._rectified:
            linear = self.slope, self.intercept
            self._fit_through_relu(solver)
            if is_tuned and not self._loss(self.slope, self.intercept) < self._loss(*linear):
                self.slope, self.intercept = linear
        self._held_out = []

    def _fit_through_relu(self, solver: Callable[[], Solution]) -> None:
        """Spends nothing on errors that a ReLU hides (Zhang et al., arXiv 1505.06798)."""
        for _ in range(_ROUNDS):
            for rows in self._rectified:
                fitted, lacking = rows.fit(self.slope, self.intercept)
                errors = fitted + _RELAXATION * lacking
                self._moments.add_to_targets(rows.inputs, errors - rows.errors)
                rows.errors = errors
            self.slope, self.intercept = solver()

    def _loss(self, slope: np.ndarray, intercept: np.ndarray) -> float:
        lacking = (rows.fit(slope, intercept)[1] for rows in self._held_out)
        return float(sum(np.square(each).sum(dtype=np.float64) for each in lacking))

    def _tune(self, second: np.ndarray) -> Callable[[], Solution] | None:
        """Takes the best penalty's solution, and returns its solver. None is for no change."""
        self.slope, self.intercept = np.zeros_like(self.slope), np.zeros_like(self.intercept)
        least, self._penalty, chosen = self._loss(self.slope, self.intercept), np.inf, None
        tried: dict[int, float] = {}
        index = _FIRST_TRIED
        # The error has one minimum along the penalties, so walk downhill to it.
        while index not in tried:
            solution = (solver := self._solver(second, _PENALTIES[index]))()
            tried[index] = np.nan_to_num(self._loss(*solution), nan=np.inf)
            if tried[index] < least:
                least, self._penalty = tried[index], _PENALTIES[index] * self._moments.count
                (self.slope, self.intercept), chosen = solution, solver
            best = min(tried, key=lambda each: tried[each])
            near = (each for each in (best + 1, best - 1) if 0 <= each < len(_PENALTIES))
            index = next((each for each in near if each not in tried), best)
        return chosen

    def _solver(self, second: np.ndarray, penalty: float) -> Callable[[], Solution]:
        """Factors the inputs' moment once, for the targets as they are at each call."""
        solvers = [ridge(each, penalty) for each in second]

        def solution() -> Solution:
            cross = self._moments.cross(centred=self._has_intercept)
            slope = np.stack([solve(xy) for solve, xy in zip(solvers, cross, strict=True)])
            inputs, errors = self._moments.means()
            return slope, np.asarray((errors - inputs @ slope) * self._has_intercept, np.float32)

        return solution


def ridge(xx: np.ndarray, penalty: float) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the function from x'y to the slope, for a penalty in units of the mean variance.

    That gives zeros if the equations cannot be solved.
    """
    variance = np.trace(xx) / max(len(xx), 1)
    # Rounding can leave the matrix short of positive definite, which a larger penalty mends.
    for tried in (penalty, 10 * penalty, 100 * penalty) if variance > 0 else ():
        damped = xx.astype(np.float32)
        damped[np.diag_indices_from(xx)] += tried * variance
        # The transpose is the same matrix, in the order in which LAPACK needs no copy.
        factor, failed = scipy.linalg.lapack.spotrf(damped.T, clean=0, overwrite_a=1)
        if not failed:
            break
    else:
        return lambda xy: np.zeros(xy.shape, np.float32)
    return lambda xy: scipy.linalg.lapack.spotrs(factor, xy)[0]
