"""Corrects the scale and the offset of each norm for the channels that it has lost.

A norm across fewer channels finds another mean and another spread, which moves every channel that
stays. A refit cannot undo that once an activation or a gate has read them. So each cut norm is run
on the given model's inputs, and its weights are fitted by least squares to the given outputs.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import PRODUCT_OPS, Node
from morphtools.graph.interpreter import Interpreter
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Variable
from morphtools.outputs.repeatable import Repeatable
from morphtools.surgery import proof
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery

# Enough for the two numbers of each channel.
_ROWS = 4096
_DAMPING = 1e-4

Run = Callable[[Sequence[tf.Tensor]], np.ndarray]


class _Norm(NamedTuple):
    """One call of a norm that has lost channels.

    Attributes:
        axis: That of its output which has them.
        weights: Its own, with one entry for each channel.
    """

    call: Call
    axis: int
    weights: list[Variable]


class _Fit:
    """Fits one norm, whose output is taken to be affine in each of its weights."""

    def __init__(
        self, norm: _Norm, shapes: Shapes, surgery: Surgery, cut: KerasGraph, call: Call
    ) -> None:
        self._norm, self._surgery, self.rows = norm, surgery, 0
        self._masks = [shapes.masks(each) for each in (*norm.call.inputs, *norm.call.outputs)]
        self._inputs = [cut.tensors[each] for each in call.inputs]
        (self._stage,) = Interpreter(cut).stages([[cut.tensors[call.outputs[0]]]], self._inputs)
        self._copies = [libraries.unwrapped(surgery.copy_of(each)) for each in norm.weights]
        self._reads = [
            [id(n.op.outputs[0]) for n in cut.nodes if n.weight and n.weight.variable is copy]
            for copy in self._copies
        ]
        count, width = len(self._copies), self._copies[0].shape.num_elements()
        self._second, self._cross = np.zeros((width, count, count)), np.zeros((width, count, 1))
        self._plain = self._changed_by(np.zeros((count, width)))
        self._nudged = [self._changed_by(np.outer(one, np.ones(width))) for one in np.eye(count)]

    def add(self, values: Sequence[tf.Tensor]) -> None:
        """Takes the given norm's inputs and its output, for one batch."""
        *inputs, output = map(_kept, values, self._masks)
        wanted, found = self._as_rows(output), self._plain(inputs)
        slopes = np.stack([run(inputs) - found for run in self._nudged], 1)
        self._second += slopes @ slopes.swapaxes(1, 2)
        self._cross += slopes @ (wanted - found)[..., None]
        self._last, self.rows = (inputs, wanted), self.rows + wanted.shape[1]

    def apply(self) -> None:
        """Changes the cut's weights, unless that is no gain, as where the output is not affine."""
        sizes = np.einsum("cii->i", self._second) / len(self._second)
        damping = np.diag(_DAMPING * sizes + np.finfo(np.float32).tiny)
        changes = np.linalg.solve(self._second + damping, self._cross)[..., 0].T
        inputs, wanted = self._last
        before, after = (
            np.square(run(inputs) - wanted).sum()
            for run in (self._plain, self._changed_by(changes))
        )
        if after < before:
            for weight, copy, change in zip(self._norm.weights, self._copies, changes, strict=True):
                self._surgery.shift(weight, change.reshape(copy.shape))

    def _changed_by(self, changes: np.ndarray) -> Run:
        replaced = {
            read: copy + tf.constant(change.reshape(copy.shape), copy.dtype)
            for copy, reads, change in zip(self._copies, self._reads, changes, strict=True)
            for read in reads
        }
        run, keys = self._stage.bind(replaced), list(map(id, self._inputs))
        return lambda inputs: self._as_rows(run(dict(zip(keys, inputs, strict=True)))[0])

    def _as_rows(self, output: tf.Tensor) -> np.ndarray:
        values = np.moveaxis(np.asarray(output, np.float32), self._norm.axis, 0)
        return values.reshape(len(values), -1)


def correct(
    graph: KerasGraph,
    shapes: Shapes,
    surgery: Surgery,
    traces: tuple[KerasGraph, KerasGraph],
    batches: Iterable[Sequence[tf.Tensor]],
) -> None:
    """Changes the norms of a cut.

    Args:
        graph: The trace that `shapes` are of.
        traces: Those of the given model and of the cut, for the inputs in `batches`.
    """
    given, cut = traces
    old, new = ({id(call.layer): call for call in each.calls} for each in traces)
    fits, fetches = [], []
    for norm in _norms(graph, shapes):
        calls = old[id(norm.call.layer)], new[id(surgery.copy_of(norm.call.layer))]
        ends = [[*call.inputs, *call.outputs] for call in calls]
        # The tensors inside a function or a loop cannot be fetched.
        if all(t.tensors.keys() >= set(e) for t, e in zip(traces, ends, strict=True)):
            fits.append(_Fit(norm, shapes, surgery, cut, calls[1]))
            fetches.append([given.tensors[each] for each in ends[0]])
    if not fits:
        return
    interpreter = Repeatable(given)
    stages = [each.bind() for each in interpreter.stages(fetches)]
    for inputs in batches:
        state = interpreter.start(inputs)
        for fit, run in zip(fits, stages, strict=True):
            fit.add(run(state))
        if min(fit.rows for fit in fits) >= _ROWS:
            break
    for fit in fits:
        if fit.rows:
            fit.apply()


def _norms(graph: KerasGraph, shapes: Shapes) -> Iterator[_Norm]:
    """Yields the last call of each layer that only normalizes, and has weights to correct."""
    channels = shapes.channels
    nodes: dict[str, list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        nodes[node.layer].append(node)
    traced = {id(weight.variable): weight for weight in channels.weights}
    for call in {id(call.layer): call for call in graph.calls}.values():
        own = nodes[call.name]
        if len(call.outputs) != 1 or any(node.type in PRODUCT_OPS for node in own):
            continue
        for index in shapes.masks(call.outputs[0]):
            axis = channels.values[call.outputs[0]][index]
            is_stock = layer_kinds.is_a(call.layer, *layer_kinds.NORMALIZING)
            spanned = axis.groups if is_stock else axis.groups & proof.reduced_groups(own, channels)
            weights = [
                each
                for each in libraries.own_weights(call.layer)
                if (weight := traced.get(id(libraries.unwrapped(each))))
                if axis in channels.weights[weight].values()
                if np.prod(weight.shape) == len(axis.ids) and not getattr(each, "constraint", None)
            ]
            if weights and spanned & channels.inexact.keys():
                yield _Norm(call, index, weights)


def _kept(tensor: tf.Tensor, masks: dict[int, np.ndarray]) -> tf.Tensor:
    for axis, mask in masks.items():
        tensor = tf.gather(tensor, np.flatnonzero(mask), axis=axis)
    return tensor
