"""A ridge regression that changes one kernel, and the bias after it."""

import numpy as np
import scipy.linalg

from morphtools.calibration.moments import Moments

# Penalties to try, in units of the inputs' mean variance.
_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
_FIRST_TRIED, _MOST_HELD_OUT_ROWS = 2, 8192


class Regression:
    """Fits the errors that a kernel has before any change. Arrays are (group, row, column).

    The penalty pulls toward no change, and is chosen on rows that are held out.

    Attributes:
        slope: What to add to the kernel.
        intercept: What to add to its output.
    """

    def __init__(self, shape: tuple[int, int, int], has_intercept: bool) -> None:
        self.slope = np.zeros(shape, np.float32)
        self.intercept = np.zeros((shape[0], 1, shape[2]), np.float32)
        self._has_intercept, self._moments = has_intercept, Moments()
        self._held_out: list[tuple[np.ndarray, np.ndarray]] = []
        self._penalty: float | None = None

    def add(self, inputs: np.ndarray, errors: np.ndarray, is_held_out: bool) -> None:
        """Takes in some rows, with the errors that are left under the last solution."""
        if self.slope.any() or self.intercept.any():
            errors = errors + inputs @ self.slope + self.intercept
        if not is_held_out:
            self._moments.add(inputs, errors)
        elif sum(each.shape[1] for each, _ in self._held_out) < _MOST_HELD_OUT_ROWS:
            self._held_out.append((inputs, errors))

    def solve(self) -> None:
        """Updates `slope` and `intercept`."""
        count = self._moments.count
        if not count or self._penalty == np.inf:
            return
        self._second = self._moments.second(centred=self._has_intercept)
        if any(each.shape[1] for each, _ in self._held_out):
            self._tune()
        elif self._penalty is not None:
            # The penalty is a prior, so more rows outweigh it.
            self.slope, self.intercept = self._solution(self._penalty / count)
        del self._second

    def _tune(self) -> None:
        inputs, errors = (np.concatenate(each, 1) for each in zip(*self._held_out, strict=True))
        self._held_out = []

        def left(slope: np.ndarray, intercept: np.ndarray) -> float:
            return float(np.square(errors - inputs @ slope - intercept).sum(dtype=np.float64))

        self.slope, self.intercept = np.zeros_like(self.slope), np.zeros_like(self.intercept)
        least, self._penalty = left(self.slope, self.intercept), np.inf
        tried: dict[int, float] = {}
        index = _FIRST_TRIED
        # The error has one minimum along the penalties, so walk downhill to it.
        while index not in tried:
            solution = self._solution(_PENALTIES[index])
            tried[index] = np.nan_to_num(left(*solution), nan=np.inf)
            if tried[index] < least:
                least, self._penalty = tried[index], _PENALTIES[index] * self._moments.count
                self.slope, self.intercept = solution
            best = min(tried, key=lambda each: tried[each])
            near = (each for each in (best + 1, best - 1) if 0 <= each < len(_PENALTIES))
            index = next((each for each in near if each not in tried), best)

    def _solution(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        slope = np.stack([ridge(xx, xy, penalty) for xx, xy in zip(*self._second, strict=True)])
        inputs, errors = self._moments.means()
        return slope, np.asarray((errors - inputs @ slope) * self._has_intercept, np.float32)


def ridge(xx: np.ndarray, xy: np.ndarray, penalty: float) -> np.ndarray:
    """Solves normal equations under a penalty in units of the mean variance, or returns zeros."""
    if xx.size and (variance := np.trace(xx) / len(xx)) > 0:
        damped = xx.astype(np.float32)
        damped[np.diag_indices_from(xx)] += penalty * variance
        # The transpose is the same matrix, in the order in which LAPACK needs no copy.
        factor, failed = scipy.linalg.lapack.spotrf(damped.T, clean=0, overwrite_a=1)
        if not failed:
            return scipy.linalg.lapack.spotrs(factor, xy)[0]
    return np.zeros(xy.shape, np.float32)
