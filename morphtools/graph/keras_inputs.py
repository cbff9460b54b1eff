"""The static shapes at which a Keras model is traced."""

from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.graph import libraries


def input_specs(model: Any, input_shape: Any) -> Any:
    """Returns static specs for the model's inputs, at batch 1 unless the model fixes another."""
    structure = libraries.of(model).input_structure(model)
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


def _example_shapes(inputs: list[Any], input_shape: Any) -> list[Any]:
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
