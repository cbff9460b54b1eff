"""What can be told of an op's operands from the op alone, with no analysis of the model."""

import math
from typing import TypeAlias

import tensorflow as tf

from morphtools.graph.flat import PRODUCT_OPS, SHAPE_READERS

Amount: TypeAlias = tf.Tensor | float

_FEEDS = ("Infeed", "IteratorGetNext", "Placeholder", "TPUReplicatedInput")


def channel_axis(tensor: tf.Tensor) -> int:
    """Returns 1 if the nearest op that has a `data_format` puts channels first, and else -1."""
    seen = set()
    while "data_format" not in (op := tensor.op).node_def.attr:
        alike = [each for each in op.inputs if each.shape.rank == tensor.shape.rank]
        if not alike or op.type in ("Reshape", "Transpose") or op in seen:
            return -1
        seen.add(op)
        tensor = alike[0]
    return format_axis(op)


def format_axis(op: tf.Operation) -> int:
    """Returns the channel axis of the activations that an op reads and writes."""
    if "data_format" not in op.node_def.attr:
        return -1 if op.type == "MatMul" else channel_axis(op.outputs[0])
    return 1 if op.get_attr("data_format").startswith(b"NC") else -1


def size(tensor: tf.Tensor, axis: int) -> Amount:
    """Returns the size of an axis: a number if it is static, and else what is fed."""
    if tensor.shape.rank == 0:
        return 1.0
    static = tf.compat.dimension_value(tensor.shape[axis])
    return tf.cast(tf.shape(tensor)[axis], tf.float32) if static is None else float(static)


def positions(tensor: tf.Tensor, channels: int) -> Amount:
    """Returns the elements of one channel of one example."""
    rank = tensor.shape.rank
    if rank is None:
        sizes = tf.cast(tf.shape(tensor), tf.float32)
        return tf.reduce_prod(sizes[1:]) / sizes[channels]
    return math.prod((size(tensor, i) for i in range(1, rank) if i != channels % rank), start=1.0)


def input_positions(op: tf.Operation) -> Amount:
    """Returns those of a convolution's or a MatMul's input, without a dilated conv's padding."""
    data = op.inputs[2 if "BackpropInput" in op.type else 0]
    if op.type == "MatMul":
        # A dense layer above rank 2 folds its positions into the rows.
        whole = data.op.inputs[0] if data.op.type == "Reshape" else data
        rows = op.inputs[1].shape[int(op.get_attr("transpose_b"))]
        is_folded = whole.shape.rank and whole.shape[-1] == rows
        return positions(whole, -1) if is_folded else 1.0
    maker = data.op.inputs[0].op if data.op.type == "ExpandDims" else data.op
    return positions(maker.inputs[0] if maker.type == "SpaceToBatchND" else data, format_axis(op))


def output_positions(op: tf.Operation) -> Amount:
    """Returns those of its output, without the pixels that a dilated conv crops."""
    if op.type == "MatMul":
        return input_positions(op)
    readers = op.outputs[0].consumers()
    readers += [
        r for each in readers if each.type == "Squeeze" for r in each.outputs[0].consumers()
    ]
    last = next((each for each in readers if each.type == "BatchToSpaceND"), op)
    return positions(last.outputs[0], format_axis(op))


def is_activation(tensor: tf.Tensor) -> bool:
    """Returns whether a tensor varies by example, unlike weights, constants and shapes."""
    seen, stack = set(), [tensor]
    while stack:
        tensor = stack.pop()
        op = tensor.op
        if op in seen or op.type in SHAPE_READERS or tensor.dtype == tf.resource:
            continue
        if op.type in PRODUCT_OPS or (op.type.startswith(_FEEDS) and tensor.shape.rank != 0):
            return True
        seen.add(op)
        stack += op.inputs
    return False
