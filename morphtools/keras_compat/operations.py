"""What a `keras.ops` function, a `tf` function or `x + y` puts into a functional model."""

import keras

from morphtools.keras_compat.protocols import Layer

# Operations whose arguments hold widths, which surgery rewrites.
SIZED = ("getitem", "reshape", "split")


def name(layer: Layer) -> str:
    """Returns the lower-case name of an operation's function, and "" for a layer."""
    module = type(layer).__module__
    if module.startswith("keras.src.ops") and not isinstance(layer, keras.Layer):
        return type(layer).__name__.lower()
    if module.startswith("tf_keras.") and type(layer).__name__.endswith("OpLambda"):
        return (layer.symbol or layer.function.__name__).rpartition(".")[2]
    return ""


def obstacle(layer: Layer) -> str | None:
    """Says why an operation must keep its widths, if it must."""
    if name(layer) == "dotproductattention":
        return "which scales by their number"
    if "random" in (getattr(layer, "symbol", None) or ""):
        return "whose noise has a fixed shape"
    return None
