"""The cost and the regularization term, as a few dense TensorFlow ops.

With n the alive count and r the sum of scores of each group, the term is the first-order change of
the cost along r: gradient(n) . r.
"""

import tensorflow as tf

from morphtools._util import variable_handles
from morphtools.regularizer.dense_scores import ScorePlan, Snapshot
from morphtools.selection.analysis import WeightAnalysis


class DenseTerm:
    """Builds the ops anew on each call, in whichever graph or replica is current."""

    def __init__(self, analysis: WeightAnalysis) -> None:
        self._graph = analysis.ranking.v1_graph
        self._plan = ScorePlan(analysis)
        self._form = self._plan.form(analysis.cost)

    def cost(self) -> tf.Tensor:
        """Returns the cost of the channels that are alive."""
        with variable_handles.entered(self._graph), tf.name_scope("morphtools_cost"):
            return self._form.cost(Snapshot(self._plan).alive_counts)

    def term(self) -> tf.Tensor:
        """Returns the sum over channels of score times marginal cost."""
        with variable_handles.entered(self._graph), tf.name_scope("morphtools_term"):
            snapshot = Snapshot(self._plan)
            return self._form.term(snapshot.alive_counts, snapshot.score_sums)
