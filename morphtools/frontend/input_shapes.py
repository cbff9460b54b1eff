"""The static shapes at which a model is analysed."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries


def input_specs(model: Any, input_shape: Any) -> Any:
    """Returns static specs for a Keras model's inputs, at batch 1 unless it fixes another."""
    structure = libraries.of(model).input_structure(model)
    inputs = keras.tree.flatten(structure)
    batch_size = next((each.shape[0] for each in inputs if each.shape and each.shape[0]), 1)
    specs = [
        tf.TensorSpec(batch_shape(tensor, shape, batch_size), tensor.dtype, _op_name(tensor.name))
        for tensor, shape in example_shapes(inputs, input_shape)
    ]
    return keras.tree.pack_sequence_as(structure, specs)


def _op_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name.partition(":")[0]).lstrip("_") or "input"


def batch_shape(tensor: Any, example: Any, batch_size: int = 1) -> tuple[int, ...]:
    """Returns the whole shape of an input, given that of one example, or None for its own."""
    declared = tf.TensorShape(tensor.shape)
    if declared.rank == 0:
        return ()
    own = None if declared.rank is None else tuple(declared[1:].as_list())
    shape = own if example is None else tuple(example)
    name = tensor.name.partition(":")[0]
    if shape is None or None in shape:
        raise MorphtoolsError(
            f"Input {name!r} has the shape {shape}, and the cost depends on its open sizes. Pass "
            "input_shape, the shape of one example, such as (224, 224, 3), or to the command "
            "--input_shape 224,224,3."
        )
    if not tf.TensorShape(own).is_compatible_with(shape):
        raise MorphtoolsError(f"Input {name!r} takes examples of shape {own}, found {shape}.")
    return ((declared[0] if declared.rank else None) or batch_size, *shape)


def example_shapes(inputs: Sequence[Any], input_shape: Any) -> list[tuple[Any, Any]]:
    """Pairs each input with the shape that `input_shape` gives for it, or with None."""
    if input_shape is None:
        return [(each, None) for each in inputs]
    if isinstance(input_shape, dict):
        names = [each.name.partition(":")[0] for each in inputs]
        order = names if set(names) == set(input_shape) else sorted(input_shape)
        shapes = [input_shape[key] for key in order]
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
    return list(zip(inputs, shapes, strict=True))
