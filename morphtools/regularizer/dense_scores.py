"""The scores of all groups, from a few dense TensorFlow ops.

Nothing here gathers, scatters or works on segments, which on a TPU cost far more than stacking
and reducing.
"""

import collections
import functools

import numpy as np
import tensorflow as tf

from morphtools.costs.cost import Cost, DenseForm
from morphtools.selection.analysis import WeightAnalysis
from morphtools.selection.scores import Reading, Source


class Families:
    """Gives each entry of a vector over groups the maximum or the mean over its family."""

    def __init__(self, families: np.ndarray) -> None:
        self._members = np.equal.outer(np.unique(families), families).astype(np.float32)

    def largest(self, counts: tf.Tensor) -> tf.Tensor:
        members = tf.constant(self._members)
        return tf.reduce_max(members * tf.reduce_max(members * counts, 1, keepdims=True), 0)

    def mean(self, sums: tf.Tensor) -> tf.Tensor:
        members = tf.constant(self._members)
        means = tf.reduce_sum(members * sums, 1, keepdims=True) / self._members.sum(1)[:, None]
        return tf.reduce_sum(members * means, 0)


class ScorePlan:
    """Sorts the prunable groups into buckets of the same size and number of tied sources.

    Attributes:
        order: The groups, in the order of the vectors of a `Snapshot`.
        fixed: The sizes of the groups that can't be pruned, and 0 for the others.
    """

    def __init__(self, analysis: WeightAnalysis) -> None:
        self.scoring, self.threshold = analysis.ranking.scoring, analysis.ranking.threshold
        self.sizes = analysis.channels.sizes.tolist()
        prunable = set(analysis.prunable)
        self.sources = [each for each in self.scoring.sources if each.axis.groups & prunable]
        depths: dict[int, int] = collections.defaultdict(int)
        for group, repeat in (run for source in self.sources for run in source.axis.runs):
            depths[group] += repeat
        self.buckets: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        for group in analysis.prunable:
            self.buckets[depths[group], self.sizes[group]].append(group)
        self.order = [group for groups in self.buckets.values() for group in groups]
        self.fixed = np.array(self.sizes)
        self.fixed[self.order] = 0
        families = analysis.channels.families[self.order]
        self.families = Families(families) if len(set(families)) < len(families) else None

    def form(self, cost: Cost) -> DenseForm:
        """Prepares the constants of a cost, for snapshots of this plan."""
        return cost.dense_form(self.order, self.fixed)


class Snapshot:
    """One reading of all scores, as ops in whichever graph, loop or replica is current."""

    def __init__(self, plan: ScorePlan) -> None:
        self._plan = plan
        # Shared, since each use of a Python number would add an op.
        self._axis, self._threshold = tf.constant(1), tf.constant(plan.threshold, tf.float32)
        pieces: dict[int, list[Reading]] = collections.defaultdict(list)
        for source in plan.sources:
            for (group, repeat), piece in zip(source.axis.runs, self._split(source), strict=True):
                pieces[group] += _copies(piece, repeat)
        # For each bucket the scores and the alive flags, with a row for each group.
        self._matrices = [
            self._combine([piece for group in groups for piece in pieces[group]], depth, size)
            for (depth, size), groups in plan.buckets.items()
        ]

    @functools.cached_property
    def alive_counts(self) -> tf.Tensor:
        """The number of alive channels in each group, or the most in its family."""
        counts = self._row_sums([alive for _, alive in self._matrices])
        return self._plan.families.largest(counts) if self._plan.families else counts

    @functools.cached_property
    def score_sums(self) -> tf.Tensor:
        """The sum of the scores in each group, averaged over its family."""
        sums = self._row_sums([scores for scores, _ in self._matrices])
        return self._plan.families.mean(sums) if self._plan.families else sums

    @functools.cached_property
    def by_group(self) -> dict[int, tuple[tf.Tensor, tf.Tensor]]:
        """Each group's scores, and its alive flags as floats."""
        found: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        for groups, matrices in zip(self._plan.buckets.values(), self._matrices, strict=True):
            found.update(zip(groups, zip(*map(tf.unstack, matrices), strict=True), strict=True))
        return found

    def _row_sums(self, matrices: list[tf.Tensor]) -> tf.Tensor:
        sums = [tf.raw_ops.Sum(input=matrix, axis=self._axis) for matrix in matrices]
        return tf.concat(sums, 0) if len(sums) > 1 else sums[0]

    def _combine(self, pieces: list[Reading], depth: int, size: int) -> tuple[tf.Tensor, tf.Tensor]:
        def stack(vectors: list[tf.Tensor]) -> tf.Tensor:
            matrix = tf.raw_ops.Pack(values=vectors)
            return tf.reshape(matrix, [-1, depth, size]) if depth > 1 else matrix

        def largest(stacked: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.Max(input=stacked, axis=self._axis) if depth > 1 else stacked

        stacked = stack([scores for scores, _ in pieces])
        if self._plan.scoring.adjust is None:
            stacked = tf.raw_ops.Abs(x=stacked)
        scores = largest(stacked)
        if pieces[0][1] is None:
            alive = tf.cast(tf.raw_ops.Greater(x=scores, y=self._threshold), tf.float32)
        else:
            alive = largest(tf.cast(stack([flags for _, flags in pieces]), tf.float32))
        if self._plan.scoring.are_probabilities and depth > 1:
            # Factor by factor, because the gradient of reduce_prod gathers.
            scores = 1 - functools.reduce(tf.multiply, tf.unstack(1 - stacked, axis=1))
        return scores, alive

    def _split(self, source: Source) -> list[Reading]:
        """Returns a reading for each run of the source."""
        runs, adjust = source.axis.runs, self._plan.scoring.adjust
        scores, alive = source.read()
        if adjust is not None:
            scores = tf.abs(scores)
            alive = scores > self._threshold if alive is None else alive
        lengths = [self._plan.sizes[group] * repeat for group, repeat in runs]

        def split(vector: tf.Tensor | None) -> list[tf.Tensor | None]:
            if vector is None or len(runs) == 1:
                return [vector] * len(runs)
            return tf.split(vector, lengths)

        pieces: list[Reading] = list(zip(split(scores), split(alive), strict=True))
        return pieces if adjust is None else [adjust(piece) for piece in pieces]


def _copies(piece: Reading, repeat: int) -> list[Reading]:
    """Separates a reading in which each channel has `repeat` positions side by side."""
    if repeat == 1:
        return [piece]
    scores, alive = (
        [None] * repeat if each is None else tf.unstack(tf.reshape(each, [-1, repeat]), axis=1)
        for each in piece
    )
    return list(zip(scores, alive, strict=True))
