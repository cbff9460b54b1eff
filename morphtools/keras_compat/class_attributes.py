"""How the attributes of classes from outside Keras follow a cut."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from morphtools.graph.flat import Shape
from morphtools.keras_compat import keras_hub_layers
from morphtools.keras_compat.protocols import Layer

# Takes a layer with narrower weights and sublayers, and the new shapes of its inputs.
Follow = Callable[[Any, Sequence[Shape]], Mapping[str, Any]]

# By class, or by the name of the package of a class.
FOLLOW: dict[type | str, Follow] = {keras_hub_layers.PACKAGE: keras_hub_layers.follow}


def find(layer: Layer) -> Follow | None:
    """Returns the function of the layer's class, or of its nearest base class that has one."""
    for kind in type(layer).__mro__:
        if follow := FOLLOW.get(kind) or FOLLOW.get(kind.__module__.partition(".")[0]):
            return follow
    return None
