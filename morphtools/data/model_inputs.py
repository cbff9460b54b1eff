"""Matches a batch with a model's inputs."""

from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest


def declared(model: Model) -> Nest:
    """Returns a model's symbolic inputs, nested as it takes them, or None if it is code."""
    return libraries.of(model).input_structure(model) if libraries.is_layer_graph(model) else None


def preprocessor(model: Model) -> Callable[..., Nest] | None:
    """Returns what a model's `fit` and `predict` pass each batch through first, if anything."""
    is_off = getattr(model, "preprocessor", True) is None
    return None if is_off else getattr(model, "preprocess_samples", None)


def example_shapes(model: Model, x: Nest, argument: str) -> Nest:
    """Returns the shape of one example for each model input, once it is known that they fit."""
    if (structure := declared(model)) is None:
        return tf.nest.map_structure(lambda a: tf.TensorSpec([None, *a.shape[1:]], a.dtype), x)
    return [_shape(*pair, argument)[1:] for pair in _paired(structure, x, argument)]


def fitted(structure: Nest, x: Nest, argument: str) -> Nest:
    """Gives a batch the nesting, the ranks and the types of a model's `declared` inputs."""
    found = []
    for wanted, tensor in _paired(structure, x, argument):
        if (tf.as_dtype(wanted.dtype) == tf.string) != (tensor.dtype == tf.string):
            raise MorphtoolsError(
                f"Input {_name(wanted)!r} takes {tf.as_dtype(wanted.dtype).name}. {argument} has "
                f"{tensor.dtype.name}."
            )
        tensor = tf.reshape(tensor, _shape(wanted, tensor, argument))
        found.append(tensor if tensor.dtype == wanted.dtype else tf.cast(tensor, wanted.dtype))
    return keras.tree.pack_sequence_as(structure, found)


def _name(symbolic: Nest) -> str:
    return symbolic.name.partition(":")[0]


def _paired(structure: Nest, x: Nest, argument: str) -> list[tuple[Nest, tf.Tensor]]:
    inputs = keras.tree.flatten(structure)
    names = sorted(structure) if isinstance(structure, Mapping) else list(map(_name, inputs))
    if isinstance(x, Mapping):
        if not set(names) <= set(x):
            raise MorphtoolsError(f"The model's inputs are {names}. {argument} has {sorted(x)}.")
        x = [x[name] for name in names]
    if len(found := keras.tree.flatten(x)) != len(inputs):
        raise MorphtoolsError(
            f"The model has {len(inputs)} inputs, {names}, and {argument} has {len(found)}."
        )
    return list(zip(inputs, found, strict=True))


def _shape(wanted: Nest, tensor: tf.Tensor, argument: str) -> tuple[int, ...]:
    expected, shape = tf.TensorShape([None, *wanted.shape[1:]]), tuple(tensor.shape)
    # Keras, too, adds or drops a last axis of size 1.
    added, dropped = [(*shape, 1)] * (expected[-1] == 1), [shape[:-1]] * (shape[1:][-1:] == (1,))
    # With an open size, one example of an unbatched dataset would pass for a batch of short ones.
    if None in expected[1:].as_list() and expected[1:].is_compatible_with(shape):
        added = []
    for each in filter(expected.is_compatible_with, [shape, *added, *dropped]):
        return each
    advice = "Reshape or resize the data to fit."
    if expected[1:].is_compatible_with(shape):
        advice = "The first axis runs over the examples, and a tf.data.Dataset must be batched."
    raise MorphtoolsError(
        f"Input {_name(wanted)!r} takes examples of shape {tuple(expected[1:])}, in batches of "
        f"{expected}, but {argument} gives examples of the shape {shape[1:]}. {advice}"
    )
