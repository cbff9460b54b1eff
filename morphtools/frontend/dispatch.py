"""Picks the way to a flat graph for each kind of model."""

import inspect
from typing import Any

import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter, tensor_adapter
from morphtools.frontend.input_shapes import argument_specs, batch_shape, example_shapes
from morphtools.frontend.saved_function import SavedFunction
from morphtools.graph.flat import FlatGraph
from morphtools.keras_compat import libraries, plain_kernels


def flatten(model: Any, input_shape: Any = None, training: bool = False) -> FlatGraph:
    """Returns the flat graph of a Keras model, a callable, or the output tensors of a graph.

    `training` asks a Keras model for the forward pass of training.
    """
    if libraries.is_layer(model):
        return keras_adapter.trace(model, input_shape, training)
    if isinstance(model, SavedFunction):
        return _from_function(model.function, model.name, input_shape)
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return _from_function(model, model.graph.name, input_shape)
    if hasattr(model, "signatures") and not callable(model):
        return flatten(SavedFunction(model, "The SavedModel"), input_shape)
    if callable(model):
        return _trace(model, input_shape)
    return tensor_adapter.from_tensors(output_tensors(model))


def _from_function(function: Any, name: str, input_shape: Any) -> FlatGraph:
    """Flattens a function as it was traced, at the shapes that its signature or the user gives."""
    graph = function.graph
    inputs = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
    shapes = [batch_shape(tensor, shape) for tensor, shape in example_shapes(inputs, input_shape)]
    return tensor_adapter.from_tensors(graph.outputs, inputs, name=name, shapes=shapes)


def output_tensors(ends: Any) -> list[tf.Tensor]:
    """Returns the tensors of a nest of graph tensors and ops."""
    tensors = []
    for end in tf.nest.flatten(ends):
        if isinstance(end, tf.Operation) and end.outputs:
            tensors.append(end.outputs[0])
        elif tf.is_symbolic_tensor(end):
            tensors.append(end)
        else:
            advice = " Load it with morphtools.load first." if isinstance(end, str) else ""
            raise MorphtoolsError(
                "Expected a Keras model, a tf.function, a callable tf.Module, or the output "
                f"tensors or ops of a graph. Found {type(end).__name__}.{advice}"
            )
    if not tensors:
        raise MorphtoolsError("Expected at least one output tensor or op, found none.")
    return tensors


def _trace(model: Any, input_shape: Any) -> FlatGraph:
    name = getattr(model, "name", None) or getattr(model, "__name__", type(model).__name__)
    specs = argument_specs(model, name, input_shape)
    outputs: list[tf.Tensor] = []

    def forward(*inputs: Any) -> None:
        result = model(*inputs, **_inference_argument(model))
        outputs[:] = [each for each in tf.nest.flatten(result) if tf.is_symbolic_tensor(each)]

    # Traced apart from any function that is being built.
    with tf.init_scope(), plain_kernels.without_cudnn(model):
        try:
            tf.function(forward).get_concrete_function(*specs)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise MorphtoolsError(
                f"Model {name!r} could not be traced with tf.function on {specs}: {error}"
            ) from error
    return tensor_adapter.from_tensors(output_tensors(outputs), name=name)


def _inference_argument(model: Any) -> dict[str, bool]:
    function = getattr(model, "python_function", model)
    parameters = inspect.signature(function).parameters
    needed = [name for name, each in parameters.items() if each.default is each.empty]
    return {name: False for name in ("training", "is_training") if name in needed}
