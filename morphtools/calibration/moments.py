"""Running first and second moments of rows.

The large products run in TensorFlow, on the model's own device and threads. BLAS's threads would
spin beside those, and its kernels lag behind new processors.
"""

import itertools

import numpy as np
import tensorflow as tf

# Samples wait until they hold so many numbers, or more than the matrix that each product rewrites.
_WAITING = 2**22
# x'x is symmetric, so only one triangle of blocks of about this size is worked out.
_BLOCK = 640


def product(a: tf.Tensor, b: tf.Tensor, transpose_a: bool = False) -> np.ndarray:
    """Multiplies two stacks of matrices. The result is read-only."""
    if a.shape[0] > 1:
        return np.asarray(tf.raw_ops.BatchMatMulV2(x=a, y=b, adj_x=transpose_a))
    # The kernel for one matrix is faster by a third.
    a, b = (
        e[0] if isinstance(e, np.ndarray) else tf.raw_ops.Squeeze(input=e, axis=[0]) for e in (a, b)
    )
    return np.asarray(tf.raw_ops.MatMul(a=a, b=b, transpose_a=transpose_a))[None]


class Moments:
    """Of rows x, and of x with any targets y. Arrays are (group, row, column)."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[tuple[tf.Tensor, np.ndarray]] = []
        self._blocks: list[slice] = []

    def add(self, x: tf.Tensor, y: np.ndarray | None = None) -> None:
        """Takes some more rows in."""
        groups, rows, columns = map(int, x.shape)  # With v2 behaviour off they are Dimensions.
        if rows:
            self.count += rows
            self._waiting.append((x, np.zeros((groups, rows, 0), "f4") if y is None else y))
        waiting = sum(y.shape[1] for _, y in self._waiting)
        if groups * columns * waiting >= _WAITING or waiting >= max(columns, _BLOCK):
            self._flush()

    def add_to_targets(self, x: tf.Tensor, change: np.ndarray) -> None:
        """Changes the targets of rows that were taken in."""
        self._flush()
        self._y += (total := change.sum(1, np.float64, keepdims=True))
        self._xy += product(x, change, True) - self._origin.swapaxes(1, 2) * total.astype("f4")

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the means of x and y, each as one row."""
        self._flush()
        return self._origin + self._x / self.count, self._y / self.count

    def cross(self, centred: bool) -> np.ndarray:
        """Returns the mean of x'y."""
        x, y = self.means()
        offset = ((x if centred else 0) - self._origin).swapaxes(1, 2)
        return self._xy / self.count - offset.astype("f4") * y.astype("f4")

    def second(self, centred: bool, dtype: type = np.float64) -> np.ndarray:
        """Returns the mean of x'x."""
        mean = self.means()[0]
        offset, mean = (mean - self._origin).astype(dtype), mean.astype(dtype)
        xx: np.ndarray = np.empty(self._xx.shape, dtype)
        for a, b in itertools.combinations_with_replacement(self._blocks, 2):
            block = np.divide(self._xx[:, a, b], self.count, dtype=dtype)
            block -= offset[..., a].swapaxes(1, 2) * offset[..., b]
            block += 0 if centred else mean[..., a].swapaxes(1, 2) * mean[..., b]
            xx[:, a, b], xx[:, b, a] = block, block.swapaxes(1, 2)
        return xx

    def _flush(self) -> None:
        if not self._waiting:
            return
        xs, ys = zip(*self._waiting, strict=True)
        self._waiting = []
        x = tf.cast(tf.concat(xs, 1), tf.float32)
        y = np.concatenate(ys, 1, dtype="f4")
        if not self._blocks:
            self._start(np.asarray(x), y)
        x = tf.raw_ops.Sub(x=x, y=self._origin)
        self._x += np.asarray(tf.raw_ops.Sum(input=x, axis=1, keep_dims=True))
        self._y += y.sum(1, np.float64, keepdims=True)
        self._xy += product(x, y, True)
        sizes = [each.stop - each.start for each in self._blocks]
        parts = zip(self._blocks, tf.split(x, sizes, 2) if len(sizes) > 1 else [x], strict=True)
        for (a, left), (b, right) in itertools.combinations_with_replacement(parts, 2):
            self._xx[:, a, b] += product(left, right, True)

    def _start(self, x: np.ndarray, y: np.ndarray) -> None:
        # Sums around a point near the mean lose little to single precision.
        self._origin = x[:, :: -(-x.shape[1] // 256)].mean(1, keepdims=True)
        groups, _, inputs = x.shape
        self._x, self._y = (np.zeros((groups, 1, each.shape[2])) for each in (x, y))
        self._xx, self._xy = (np.zeros((groups, inputs, each.shape[2]), "f4") for each in (x, y))
        ends = np.linspace(0, inputs, max(inputs // _BLOCK, 1) + 1).astype(int).tolist()
        self._blocks = list(itertools.starmap(slice, itertools.pairwise(ends)))
