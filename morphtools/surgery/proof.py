"""Compares a second trace or a run, made after a cut, with what the cut was planned to give."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import ChannelMap
from morphtools.errors import first_line
from morphtools.frontend import keras_adapter
from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import PRODUCT_OPS, Node, Value, all_nodes
from morphtools.graph.shape_arithmetic import fold
from morphtools.keras_compat import layer_kinds, libraries, replay
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery.editor import Editor
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery, failure


def prove(graph: KerasGraph, shapes: Shapes, surgery: Surgery) -> KerasGraph:
    """Returns a trace of the new model, and raises unless it is as planned."""
    editor = surgery.editor
    try:
        after = keras_adapter.trace_at(surgery.model, graph.input_specs, names=names(graph, editor))
    except Exception as error:  # The user's code may fail in any way.
        raise failure(graph.model, first_line(error)) from error
    if (name := mismatch(graph, graph.calls, shapes, editor, after)) is not None:
        raise failure(graph.model, f"a second trace of {name!r} differs from what was planned")
    return after


class RunShapes:
    """A visitor for `replay.run` that notes the shapes, after the batch, which each layer gives."""

    def __init__(self) -> None:
        self._seen: dict[int, set[Any]] = collections.defaultdict(set)

    def __call__(self, layer: Layer, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        outputs = replay.invoke(layer, name, args, kwargs)
        tensors = (each for each in keras.tree.flatten(outputs) if isinstance(each, tf.Tensor))
        self._seen[id(layer)].update(tuple(each.shape)[1:] for each in tensors)
        return outputs

    def note(self, graph: KerasGraph) -> None:
        """Takes the shapes from a trace at any batch size, in place of a run."""
        for call in graph.calls:
            self._seen[id(call.layer)].update((each.shape or ())[1:] for each in call.outputs)

    def are_as_planned(self, graph: KerasGraph, shapes: Shapes, editor: Editor) -> bool:
        """Returns whether the copies of a model's stock layers all gave the planned shapes."""
        activated = (c.layer for c in graph.calls if getattr(c.layer, "activation", None))
        if not all(map(layer_kinds.activation, activated)):
            return False
        return all(
            shapes.of(value)[1:] in self._seen[id(editor.copies.get(id(call.layer)))]
            for call in graph.calls
            for value in call.outputs
        )


def names(graph: KerasGraph, editor: Editor) -> dict[int, str]:
    """Returns, by the id of each layer's copy, the name that the first trace gave the layer."""
    calls = (call for call in (*graph.nested, *graph.calls) if not call.is_part)
    return {id(editor.copies[id(c.layer)]): c.name for c in calls if id(c.layer) in editor.copies}


def shared_weight(graph: KerasGraph, after: KerasGraph) -> str | None:
    """Returns the layer of a copy that still reads a weight of the original, if any does."""
    own = {id(libraries.unwrapped(weight)) for weight in libraries.weights_of(graph.model)}
    return next((weight.layer for weight in after.weights if id(weight.variable) in own), None)


def mismatch(
    graph: KerasGraph,
    calls: Sequence[Call],
    shapes: Shapes,
    editor: Editor,
    after: KerasGraph,
    checks_numbers: bool = True,
) -> str | None:
    """Returns the name of the first layer among `calls` that does not do as planned, if any.

    Args:
        checks_numbers: Whether it counts that code computes with a width, as in 1 / sqrt(width).
    """
    if (layer := shared_weight(graph, after)) is not None:
        return layer
    found: dict[int, set[Any]] = collections.defaultdict(set)
    for call in after.calls:
        found[id(call.layer)].update(value.shape or () for value in call.outputs)
    for call in calls:
        seen = found.get(id(editor.copies.get(id(call.layer))))
        if seen and not seen.issuperset(map(shapes.of, call.outputs)):
            return call.name

    scopes = {call.name for call in calls} & graph.code
    before, now = (_by_layer(each, scopes) for each in (graph, after))
    channels = shapes.channels
    refitted = {group for group in channels.inexact if not shapes.keep[channels.span(group)].all()}
    for name in [*before, *(now.keys() - before.keys())]:
        old, new = before[name], now[name]
        # A reshape with one size open takes any width, and may then mix channels with positions.
        planned = {shapes.of(n.outputs[0]) for n in old if n.type == "Reshape" and n.is_activation}
        is_same = planned <= {
            value.shape or () for node in new for value in (*node.inputs, *node.outputs)
        } and _products(old) == _products(new)
        # A norm may divide by its width.
        if is_same and checks_numbers and not refitted & reduced_groups(old, channels):
            is_same = _numbers(new) <= _numbers(old)
        if not is_same:
            return name
    return None


def reduced_groups(nodes: Iterable[Node], channels: ChannelMap) -> set[int]:
    """Returns the groups across which these nodes take a sum or a mean."""

    def groups(value: Value) -> set[int]:
        return {group for axis in channels.values.get(value, {}).values() for group in axis.groups}

    reductions = (node for node in nodes if node.type in ("Mean", "Sum"))
    return {group for n in reductions for group in groups(n.inputs[0]) - groups(n.outputs[0])}


def _by_layer(graph: KerasGraph, scopes: set[str]) -> dict[str, list[Node]]:
    found = collections.defaultdict(list)
    for node in all_nodes(graph.nodes):
        # Whether a product is named by its kernel can change with a cut, as to a single head.
        if (layer := graph.owners.get(node.layer, node.layer)) in scopes:
            found[layer].append(node)
    return found


def _products(nodes: Iterable[Node]) -> int:
    return sum(node.type in PRODUCT_OPS for node in nodes)


def _numbers(nodes: Iterable[Node]) -> set[Any]:
    """Returns the real numbers that code computes with, such as 1 / sqrt(width)."""
    found = set()
    for node in nodes:
        value = node.outputs[0]
        if node.type not in ("Cast", "Const") or not value.tensor.dtype.is_floating:
            continue
        source = node.inputs[0] if node.inputs else value
        is_number = node.type == "Const" or source.tensor.dtype in (tf.int32, tf.int64)
        if is_number and (values := fold(source)) is not None:
            found.add(np.unique(np.asarray(values, np.float64)).tobytes())
    return found
