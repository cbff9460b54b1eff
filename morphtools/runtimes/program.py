"""What a runtime runs, and what every runtime offers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.errors import MorphtoolsError, abridge, sentence
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FlatGraph, Shape, all_nodes
from morphtools.keras_compat import libraries, replay
from morphtools.keras_compat.protocols import Model

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction


class Program(NamedTuple):
    """A function of tensors, and the static shapes to run it at."""

    function: Callable[..., Any]
    specs: Sequence[tf.TensorSpec]

    def trace(self, xla: bool = False) -> ConcreteFunction:
        """Returns it as a concrete function."""

        def traced(autograph: bool) -> ConcreteFunction:
            function = tf.function(self.function, autograph=autograph, jit_compile=xla)
            return function.get_concrete_function(*self.specs)

        with tf.init_scope():
            try:
                return traced(False)
            except tf.errors.OperatorNotAllowedInGraphError:
                return traced(True)


class Unsupported(Exception):
    """A runtime cannot convert or run a program.

    Attributes:
        ops: The types of the TensorFlow ops at fault, where the runtime says.
    """

    def __init__(self, cause: str, ops: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.ops = ops


@contextlib.contextmanager
def explained(
    graph: FlatGraph,
    runtime: str,
    inner: contextlib.AbstractContextManager[None],
    way_out: str = "Replace what it cannot take, or choose another kind of file.",
) -> Iterator[None]:
    """Runs a block in `inner`, and words an `Unsupported` with the ops and layers at fault."""
    try:
        with inner:
            yield
    except Unsupported as error:
        nodes = [*all_nodes(graph.nodes)]
        # A converter trips over a lookup table's handle, and so blames no op that reads it.
        tables = [node.op.type for node in nodes if node.op.type.startswith("LookupTable")]
        blamed = [op for op in error.ops if op != "Placeholder"]
        layers = {node.op.type: node.layer for node in reversed(nodes)}
        ops = [f"{op} in {layers[op]!r}" if op in layers else op for op in blamed or tables]
        because = f", because of {abridge(dict.fromkeys(ops))}" if ops else ""
        cause = "It holds no lookup tables." if tables and not blamed else sentence(error)
        raise MorphtoolsError(
            f"Model {graph.name!r} does not run on {runtime}{because}: {cause} {way_out}"
        ) from error


class Runtime(Protocol):
    """Runs programs on this machine.

    Attributes:
        description: What results call it, with its settings.
        versions: The software and devices that its times depend on, by name.
        clock: Returns seconds.
    """

    description: str
    versions: Mapping[str, str]
    clock: Callable[[], float]

    def prepare(self, program: Program) -> Callable[[], object]:
        """Returns a call that runs the program to its end, warmed up. Raises `Unsupported`."""


@runtime_checkable
class Files(Protocol):
    """Times whole models as the files that they become, which takes their real weights."""

    def describe(self) -> tuple[str, Callable[[], float], Runtime | None]:
        """Returns a description, a clock, and what times single ops in the same way, if any."""

    def prepare_model(self, model: Model | None) -> Callable[[], object]:
        """Returns a call that runs the file of a cut, or of the given model."""


def example(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns an input to time on. A 1 is valid as an id, and masks nothing out."""
    if dtype.kind in "OSU":
        return np.full(shape, b"a", dtype if dtype.kind == "O" else "S1")
    if dtype.kind in "biu":
        return np.ones(shape, dtype)
    return np.asarray(np.random.default_rng(0).uniform(0.1, 1, tuple(shape)), dtype)


def of_model(graph: FlatGraph, batch: int, model: Model | None = None) -> Program:
    """Returns the inference pass of a graph's model, or of a cut of it, on `batch` examples."""
    if not isinstance(graph, KerasGraph):
        return _of_function(graph, batch)
    subject = graph.model if model is None else model
    declared = subject.inputs if libraries.is_layer_graph(subject) else ()
    _check_batch(graph, batch, [each.shape[0] for each in declared if len(each.shape)])

    def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        internals = libraries.of(subject)
        try:
            with internals.stateless():
                outputs = replay.run(
                    subject, keras.tree.pack_sequence_as(graph.input_specs, inputs)
                )
        finally:
            internals.forget_losses(subject)
        return [each for each in keras.tree.flatten(outputs) if tf.is_tensor(each)]

    specs = keras.tree.flatten(graph.input_specs)
    return Program(forward, [_batched(each.shape, each.dtype, batch) for each in specs])


def _of_function(graph: FlatGraph, batch: int) -> Program:
    inputs, outputs = graph.ends
    is_function = bool(inputs) and inputs[0].tensor.graph.building_function
    if not is_function or not all(value.is_static() for value in inputs):
        raise MorphtoolsError(
            f"{graph.name!r} cannot be run by itself, so it cannot be timed. Pass a Keras model, "
            "a SavedModel or a concrete function."
        )
    _check_batch(graph, batch, [v.tensor.shape[0] for v in inputs if v.tensor.shape.rank])
    whole, feeds = inputs[0].tensor.graph, [value.tensor for value in inputs]
    function = tf_internals.part_of(whole, feeds, whole.outputs or [v.tensor for v in outputs])
    specs = [_batched(value.shape or (), value.tensor.dtype, batch) for value in inputs]
    return Program(lambda *tensors: function(*tensors), specs)


def _check_batch(graph: FlatGraph, batch: int, declared: Sequence[int | None]) -> None:
    if declared and declared[0] not in (None, batch):
        raise MorphtoolsError(
            f"Model {graph.name!r} takes batches of {declared[0]}, and cannot be timed on one of "
            f"{batch}. Pass inference_batch={declared[0]}, or to profile batch_size={declared[0]}."
        )


def _batched(shape: Shape, dtype: tf.DType, batch: int) -> tf.TensorSpec:
    return tf.TensorSpec((batch, *shape[1:])[: len(shape)], dtype)
