"""Tells the weights of a flat graph what only their Keras layers know."""

from collections.abc import Mapping
from typing import Any

from morphtools.graph.flat import Weight
from morphtools.keras_compat import larq, layer_kinds, libraries


def label(called: Any, known: Mapping[int, Weight]) -> list[Weight]:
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
