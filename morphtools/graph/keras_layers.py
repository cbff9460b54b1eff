"""Which Keras 3 layers can be rebuilt at other widths, and where their configs hold a width."""

from typing import Any

import keras
from keras import layers

from morphtools.graph.gates import Gate


def _ranks(*names: str) -> list[type]:
    return [getattr(layers, name.format(rank)) for name in names for rank in (1, 2, 3)]


_CONVOLUTIONS = [
    *_ranks("Conv{}D", "Conv{}DTranspose"),
    layers.SeparableConv1D,
    layers.SeparableConv2D,
]

# The config key that holds the size of a layer's output.
_WIDTH_KEYS: dict[type, str] = {
    **dict.fromkeys(_CONVOLUTIONS, "filters"),
    layers.Dense: "units",
    layers.Reshape: "target_shape",
}

# Layers that take their widths from their inputs.
_FOLLOWERS = frozenset(
    [
        *_ranks("AveragePooling{}D", "MaxPooling{}D"),
        *_ranks("GlobalAveragePooling{}D", "GlobalMaxPooling{}D"),
        *_ranks("Cropping{}D", "SpatialDropout{}D", "UpSampling{}D", "ZeroPadding{}D"),
        Gate,
        layers.Activation,
        layers.ActivityRegularization,
        layers.Add,
        layers.AlphaDropout,
        layers.Average,
        layers.BatchNormalization,
        layers.Concatenate,
        layers.DepthwiseConv1D,
        layers.DepthwiseConv2D,
        layers.Dropout,
        layers.ELU,
        layers.Flatten,
        layers.GaussianDropout,
        layers.GaussianNoise,
        layers.Identity,
        layers.LeakyReLU,
        layers.Maximum,
        layers.Minimum,
        layers.Multiply,
        layers.Permute,
        layers.PReLU,
        layers.ReLU,
        layers.Rescaling,
        layers.Softmax,
        layers.Subtract,
    ]
)


def is_stock_operation(layer: Any) -> bool:
    """Returns whether this is what a `keras.ops` function, or `x + y`, puts into a model."""
    return not isinstance(layer, keras.Layer) and type(layer).__module__.startswith("keras.src.ops")


def width_key(layer: Any) -> str | None:
    """Returns the config key that holds the size of the layer's output, if there is one."""
    if is_stock_operation(layer):
        return "newshape" if type(layer).__name__ == "Reshape" else None
    return _WIDTH_KEYS.get(type(layer))


def output_kernel(layer: keras.Layer) -> tuple[keras.Variable, int]:
    """Returns the kernel of a convolution or dense layer that has its outputs, and their axis."""
    kernel = layer.pointwise_kernel if hasattr(layer, "pointwise_kernel") else layer.kernel
    return kernel, -2 if "Transpose" in type(layer).__name__ else -1


def obstacle(layer: Any, calls: int) -> str | None:
    """Says why a layer that the model calls `calls` times must keep its widths, if it must."""
    kind = type(layer)
    if calls > 1 and width_key(layer) in ("newshape", "target_shape"):
        return "whose one target shape serves several calls"
    if is_stock_operation(layer):
        return None
    # A subclass may keep a width anywhere, so the class has to match exactly.
    if kind not in _WIDTH_KEYS and kind not in _FOLLOWERS:
        return "which morphtools cannot rebuild at another width"
    if getattr(layer, "quantization_mode", None) or getattr(layer, "lora_enabled", False):
        return "which is quantized or has LoRA weights"
    if getattr(layer, "renorm", False):
        return "which uses batch renormalization"
    if any(size not in (None, 1) for size in getattr(layer, "noise_shape", None) or ()):
        return "whose noise_shape holds a fixed size"
    return None


def role(layer: Any, weight: keras.Variable) -> str:
    """Returns "gamma" or "beta" for those weights of a batch norm, and otherwise ""."""
    if isinstance(layer, layers.BatchNormalization):
        return "gamma" if weight is layer.gamma else "beta" if weight is layer.beta else ""
    return ""
