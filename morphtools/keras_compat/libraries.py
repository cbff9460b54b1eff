"""Tells Keras 3 from tf_keras. `of` gives what differs between them, and the rest serves both."""

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import gates, object_copies
from morphtools.keras_compat.keras_internals import KERAS, KerasLibrary
from morphtools.keras_compat.protocols import Layer, Model, Nest, Optimizer, RenamedError, Variable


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
        return KERAS
    from morphtools.keras_compat import tf_keras_internals

    return tf_keras_internals.TF_KERAS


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


def is_wired(layer: Layer) -> bool:
    """Returns whether a layer has a graph of layers, even if a `call` of its own runs it."""
    return bool(vars(layer).get("_nodes_by_depth")) and is_layer(layer)


def is_connected_input(layer: Layer) -> bool:
    """Returns whether this is the layer behind a symbolic input."""
    return type(layer).__name__ == "InputLayer" and bool(attribute(layer, "_inbound_nodes"))


def origin(tensor: Nest) -> tuple[Layer, int]:
    """Returns the layer that made a symbolic tensor, and which of its outputs that is."""
    layer, _, index = attribute(tensor, "_keras_history")
    return layer, index


def own_metrics(layer: Layer) -> list[object]:
    """Returns the metrics that a layer tracks, without those of its sublayers."""
    return list(attribute(layer, "_metrics"))


def is_default(method: object) -> bool:
    """Returns whether a layer's `build` or `get_config` is the one that every layer inherits."""
    return getattr(method, "_is_default", False)


def mark_like(stand_in: object, get_config: object) -> None:
    """Where `get_config` is the inherited one, Keras writes the arguments of `__init__`."""
    vars(stand_in)["_is_default"] = is_default(get_config)


def is_own(model: Model, name: str) -> bool:
    """Returns whether a model has another method of this name than Keras gave it."""
    stock = getattr(of(model).LIBRARY.Model, name)
    return getattr(getattr(model, name), "__func__", None) is not stock


def is_compiled(model: Model) -> bool:
    """Returns whether `compile` was called on a model."""
    return of(model).compile_arguments(model) is not None


def for_each_output(model: Model, given: Nest, count: int, keys: Sequence[str] = ()) -> list[Any]:
    """Lists losses or labels in the order of a model's `count` outputs, with None for a gap.

    Args:
        keys: Those of the outputs, if the model returns a dict.
    """
    names = keys or sorted(getattr(model, "output", ()) if _returns_dict(model) else ())
    names = names or getattr(model, "output_names", None) or ()
    if isinstance(given, Mapping) and len(names) == count:
        return [given.get(name) for name in names]
    flat = keras.tree.flatten(given)
    if not isinstance(given, list | tuple | Mapping):
        return flat * count
    return flat if len(flat) == count else [None] * count


def _returns_dict(model: Model) -> bool:
    return is_layer_graph(model) and isinstance(getattr(model, "output", None), Mapping)


def attribute(owner: object, name: str) -> Any:
    """Returns an attribute that Keras may rename at any time, and says so if it has."""
    if not hasattr(owner, name):
        raise RenamedError(
            f"{type(owner).__name__} has no attribute {name!r} in Keras {keras.__version__}, and "
            "morphtools relies on it. Upgrade morphtools, or install an earlier Keras."
        )
    return getattr(owner, name)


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


def digest(model: Model) -> str:
    """Returns a fingerprint of a model's weights."""
    hashed = hashlib.sha256()
    for weight in weights_of(model):
        hashed.update(np.asarray(weight.numpy()).tobytes())
    return hashed.hexdigest()


def optimizers_of(model: Model) -> list[Optimizer]:
    """Returns the optimizers that a model and its layers hold, in an order that copies keep."""
    found: dict[int, Optimizer] = {}
    for layer in sublayers(model):
        for name, value in sorted(vars(layer).items()):
            members = value.values() if isinstance(value, dict) else value
            is_nest = isinstance(value, list | tuple | dict) and not name.startswith("_self_")
            for each in members if is_nest else [value]:
                if hasattr(type(each), "apply_gradients"):
                    found[id(each)] = each
    return list(found.values())


def ends(layer: Layer) -> tuple[Layer, Layer]:
    """Returns the first and the second part of a `Factored` layer, or any other layer twice."""
    is_factored = type(layer).__module__.startswith("morphtools.") and "second" in vars(layer)
    return (vars(layer)["first"], vars(layer)["second"]) if is_factored else (layer, layer)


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
    for each in filter(is_wired, sublayers(layer)):
        found |= {id(step.layer): step.layer for step in of(each).COPYING.steps(each)}
    return list(found.values())


def unwrapped(weight: Variable) -> tf.Variable:
    """Returns the variable inside a Keras 3 weight, or inside a mixed-precision one of tf_keras."""
    weight = getattr(weight, "latent_variable", weight)  # As Larq wraps them.
    return of(weight).unwrapped(weight)


def zeros(shape: Sequence[int], dtype: str = "float32") -> Any:
    """Returns a tensor of Keras's backend, to call a layer on."""
    is_ours = keras.backend.backend() == "tensorflow" or dtype == "string"
    return tf.zeros(shape, dtype) if is_ours else keras.ops.zeros(shape, dtype)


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
        held += object_copies.closed_over(function)
    for each in held:
        yield each
        if isinstance(each, list | tuple | dict):
            yield from each.values() if isinstance(each, dict) else each
