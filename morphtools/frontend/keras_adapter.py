"""Traces a Keras model of either library into a flat graph, noting the layer behind each op."""

import bisect
import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.errors import MorphtoolsError
from morphtools.frontend import weight_roles
from morphtools.frontend.calls import Call, mark_adjustable, pins_for_shapes
from morphtools.frontend.input_shapes import input_specs
from morphtools.graph.flat import FlatGraph, Pin, Value
from morphtools.graph.flattener import Flattener
from morphtools.keras_compat import layer_kinds, libraries, operations, replay
from morphtools.keras_compat.protocols import Layer, Model


@dataclasses.dataclass(frozen=True)
class KerasGraph(FlatGraph):
    """A flat graph, with what surgery needs to find its way back to the layers."""

    model: Model
    input_specs: Any
    calls: Sequence[Call]
    # By the id of the layer, a call of each layer that can be rebuilt at another width.
    resizable: dict[int, Call]

    def uses(self) -> collections.Counter[int]:
        """Returns how often each layer is called, by its id."""
        return collections.Counter(id(call.layer) for call in self.calls)

    def readers(self) -> dict[Value, list[Any]]:
        """Returns the layers that read each value. None stands for the model's caller."""
        readers: dict[Value, list[Any]] = collections.defaultdict(list)
        for call in self.calls:
            # A layer that passes its input on in inference, as dropout does, is not a reader.
            for value in (each for each in call.inputs if each not in call.outputs):
                readers[value].append(call.layer)
        for value in self.ends[1]:
            readers[value].append(None)
        return readers


def trace(model: Model, input_shape: Any = None, training: bool = False) -> KerasGraph:
    """Returns the flat graph of the model's inference pass.

    Args:
        model: A functional or Sequential model.
        input_shape: The shape of one example, or for several inputs a list or dict of shapes.
            Needed only where the model leaves a size open.
        training: Whether to trace the forward pass of training instead.
    """
    check_model(model)
    specs = input_specs(model, input_shape)
    with tf.init_scope():
        try:
            try:
                recording = _Recording(model, specs, training, autograph=False)
            except tf.errors.OperatorNotAllowedInGraphError:
                # AutoGraph is slow, and only a custom layer that branches on a tensor needs it.
                recording = _Recording(model, specs, training, autograph=True)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise MorphtoolsError(
                f"Model {model.name!r} could not be traced with tf.function on inputs of shape "
                f"{[tuple(spec.shape) for spec in keras.tree.flatten(specs)]}: {error}"
            ) from error
        finally:
            libraries.of(model).forget_losses(model)
    return _assemble(model, specs, recording)


def check_model(model: Model) -> None:
    """Raises unless `model` is a built Keras model that is a graph of layers."""
    if not libraries.is_layer_graph(model):
        raise MorphtoolsError(
            f"Model {model.name!r} is not built. Start it with keras.Input, or call model.build."
        )
    libraries.check_one_library(model)


class _Recording:
    """One trace of a model, with the tensors of each call of a layer or of a nested model."""

    def __init__(self, model: Model, specs: Any, training: bool, autograph: bool) -> None:
        self.calls: list[tuple[Any, str, list[tf.Tensor], list[tf.Tensor], list[Any]]] = []
        self.first_ops: list[int] = []
        self.nested: dict[int, list[list[tf.Tensor]]] = collections.defaultdict(list)
        self._names: dict[int, str] = {}

        def forward(inputs: Any) -> None:
            self.inputs = _tensors(inputs)
            self.outputs = _tensors(
                replay.run(model, inputs, self._visit, self._visit_nested, training)
            )

        if autograph:
            self.graph = tf.function(forward).get_concrete_function(specs).graph
            return
        # The graph never runs, so it can do without the work of becoming a function.
        self.graph = tf_internals.scratch_graph()
        with self.graph.as_default():
            placeholder = tf.compat.v1.placeholder
            forward(
                keras.tree.map_structure(lambda s: placeholder(s.dtype, s.shape, s.name), specs)
            )

    def _visit(self, layer: Layer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.first_ops.append(tf.compat.v1.get_default_graph().version)
        outputs = replay.invoke(layer, name, args, kwargs)
        constants = []
        if operations.name(layer):
            rest = [*args, *(value for key, value in kwargs.items() if key != "name")][1:]
            constants = tf.nest.map_structure(lambda x: None if tf.is_tensor(x) else x, rest)
        name = self._names.setdefault(id(layer), name)
        self.calls.append((layer, name, _tensors((args, kwargs)), _tensors(outputs), constants))
        return outputs

    def _visit_nested(self, model: Model, inputs: Any) -> None:
        self.nested[id(model)].append(_tensors(inputs))


def _assemble(model: Model, specs: Any, recording: _Recording) -> KerasGraph:
    positions = {id(op): position for position, op in enumerate(recording.graph.get_operations())}

    def layer_of(op: tf.Operation, caller: str | None) -> str:
        if caller is not None:
            return caller
        index = bisect.bisect_right(recording.first_ops, positions[id(op)]) - 1
        return recording.calls[index][1] if index >= 0 else ""

    flattener = Flattener(recording.inputs, layer_of)
    calls = [
        Call(layer, name, flattener.values(inputs), flattener.values(outputs), constants)
        for layer, name, inputs, outputs, constants in recording.calls
    ]
    outputs = flattener.values(recording.outputs)
    pins = [
        Pin("tied to the model's input", flattener.values(recording.inputs)),
        Pin("part of the model's output", outputs),
        *pins_for_shapes(calls),
    ]
    resizable, heads = {}, {}
    # One config serves all calls of a nested model, and of a layer that is given sizes.
    uses = {key: list(map(flattener.values, each)) for key, each in recording.nested.items()}
    for call in calls:
        layer = call.layer
        weights = weight_roles.label(layer, flattener.weights)
        if (obstacle := layer_kinds.obstacle(layer)) is not None:
            reason = f"held by {call.name!r} ({type(layer).__name__}), {obstacle}"
            pins.append(Pin(reason, call.inputs + call.outputs, weights))
            continue
        resizable[id(layer)] = call
        mark_adjustable(call)
        if layer_kinds.kind(layer) == "Reshape" or operations.name(layer) in operations.SIZED:
            uses.setdefault(id(layer), []).append(call.inputs[:1] + call.outputs)
        elif layer_kinds.kind(layer) == layer_kinds.ATTENTION:
            kernels = map(libraries.unwrapped, layer_kinds.attention_kernels(layer))
            *projections, last = (flattener.weights[id(each)] for each in kernels)
            heads[call.name] = last, 0
            depths = [(last, 1), *((each, 2) for each in projections)]
            pins.append(Pin(f"the depth of the heads of {call.name!r}", axes=depths))
    return KerasGraph(
        name=model.name,
        nodes=flattener.nodes,
        weights=list(flattener.weights.values()),
        pins=pins,
        batch_size=keras.tree.flatten(specs)[0].shape[0],
        alike=[
            same for each in uses.values() if len(each) > 1 for same in zip(*each, strict=False)
        ],
        heads=heads,
        ends=(flattener.values(recording.inputs), outputs),
        effects=flattener.effects(recording.graph),
        model=model,
        input_specs=specs,
        calls=calls,
        resizable=resizable,
    )


def _tensors(nest: Any) -> list[tf.Tensor]:
    parts = tf.nest.flatten(keras.tree.flatten(nest), expand_composites=True)
    return [part for part in parts if tf.is_symbolic_tensor(part)]
