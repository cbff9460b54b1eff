"""Corrects a v1 checkpoint's weights for the channels that it loses.

The narrower model is run at the wide shapes, with zeros for the channels that go.
"""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.calibration.patches import Window, patches
from morphtools.calibration.regression import Regression, Samples
from morphtools.channels.channel_map import Axis
from morphtools.costs.network import Network
from morphtools.costs.products import Product
from morphtools.errors import MorphtoolsError, abridge
from morphtools.frontend.batch_norms import Norm
from morphtools.frontend.tensor_adapter import TensorGraph
from morphtools.graph.flat import Node, weight_behind
from morphtools.outputs import distances
from morphtools.surgery import bias_correction
from morphtools.surgery.offsets import Offset, Offsets
from morphtools.tf1_graphs.inference import Inference, is_mode, name_of

tf1 = tf.compat.v1
Arrays = dict[str, np.ndarray]
Feed = dict[tf.Tensor, np.ndarray]
Batch = Mapping[tf.Tensor | str, Any] | np.ndarray

# A smaller change, as a share of the largest magnitude, is rounding.
EXACT = 1e-4
# The remainder is measured before these, which would hide it where they saturate.
_READOUTS = ("ArgMax", "Reshape", "Sigmoid", "Softmax", "Squeeze", "TopKV2")
# A kernel is refitted on the batches that give so many rows. A fifth of each is held out.
_ROWS, _ROWS_OF_A_BATCH = 20_000, 2500


def vanished(network: Network[TensorGraph], keep: np.ndarray) -> set[Node]:
    """Returns what `ConfigurableOps` leaves out: layers of width 0, and all that only they feed."""
    widths = {each.node: each.outputs for each in network.products}
    gone: set[Node] = set()
    for node in (each for each in network.graph.nodes if each.is_activation):
        sources = {each.node for each in node.inputs if each.node.is_activation}
        if _is_empty(widths.get(node, 1), keep) or (sources and sources <= gone):
            gone.add(node)
    return gone


