"""Measures, while a model trains, how much its loss depends on each channel."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from keras import ops

from morphtools.costs.products import along
from morphtools.graph.flat import Weight
from morphtools.outputs.distances import Tensor
from morphtools.selection.analysis import Analysis
from morphtools.selection.ranking import Coverage
from morphtools.selection.scores import MIXED, SCORES, scored_groups

# A weight, and the channel of each of its entries, in a shape that broadcasts to it.
_Place = tuple[Weight, np.ndarray]


class SlopeMeter:
    """Keeps the running mean of (d loss / d scale)^2 within the steps, on any backend.

    Args:
        steps: About how many steps the mean spans.

    Attributes:
        watched: The weights whose gradients `slopes` takes.
        channels: Those that have a weight to be scaled at.
        mean: The running mean, for each of those.
    """

    def __init__(self, places: Sequence[_Place], steps: int) -> None:
        self.watched = [weight.variable for weight, _ in places]
        self._shapes, self._decay = [ids.shape for _, ids in places], 1 - 1 / steps
        # Tied weights mostly span the very same channels, and then a plain sum joins them.
        self._tied: dict[bytes, list[int]] = {}
        for index, (_, ids) in enumerate(places):
            self._tied.setdefault(ids.astype(int).tobytes(), []).append(index)
        ids = np.concatenate([np.frombuffer(key, int) for key in self._tied])
        self.channels, segments = np.unique(ids, return_inverse=True)
        self._segments = segments.astype(np.int32) if len(self.channels) < len(ids) else None
        if self._segments is None:
            self.channels = ids
        self.mean = tf.Variable(np.zeros(len(self.channels), np.float32), trainable=False)

    def slopes(self, values: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
        """Returns one replica's part of each channel's slope. `values` are from before the step."""

        def part(index: int) -> Tensor:
            value, gradient, shape = values[index], gradients[index], self._shapes[index]
            if gradient is None:
                return ops.zeros([math.prod(shape)], "float32")
            shape = (1,) * (len(value.shape) - len(shape)) + shape
            others = tuple(axis for axis, size in enumerate(shape) if size == 1)
            product = ops.cast(value, "float32") * ops.cast(gradient, "float32")
            return ops.reshape(ops.sum(product, others) if others else product, [-1])

        sums = [functools.reduce(operator.add, map(part, each)) for each in self._tied.values()]
        if self._segments is None:
            return ops.concatenate(sums)
        return ops.segment_sum(ops.concatenate(sums), self._segments, len(self.channels))

    def update(self, slopes: Tensor) -> None:
        """Takes in one step's slopes, summed over the replicas."""
        old = ops.convert_to_tensor(self.mean)
        mean = self._decay * old + (1 - self._decay) * ops.square(slopes)
        # Loss scaling lets a step overflow now and then.
        self.mean.assign(ops.where(ops.isfinite(mean), mean, old))


class Saliency:
    """A `Ranking` by the running mean of (d loss / d scale)^2, for a scale on each channel.

    That estimates what removing the channel would add to the loss, on one scale for all layers
    (Molchanov et al., Importance Estimation for Neural Network Pruning, arXiv 1906.10771).

    Args:
        analysis: Under "gamma" a channel is scaled at its gammas and betas, otherwise where it is
            read. Its scores order the channels that no gradient has reached.
        steps: About how many steps the mean spans.
    """

    name, threshold, compares_across_layers, needs_data = "saliency", 0.0, True, True

    def __init__(self, analysis: Analysis, steps: int) -> None:
        self.coverage: Coverage = analysis.ranking.coverage
        self._analysis = analysis
        by_gamma: set[int] = set()
        if analysis.ranking.name in ("gamma", MIXED):
            by_gamma = scored_groups(SCORES["gamma"].find(analysis.network, analysis.options))
        self.meter = SlopeMeter(_norms(analysis, by_gamma) + _readers(analysis, by_gamma), steps)

    def scores(self) -> np.ndarray:
        """Returns each channel's saliency."""
        scores = self._analysis.scores()
        harms = np.zeros(len(scores))
        harms[self.meter.channels] = self.meter.mean.numpy()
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
