"""The static shapes at which a model is analysed, from its own and from `input_shape`."""

import itertools
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import keras_hub_layers, libraries
from morphtools.keras_compat.protocols import Model, Nest


def input_specs(model: Model, input_shape: Any) -> Nest:
    """Returns static specs for a Keras model's inputs, at batch 1 unless it fixes another."""
    if not libraries.is_layer_graph(model):
        arguments = argument_specs(model, model.name, input_shape)
        return arguments[0] if len(arguments) == 1 else arguments
    structure = libraries.of(model).input_structure(model)
    inputs = keras.tree.flatten(structure)
    batch_size = next((each.shape[0] for each in inputs if each.shape and each.shape[0]), 1)
    if input_shape is None and all(each.shape for each in inputs):
        input_shape = [keras_hub_layers.example_shape(model, tuple(x.shape)[1:]) for x in inputs]
    specs = [
        tf.TensorSpec(batch_shape(tensor, shape, batch_size), tensor.dtype, _op_name(tensor.name))
        for tensor, shape in example_shapes(inputs, input_shape)
    ]
    return keras.tree.pack_sequence_as(structure, specs)


def argument_specs(model: Any, name: str, input_shape: Any) -> list[Nest]:
    """Returns static specs for each argument of a function, or of a model written as code."""
    specs = _declared_specs(model)
    if input_shape is not None:
        shapes = _listed(input_shape)
        specs = [_to_spec(*pair) for pair in itertools.zip_longest(shapes, specs[: len(shapes)])]
    flat = tf.nest.flatten(specs)
    if not flat or not all(spec.shape[1:].is_fully_defined() for spec in flat):
        raise MorphtoolsError(
            f"The cost of {name!r} depends on the size of its input, which it does not declare. "
            "Pass input_shape: the shape of one example, such as (224, 224, 3), or a "
            "tf.TensorSpec, or to the command --input_shape 224,224,3."
        )
    return tf.nest.map_structure(
        lambda spec: tf.TensorSpec([spec.shape[0] or 1, *spec.shape[1:]], spec.dtype), specs
    )


def input_count(model: Any) -> int:
    """Returns how many tensors a model that is written as code was built on."""
    return len(tf.nest.flatten(_declared_specs(model))) or 1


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
    else:
        shapes = _listed(input_shape)
    if len(shapes) != len(inputs):
        raise MorphtoolsError(
            f"Expected one shape for each of the model's {len(inputs)} inputs, "
            f"found input_shape={input_shape!r}."
        )
    return [(each, _to_spec(shape).shape[1:]) for each, shape in zip(inputs, shapes, strict=True)]


def _listed(input_shape: Any) -> list[Any]:
    """Returns one entry of `input_shape` for each input."""
    if isinstance(input_shape, tf.TensorSpec | tf.TensorShape | dict):
        return [input_shape]
    if not isinstance(input_shape, list | tuple):
        return []
    are_sizes = all(isinstance(size, numbers.Integral | None) for size in input_shape)
    return [input_shape] if are_sizes else list(input_shape)


def _to_spec(shape: Any, declared: Any = None) -> Nest:
    """Turns the shape of one example into a spec. A spec has its batch axis already."""
    if isinstance(shape, dict):
        known = declared if isinstance(declared, dict) else {}
        return {key: _to_spec(value, known.get(key)) for key, value in shape.items()}
    if isinstance(shape, tf.TensorSpec):
        return shape
    try:
        sizes = tf.TensorShape(shape).as_list()
    except (TypeError, ValueError) as error:
        raise MorphtoolsError(
            f"input_shape must hold sizes, such as (224, 224, 3), found {shape!r}."
        ) from error
    if isinstance(declared, tf.TensorSpec) and declared.shape.rank:
        return tf.TensorSpec((declared.shape[0], *sizes), declared.dtype)
    return tf.TensorSpec((None, *sizes))


def _declared_specs(model: Any) -> list[Nest]:
    signature = getattr(model, "input_signature", None) or getattr(
        model.__call__, "input_signature", None
    )
    if signature:
        return list(signature)
    if libraries.is_tf_keras(model) and libraries.is_model(model) and model.save_spec():
        return _per_input(model.save_spec()[0][0])
    if libraries.is_layer(model):
        shape = (model.get_build_config() or {}).get("input_shape")
        if shape is not None:
            to_spec = lambda sizes: tf.TensorSpec([None, *sizes[1:]])  # noqa: E731
            return _per_input(keras.tree.map_shape_structure(to_spec, shape))
    return []


def _per_input(specs: Nest) -> list[Nest]:
    if isinstance(specs, Mapping):
        return [dict(specs)]
    return list(specs) if isinstance(specs, list | tuple) else [specs]
