"""The cost and the regularization term, as a few dense TensorFlow ops.

With n the alive count and r the sum of scores of each group, the term is the first-order change of
the cost along r: gradient(n) . r.
"""

import numpy as np
import tensorflow as tf
from scipy import sparse

from morphtools import _handles
from morphtools.costs.cost import Cost
from morphtools.regularizers.analysis import Analysis
from morphtools.regularizers.dense_scores import ScorePlan, Snapshot

_TILE = 256


class DenseTerm:
    """Builds the ops anew on each call, in whichever graph or replica is current."""

    def __init__(self, analysis: Analysis) -> None:
        self._graph = analysis.v1_graph
        self._plan = ScorePlan(analysis)
        self._form = dense_form(analysis.cost, self._plan)

    def cost(self) -> tf.Tensor:
        """Returns the cost of the channels that are alive."""
        with _handles.entered(self._graph), tf.name_scope("morphtools_cost"):
            return self._form.cost(Snapshot(self._plan))

    def term(self) -> tf.Tensor:
        """Returns the sum over channels of score times marginal cost."""
        with _handles.entered(self._graph), tf.name_scope("morphtools_term"):
            return self._form.term(Snapshot(self._plan))


def dense_form(cost: Cost, plan: ScorePlan) -> "_Quadratic | _Roofline":
    """Prepares the constants of a cost, for snapshots of this plan."""
    # Groups that can't be pruned stay at full size, and fold into the lower coefficients.
    fixed = np.array(plan.sizes)
    fixed[plan.order] = 0
    kind = _Quadratic if len(cost.coefficients) == 1 else _Roofline
    return kind(cost, plan.order, fixed)


class _Matrix:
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


class _Quadratic:
    """cost(n) = n . (hessian @ n / 2 + linear) + constant."""

    def __init__(self, cost: Cost, order: list[int], fixed: np.ndarray) -> None:
        self._hessian = _Matrix(cost.hessian()[order][:, order])
        self._linear = cost.gradient(fixed)[order].astype(np.float32)
        self._constant = cost(fixed)

    def cost(self, snapshot: Snapshot) -> tf.Tensor:
        alive = snapshot.alive_counts
        slopes = 0.5 * self._hessian.times(alive) + self._linear
        return tf.reduce_sum(alive * slopes) + self._constant

    def term(self, snapshot: Snapshot) -> tf.Tensor:
        slopes = self._hessian.times(snapshot.alive_counts) + self._linear
        return tf.reduce_sum(snapshot.score_sums * slopes)


class _Roofline:
    """A cost in which each op pays the larger of two sides."""

    def __init__(self, cost: Cost, order: list[int], fixed: np.ndarray) -> None:
        widths = sparse.csr_array(sparse.vstack([cost.x, cost.y]))
        self._widths = _Matrix(widths[:, order])
        self._offsets = (widths @ np.append(fixed, 1)).astype(np.float32)
        self._coefficients = cost.coefficients.transpose(1, 0, 2).astype(np.float32)

    def cost(self, snapshot: Snapshot) -> tf.Tensor:
        return tf.reduce_sum(tf.reduce_max(self._sides(snapshot)[2], 0))

    def term(self, snapshot: Snapshot) -> tf.Tensor:
        x, y, sides = self._sides(snapshot)
        dx, dy = tf.split(self._widths.times(snapshot.score_sums), 2)
        xy, by_x, by_y, _ = self._coefficients
        changes = (x * dy + y * dx) * xy + dx * by_x + dy * by_y
        return tf.reduce_sum(tf.where(tf.greater_equal(*tf.unstack(sides)), *tf.unstack(changes)))

    def _sides(self, snapshot: Snapshot) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        x, y = tf.split(self._widths.times(snapshot.alive_counts) + self._offsets, 2)
        xy, by_x, by_y, constant = self._coefficients
        return x, y, x * y * xy + x * by_x + y * by_y + constant
