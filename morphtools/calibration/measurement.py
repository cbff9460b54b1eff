"""One pass over the examples, forward and back, that measures what the channels do."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.calibration import output_loss
from morphtools.calibration.examples import Batch, Examples
from morphtools.calibration.linear_maps import LinearMap
from morphtools.calibration.moments import Moments
from morphtools.errors import MorphtoolsError, cause_of
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.runner import Runner

# A product with more rows than this is measured on a sample of them.
_ROWS_FOR_EACH_INPUT, _FEWEST_ROWS, _MOST_ROWS = 50, 40_000, 80_000


@dataclasses.dataclass
class Reader:
    """What is known of one kernel whose inputs may be cut.

    Attributes:
        inputs: Of the rows that it multiplies.
        gradients: Of the loss's gradients at its outputs, in the `basis` if there is one.
        basis: For a kernel with far more outputs than inputs, the space that its rows span.
        rows: How many rows there were, sampled or not.
    """

    inputs: Moments = dataclasses.field(default_factory=Moments)
    gradients: Moments = dataclasses.field(default_factory=Moments)
    basis: np.ndarray | None = None
    rows: int = 0


class Measurement:
    """Measures a trace on batches of its size.

    Args:
        maps: The uses of each kernel, by the id of its variable.
        readers: The ids of the kernels whose moments are wanted.
        others: Variables for whose entries the harm of zeroing them is wanted.

    Attributes:
        rows: For each use of a kernel and each batch, a sample of the rows that the outputs depend
            on. That leaves out padding.
        harms: By the id of each of `others`, in the loss for one example.
    """

    def __init__(
        self,
        graph: KerasGraph,
        maps: Mapping[int, Sequence[LinearMap]],
        readers: Sequence[int],
        others: Sequence[tf.Variable],
    ) -> None:
        self._runner, self._name = Runner(graph), graph.name
        self._uses = [use for uses in maps.values() for use in uses]
        self.outputs = output_loss.outputs(graph)
        self.readers = {key: Reader(basis=_basis(maps[key][0])) for key in readers}
        self.rows: dict[LinearMap, list[np.ndarray]] = collections.defaultdict(list)
        self.harms: dict[int, np.ndarray] = {}
        self._others = others
        self._rng = np.random.default_rng(0)

    def run(self, examples: Examples, batches: Sequence[Batch], step: Callable[[], None]) -> None:
        """Takes the measurements, and calls `step` after each batch."""
        function = self._function()
        for index, batch in enumerate(batches):
            inputs = keras.tree.flatten(examples.tensors(batch))
            try:
                found = function(*inputs, tf.constant([index, 0]), tf.constant(batch.size))
            except tf.errors.OpError as error:
                raise MorphtoolsError(
                    f"Model {self._name!r} does not run on data: {cause_of(error)}"
                ) from error
            if not found["is_finite"]:
                raise MorphtoolsError(
                    f"Model {self._name!r} puts out NaN or infinity on data. Check that the data "
                    "is scaled as the model expects, and that the weights are finite."
                )
            self._take_in(found, batch, examples.count / batch.size)
            for key, harm in found["harms"].items():
                self.harms[key] = self.harms.get(key, 0) + harm.numpy() / examples.count
            step()

    def _function(self) -> Callable[..., Any]:
        graph = self._runner.graph
        handles = {id(outer): inner for outer, inner in graph.captures}
        with graph.as_default():
            seed, count = (tf.compat.v1.placeholder(tf.int32, shape) for shape in ([2], []))
            tensors = [each.tensor for each in self.outputs]
            probes = [
                _first(count, output_loss.random_gradient(each, seed + tf.constant([0, index])))
                for index, each in enumerate(self.outputs)
            ]
            weights = {id(v): h for v in self._others if (h := _handle(v, handles)) is not None}
            wanted = [*(use.output for use in self._uses), *weights.values()]
            gradients = _gradients(tensors, wanted, probes)
            harms = {}
            for (key, handle), gradient in zip(
                weights.items(), gradients[len(self._uses) :], strict=True
            ):
                if gradient is not None:
                    gradient = tf.convert_to_tensor(gradient)
                    values = tf.raw_ops.ReadVariableOp(resource=handle, dtype=gradient.dtype)
                    harms[key] = tf.square(tf.cast(values * gradient, tf.float32))
            at_outputs = [
                tf.zeros_like(use.output) if gradient is None else tf.convert_to_tensor(gradient)
                for use, gradient in zip(self._uses, gradients, strict=False)
            ]
            fetches = {
                "gradients": at_outputs,
                "data": {
                    index: use.data
                    for index, use in enumerate(self._uses)
                    if id(use.variable) in self.readers
                },
                "harms": harms,
                "is_finite": tf.reduce_all([tf.reduce_all(tf.math.is_finite(t)) for t in tensors]),
            }
        return self._runner.function(fetches, [*self._runner.inputs, seed, count])

    def _take_in(self, found: Mapping[str, Any], batch: Batch, batches: float) -> None:
        """`batches` is how many such batches all the examples would make."""
        samples: dict[Any, np.ndarray] = {}
        for index, use in enumerate(self._uses):
            gradient = np.asarray(found["gradients"][index], np.float32)
            flat = use.flat(gradient)
            active = np.flatnonzero(flat.any(1))
            if use.view not in samples:
                wanted = np.clip(_ROWS_FOR_EACH_INPUT * use.shape[1], _FEWEST_ROWS, _MOST_ROWS)
                chosen = self._rng.permutation(active)[: math.ceil(wanted / batches)]
                samples[use.view] = np.sort(chosen).astype(np.int32)
            self.rows[use].append(rows := samples[use.view])
            if (reader := self.readers.get(id(use.variable))) is not None:
                data = np.asarray(found["data"][index], np.float32)
                # A ranking needs fewer rows than a refit.
                rows = rows[:: 4 if len(rows) < len(active) else 1]
                reader.inputs.add(use.inputs(data, gradient.shape, rows))
                sampled = use.grouped(np.nan_to_num(flat[rows], posinf=0, neginf=0))
                reader.gradients.add(sampled if reader.basis is None else sampled @ reader.basis)
                reader.rows += len(active)


def _basis(use: LinearMap) -> np.ndarray | None:
    _, inputs, outputs = use.shape
    if outputs <= 8 * inputs:
        return None
    return np.linalg.qr(use.matrices(np.asarray(use.variable.numpy(), np.float32)).swapaxes(1, 2))[
        0
    ]


def _handle(variable: Any, handles: Mapping[int, tf.Tensor]) -> tf.Tensor | None:
    """Returns the trace's own tensor for a variable, or for its first copy under a strategy."""
    return handles.get(id(getattr(variable, "values", [variable])[0].handle))


def _first(count: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Zeroes the examples that only fill a batch up."""
    if not gradient.shape.rank:
        return gradient
    is_real = tf.cast(tf.range(tf.shape(gradient)[0]) < count, gradient.dtype)
    return gradient * is_real[(...,) + (None,) * (gradient.shape.rank - 1)]


def _gradients(
    outputs: Sequence[tf.Tensor], wanted: Sequence[tf.Tensor], probes: Sequence[tf.Tensor]
) -> list[Any]:
    try:
        return tf.gradients(list(outputs), list(wanted), list(probes))
    except LookupError as error:
        raise MorphtoolsError(
            f"Ranking by data needs the gradients of the model's outputs: {cause_of(error)}"
        ) from error
