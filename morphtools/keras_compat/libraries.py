"""Tells Keras 3 from tf_keras. Each has a module of internals, and both have the same functions."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import keras_internals


def is_tf_keras(thing: Any) -> bool:
    """Returns whether this is a layer, model or optimizer of tf_keras, without importing that."""
    return "tf_keras" in sys.modules and any(
        kind.__module__.startswith("tf_keras.") for kind in type(thing).__mro__
    )


def of(thing: Any) -> ModuleType:
    """Returns the internals of the library that a layer, model or optimizer belongs to."""
    if is_tf_keras(thing):
        return importlib.import_module("morphtools.keras_compat.tf_keras_internals")
    return keras_internals


def is_layer(thing: Any) -> bool:
    """Returns whether this is a layer or a model of either library."""
    return isinstance(thing, of(thing).LIBRARY.layers.Layer)


def is_model(thing: Any) -> bool:
    """Returns whether this is a model of either library."""
    return isinstance(thing, of(thing).LIBRARY.Model)


def is_layer_graph(thing: Any) -> bool:
    """Returns whether this is a built functional or Sequential model."""
    return is_model(thing) and of(thing).layer_graph(thing) is not None


def is_custom(layer: Any) -> bool:
    """Returns whether a layer's class is the user's own."""
    return not type(layer).__module__.startswith(("keras.", "tf_keras."))


def is_revived(layer: Any) -> bool:
    """Returns whether a layer came out of a SavedModel as traced functions, without its class."""
    return any(kind.__name__.startswith("Revived") for kind in type(layer).__mro__[1:])


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    """Returns `layer` and the layers inside it, each after its parent."""
    return list(of(layer).flatten_layers(layer, recursive))


def weights_of(layer: Any) -> list[Any]:
    """Returns a layer's weights, without the lookup tables that tf_keras lists among them."""
    return [w for w in getattr(layer, "weights", ()) if isinstance(w, keras.Variable | tf.Variable)]


def unwrapped(weight: Any) -> tf.Variable:
    """Returns the variable inside a Keras 3 weight, or inside a mixed-precision one of tf_keras."""
    if isinstance(weight, keras.Variable):
        return weight.value
    weight = getattr(weight, "latent_variable", weight)  # As Larq wraps them.
    return of(weight).unwrapped(weight) if is_tf_keras(weight) else weight


def check_one_library(model: Any) -> None:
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


def _held_by(layer: Any) -> Iterator[Any]:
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
