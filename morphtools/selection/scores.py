"""Scores: how much a model still relies on each of its channels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import Axis
from morphtools.costs.network import Network
from morphtools.costs.products import makers
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import Weight
from morphtools.options import Options
from morphtools.selection import bypasses

# Turns a matrix with one column for each channel into a vector of scores.
Measure = Callable[[tf.Tensor], tf.Tensor]
# A vector of scores, and whether each is alive, where that is not "above the threshold".
Reading = tuple[tf.Tensor, tf.Tensor | None]


@dataclasses.dataclass(frozen=True)
class Source:
    """Scores the positions along one axis of a weight. Signs are dropped later."""

    weight: Weight
    axis: Axis
    read: Callable[[], Reading]


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Where one kind of score comes from in one model.

    Attributes:
        sources: A channel is alive if any of these says so, and scores their largest magnitude.
        needs: What a channel must have to get a score.
        remedy: What to do about a model that has no source.
        unreliable: Groups for which a score of zero would not mean that a channel is unused.
        are_probabilities: Whether tied scores p combine to 1 - prod(1 - p), not to the largest.
        adjust: Changes each piece of a source's reading before tied ones are combined.
    """

    sources: Sequence[Source]
    needs: str
    remedy: str
    unreliable: dict[int, str] = dataclasses.field(default_factory=dict)
    are_probabilities: bool = False
    adjust: Callable[[Reading], Reading] | None = None


FindScoring = Callable[[Network, Options], Scoring]


@dataclasses.dataclass(frozen=True)
class ScoreKind:
    """How to find a score in a model, and its default threshold."""

    find: FindScoring
    threshold: float


def read_weight(weight: Weight) -> tf.Tensor:
    """Reads a weight anew, in whichever graph, loop or replica is current, as float32."""
    value = tf.convert_to_tensor(weight.variable)
    return value if value.dtype == tf.float32 else tf.cast(value, tf.float32)


def gamma_sources(network: Network) -> Scoring:
    """The magnitude of the batch-norm scale (Gordon et al., MorphNet, arXiv 1711.06798)."""
    return Scoring(
        _vector_sources(network, "gamma", read_weight),
        needs="batch-norm gamma",
        remedy="Put batch norms with scale=True after the layers that should shrink, or use "
        'score="group_lasso" or score="gate".',
    )


def gate_sources(network: Network) -> Scoring:
    """The probability that a gate is open (Chaudhuri et al., FiGS, arXiv 2006.09581)."""
    return Scoring(
        _vector_sources(network, "gate", lambda weight: tf.sigmoid(read_weight(weight))),
        needs="gate",
        remedy="Insert gates with morphtools.add_gates, morphtools.Gate or morphtools.gate.",
        are_probabilities=True,
    )


def kernel_sources(network: Network, measure: Measure) -> Scoring:
    """A measure of the part of a kernel that makes each output channel."""
    channels = network.channels
    stored = [
        each.stored(channels, each.layout.kernel_out)
        for each in makers(network.products)
        if each.layout is not None and not each.layout.is_depthwise
    ]
    stored += [
        (w, len(w.shape) - 1) for w in network.graph.weights if w.role in ("recurrent", "table")
    ]
    sources = [
        Source(
            weight,
            channels.weights[weight][axis],
            functools.partial(_measured, weight, axis, measure),
        )
        for weight, axis in dict.fromkeys(filter(None, stored))
    ]
    remedy = "Only convolutions and dense layers whose kernel is a variable can be scored."
    return Scoring(sources, needs="kernel", remedy=remedy)


def group_lasso(columns: tf.Tensor, l1_fraction: float) -> tf.Tensor:
    """Returns (1 - l1_fraction) * rms + l1_fraction * mean magnitude, for each column."""
    mean_square = tf.reduce_mean(tf.square(columns), 0)
    # The square root, written so that its gradient at zero is zero and not NaN.
    rms = mean_square * tf.math.rsqrt(tf.maximum(mean_square, 1e-20))
    if not l1_fraction:
        return rms
    return (1 - l1_fraction) * rms + l1_fraction * tf.reduce_mean(tf.abs(columns), 0)


