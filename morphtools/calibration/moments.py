"""Running first and second moments of rows."""

import numpy as np
from scipy.linalg import blas

# Rows are multiplied this many at a time, since each product rewrites a large matrix.
_BLOCK_ROWS, _STRIP = 1024, 128


class Moments:
    """Of rows x, and of x with any targets y. Arrays are (group, row, column)."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._sums: list[np.ndarray] = []

    def add(self, x: np.ndarray, y: np.ndarray | None = None) -> None:
        """Takes some more rows in."""
        if x.shape[1]:
            self.count += x.shape[1]
            self._waiting.append((x, x[..., :0] if y is None else y))
        if sum(each.shape[1] for each, _ in self._waiting) >= _BLOCK_ROWS:
            self._flush()

    def add_to_targets(self, x: np.ndarray, change: np.ndarray) -> None:
        """Changes the targets of rows that were taken in."""
        self._flush()
        self._sums[1] += (total := change.sum(1, np.float64, keepdims=True))
        self._sums[3] += x.swapaxes(1, 2) @ change - self._origin.swapaxes(1, 2) * total

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the means of x and y, each as one row."""
        self._flush()
        return self._origin + self._sums[0] / self.count, self._sums[1] / self.count

    def cross(self, centred: bool) -> np.ndarray:
        """Returns the mean of x'y, in double precision."""
        x, y = self.means()
        xy = np.divide(self._sums[3], self.count, dtype=np.float64)
        return xy - ((x if centred else 0) - self._origin).swapaxes(1, 2) * y

    def second(self, centred: bool) -> np.ndarray:
        """Returns the mean of x'x, in double precision."""
        x = self.means()[0]
        xx, offset = np.divide(self._sums[2], self.count, dtype=np.float64), x - self._origin
        for matrix, shift, mean in zip(xx, offset[:, 0], x[:, 0], strict=True):
            if matrix.size:
                blas.dsyr(-1, shift, a=matrix.T, overwrite_a=1)
                blas.dsyr(0 if centred else 1, mean, a=matrix.T, overwrite_a=1)
                mirrored(matrix.T)
        return xx

    def _flush(self) -> None:
        if not self._waiting:
            return
        x, y = (np.concatenate(each, 1, dtype="f4") for each in zip(*self._waiting, strict=True))
        self._waiting = []
        if not self._sums:
            # Sums around a point near the mean lose little to single precision.
            self._origin = x.mean(1, keepdims=True)
            groups, _, inputs = x.shape
            self._sums = [np.zeros((groups, 1, each.shape[2])) for each in (x, y)]
            self._sums += [np.zeros((groups, inputs, each.shape[2]), "f4") for each in (x, y)]
        x -= self._origin
        self._sums[0] += x.sum(1, np.float64, keepdims=True)
        self._sums[1] += y.sum(1, np.float64, keepdims=True)
        self._sums[3] += x.swapaxes(1, 2) @ y
        for rows, total in zip(x, self._sums[2], strict=True):
            if total.size:  # One triangle, and in place, since the matrix is large.
                blas.ssyrk(1, rows.T, 1, total.T, overwrite_c=1)


def mirrored(upper: np.ndarray) -> np.ndarray:
    """Completes a symmetric matrix in Fortran's order in place, and returns it in C's order."""
    for start in range(0, len(upper), _STRIP):
        strip = slice(start, start + _STRIP)
        upper[strip, strip] = np.triu(upper[strip, strip]) + np.triu(upper[strip, strip], 1).T
        upper[strip.stop :, strip] = upper[strip, strip.stop :].T
    return upper.T
