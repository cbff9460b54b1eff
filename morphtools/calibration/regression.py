"""A ridge regression that changes a kernel, and the bias after it."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg
import tensorflow as tf

from morphtools.calibration import constraints, damping
from morphtools.calibration.moments import Moments, product

# Penalties to try, in units of the inputs' mean variance.
_PENALTIES = (1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
FIRST_PENALTY = 0.03
# The search for one ends where its neighbour's error is within this share.
_FLAT = 0.02
# Rows are taken in, and held out, in blocks of so many.
_BLOCK_ROWS = 4096
# For the fit through a ReLU. Over-relaxation converges for any factor under 2.
_RELAXATION, _KEPT_BYTES = 1.8, 2**29
# Its rounds. Those of a kernel with more inputs than this take most of the time, and gain little.
_ROUNDS, _WIDE, _WIDE_ROUNDS = 4, 1024, 1

Solution = tuple[np.ndarray, np.ndarray]
# Takes the inputs' second moment, the number of rows, and the best slope. Returns the function
# from any slope to the nearest one that is allowed.
Restriction = Callable[[np.ndarray, int, np.ndarray], Callable[[np.ndarray], np.ndarray]]


@dataclasses.dataclass
class Samples:
    """Some rows, and the change that would make up for their errors. All are (group, row, column).

    Attributes:
        bounds: Where a ReLU follows, the least and the largest change that are as good.
    """

    inputs: tf.Tensor
    errors: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    def fit(self, slope: np.ndarray, intercept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the change under a solution, and what that still lacks."""
        fitted = product(self.inputs, slope) + intercept
        return fitted, self.lacking(fitted)

    def lacking(self, fitted: np.ndarray | int) -> np.ndarray:
        """Returns what a change lacks."""
        if self.bounds is None:
            return self.errors - fitted
        return np.minimum(np.maximum(fitted, self.bounds[0]), self.bounds[1]) - fitted


def side_by_side(inputs: tf.Tensor, parts: Sequence[Samples], axis: int = 2) -> Samples:
    """Joins the errors of kernels that read the same rows. Only some may have a ReLU after them."""
    if len(parts) == 1:
        return parts[0]
    errors = np.concatenate([each.errors for each in parts], axis)
    if not any(each.bounds for each in parts):
        return Samples(inputs, errors)
    bounds = (each.bounds or [each.errors] * 2 for each in parts)
    least, most = (np.concatenate(each, axis) for each in zip(*bounds, strict=True))
    return Samples(inputs, errors, (least, most))


def _joined(parts: Sequence[Samples]) -> Samples:
    return side_by_side(tf.concat([each.inputs for each in parts], 1), parts, axis=1)


def _squares(array: np.ndarray) -> float:
    return float(np.square(array).sum(dtype=np.float64))


def _count(parts: Sequence[Samples]) -> int:
    return sum(each.errors.shape[1] for each in parts)


