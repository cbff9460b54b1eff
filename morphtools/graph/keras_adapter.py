"""Traces a Keras 3 model into a flat graph, noting the layer behind each op and weight."""

import bisect
import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.graph import keras_internals, keras_layers
from morphtools.graph.flat import FlatGraph, Pin, Value, Weight
from morphtools.graph.flattener import Flattener

_REGULARIZE = (
    "Other kinds of model cannot be rebuilt, but morphtools.Regularizer takes them, and its "
    "structure() gives the widths to build with."
)


@dataclasses.dataclass(frozen=True)
class KerasGraph(FlatGraph):
    """A flat graph, with what surgery needs to find its way back to the layers."""

    model: keras.Model
    input_specs: Any
    # By the id of the layer, for each layer that can be rebuilt at another width.
    layer_outputs: dict[int, list[Value]]
    # Each call of a layer, as the layer with its inputs and its outputs.
    calls: Sequence[tuple[Any, list[Value], list[Value]]]
    outputs: Sequence[Value]


@dataclasses.dataclass(frozen=True)
class _Call:
    layer: Any
    name: str
    first_op: int
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]


def trace(model: keras.Model, input_shape: Any = None) -> KerasGraph:
    """Returns the flat graph of the model's inference pass.

    Args:
        model: A functional or Sequential model.
        input_shape: The shape of one example, or for several inputs a list or dict of shapes.
            Needed only where the model leaves a size open.
    """
    check_model(model)
    specs = _input_specs(model, input_shape)
    recorder = _Recorder()
    ends: list[list[tf.Tensor]] = []

    def forward(inputs: Any) -> None:
        ends.extend([_tensors(inputs), _tensors(recorder.run(model, inputs, prefix=""))])

    with tf.init_scope():
        try:
            traced = tf.function(forward, autograph=False).get_concrete_function(specs)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise MorphtoolsError(
                f"Model {model.name!r} could not be traced with tf.function on inputs of shape "
                f"{[tuple(spec.shape) for spec in keras.tree.flatten(specs)]}: {error}"
            ) from error
        finally:
            keras_internals.forget_losses(model)
    return _assemble(model, specs, traced.graph, recorder.calls, *ends)