class Correction:
    """Runs the wide and the narrower model side by side, in the default session and its graph.

    Attributes:
        unfolded: The layers that lose a constant, and have no weight right after them to take it.
    """

    def __init__(
        self,
        network: Network[TensorGraph],
        norms: Mapping[Node, Norm],
        keep: np.ndarray,
        batches: Sequence[Batch] | None,
    ) -> None:
        self._network, self._norms, self._keep = network, norms, keep
        self._gone = vanished(network, keep)
        self._wide = Inference(network, norms, np.ones_like(keep))
        self._is_made_up = batches is None
        self._fitted = [self._noise(0)] if batches is None else list(map(self._feed, batches))
        self._tested = [self._noise(1), self._noise(2)] if batches is None else self._fitted

        # The two branches of a cond are one use.
        distinct = {(each.data, id(each.moving[0])): each for each in norms.values()}
        uses, means = collections.Counter(key for _, key in distinct), collections.defaultdict(list)
        for (data, key), norm in distinct.items():
            means[data].append(Offset(norm.moving[0], (), [norm.axis], -1, uses[key]))
        self._offsets = offsets = Offsets(network.graph, means)
        self._steps = bias_correction.steps(network, ~keep, offsets, self._wide.tensors)
        self._masks = bias_correction.lost_inputs(network, ~keep)
        self.unfolded = [
            each.node.layer
            for each in network.products
            if each.node in self._masks
            and not _is_empty(each.outputs, keep)
            and (each.node in self._gone or not offsets.after(each.node))
        ]

    def apply(self, wide: Arrays, fixed: Arrays) -> Arrays:
        """Returns the new value of each variable that changes. The `fixed` ones are given."""
        steps = self._run([step for _, step in self._steps], self._wide.feeds(wide), self._fitted)
        new: Arrays = {}
        for (variable, _), step in zip(self._steps, zip(*steps, strict=True), strict=True):
            if (name := name_of(variable)) not in fixed:
                new[name] = new.get(name, wide[name]) + np.mean(step, 0).astype(wide[name].dtype)
        norms = {
            node: norm
            for node, norm in self._norms.items()
            if node not in self._gone and not any(name_of(each) in fixed for each in norm.moving)
        }
        if self.unfolded:
            # A constant that no weight took may reach a batch norm further on, as through a concat.
            later = {k: norm for k, norm in norms.items() if name_of(norm.moving[0]) not in new}
            new |= self._measured(later, wide, wide | fixed | new, rescales=False)
        if self._is_made_up:
            return new
        other = self._narrow({})
        for product in self._network.products:
            new |= self._refitted(product, other, wide, wide | fixed | new, fixed)
        return new | self._measured(norms, wide, wide | fixed | new, rescales=True)

    def remainder(self, wide: Arrays, narrow: Arrays) -> float:
        """Returns the largest change of an output that stays, over its largest magnitude."""
        other, graph = self._narrow({}), self._network.graph
        # What follows a loop is fed, so what enters it counts as an output.
        ends = [each for source in self._wide.sources for each in source.node.inputs]
        ends = [each for each in ends if each.node.is_activation and each.tensor.dtype.is_floating]
        pairs = []
        for value in (*ends, *graph.ends[1]):
            while value.node.type in _READOUTS:
                value = value.node.inputs[0]
            old, new = (tf.cast(each.tensors[value], tf.float64) for each in (self._wide, other))
            pair = [old, new * (value.node not in self._gone)]
            for index, axis in self._network.channels.values.get(value, {}).items():
                kept = np.flatnonzero(self._keep[axis.ids])
                pair = [tf.gather(each, kept, axis=index) for each in pair]
            pairs.append(pair)
        runs = self._run(pairs, self._wide.feeds(wide) | other.feeds(narrow), self._tested)
        extremes = [[distances.extremes(new, old) for old, new in run] for run in runs]
        return distances.shift(np.max(extremes, 0))

    def _refitted(
        self, product: Product, other: Inference, wide: Arrays, narrow: Arrays, fixed: Arrays
    ) -> Arrays:
        """Returns a kernel and its offsets under which the inputs that stay make up for the rest.

        A constant that is padded leaves a pattern at the border, which no offset can stand in for.
        """
        at, node, offsets = product.layout, product.node, self._offsets.after(product.node)
        is_plain = node.type in ("Conv2D", "Conv3D", "MatMul") and node not in self._gone
        if not (at and is_plain and at.groups == 1 and at.kernel_in < at.kernel_out and offsets):
            return {}
        weight, shape = weight_behind(at.kernel), np.array(at.kernel.shape)
        if weight is None or self._offsets.uses[weight] > 1:
            return {}
        kernel, names = name_of(weight.variable), [name_of(each.variable) for each in offsets]
        if kernel in fixed or any(each.uses > 1 for each in offsets):
            return {}
        if any(wide[name].size != shape[-1] for name in names):
            return {}
        axis = self._network.channels.axis(at.data, at.data_axis)
        kept = np.flatnonzero(self._keep[axis.ids]) if axis else np.arange(shape[-2])
        folded = offsets[0].sign * (narrow[names[0]] - wide[names[0]]).ravel()
        fit = Regression((1, shape[:-2].prod() * len(kept), shape[-1]), names[0] not in fixed)
        fetches = [other.tensors[at.data], other.tensors[at.output], self._wide.tensors[at.output]]
        weights, rng = self._wide.feeds(wide) | other.feeds(narrow), np.random.default_rng(0)
        count = 0
        for data, *outputs in self._run(fetches, weights, self._fitted):
            data = np.moveaxis(data, at.data_axis, -1)[..., kept].astype(np.float32)
            new, old = (np.moveaxis(each, at.output_axis, -1) for each in outputs)
            errors = (old - new - folded).reshape(-1, shape[-1]).astype(np.float32)
            if not np.abs(errors).max() > EXACT * np.abs(old).max():
                break
            rows = np.sort(rng.permutation(len(errors))[:_ROWS_OF_A_BATCH])
            with tf_internals.eager_mode():
                for part in filter(len, np.split(rows, [len(rows) * 4 // 5])):
                    if node.type == "MatMul":
                        inputs = data[part]
                    else:
                        inputs = patches(Window.of(node, at), data, old.shape[:-1], part)
                    samples = Samples(tf.reshape(inputs, [1, len(part), -1]), errors[None, part])
                    fit.add(samples, is_held_out=part[-1] == rows[-1])
            if (count := count + len(rows)) >= _ROWS:
                break
        with tf_internals.eager_mode():
            fit.solve()
        change = np.zeros(shape)
        change[..., kept, :] = fit.slope.reshape(*shape[:-2], len(kept), -1)
        changes = {name: e.sign * fit.intercept for name, e in zip(names, offsets, strict=True)}
        return {
            name: narrow[name] + each.reshape(narrow[name].shape).astype(narrow[name].dtype)
            for name, each in (changes | {kernel: change}).items()
            if name not in fixed
        }

    def _measured(
        self, norms: Mapping[Node, Norm], wide: Arrays, narrow: Arrays, rescales: bool
    ) -> Arrays:
        """Returns statistics under which each norm's output has the moments of the wide model's.

        Where the old ones were those of these batches, the new ones are too. Where a norm's input
        has not changed they stay as they are, however few the examples. Without `rescales` only
        the means change.
        """
        moments: dict[Node, Any] = dict.fromkeys(norms)
        other = self._narrow(moments, rescales)
        # Each norm's input is matched to the wide model's, so it needs the wide model's mean.
        old = {name: wide[name] for norm in norms.values() for name in map(name_of, norm.moving)}
        weights = self._wide.feeds(wide) | other.feeds(narrow | old)
        rows = collections.defaultdict(list)
        for run in self._run(list(moments.values()), weights, self._fitted):
            for norm, row in zip(norms.values(), run, strict=True):
                rows[name_of(norm.moving[0]), name_of(norm.moving[1]), norm.epsilon].append(row)
        found = {}
        for (mean, variance, epsilon), parts in rows.items():
            counts, means, variances = map(np.array, zip(*parts, strict=True))
            pooled = functools.partial(np.average, axis=0, weights=counts)
            before, after = centre = pooled(means)
            spread = pooled(variances + (means - centre) ** 2) + epsilon
            divisor, scale = wide[variance].ravel() + epsilon, 1.0
            if rescales:
                found[variance] = np.maximum(divisor * spread[1] / spread[0] - epsilon, 0)
                scale = np.sqrt((found[variance] + epsilon) / divisor)
            found[mean] = after - scale * (before - wide[mean].ravel())
        return {k: v.reshape(wide[k].shape).astype(wide[k].dtype) for k, v in found.items()}

    def _narrow(self, moments: dict[Node, Any], rescales: bool = False) -> Inference:
        """Builds the narrower model, and fills in the moments of these norms' inputs in both."""

        def edit(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            data, lost = self._masks.get(node, (None, None))
            for index, value in enumerate(node.inputs):
                if value.node in self._gone and node.is_activation:
                    inputs[index] = tf.zeros_like(inputs[index])
                elif value is data:
                    inputs[index] -= inputs[index] * tf.cast(lost, inputs[index].dtype)
            if node in moments:
                inputs[0], moments[node] = self._matched(self._norms[node], inputs[0], rescales)
            return inputs

        return Inference(self._network, self._norms, self._keep, self._wide, edit)

    def _matched(
        self, norm: Norm, data: tf.Tensor, rescales: bool
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        """Gives a norm's input the wide model's moments, so that one pass measures all norms."""
        both = tf.cast([self._wide.tensors[norm.data], data], tf.float64)
        axes = [1 + i for i in range(len(norm.data.shape or ())) if i != norm.axis]
        mean, variance = tf.nn.moments(both, axes, keepdims=True)
        ratio = (variance[0] + norm.epsilon) / (variance[1] + norm.epsilon)
        matched = (both[1] - mean[1]) * (tf.sqrt(ratio) if rescales else 1) + mean[0]
        moments = tf.size(data), tf.reshape(mean, [2, -1]), tf.reshape(variance, [2, -1])
        return tf.cast(matched, data.dtype), moments

    def _run(self, fetches: list[Any], weights: Feed, feeds: list[Feed]) -> Iterable[Any]:
        return (tf1.get_default_session().run(fetches, weights | feed) for feed in feeds)

    def _noise(self, seed: int) -> Feed:
        """Feeds every source, and where preprocessing ends, since that may need real files."""
        rng, learnt = np.random.default_rng(seed), self._wide.learnt
        entries = [v for node in self._network.graph.nodes if node in learnt for v in node.inputs]
        entries = [v for v in entries if v.node.is_activation and v.node not in learnt and v.shape]
        feed = {}
        for value in (*self._wide.sources, *entries):
            tensor, shape = self._wide.tensors[value], [size or 1 for size in value.shape or ()]
            if tensor.dtype.is_floating and shape:
                feed[tensor] = (rng.normal if seed == 2 else rng.uniform)(size=shape)
            elif tensor.op.type == "Placeholder" and tensor.dtype.is_numeric:
                feed[tensor] = np.ones(shape)
        return feed

    def _feed(self, batch: Batch) -> Feed:
        """Turns a batch into a feed of the copy. What the copy lacks, as labels, is left out."""
        graph, copy = self._network.graph, self._wide
        if not isinstance(batch, Mapping):
            read = {value for node in graph.nodes for value in node.inputs}
            inputs = [v for v in copy.sources if v in read and v.shape]
            inputs = [v for v in inputs if v.node not in copy.learnt]
            if len(inputs) != 1:
                names = abridge(each.tensor.name for each in inputs) or "none"
                raise MorphtoolsError(
                    f"Arrays as batches need a model with one input, found {names}. Give feed "
                    "dicts, such as {images: array}."
                )
            batch = {inputs[0].tensor: batch}
        values = {op.outputs[0].name: value for op, value in graph.ops.items()}
        values |= {each.tensor.name: each for each in copy.sources}
        fed = ((values.get(getattr(key, "name", key)), array) for key, array in batch.items())
        feed = {copy.tensors[v]: x for v, x in fed if v and not is_mode(v)}
        if not feed:
            raise MorphtoolsError(
                f"A feed dict in batches has none of the model's tensors, found {[*batch]}. "
                "Feed the inputs of the graph that output_boundary is in."
            )
        return feed


def _is_empty(width: Axis | int, keep: np.ndarray) -> bool:
    return isinstance(width, Axis) and not keep[width.ids].any()
