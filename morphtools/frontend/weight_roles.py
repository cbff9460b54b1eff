"""Tells the weights of a flat graph what they are for."""

from collections.abc import Iterable, Mapping

from morphtools.graph.flat import FUSED_NORM_OPS, Node, Weight, weight_behind
from morphtools.keras_compat import larq, layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer


def label(called: Layer, known: Mapping[int, Weight]) -> list[Weight]:
    """Gives roles and bit widths to the layer's weights that the graph reads, and returns them."""
    weights = []
    for layer in libraries.sublayers(called) if libraries.is_layer(called) else ():
        for variable in libraries.weights_of(layer):
            weight = known.get(id(libraries.unwrapped(variable)))
            if weight is not None:
                weight.role = layer_kinds.role(layer, variable) or weight.role
                weight.bits, weight.input_bits = larq.bits(layer, variable)
                weights.append(weight)
    return weights


def find_gammas(nodes: Iterable[Node]) -> None:
    """Tells gammas by their use: in a fused batch norm, or times a reciprocal square root."""
    for node in nodes:
        if node.type in FUSED_NORM_OPS:
            candidates = node.inputs[1:2]
        elif node.type == "Mul" and any(value.node.type == "Rsqrt" for value in node.inputs):
            candidates = node.inputs
        else:
            continue
        for weight in map(weight_behind, candidates):
            if weight is not None and len(weight.shape) == 1:
                weight.role = "gamma"