def check_model(model: Any) -> None:
    """Raises unless `model` is a built Keras 3 model that is a graph of layers."""
    if keras.backend.backend() != "tensorflow":
        raise MorphtoolsError(
            f"morphtools needs Keras's tensorflow backend, found {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__.partition('.')[0]}.{type(model).__name__}"
        advice = "Load it with morphtools.load first." if isinstance(model, str) else _REGULARIZE
        raise MorphtoolsError(f"Expected a Keras 3 model (keras.Model), found {kind}. {advice}")
    if keras_internals.layer_graph(model) is not None:
        return
    if type(model) is keras.Sequential:
        raise MorphtoolsError(
            f"Model {model.name!r} is not built. Start it with keras.Input, or call model.build."
        )
    raise MorphtoolsError(
        f"Model {model.name!r} is a subclassed model ({type(model).__name__}), whose layers are "
        "wired in Python code. Expected a functional or Sequential model: build one with "
        "x = keras.Input(shape); keras.Model(x, model.call(x)). "
        f"{_REGULARIZE}"
    )


class _Recorder:
    """Runs a model layer by layer, into nested models, and records each call."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._names: dict[int, str] = {}

    def run(self, model: keras.Model, inputs: Any, prefix: str) -> Any:
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            name = self._names.setdefault(id(layer), prefix + layer.name)
            if keras_internals.layer_graph(layer) is not None:
                return self.run(layer, args[0] if args else kwargs["inputs"], f"{name}/")
            if kwargs.get("training") is True:
                # Otherwise a batch norm would not read its moving statistics.
                kwargs["training"] = False
            first_op = tf.compat.v1.get_default_graph().version
            outputs = layer(*args, **kwargs)
            tensors = _tensors((args, kwargs)), _tensors(outputs)
            self.calls.append(_Call(layer, name, first_op, *tensors))
            return outputs

        return keras_internals.replay(model, inputs, call)


def _assemble(
    model: keras.Model,
    specs: Any,
    graph: tf.Graph,
    calls: Sequence[_Call],
    inputs: list[tf.Tensor],
    outputs: list[tf.Tensor],
) -> KerasGraph:
    positions = {id(op): position for position, op in enumerate(graph.get_operations())}
    starts = [call.first_op for call in calls]

    def layer_of(op: tf.Operation) -> str:
        index = bisect.bisect_right(starts, positions[id(op)]) - 1
        return calls[index].name if index >= 0 else ""

    flattener = Flattener(inputs, layer_of)
    links = [(c.layer, flattener.values(c.inputs), flattener.values(c.outputs)) for c in calls]
    pins = [
        Pin("tied to the model's input", flattener.values(inputs)),
        Pin("part of the model's output", flattener.values(outputs)),
    ]
    layer_outputs = {}
    counts = collections.Counter(id(call.layer) for call in calls)
    for call, (_, arguments, values) in zip(calls, links, strict=True):
        weights = _label_weights(call, flattener.weights)
        obstacle = keras_layers.obstacle(call.layer, counts[id(call.layer)])
        if obstacle is None:
            layer_outputs[id(call.layer)] = values
        else:
            reason = f"held by {call.name!r} ({type(call.layer).__name__}), {obstacle}"
            pins.append(Pin(reason, arguments + values, weights))
    return KerasGraph(
        name=model.name,
        nodes=flattener.nodes,
        weights=list(flattener.weights.values()),
        pins=pins,
        batch_size=keras.tree.flatten(specs)[0].shape[0],
        model=model,
        input_specs=specs,
        layer_outputs=layer_outputs,
        calls=links,
        outputs=flattener.values(outputs),
    )


def _label_weights(call: _Call, known: dict[int, Weight]) -> list[Weight]:
    """Gives a role to each of the layer's weights that the graph reads, and returns them."""
    if not isinstance(call.layer, keras.Layer):
        return []
    weights = []
    for layer in keras_internals.sublayers(call.layer):
        for variable in layer.weights:
            weight = known.get(id(variable.value))
            if weight is not None:
                weight.role = keras_layers.role(layer, variable) or weight.role
                weights.append(weight)
    return weights


def _tensors(nest: Any) -> list[tf.Tensor]:
    parts = tf.nest.flatten(keras.tree.flatten(nest), expand_composites=True)
    return [part for part in parts if tf.is_symbolic_tensor(part)]


def _input_specs(model: keras.Model, input_shape: Any) -> Any:
    """Returns static specs for the model's inputs, at batch 1 unless the model fixes another."""
    structure = keras_internals.input_structure(model)
    inputs = keras.tree.flatten(structure)
    batch_size = next((each.shape[0] for each in inputs if each.shape[0] is not None), 1)
    specs = []
    for tensor, given in zip(inputs, _example_shapes(inputs, input_shape), strict=True):
        declared = tuple(tensor.shape[1:])
        shape = declared if given is None else tuple(given)
        if None in shape:
            raise MorphtoolsError(
                f"Input {tensor.name!r} has the shape {shape}, and the cost depends on its open "
                "sizes. Pass input_shape, the shape of one example, such as (224, 224, 3)."
            )
        if not tf.TensorShape(declared).is_compatible_with(shape):
            raise MorphtoolsError(
                f"Input {tensor.name!r} takes examples of shape {declared}, found {shape}."
            )
        specs.append(tf.TensorSpec((batch_size, *shape), tensor.dtype))
    return keras.tree.pack_sequence_as(structure, specs)


def _example_shapes(inputs: list[keras.KerasTensor], input_shape: Any) -> list[Any]:
    if input_shape is None:
        return [None] * len(inputs)
    if isinstance(input_shape, dict):
        shapes = [input_shape[key] for key in sorted(input_shape)]
    elif isinstance(input_shape, list | tuple):
        is_nested = any(isinstance(each, list | tuple) for each in input_shape)
        shapes = list(input_shape) if is_nested else [input_shape]
    else:
        shapes = []
    if len(shapes) != len(inputs):
        raise MorphtoolsError(
            f"Expected one shape for each of the model's {len(inputs)} inputs, "
            f"found input_shape={input_shape!r}."
        )
    return shapes
