"""The cost and the regularization term, as a few dense TensorFlow ops.

With n the alive count and r the sum of scores of each group, the term is the first-order change of
the cost along r: gradient(n) . r.
"""

import numpy as np
import tensorflow as tf
from scipy import sparse

from morphtools._util import variable_handles
from morphtools.costs.cost import Cost
from morphtools.costs.tpu_cycles import TpuCycles
from morphtools.regularizer.dense_scores import ScorePlan, Snapshot
from morphtools.selection.analysis import Analysis

_TILE = 256


class DenseTerm:
    """Builds the ops anew on each call, in whichever graph or replica is current."""

    def __init__(self, analysis: Analysis) -> None:
        self._graph = analysis.v1_graph
        self._plan = ScorePlan(analysis)
        self._form = dense_form(analysis.cost, self._plan)

    def cost(self) -> tf.Tensor:
        """Returns the cost of the channels that are alive."""
        with variable_handles.entered(self._graph), tf.name_scope("morphtools_cost"):
            return self._form.cost(Snapshot(self._plan))

    def term(self) -> tf.Tensor:
        """Returns the sum over channels of score times marginal cost."""
        with variable_handles.entered(self._graph), tf.name_scope("morphtools_term"):
            return self._form.term(Snapshot(self._plan))


def dense_form(cost: Cost, plan: ScorePlan) -> "_Quadratic | _Roofline | _Stepped":
    """Prepares the constants of a cost, for snapshots of this plan."""
    # Groups that can't be pruned stay at full size, and fold into the lower coefficients.
    fixed = np.array(plan.sizes)
    fixed[plan.order] = 0
    if isinstance(cost, TpuCycles):
        return _Stepped(cost, plan.order, fixed)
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


class _ByOp:
    """Gives each op's two widths, for a cost that is worked out op by op."""

    def __init__(self, cost: Cost, order: list[int], fixed: np.ndarray) -> None:
        widths = sparse.csr_array(sparse.vstack([cost.x, cost.y]))
        self._matrix = _Matrix(widths[:, order])
        self._offsets = (widths @ np.append(fixed, 1)).astype(np.float32)

    def _widths(self, snapshot: Snapshot) -> list[tf.Tensor]:
        return tf.split(self._matrix.times(snapshot.alive_counts) + self._offsets, 2)

    def _score_sums(self, snapshot: Snapshot) -> list[tf.Tensor]:
        return tf.split(self._matrix.times(snapshot.score_sums), 2)


class _Roofline(_ByOp):
    """A cost in which each op pays the larger of two sides."""

    def __init__(self, cost: Cost, order: list[int], fixed: np.ndarray) -> None:
        super().__init__(cost, order, fixed)
        self._coefficients = cost.coefficients.transpose(1, 0, 2).astype(np.float32)

    def cost(self, snapshot: Snapshot) -> tf.Tensor:
        return tf.reduce_sum(tf.reduce_max(self._sides(*self._widths(snapshot)), 0))

    def term(self, snapshot: Snapshot) -> tf.Tensor:
        (x, y), (dx, dy) = self._widths(snapshot), self._score_sums(snapshot)
        xy, by_x, by_y, _ = self._coefficients
        changes = (x * dy + y * dx) * xy + dx * by_x + dy * by_y
        is_first = tf.greater_equal(*tf.unstack(self._sides(x, y)))
        return tf.reduce_sum(tf.where(is_first, *tf.unstack(changes)))

    def _sides(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        xy, by_x, by_y, constant = self._coefficients
        return x * y * xy + x * by_x + y * by_y + constant


class _Stepped(_ByOp):
    """A cost that rises in steps, whose term follows their average slope."""

    def __init__(self, cost: TpuCycles, order: list[int], fixed: np.ndarray) -> None:
        super().__init__(cost, order, fixed)
        self._cost = cost

    def cost(self, snapshot: Snapshot) -> tf.Tensor:
        return tf.reduce_sum(self._cost.at(*self._widths(snapshot)))

    def term(self, snapshot: Snapshot) -> tf.Tensor:
        by_x, by_y = self._cost.slopes(*self._widths(snapshot))
        dx, dy = self._score_sums(snapshot)
        return tf.reduce_sum(by_x * dx + by_y * dy)
