"""Measures, while a model trains, how much its loss depends on each channel."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from morphtools.costs.products import along
from morphtools.graph.flat import Weight
from morphtools.selection.analysis import Analysis
from morphtools.selection.ranking import Coverage
from morphtools.selection.scores import MIXED, SCORES, read_weight, scored_groups

# A weight, and the channel of each of its entries, in a shape that broadcasts to it.
_Place = tuple[Weight, np.ndarray]


class Saliency:
    """A `Ranking` by the running mean of (d loss / d scale)^2, for a scale on each channel.

    That estimates what removing the channel would add to the loss, on one scale for all layers
    (Molchanov et al., Importance Estimation for Neural Network Pruning, arXiv 1906.10771).

    Args:
        analysis: Under "gamma" a channel is scaled at its gammas and betas, otherwise where it is
            read. Its scores order the channels that no gradient has reached.
        steps: About how many steps the mean spans.

    Attributes:
        watched: The weights whose gradients `slopes` takes.
        mean: The running mean, for each channel that has a weight to be scaled at.
    """

    name, threshold, compares_across_layers, needs_data = "saliency", 0.0, True, True

    def __init__(self, analysis: Analysis, steps: int) -> None:
        self.coverage: Coverage = analysis.ranking.coverage
        self._analysis, self._decay = analysis, 1 - 1 / steps
        by_gamma: set[int] = set()
        if analysis.ranking.name in ("gamma", MIXED):
            by_gamma = scored_groups(SCORES["gamma"].find(analysis.network, analysis.options))
        self._places = _norms(analysis, by_gamma) + _readers(analysis, by_gamma)
        self.watched = [weight.variable for weight, _ in self._places]
        # Tied weights mostly span the very same channels, and then a plain sum joins them.
        self._tied: dict[bytes, list[int]] = {}
        for index, (_, ids) in enumerate(self._places):
            self._tied.setdefault(ids.astype(int).tobytes(), []).append(index)
        ids = np.concatenate([np.frombuffer(key, int) for key in self._tied])
        self._ids, segments = np.unique(ids, return_inverse=True)
        self._segments = segments.astype(np.int32) if len(self._ids) < len(ids) else None
        if self._segments is None:
            self._ids = ids
        self.mean = tf.Variable(np.zeros(len(self._ids), np.float32), trainable=False)

    def values(self) -> list[tf.Tensor]:
        """Reads the watched weights. Call it before they are updated."""
        return [read_weight(weight) for weight, _ in self._places]

    def slopes(self, values: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns one replica's part of each channel's slope."""

        def part(index: int) -> tf.Tensor:
            value, gradient, ids = values[index], gradients[index], self._places[index][1]
            if gradient is None:
                return tf.zeros(ids.size)
            shape = [1] * (value.shape.rank - ids.ndim) + list(ids.shape)
            others = [axis for axis, size in enumerate(shape) if size == 1]
            return tf.reshape(tf.reduce_sum(value * tf.cast(gradient, tf.float32), others), [-1])

        slopes = tf.concat([tf.add_n(list(map(part, each))) for each in self._tied.values()], 0)
        if self._segments is None:
            return slopes
        return tf.math.unsorted_segment_sum(slopes, self._segments, len(self._ids))

    def update(self, slopes: tf.Tensor) -> None:
        """Takes in one step's slopes, summed over the replicas."""
        mean = self._decay * self.mean + (1 - self._decay) * tf.square(slopes)
        # Loss scaling lets a step overflow now and then.
        self.mean.assign(tf.where(tf.math.is_finite(mean), mean, self.mean))

    def scores(self) -> np.ndarray:
        """Returns each channel's saliency."""
        scores = self._analysis.scores()
        harms = np.zeros(len(scores))
        harms[self._ids] = self.mean.numpy()
        least = harms[harms > 0].min(initial=1.0)
        ranks = np.argsort(np.argsort(scores, kind="stable")) + 1
        harms = np.where(harms > 0, harms, least * ranks / (len(ranks) + 1))
        return np.where(np.isfinite(scores), harms, np.inf)


def _norms(analysis: Analysis, by_gamma: set[int]) -> list[_Place]:
    prunable = by_gamma.intersection(analysis.prunable)
    return [
        (weight, axes[0].ids)
        for weight, axes in analysis.channels.weights.items()
        if weight.role in ("gamma", "beta") and not prunable.isdisjoint(axes[0].groups)
    ]


def _readers(analysis: Analysis, by_gamma: set[int]) -> list[_Place]:
    """The kernel rows that read each channel, or where no kernel does, the weights that make it."""
    channels, groups = analysis.channels, set(analysis.prunable) - by_gamma
    if not groups:
        return []
    found = (product.rows(channels) for product in analysis.products)
    rows = list({(each[0], each[1].shape): each for each in found if each}.values())
    if by_gamma:
        is_wanted = np.repeat(np.isin(range(len(channels.sizes)), list(groups)), channels.sizes)
        rows = [(weight, ids) for weight, ids in rows if is_wanted[ids].any()]
    is_read = np.zeros(channels.count, bool)
    for _, ids in rows:
        is_read[ids] = True
    unread = {group for group in groups if not is_read[channels.span(group)].any()}
    return rows + [
        (weight, along(weight, index, axis.ids))
        for weight, axes in channels.weights.items()
        for index, axis in axes.items()
        if weight.variable.trainable and not unread.isdisjoint(axis.groups)
    ]
