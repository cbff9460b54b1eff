"""Compares a second trace or a run, made after a cut, with what the cut was planned to give."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import PRODUCT_OPS, Node, all_nodes
from morphtools.graph.shape_arithmetic import fold
from morphtools.keras_compat import layer_kinds, libraries, replay
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery.editor import Editor
from morphtools.surgery.edits import Shapes


class RunShapes:
    """A visitor for `replay.run` that notes the shapes, after the batch, which each layer gives."""

    def __init__(self) -> None:
        self._seen: dict[int, set[Any]] = collections.defaultdict(set)

    def __call__(self, layer: Layer, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        outputs = replay.invoke(layer, name, args, kwargs)
        tensors = (each for each in keras.tree.flatten(outputs) if isinstance(each, tf.Tensor))
        self._seen[id(layer)].update(tuple(each.shape)[1:] for each in tensors)
        return outputs

    def are_as_planned(self, graph: KerasGraph, shapes: Shapes, editor: Editor) -> bool:
        """Returns whether all layers are stock ones whose copies gave the planned shapes."""
        activated = (c.layer for c in graph.calls if getattr(c.layer, "activation", None))
        if graph.code or not all(map(layer_kinds.activation, activated)):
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
    graph: KerasGraph, calls: Sequence[Call], shapes: Shapes, editor: Editor, after: KerasGraph
) -> str | None:
    """Returns the name of the first layer among `calls` that does not do as planned, if any."""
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
    scopes |= {name for name in graph.code if name.rpartition("/")[0] in scopes}
    before, now = (_by_layer(each.nodes, scopes) for each in (graph, after))
    for name in [*before, *(now.keys() - before.keys())]:
        old, new = before[name], now[name]
        # A reshape with one size open takes any width, and may then mix channels with positions.
        planned = {shapes.of(n.outputs[0]) for n in old if n.type == "Reshape" and n.is_activation}
        is_same = (
            planned
            <= {value.shape or () for node in new for value in (*node.inputs, *node.outputs)}
            and _products(old) == _products(new)
            and _numbers(new) <= _numbers(old)
        )
        if not is_same:
            return name
    return None


def _by_layer(nodes: Sequence[Node], scopes: set[str]) -> dict[str, list[Node]]:
    found = collections.defaultdict(list)
    for node in all_nodes(nodes):
        if node.layer in scopes:
            found[node.layer].append(node)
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
