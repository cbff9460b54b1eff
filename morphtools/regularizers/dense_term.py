"""The cost and the regularization term as a few dense TensorFlow ops.

With n the alive count and r the sum of scores of each group, the cost is a polynomial in n, and
the term is its first-order change along r: gradient(n) . r. Nothing here gathers, scatters or
works on segments, which on a TPU cost far more than stacking and reducing.
"""

import collections

import numpy as np
import tensorflow as tf

from morphtools.regularizers.analysis import Analysis
from morphtools.regularizers.scores import Source


class DenseTerm:
    """Builds the ops anew on each call, in whichever graph or replica is current."""

    def __init__(self, analysis: Analysis, threshold: float) -> None:
        self._threshold = threshold
        self._sizes = analysis.channels.sizes.tolist()
        prunable = set(analysis.prunable)
        self._sources = [each for each in analysis.scoring.sources if each.axis.groups & prunable]

        # Groups of the same size with the same number of tied sources are reduced together.
        depths = collections.Counter(g for each in self._sources for g, _ in each.axis.runs)
        self._buckets: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        for group in analysis.prunable:
            self._buckets[depths[group], self._sizes[group]].append(group)
        order = [group for groups in self._buckets.values() for group in groups]

        # Groups that can't be pruned stay at full size, and fold into the lower coefficients.
        fixed = analysis.channels.sizes
        fixed[order] = 0
        self._quadratic = analysis.cost.quadratic[order][:, order].astype(np.float32).toarray()
        self._linear = analysis.cost.gradient(fixed)[order].astype(np.float32)
        self._constant = analysis.cost(fixed)

    def cost(self) -> tf.Tensor:
        """Returns the cost of the channels whose score is above the threshold."""
        with tf.name_scope("morphtools_cost"):
            alive = self._alive(self._scores())
            return tf.reduce_sum(alive * (self._mix(alive) + self._linear)) + self._constant

    def term(self) -> tf.Tensor:
        """Returns the sum over channels of score times marginal cost."""
        with tf.name_scope("morphtools_term"):
            scores = self._scores()
            totals = tf.concat([tf.reduce_sum(each, 1) for each in scores], 0)
            return tf.reduce_sum(totals * (2 * self._mix(self._alive(scores)) + self._linear))

    def _mix(self, alive: tf.Tensor) -> tf.Tensor:
        # A matrix-vector product, spelled out because accelerators round MatMul's inputs.
        return tf.reduce_sum(tf.constant(self._quadratic) * alive, 1)

    def _alive(self, scores: list[tf.Tensor]) -> tf.Tensor:
        counts = [tf.reduce_sum(tf.cast(each > self._threshold, tf.float32), 1) for each in scores]
        return tf.concat(counts, 0)

    def _scores(self) -> list[tf.Tensor]:
        """Returns for each bucket a matrix of scores, with a row for each group."""
        pieces = collections.defaultdict(list)
        for source in self._sources:
            for (group, _), piece in zip(source.axis.runs, self._split(source), strict=True):
                pieces[group].append(piece)
        matrices = []
        for (depth, size), groups in self._buckets.items():
            stacked = tf.abs(tf.stack([piece for group in groups for piece in pieces[group]]))
            if depth > 1:
                stacked = tf.reduce_max(tf.reshape(stacked, [len(groups), depth, size]), 1)
            matrices.append(stacked)
        return matrices

    def _split(self, source: Source) -> list[tf.Tensor]:
        """Returns one vector for each run of the source, with one entry for each channel."""
        runs = source.axis.runs
        values = tf.cast(tf.convert_to_tensor(source.variable), tf.float32)
        lengths = [self._sizes[group] * repeat for group, repeat in runs]
        pieces = tf.split(values, lengths) if len(runs) > 1 else [values]
        return [
            tf.reduce_max(tf.reshape(tf.abs(piece), [-1, repeat]), 1) if repeat > 1 else piece
            for piece, (_, repeat) in zip(pieces, runs, strict=True)
        ]
