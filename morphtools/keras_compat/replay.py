"""Runs a Keras model of either library layer by layer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from morphtools.keras_compat import attribute_guard, libraries, operations
from morphtools.keras_compat.protocols import Layer, Model, Nest

# Stands in for a layer: takes it, its path, and its positional and keyword arguments.
Visitor = Callable[[Layer, str, tuple[Any, ...], dict[str, Any]], Nest]


def invoke(layer: Layer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nest:
    """The visitor that only calls the layer."""
    return libraries.of(layer).invoke(layer, args, kwargs)


def run(
    model: Model,
    inputs: Nest,
    visit: Visitor = invoke,
    visit_nested: Callable[[Model, Nest], None] = lambda model, inputs: None,
    training: bool = False,
    prefix: str = "",
) -> Nest:
    """Runs a model layer by layer, into nested models, and by default in inference mode.

    A model that is written as code is visited as one layer.
    """

    def call(layer: Layer, *args: Any, **kwargs: Any) -> Nest:
        if libraries.is_layer_graph(layer):
            given = args[0] if args else kwargs["inputs"]
            visit_nested(layer, given)
            return run(layer, given, visit, visit_nested, training, f"{prefix}{layer.name}/")
        if _takes_mode(layer, len(args)):
            # Said even in inference: an augmentation layer augments unless it is told not to.
            is_held_off = kwargs.get("training") is False
            kwargs["training"] = training and not is_held_off
        with attribute_guard.restored(layer):
            return visit(layer, prefix + layer.name, args, kwargs)

    if not libraries.is_layer_graph(model):
        return call(model, inputs)
    return libraries.of(model).replay(model, inputs, call)


def _takes_mode(layer: Layer, positional: int) -> bool:
    """Returns whether a layer can be given `training` by name, after this many other arguments."""
    if operations.name(layer):
        return False
    names = _parameters(type(layer).call)
    # A layer that does not ask for it may hold others that do.
    return "training" not in names[: 1 + positional] and (
        "training" in names or libraries.is_custom(layer)
    )


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)
