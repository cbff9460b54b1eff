"""Running first and second moments of rows."""

import numpy as np

# Rows are multiplied this many at a time, since each product rewrites a large matrix.
_BLOCK_ROWS = 2048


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

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the means of x and y, each as one row."""
        self._flush()
        return self._origin + self._sums[0] / self.count, self._sums[1] / self.count

    def second(self, centred: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the means of x'x and x'y, in double precision."""
        x, y = self.means()
        xx, xy = (np.divide(each, self.count, dtype=np.float64) for each in self._sums[2:])
        offset = x - self._origin
        xx -= offset.swapaxes(1, 2) * offset
        xy -= offset.swapaxes(1, 2) * y
        if not centred:
            xx += x.swapaxes(1, 2) * x
            xy += x.swapaxes(1, 2) * y
        return xx, xy

    def _flush(self) -> None:
        if not self._waiting:
            return
        x, y = (np.concatenate(each, 1, dtype="f4") for each in zip(*self._waiting, strict=True))
        self._waiting = []
        if not self._sums:
            # Sums around a point near the mean lose little to single precision.
            self._origin = x.mean(1, keepdims=True)
        x -= self._origin
        sums = [each.sum(1, np.float64, keepdims=True) for each in (x, y)]
        sums += [x.swapaxes(1, 2) @ x, x.swapaxes(1, 2) @ y]
        for total, earlier in zip(sums, self._sums, strict=False):
            total += earlier
        self._sums = sums
