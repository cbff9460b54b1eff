"""Pins the widths that code outside a class's `call` may rely on, which no trace shows."""

import inspect
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Pin
from morphtools.keras_compat import class_attributes, keras_hub_layers, layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer

# These describe the original, or have run in the trace.
_NOT_USES = ("build", "build_from_config", "call", "from_config", "get_build_config", "get_config")


def pins(graph: KerasGraph) -> Iterator[Pin]:
    """Yields pins on what passes between a class's sublayers, where something else may read it."""
    calls = [*graph.calls, *graph.nested]
    yield from _unread_outputs(graph)
    read = {id(weight.variable) for weight in graph.weights}
    for owner in {id(c.layer): c for c in graph.calls if layer_kinds.is_users(c.layer)}.values():
        inner = [call for call in calls if call.parent is owner.layer]
        held = f"held by {owner.name!r} ({type(owner.layer).__name__})"
        for part in libraries.sublayers(owner.layer, recursive=False)[1:]:
            weights = [id(libraries.unwrapped(each)) for each in libraries.weights_of(part)]
            if weights and read.isdisjoint(weights):
                reason = f"{held}, whose {part.name!r} may read them outside of `call`"
                yield _pin(reason, [*inner, owner], _input_widths(part))
        if libraries.is_model(owner.layer) and class_attributes.find(owner.layer) is None:
            for method, name, size in _sizes_in_methods(owner.layer):
                yield _pin(f"{held}, whose {method} reads self.{name}", inner, {size})


def _unread_outputs(graph: KerasGraph) -> Iterator[Pin]:
    """A task's backbone is used by itself too, with the outputs that the task has no use for."""
    backbone = keras_hub_layers.backbone_of(graph.model)
    if backbone is graph.model or not libraries.is_layer_graph(backbone):
        return
    needed = {value.node for value in graph.ends[1]}
    for node in reversed(graph.nodes):
        needed.update(value.node for value in (node.inputs if node in needed else ()))
    last = {id(libraries.origin(each)[0]) for each in backbone.outputs}
    outputs = (value for call in graph.calls if id(call.layer) in last for value in call.outputs)
    if unread := [value for value in outputs if value.node not in needed]:
        yield Pin(f"an output of {backbone.name!r}", values=unread)


def _pin(reason: str, calls: list[Call], widths: set[int]) -> Pin:
    values = (value for call in calls for value in (*call.inputs, *call.outputs))
    axes = [(v, len(v.shape) - 1) for v in values if v.shape and v.shape[-1] in widths]
    return Pin(reason, axes=axes)


def _input_widths(layer: Layer) -> set[int]:
    if libraries.is_layer_graph(layer):
        shapes: Any = [tuple(each.shape) for each in layer.inputs]
    else:
        shapes = libraries.of(layer).COPYING.build_shapes(layer)
    widths, stack = set(), list(shapes)
    while stack:
        shape = stack.pop()
        if isinstance(shape, dict):
            stack += shape.values()
        elif isinstance(shape, list | tuple | tf.TensorShape) and shape:
            if isinstance(shape[-1], int):
                widths.add(shape[-1])
            elif not isinstance(shape, tf.TensorShape):
                stack += shape
    return widths


def _sizes_in_methods(model: Layer) -> Iterator[tuple[str, str, int]]:
    """Yields each public method that reads a size from an attribute, such as `latent_dim`."""
    sizes = {name: value for name, value in vars(model).items() if type(value) is int}
    for method, names in names_in_methods(model):
        is_property = isinstance(inspect.getattr_static(model, method, None), property)
        if not method.startswith("_") and method not in _NOT_USES and not is_property:
            yield from ((method, name, sizes[name]) for name in sorted(names & sizes.keys()))


def names_in_methods(layer: Layer) -> Iterator[tuple[str, set[str]]]:
    """Yields each method and property that is not Keras's, with the attributes that it names."""
    for kind in type(layer).__mro__:
        if kind.__module__.partition(".")[0] in ("builtins", "keras", "tensorflow", "tf_keras"):
            continue
        for method, member in vars(kind).items():
            member = member.fget if isinstance(member, property) else member
            code = getattr(inspect.unwrap(member) if callable(member) else None, "__code__", None)
            if code is not None:
                yield method, _names(code)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
