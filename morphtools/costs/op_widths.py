"""The input and output width of each op, as linear functions of the groups' counts."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import sparse

from morphtools.channels.channel_map import Axis
from morphtools.costs.products import Width

_TILE = 256


class OpWidths:
    """Two widths for each op, x and y.

    Attributes:
        x: The matrix that turns the counts by group, followed by a 1, into each op's x.
        y: The same for y.
    """

    def __init__(self, pairs: Sequence[tuple[Width, Width]], groups: int) -> None:
        self.x = _multiplicities([x for x, _ in pairs], groups)
        self.y = _multiplicities([y for _, y in pairs], groups)

    def __call__(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        extended = np.append(counts, 1.0)
        return self.x @ extended, self.y @ extended

    def by_group(self, by_x: np.ndarray, by_y: np.ndarray) -> np.ndarray:
        """Turns each op's slopes along x and y into a gradient over the groups."""
        return (by_x @ self.x + by_y @ self.y)[:-1]


class DenseWidths:
    """`OpWidths` as TensorFlow ops, over the groups of `order`."""

    def __init__(self, widths: OpWidths, order: Sequence[int], fixed: np.ndarray) -> None:
        stacked = sparse.csr_array(sparse.vstack([widths.x, widths.y]))
        self._matrix = TiledMatrix(stacked[:, order])
        self._offsets = (stacked @ np.append(fixed, 1)).astype(np.float32)

    def at(self, counts: tf.Tensor) -> list[tf.Tensor]:
        """Returns x and y."""
        return tf.split(self._matrix.times(counts) + self._offsets, 2)

    def changes(self, direction: tf.Tensor) -> list[tf.Tensor]:
        """Returns how x and y change as the counts move along `direction`."""
        return tf.split(self._matrix.times(direction), 2)


class TiledMatrix:
    """A sparse matrix as dense tiles, so that its size grows with the model, not its square."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._rows = []
        for top in range(0, matrix.shape[0], _TILE):
            band = matrix[top : top + _TILE].astype(np.float32)
            lefts = np.unique(band.indices // _TILE * _TILE).tolist() or [0]
            dense = band.toarray()
            self._rows.append([(left, dense[:, left : left + _TILE].copy()) for left in lefts])
        self._is_one_column = matrix.shape[1] <= _TILE

    def times(self, vector: tf.Tensor) -> tf.Tensor:
        def product(left: int, tile: np.ndarray) -> tf.Tensor:
            part = vector if self._is_one_column else vector[left : left + _TILE]
            # Spelled out, because accelerators round the inputs of a MatMul.
            return tf.reduce_sum(tf.constant(tile) * part, 1)

        bands = [tf.add_n([product(*tile) for tile in row]) for row in self._rows]
        return tf.concat(bands, 0) if len(bands) > 1 else bands[0]


def _multiplicities(widths: Sequence[Width], groups: int) -> sparse.csr_array:
    entries = [
        (row, group, repeat)
        for row, width in enumerate(widths)
        for group, repeat in (width.runs if isinstance(width, Axis) else [(groups, width)])
    ]
    rows, columns, values = np.array(entries, np.int64).reshape(-1, 3).T
    return sparse.csr_array((values.astype(float), (rows, columns)), (len(widths), groups + 1))
