"""The op types that the costs count."""

import tensorflow as tf

from morphtools.graph.flat import FUSED_NORM_OPS

CONV2D_OPS = ("Conv2D", "Conv2DBackpropInput", "DepthwiseConv2dNative")
CONV3D_OPS = ("Conv3D", "Conv3DBackpropInputV2")
CONV_OPS = CONV2D_OPS + CONV3D_OPS
FLOP_OPS = (*CONV_OPS, "MatMul")
SUPPORTED_OPS = (
    *FLOP_OPS,
    *FUSED_NORM_OPS,
    *("Add", "AddN", "AddV2", "ConcatV2", "Mul", "Relu", "Relu6", "Sum"),
)


def get_input_activation(op: tf.Operation) -> tf.Tensor:
    """Returns the activations that an op reads, as opposed to its kernel or a shape."""
    return op.inputs[2 if "BackpropInput" in op.type else 0]
