"""Removes the channels that score as dead, as far as the outputs show that they are."""

import contextlib
import functools
import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from morphtools.costs.network import Network
from morphtools.cutting import cut
from morphtools.cutting.cut import Choice, Cut
from morphtools.data.examples import Examples
from morphtools.errors import MorphtoolsError
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.frontend.made_up_inputs import noise
from morphtools.graph.interpreter import Interpreter
from morphtools.keras_compat.protocols import Nest
from morphtools.outputs import distances
from morphtools.selection.analysis import Analysis
from morphtools.selection.selector import Selector
from morphtools.surgery.offsets import Offsets

# The most that `distances.shift` and `distances.worst_column` may be.
NOTICEABLE_SHIFT, _NOTICEABLE_CHANGE = 0.01, 0.05
_BATCH_SIZE, _BATCHES, _NOISE_VALUES = 8, 8, 2**15
# Small weights may be meant for large inputs. A gamma or a gate does not depend on their size.
_SCALES, _SCALE_FREE = (1e3, 1e6), ("gamma", "gate")


def remove(analysis: Analysis, selector: Selector, examples: Examples | None = None) -> Cut:
    """Returns the deepest cut found that leaves the outputs as they are, on examples or noise."""
    graph, scores, threshold = analysis.graph, analysis.scores(), analysis.ranking.threshold
    is_low = scores <= threshold

    noises = _noises(graph, () if analysis.ranking.name in _SCALE_FREE else _SCALES)
    probes = _batches(examples) if examples else noises

    def without(dead: np.ndarray) -> Cut:
        raised = np.where(is_low & ~dead, np.nextafter(np.float64(threshold), math.inf), scores)
        return cut.plain(Choice(analysis, selector.alive(raised)), dead, probes[0])

    if (best := without(is_low)).choice.keep.all():
        return best
    wanted = [cut.outputs(graph.model, each) for each in probes]
    if not any(np.isfinite(each).any() for each in wanted[0]):
        raise MorphtoolsError(
            f"Model {graph.name!r} gives no numbers on {'data' if examples else 'made-up inputs'}, "
            "so its dead channels cannot be told from live ones. Pass data that it runs on, or a "
            "threshold, under which every channel goes."
        )
    # An output that is drawn at random differs from itself.
    jitters = list(map(distances.worst_column, cut.outputs(graph.model, probes[0]), wanted[0]))

    def is_harmless(tried: Cut) -> bool:
        return not any(
            _differs(*each, is_scaled=examples is None and index > 0)
            for index, x in enumerate(probes)
            for each in zip(
                cut.outputs(tried.result.model, x), wanted[index], jitters, strict=False
            )
        )

    if is_harmless(best):
        return best
    ranks, signals = np.full(len(scores), math.inf), np.zeros(len(scores))
    with contextlib.suppress(tf.errors.OpError):  # It runs on the examples only.
        signals = _signals(analysis.network, noises)
    order = np.lexsort([scores, signals])
    low = order[(is_low & analysis.is_prunable)[order]]
    ranks[low] = np.arange(len(low))
    holds, fails, found = 0, len(low), None
    while fails - holds > 1:
        count = (holds + fails) // 2
        if is_harmless(tried := without(ranks < count)):
            holds, found = count, tried
        else:
            fails = count
    return found or without(ranks < 0)


def _differs(new: np.ndarray, old: np.ndarray, jitter: float, is_scaled: bool) -> bool:
    if new.shape != old.shape:  # As in a detector, a shape may depend on the values.
        return True
    new, old = (np.where(np.isfinite(old), each, 0) for each in (new, old))
    # Where large inputs saturate the outputs, any change flips some answers.
    average = np.median if is_scaled and np.abs(old).max(initial=0) <= 1 else np.mean
    if not distances.worst_column(new, old, average) <= _NOTICEABLE_CHANGE + 2 * jitter:
        return True
    shift = distances.shift([distances.extremes(new, old)])
    return not is_scaled and jitter < _NOTICEABLE_CHANGE and not shift <= NOTICEABLE_SHIFT


def _batches(examples: Examples) -> list[Nest]:
    batches = examples.batches(examples.fixed_batch_size or _BATCH_SIZE)
    return [each.pool.take(each.rows) for each in batches[:_BATCHES]]


def _noises(graph: KerasGraph, scales: Sequence[float]) -> list[Nest]:
    size = sum(each.shape[1:].num_elements() or 1 for each in keras.tree.flatten(graph.input_specs))
    usual = noise(graph, int(np.clip(_NOISE_VALUES // size, 4, _BATCH_SIZE * _BATCHES)), seed=2)

    def scaled(values: tf.Tensor, scale: float) -> tf.Tensor:
        """Floats that hold whole numbers are ids or masks."""
        return values * scale if values.dtype.is_floating and (values.numpy() % 1).any() else values

    has_reals = any(scaled(each, 1) is not each for each in keras.tree.flatten(usual))
    larger = (keras.tree.map_structure(functools.partial(scaled, scale=s), usual) for s in scales)
    return [usual, *(larger if has_reals else ())]


def _signals(network: Network[KerasGraph], noises: Sequence[Nest]) -> np.ndarray:
    """Returns what each channel gives a product that no fold replaces, as a share of its input."""
    graph, offsets, size = network.graph, Offsets(network.graph), network.graph.batch_size
    read = [
        (product.node, at, axis.ids)
        for product in network.products
        if (at := product.layout) and not product.is_channelwise and at.data in graph.tensors
        if (axis := network.channels.axis(at.data, at.data_axis))
    ]
    run = Interpreter(graph).function([graph.tensors[at.data] for _, at, _ in read])
    signals = np.zeros(network.channels.count)
    for inputs in map(keras.tree.flatten, noises):
        moments: list[list[np.ndarray]] = [[] for _ in read]
        for start in range(0, max(len(a) if a.shape.rank else 1 for a in inputs), size):
            batch = [a[start : start + size] if a.shape.rank else a for a in inputs]
            for found, (_, at, ids), data in zip(moments, read, run(batch), strict=True):
                rows = np.moveaxis(np.asarray(data, float), at.data_axis, -1).reshape(-1, len(ids))
                found.append(np.array([rows.mean(0), np.square(rows).mean(0)]))
        for found, (node, at, ids) in zip(moments, read, strict=True):
            mean, square = np.mean(found, 0)
            taps = math.prod(each or 1 for each in (at.kernel.shape or ())[:-2])
            pads = taps > 1 and "padding" in node.attrs() and node.attr("padding") != "VALID"
            left = square - mean**2 if offsets.after(node) and not pads else square
            np.fmax.at(signals, ids, left / (square.mean() or 1))
    return signals