def _measured(weight: Weight, axis: int, measure: Measure) -> Reading:
    values = read_weight(weight)
    if axis != len(weight.shape) - 1:
        values = tf.transpose(values, [*(i for i in range(len(weight.shape)) if i != axis), axis])
    scores = tf.cast(measure(tf.reshape(values, [-1, weight.shape[axis]])), tf.float32)
    if scores.shape != (weight.shape[axis],):
        raise MorphtoolsError(
            f"A score must give one number for each of the {weight.shape[axis]} columns of its "
            f"argument, found a result of shape {scores.shape}."
        )
    return scores, None


def _vector_sources(
    network: Network, role: str, read: Callable[[Weight], tf.Tensor]
) -> list[Source]:
    def reading(weight: Weight) -> Reading:
        return read(weight), None

    return [
        Source(weight, network.channels.weights[weight][0], functools.partial(reading, weight))
        for weight in network.graph.weights
        if weight.role == role
    ]


def _scale(sources: Callable[[Network], Scoring], role: str) -> FindScoring:
    """Makes a score of a scaling weight. Channels that bypass that weight cannot be scored."""
    return lambda network, options: dataclasses.replace(
        sources(network), unreliable=bypasses.find(network, role)
    )


def _group_lasso(network: Network, options: Options) -> Scoring:
    return kernel_sources(network, lambda w: group_lasso(w, options.l1_fraction))


def _gamma_or_group_lasso(network: Network, options: Options) -> Scoring:
    """Scores by gamma where that can be relied on, and by the kernel elsewhere."""
    channels = network.channels
    gammas, kernels = SCORES["gamma"].find(network, options), _group_lasso(network, options)
    by_gamma = np.zeros(channels.count, bool)
    for group in scored_groups(gammas):
        by_gamma[channels.span(group)] = True
    # Scaled so that each score meets its own threshold at that of the gammas.
    ratio = SCORES["gamma"].threshold / SCORES["group_lasso"].threshold

    def scaled(source: Source, factors: np.ndarray) -> Source:
        weights = factors[source.axis.ids].astype(np.float32)
        return dataclasses.replace(source, read=lambda: (source.read()[0] * weights, None))

    sources = [
        scaled(source, factors)
        for scoring, factors in ((gammas, by_gamma), (kernels, ratio * ~by_gamma))
        for source in scoring.sources
        if factors[source.axis.ids].any()
    ]
    return Scoring(sources, needs="gamma or kernel", remedy=kernels.remedy)


def scored_groups(scoring: Scoring) -> set[int]:
    """Returns the groups in which a score of zero means an unused channel."""
    groups = {group for source in scoring.sources for group in source.axis.groups}
    return groups - scoring.unreliable.keys()


def choose(network: Network, options: Options, mixes: bool) -> str:
    """Returns the score that suits a model. `mixes` allows different ones for different layers."""
    free = network.exact_groups
    gamma, gate = (
        free & scored_groups(SCORES[n].find(network, options)) for n in ("gamma", "gate")
    )
    if gamma:
        by_kernel = (free - gamma) & scored_groups(_group_lasso(network, options))
        return MIXED if mixes and by_kernel else "gamma"
    return "gate" if gate else "group_lasso"


MIXED = "gamma+group_lasso"
SCORES = {
    "gamma": ScoreKind(_scale(gamma_sources, "gamma"), threshold=0.01),
    # The kernel of a wide layer starts out near 0.01.
    "group_lasso": ScoreKind(_group_lasso, threshold=0.001),
    # At 0.5 and below a gate is closed in inference.
    "gate": ScoreKind(_scale(gate_sources, "gate"), threshold=0.5),
    MIXED: ScoreKind(_gamma_or_group_lasso, threshold=0.01),
}
