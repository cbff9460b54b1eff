"""A flat graph seen layer by layer, whatever made it."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import PRODUCT_OPS, FlatGraph, Node, Value
from morphtools.keras_compat import larq, libraries
from morphtools.keras_compat.protocols import Layer, Variable


@dataclasses.dataclass
class LayerContents:
    """What one layer puts out and holds.

    Attributes:
        outputs: Those of all its calls.
        weights: For each weight its entries, its bits as stored, and its bits after a quantizer.
    """

    outputs: list[Value] = dataclasses.field(default_factory=list)
    weights: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)

    def hold(self, shape: Sequence[Any], dtype: tf.DType, bits: int | None) -> None:
        stored = 8 * tf.as_dtype(dtype).size
        self.weights.append((math.prod(shape), stored, bits or stored))


def find(model: Any, graph: FlatGraph) -> dict[str, LayerContents]:
    """Returns the layers in the order that they run. A shared weight counts for its first user."""
    layers = collections.defaultdict[str, LayerContents](LayerContents)
    if isinstance(graph, KerasGraph):
        inner = {
            v for call in graph.calls if call.parent and not call.is_part for v in call.outputs
        }
        parents = {id(call.parent) for call in graph.calls if not call.is_part}
        for call in (each for each in graph.calls if not each.is_part):
            # A layer that only hands on what its last sublayer made has no output of its own.
            own = [v for v in call.outputs if id(call.layer) not in parents or v not in inner]
            if own or id(call.layer) not in parents:
                layers[call.name].outputs += own
    else:
        active = [node for node in graph.nodes if node.is_activation and node.type != "Input"]
        read = {v.node for node in active for v in node.inputs if v.node.layer == node.layer}
        left = {v for node in active for v in node.inputs if v.node.layer != node.layer}
        for node in active:
            used = [value for value in node.outputs if value in left or value in graph.ends[1]]
            layers[node.layer].outputs += used or (node.outputs[:1] if node not in read else [])

    held = set()
    for name, layer, tracked in _keras_weights(model, graph):
        if id(variable := libraries.unwrapped(tracked)) not in held:
            held.add(id(variable))
            layers[name].hold(tracked.shape, variable.dtype, larq.bits(layer, tracked)[0])
    # A weight belongs to the layer that first computes with it, wherever it is read.
    users: dict[Node, str] = {}
    for node in reversed(graph.nodes):
        for value in node.inputs:
            users[value.node] = node.layer if node.is_activation else users.get(node, node.layer)
    reads = {node.weight: users.get(node) for node in reversed(graph.nodes) if node.weight}
    for weight in graph.weights:
        if id(weight.variable) not in held:
            home = layers[reads.get(weight) or weight.layer]
            home.hold(weight.shape, weight.variable.dtype, weight.bits)
    for node in graph.nodes if not graph.weights else ():
        # The kernels of a frozen graph.
        for value in node.inputs[-2:] if node.type in PRODUCT_OPS else ():
            if value.node.type == "Const":
                layers[node.layer].hold(value.shape or (), value.tensor.dtype, None)
    return layers


def _keras_weights(model: Any, graph: FlatGraph) -> list[tuple[str, Layer, Variable]]:
    """Returns each weight of a Keras model, read or not, with its row's name and its own layer."""
    if not isinstance(graph, KerasGraph):
        return []
    names = keras_adapter.layer_names(model)
    # Inner calls come first, and have the last word.
    for call in reversed(graph.calls):
        if call.layer is not model:
            for weight in libraries.weights_of(call.layer):
                names[id(libraries.unwrapped(weight))] = call.name
    # Innermost first, so that each weight is met with the layer that made it.
    return [
        (names.get(id(libraries.unwrapped(weight)), model.name), layer, weight)
        for layer in reversed(libraries.sublayers(model))
        for weight in libraries.weights_of(layer)
    ]
