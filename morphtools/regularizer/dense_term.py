"""The cost and the regularization term, as a few dense TensorFlow ops.

With n the alive count and r the sum of scores of each group, the term is the first-order change of
the cost along r: gradient(n) . r.
"""

import numpy as np
import tensorflow as tf

from morphtools._util import variable_handles
from morphtools.costs.cost import Cost, DenseForm
from morphtools.regularizer.dense_scores import ScorePlan, Snapshot
from morphtools.selection.analysis import WeightAnalysis


class DenseTerm:
    """Builds the ops anew on each call, in whichever graph or replica is current."""

    def __init__(self, analysis: WeightAnalysis) -> None:
        self._graph = analysis.ranking.v1_graph
        self._plan = ScorePlan(analysis)
        self._form = dense_form(analysis.cost, self._plan)

    def cost(self) -> tf.Tensor:
        """Returns the cost of the channels that are alive."""
        with variable_handles.entered(self._graph), tf.name_scope("morphtools_cost"):
            return self._form.cost(Snapshot(self._plan).alive_counts)

    def term(self) -> tf.Tensor:
        """Returns the sum over channels of score times marginal cost."""
        with variable_handles.entered(self._graph), tf.name_scope("morphtools_term"):
            snapshot = Snapshot(self._plan)
            return self._form.term(snapshot.alive_counts, snapshot.score_sums)


def dense_form(cost: Cost, plan: ScorePlan) -> DenseForm:
    """Prepares the constants of a cost, for snapshots of this plan."""
    return cost.dense_form(plan.order, fixed_counts(plan))


def fixed_counts(plan: ScorePlan) -> np.ndarray:
    """Returns the sizes of the groups that can't be pruned, and 0 for the others."""
    fixed = np.array(plan.sizes)
    fixed[plan.order] = 0
    return fixed