class Regression:
    """Fits the errors that a kernel has before any change.

    The penalty pulls toward no change, and is chosen on rows that are held out.

    Args:
        sizes: For each group, those of `damping.row_sizes`.

    Attributes:
        slope: What to add to the kernel.
        intercept: What to add to its output.
    """

    def __init__(
        self, shape: tuple[int, int, int], has_intercept: bool, sizes: Sequence[np.ndarray] = ()
    ) -> None:
        self._sizes = sizes or [np.ones(shape[1])] * shape[0]
        self.slope = np.zeros(shape, np.float32)
        self.intercept = np.zeros((shape[0], 1, shape[2]), np.float32)
        self._has_intercept, self._moments = has_intercept, Moments()
        self._waiting: list[Samples] = []
        self._held_out: list[Samples] = []
        self._rectified: list[Samples] = []
        self._penalty: float | None = None

    def add(self, rows: Samples, is_held_out: bool) -> None:
        """Takes in some rows, with the errors that are left under the last solution."""
        waiting = self._held_out if is_held_out else self._waiting
        if _count(waiting) < _BLOCK_ROWS:
            waiting.append(rows)
        if _count(self._waiting) >= _BLOCK_ROWS:
            self._take_in()

    def _take_in(self) -> None:
        rows, self._waiting = self._before_any_change(self._waiting), []
        self._moments.add(rows.inputs, rows.errors)
        groups, inputs, outputs = self.slope.shape
        kept = 4 * groups * (inputs + 3 * outputs) * _count(self._rectified)
        if rows.bounds and kept < _KEPT_BYTES:
            self._rectified.append(rows)

    def _before_any_change(self, parts: Sequence[Samples]) -> Samples:
        rows = _joined(parts)
        if self._penalty in (None, np.inf):
            return rows
        fitted = product(rows.inputs, self.slope) + self.intercept
        bounds = rows.bounds and (rows.bounds[0] + fitted, rows.bounds[1] + fitted)
        return Samples(rows.inputs, rows.errors + fitted, bounds)

    def solve(self, hint: float = FIRST_PENALTY, restriction: Restriction | None = None) -> float:
        """Updates `slope` and `intercept`. Takes the penalty to try first, and returns the best."""
        self._hint = hint
        if self._waiting:
            self._take_in()
        if self._moments.count and self._penalty != np.inf:
            self._solve(self._moments.second(self._has_intercept, np.float32), restriction)
        self._rectified, self._held_out = [], []
        return self._hint

    def constrain(self, kernel: np.ndarray, project: constraints.Projection) -> None:
        """Moves to the best solution that a constraint allows. `kernel` is before any change."""
        if self._moments.count:
            second = self._moments.second(self._has_intercept, np.float32)
            slope = constraints.nearest(kernel + self.slope, second, project) - kernel
            self.slope, self.intercept = self._moved((self.slope, self.intercept), slope)

    def _moved(self, solution: Solution, slope: np.ndarray) -> Solution:
        """Returns a solution with another slope, and the same mean."""
        moved = self._moments.means()[0].astype(np.float32) @ (solution[0] - slope)
        return slope, solution[1] + moved * self._has_intercept

    def _solve(self, second: np.ndarray, restriction: Restriction | None) -> None:
        solver = None
        if is_tuned := bool(self._held_out):
            self._held_out = [self._before_any_change(self._held_out)]
            solver = self._tune(second)
        if restriction and self._penalty in (None, np.inf):
            # The kernel has to change, even if nothing before it has.
            self._penalty = self._hint * self._moments.count
        if solver is None and self._penalty not in (None, np.inf):
            assert self._penalty is not None
            # The penalty is a prior, so more rows outweigh it.
            solver = self._solver(second, max(self._penalty / self._moments.count, _PENALTIES[0]))
            self.slope, self.intercept = solver()
        if solver and restriction:
            free, nearest = solver, restriction(second, self._moments.count, self.slope)
            self.slope, self.intercept = self._moved(
                (self.slope, self.intercept), nearest(self.slope)
            )

            def solver() -> Solution:
                return self._moved(solution := free(), nearest(solution[0]))

        if solver and self._rectified:
            linear = self.slope, self.intercept
            self._fit_through_relu(solver)
            if is_tuned and not self._loss(self.slope, self.intercept) < self._loss(*linear):
                self.slope, self.intercept = linear

    def _fit_through_relu(self, solver: Callable[[], Solution]) -> None:
        """Spends nothing on errors that a ReLU hides (Zhang et al., arXiv 1505.06798)."""
        for _ in range(_WIDE_ROUNDS if self.slope.shape[1] > _WIDE else _ROUNDS):
            for rows in self._rectified:
                fitted, lacking = rows.fit(self.slope, self.intercept)
                errors = fitted + _RELAXATION * lacking
                self._moments.add_to_targets(rows.inputs, errors - rows.errors)
                rows.errors = errors
            self.slope, self.intercept = solver()

    def _loss(self, slope: np.ndarray, intercept: np.ndarray) -> float:
        return _squares(self._held_out[0].fit(slope, intercept)[1])

    def _tune(self, second: np.ndarray) -> Callable[[], Solution] | None:
        """Takes the best penalty's solution, and returns its solver. None is for no change."""
        self.slope, self.intercept = np.zeros_like(self.slope), np.zeros_like(self.intercept)
        least, self._penalty, chosen = _squares(self._held_out[0].lacking(0)), np.inf, None
        tried: dict[int, float] = {}
        index = _PENALTIES.index(self._hint)
        # The error has one minimum along the penalties, so walk downhill to it.
        while index not in tried:
            solution = (solver := self._solver(second, _PENALTIES[index]))()
            tried[index] = np.nan_to_num(self._loss(*solution), nan=np.inf)
            if tried[index] < least:
                least, self._penalty = tried[index], _PENALTIES[index] * self._moments.count
                (self.slope, self.intercept), chosen = solution, solver
            best = min(tried, key=lambda each: tried[each])
            if len(tried) > 1 and sorted(tried.values())[1] <= (1 + _FLAT) * tried[best]:
                break
            near = (each for each in (best + 1, best - 1) if 0 <= each < len(_PENALTIES))
            index = next((each for each in near if each not in tried), best)
        self._hint = _PENALTIES[best]
        return chosen

    def _solver(self, second: np.ndarray, penalty: float) -> Callable[[], Solution]:
        """Factors the inputs' moment once, for the targets as they are at each call."""
        solvers = [ridge(xx, penalty, sizes) for xx, sizes in zip(second, self._sizes, strict=True)]

        def solution() -> Solution:
            cross = self._moments.cross(centred=self._has_intercept)
            slope = np.stack([solve(xy) for solve, xy in zip(solvers, cross, strict=True)])
            inputs, errors = self._moments.means()
            return slope, np.asarray(
                (errors - inputs.astype(np.float32) @ slope) * self._has_intercept, np.float32
            )

        return solution


def ridge(
    xx: np.ndarray, penalty: float, sizes: np.ndarray | float = 1.0
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the function from x'y to the slope, for a penalty in units of the mean variance.

    That gives zeros if the equations cannot be solved.
    """
    variance = damping.units(xx.diagonal(), sizes)
    # Rounding can leave the matrix short of positive definite, which a larger penalty mends.
    for tried in (penalty, 10 * penalty, 100 * penalty) if variance.any() else ():
        damped = xx.astype(np.float32)
        damped[np.diag_indices_from(xx)] += tried * variance
        # The transpose is the same matrix, in the order in which LAPACK needs no copy.
        factor, failed = scipy.linalg.lapack.spotrf(damped.T, clean=0, overwrite_a=1)
        if not failed:
            break
    else:
        return lambda xy: np.zeros(xy.shape, np.float32)
    return lambda xy: scipy.linalg.lapack.spotrs(factor, xy)[0]
