"""Tells Keras 3 from tf_keras. Each has a module of internals, and both have the same functions."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TypeGuard

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import gates, keras_internals
from morphtools.keras_compat.protocols import KerasLibrary, Layer, Model, Variable


def is_tf_keras(thing: object) -> bool:
    """Returns whether this is a layer, model or optimizer of tf_keras, without importing that."""
    return "tf_keras" in sys.modules and any(
        kind.__module__.startswith("tf_keras.") for kind in type(thing).__mro__
    )


def of(thing: object) -> KerasLibrary:
    """Returns the internals of the library that a layer, model or optimizer belongs to."""
    return internals(is_tf_keras(thing))


def internals(of_tf_keras: bool) -> KerasLibrary:
    """Returns the internals of Keras 3, or those of tf_keras, which is imported on first use."""
    if not of_tf_keras:
        return keras_internals
    from morphtools.keras_compat import tf_keras_internals

    return tf_keras_internals


def gate_class(of_tf_keras: bool) -> type:
    """Returns a library's gate layer. Importing it registers it for loading."""
    if not of_tf_keras:
        return gates.Gate
    from morphtools.keras_compat import tf_keras_gate

    return tf_keras_gate.Gate


def is_layer(thing: object) -> bool:
    """Returns whether this is a layer or a model of either library."""
    return isinstance(thing, of(thing).LIBRARY.layers.Layer)


def is_model(thing: object) -> TypeGuard[Model]:
    """Returns whether this is a model of either library."""
    return isinstance(thing, of(thing).LIBRARY.Model)


def is_layer_graph(thing: object) -> TypeGuard[Model]:
    """Returns whether this is a built functional or Sequential model."""
    return is_model(thing) and of(thing).layer_graph(thing) is not None


def is_custom(layer: Layer) -> bool:
    """Returns whether a layer's class is the user's own."""
    return not type(layer).__module__.startswith(("keras.", "tf_keras."))


def is_revived(layer: Layer) -> bool:
    """Returns whether a layer came out of a SavedModel as traced functions, without its class."""
    return any(kind.__name__.startswith("Revived") for kind in type(layer).__mro__[1:])


def sublayers(layer: Layer, recursive: bool = True) -> list[Layer]:
    """Returns `layer` and the layers inside it, each after its parent."""
    return list(of(layer).flatten_layers(layer, recursive))


def weights_of(layer: Layer) -> list[Variable]:
    """Returns a layer's weights, without the lookup tables that tf_keras lists among them."""
    return [w for w in getattr(layer, "weights", ()) if isinstance(w, keras.Variable | tf.Variable)]


def own_weights(layer: Layer) -> list[Variable]:
    """Returns the weights of a layer that none of its sublayers has."""
    parts = sublayers(layer, recursive=False)[1:] if is_layer(layer) else ()
    inner = {id(weight) for part in parts for weight in weights_of(part)}
    return [weight for weight in weights_of(layer) if id(weight) not in inner]


def members(layer: Layer) -> list[Layer]:
    """Returns `layer`, and each layer and operation inside it, in an order that loading keeps."""
    found: dict[int, Layer] = {}
    for each in sublayers(layer):
        graph = of(each).layer_graph(each)
        steps = () if graph is None else of(each).COPYING.steps(graph)
        found |= {id(part): part for part in (each, *(step.layer for step in steps))}
    return list(found.values())


def unwrapped(weight: Variable) -> tf.Variable:
    """Returns the variable inside a Keras 3 weight, or inside a mixed-precision one of tf_keras."""
    weight = getattr(weight, "latent_variable", weight)  # As Larq wraps them.
    return of(weight).unwrapped(weight)


def check_one_library(model: Model) -> None:
    """Raises if a layer of the model holds a layer of the other library."""
    for layer in sublayers(model):
        for held in filter(is_layer, _held_by(layer)):
            if is_tf_keras(held) != is_tf_keras(model):
                own, other = (of(each).TITLE for each in (model, held))
                raise MorphtoolsError(
                    f"Model {model.name!r} mixes Keras 3 and tf_keras: it is a {own} model, and "
                    f"{layer.name!r} holds the {other} layer {held.name!r}, whose weights {own} "
                    "neither trains nor saves reliably. Import all layers from one library."
                )


def _held_by(layer: Layer) -> Iterator[Any]:
    """Yields the attributes of a custom layer, and what a Lambda's function refers to."""
    held = list(vars(layer).values()) if is_custom(layer) else []
    if type(layer).__name__ == "Lambda":
        function = layer.function
        held += [function, getattr(function, "__self__", None)]
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # A name that is not bound yet.
                held.append(cell.cell_contents)
    for each in held:
        yield each
        if isinstance(each, list | tuple | dict):
            yield from each.values() if isinstance(each, dict) else each
