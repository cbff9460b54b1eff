"""Which Keras layers can be rebuilt at other widths, and where their configs hold a width.

Layers go by the names of their classes, which are the same in Keras 3 and in tf_keras.
"""

from typing import Any

from morphtools.keras_compat import larq, libraries, operations
from morphtools.keras_compat.protocols import Layer, Variable

ATTENTION = "MultiHeadAttention"
BATCH_NORMS = ("BatchNormalization", "SyncBatchNormalization")

_STOCK_PACKAGES = (
    *(
        f"{library}.src.{part}."
        for library in ("keras", "tf_keras")
        for part in ("layers", "applications")
    ),
    "morphtools.",
)


def _ranks(names: str) -> list[str]:
    return [name.format(rank) for name in names.split() for rank in (1, 2, 3)]


# The config key that holds the size of a layer's output.
_WIDTH_KEYS = {
    **dict.fromkeys(_ranks("Conv{}D Conv{}DTranspose SeparableConv{}D"), "filters"),
    "Dense": "units",
    "EinsumDense": "output_shape",
    "Reshape": "target_shape",
    ATTENTION: "num_heads",
}

# Layers that take their widths from their inputs.
_FOLLOWERS = frozenset(
    _ranks(
        """
        AveragePooling{}D MaxPooling{}D GlobalAveragePooling{}D GlobalMaxPooling{}D Cropping{}D
        DepthwiseConv{}D SpatialDropout{}D UpSampling{}D ZeroPadding{}D
        Activation ELU LeakyReLU PReLU ReLU Softmax ThresholdedReLU
        Add Average Concatenate Maximum Minimum Multiply Subtract CustomScaleLayer
        AlphaDropout Dropout GaussianDropout GaussianNoise Gate
        BatchNormalization SyncBatchNormalization
        ActivityRegularization Flatten Identity Permute Rescaling
        """
    )
)

_NORMALIZING = ("GroupNormalization", "LayerNormalization", "RMSNormalization", "UnitNormalization")


def kind(layer: Layer) -> str:
    """Returns the name of a stock layer's class, and "" for any other, even a subclass of one.

    A layer of Larq's goes by the name of the stock one that it quantizes.
    """
    if is_quantized(layer):
        return larq.LAYERS[type(layer).__name__]
    return type(layer).__name__ if type(layer).__module__.startswith(_STOCK_PACKAGES) else ""


def is_quantized(layer: Layer) -> bool:
    """Returns whether a layer is one of Larq's, live or reloaded."""
    return larq.config_of(layer) is not None


def is_batch_norm(layer: Layer) -> bool:
    """Returns whether a layer is a batch norm, or of a subclass of one."""
    return any(each.__name__ in BATCH_NORMS for each in type(layer).__mro__)


def width_key(layer: Layer) -> str | None:
    """Returns the config key that holds the size of the layer's output, if there is one."""
    return _WIDTH_KEYS.get(kind(layer))


def has_kernel(layer: Layer) -> bool:
    """Returns whether this is a stock dense layer, or a convolution that mixes channels."""
    return width_key(layer) in ("filters", "units")


def activation(layer: Layer) -> str | None:
    """Returns the name of the layer's activation, if it has a stock one."""
    function = getattr(layer, "activation", None)
    is_stock = getattr(function, "__module__", "").startswith(("keras.", "tf_keras."))
    return getattr(function, "__name__", None) if is_stock else None


def channel_axis(layer: Layer, rank: int) -> int | None:
    """Returns the channel axis of a batch norm, convolution or dense layer, if it has just one."""
    is_first = getattr(layer, "data_format", None) == "channels_first"
    axes = getattr(layer, "axis", 1 if is_first else -1)
    axes = [axes] if isinstance(axes, int) else axes
    return axes[0] % rank if len(axes) == 1 else None


def output_kernel(layer: Layer) -> tuple[Any, int]:
    """Returns the kernel of a convolution or dense layer that has its outputs, and their axis."""
    kernel = layer.pointwise_kernel if hasattr(layer, "pointwise_kernel") else layer.kernel
    return kernel, -2 if "Transpose" in type(layer).__name__ else -1


def attention_kernels(layer: Layer) -> list[Any]:
    """Returns an attention layer's kernels: the query's first, and the output's last."""
    parts = [each for each in libraries.sublayers(layer) if kind(each) == "EinsumDense"]
    return [part.kernel for part in sorted(parts, key=lambda part: "output" in part.name)]


def obstacle(layer: Layer) -> str | None:
    """Says why a layer must keep its widths, if it must."""
    if operations.name(layer):
        return operations.obstacle(layer)
    if kind(layer) in _NORMALIZING:
        return "which normalizes across them"
    # A subclass may keep a width anywhere, so the class has to match exactly.
    if kind(layer) not in _WIDTH_KEYS and kind(layer) not in _FOLLOWERS:
        return "which morphtools cannot rebuild at another width"
    for part in libraries.sublayers(layer) if kind(layer) == ATTENTION else [layer]:
        if getattr(part, "quantization_mode", None) or getattr(part, "lora_enabled", False):
            return "which is quantized or has LoRA weights"
    if getattr(layer, "renorm", False):
        return "which uses batch renormalization"
    if any(size not in (None, 1) for size in getattr(layer, "noise_shape", None) or ()):
        return "whose noise_shape holds a fixed size"
    return None


def role(layer: Layer, weight: Variable) -> str:
    """Returns "gamma" or "beta" for those weights of a batch norm, and otherwise ""."""
    if is_batch_norm(layer):
        return "gamma" if weight is layer.gamma else "beta" if weight is layer.beta else ""
    return ""
