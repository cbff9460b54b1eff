"""Reads bit widths from the configs of Larq's layers (Geiger and Team, JOSS 5(45), 2020).

A config is all that survives saving, so Larq itself is never needed.
"""

from typing import Any

from morphtools.keras_compat.protocols import Layer, Variable

# Each layer, and the stock layer that it quantizes.
LAYERS = {
    f"Quant{name}": name
    for name in (
        *("Dense", "Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose"),
        *("DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"),
        *("LocallyConnected1D", "LocallyConnected2D"),
    )
}

# Each quantizer, and its bits or the config key that holds them.
QUANTIZERS: dict[str, int | str] = {
    **dict.fromkeys(
        ("ApproxSign", "MagnitudeAwareSign", "SteHeaviside", "SteSign", "SwishSign"), 1
    ),
    "SteTern": 2,
    "DoReFa": "k_bit",
    "NoOp": "precision",
}

# By the start of a kernel's name, the config key of its quantizer.
KERNELS = {
    "depthwise_kernel": "depthwise_quantizer",
    "pointwise_kernel": "pointwise_quantizer",
    "kernel": "kernel_quantizer",
}


def quantizer_name(entry: Any) -> str | None:
    """Returns the class of a quantizer, from its config, its alias or itself."""
    if entry is None:
        return None
    given = entry.get("class_name", "") if isinstance(entry, dict) else entry
    given = given if isinstance(given, str) else type(given).__name__
    plain = given.rpartition(">")[2].replace("_", "").lower().removesuffix("quantizer")
    return next((name for name in QUANTIZERS if name.lower() == plain), None)


def config_of(layer: Layer) -> dict[str, Any] | None:
    """Returns the config of one of Larq's layers, live or reloaded, and None for any other."""
    if type(layer).__name__ not in LAYERS:
        return None
    try:
        config = layer.get_config()
    except NotImplementedError:
        return None
    return config if any(key.endswith("_quantizer") for key in config) else None


def bits(layer: Layer, weight: Variable) -> tuple[int | None, int | None]:
    """Returns the bits of a layer's kernel, and of the layer's input, where they are quantized."""
    if (config := config_of(layer)) is None:
        return None, None
    name = weight.name.rpartition("/")[2]
    key = next((key for start, key in KERNELS.items() if name.startswith(start)), None)
    if key is None:
        return None, None
    # Keras 3 calls a depthwise layer's kernel just that.
    own = config.get(key) or (config.get("depthwise_quantizer") if name == "kernel" else None)
    return _bits(own), _bits(config.get("input_quantizer"))


def _bits(entry: Any) -> int | None:
    name = quantizer_name(entry)
    if isinstance(entry, dict):
        config = entry.get("config")
    else:
        config = entry.get_config() if hasattr(entry, "get_config") else None
    config = config if isinstance(config, dict) else {}
    if name is None:
        return config.get("precision")  # A quantizer of the user's own may say so.
    width = QUANTIZERS[name]
    return width if isinstance(width, int) else config.get(width, 2 if name == "DoReFa" else None)
