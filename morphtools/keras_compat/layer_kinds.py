"""What morphtools knows of each stock layer, and which layers run code that it does not know.

Layers go by the names of their classes, which are the same in Keras 3 and in tf_keras.
"""

from morphtools.keras_compat import larq, libraries, operations
from morphtools.keras_compat.protocols import Layer, Variable

ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention")
BATCH_NORMS = ("BatchNormalization", "SyncBatchNormalization")
CELLS = ("ConvLSTMCell", "GRUCell", "LSTMCell", "SimpleRNNCell")
RECURRENT = ("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D", "GRU", "LSTM", "RNN", "SimpleRNN")
# Their output on one channel depends on all the others.
NORMALIZING = ("LayerNormalization", "RMSNormalization", "UnitNormalization")
# The attribute of a layer inside a class that holds what was put after it, such as a gate.
FOLLOWER = "morphtools_follower"

_STOCK_PACKAGES = (
    *(
        f"{library}.src.{part}."
        for library in ("keras", "tf_keras")
        for part in ("layers", "applications")
    ),
    "morphtools.keras_compat.",
    "morphtools.v1.",
)


def _ranks(names: str) -> list[str]:
    return [name.format(rank) for name in names.split() for rank in (1, 2, 3)]


CONVOLUTIONS = tuple(_ranks("Conv{}D Conv{}DTranspose SeparableConv{}D"))

# The layers whose attributes surgery knows how to update, or that hold no width in any.
_KNOWN = frozenset(
    (*ATTENTION, *BATCH_NORMS, *CELLS, *CONVOLUTIONS, *NORMALIZING, *RECURRENT)
) | frozenset(
    _ranks(
        """
        Dense EinsumDense Embedding ReversibleEmbedding GroupNormalization Reshape
        Bidirectional SpectralNormalization StackedRNNCells TimeDistributed
        AveragePooling{}D MaxPooling{}D GlobalAveragePooling{}D GlobalMaxPooling{}D Cropping{}D
        DepthwiseConv{}D SpatialDropout{}D UpSampling{}D ZeroPadding{}D
        Activation ELU LeakyReLU PReLU ReLU Softmax ThresholdedReLU
        Add Average Concatenate Maximum Minimum Multiply Subtract CustomScaleLayer
        AlphaDropout Dropout GaussianDropout GaussianNoise Gate
        ActivityRegularization Flatten Identity Permute Rescaling
        """
    )
)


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


def is_a(layer: Layer, *kinds: str) -> bool:
    """Returns whether a layer is of one of these stock classes, or of a subclass of one."""
    return any(
        each.__name__ in kinds and each.__module__.startswith(_STOCK_PACKAGES)
        for each in type(layer).__mro__
    )


def is_batch_norm(layer: Layer) -> bool:
    """Returns whether a layer is a batch norm, or of a subclass of one."""
    return any(each.__name__ in BATCH_NORMS for each in type(layer).__mro__)


def is_users(layer: Layer) -> bool:
    """Returns whether a layer's class comes from outside Keras, Larq and morphtools."""
    return libraries.is_custom(layer) and not kind(layer)


def runs_code(layer: Layer) -> bool:
    """Returns whether a layer's `call` may hold a width that only a second trace would show."""
    if operations.name(layer) or libraries.is_layer_graph(layer):
        return False
    return kind(layer) not in _KNOWN


def has_kernel(layer: Layer) -> bool:
    """Returns whether this is a stock dense layer, or a convolution that mixes channels."""
    return kind(layer) in ("Dense", *CONVOLUTIONS)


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


def state_axis(cell: Layer) -> int:
    """Returns the channel axis of a recurrent cell's states."""
    return 1 if getattr(cell, "data_format", None) == "channels_first" else -1


def output_kernel(layer: Layer) -> tuple[Variable, int]:
    """Returns the kernel of a convolution or dense layer that has its outputs, and their axis."""
    kernel = layer.pointwise_kernel if hasattr(layer, "pointwise_kernel") else layer.kernel
    return kernel, -2 if "Transpose" in type(layer).__name__ else -1


def projection(layer: Layer, role: str, has_heads: bool = True) -> Layer:
    """Returns the "query", "key", "value" or "output" layer inside a stock attention layer.

    Of one that is factored, it is the part that has the heads, or else the other.
    """
    parts = libraries.ends(libraries.attribute(layer, f"_{role}_dense"))
    return parts[(role == "output") != has_heads]


def obstacle(layer: Layer) -> str | None:
    """Says why a layer must keep all its widths, if it must."""
    if operations.name(layer):
        return operations.obstacle(layer)
    if libraries.is_revived(layer) and not kind(layer):
        return "which was loaded without its class"
    for part in libraries.sublayers(layer) if is_a(layer, *ATTENTION) else [layer]:
        if getattr(part, "quantization_mode", None) and libraries.own_weights(part):
            return "which is quantized: prune the float model, and quantize the result"
        if getattr(part, "lora_enabled", False):
            return (
                "which has LoRA weights: merge them first, by loading the model's saved weights "
                "into the same model without LoRA"
            )
    if kind(layer) and kind(layer) not in _KNOWN and libraries.weights_of(layer):
        return "which morphtools cannot rebuild at another width"
    if getattr(layer, "renorm", False):
        return "which uses batch renormalization"
    if kind(layer) and any(n not in (None, 1) for n in getattr(layer, "noise_shape", None) or ()):
        return "whose noise_shape holds a fixed size"
    return None


def role(layer: Layer, weight: Variable) -> str:
    """Returns what a weight is to the layer that made it, as in `Weight.role`."""
    if is_batch_norm(layer) or is_a(layer, "GroupNormalization"):
        return "gamma" if weight is layer.gamma else "beta" if weight is layer.beta else ""
    if is_a(layer, "Embedding") and not obstacle(layer):
        return "table" if weight is layer.embeddings else ""
    return "recurrent" if is_a(layer, *CELLS) and weight is layer.recurrent_kernel else ""
