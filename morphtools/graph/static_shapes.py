"""Fills in the sizes that a graph leaves open because those of its inputs are.

An open batch size is taken to be 1. Each op whose shape is open is then made again on inputs of
known shape, so that TensorFlow's own shape functions settle it.
"""

from collections.abc import Sequence

import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import Node, Shape, Value
from morphtools.graph.shape_arithmetic import fold

# Ops that keep the batch axis of their first input. They are most ops, so worth a short cut.
_BATCH_FIRST = frozenset(
    {"AvgPool", "BiasAdd", "Cast", "Conv2D", "DepthwiseConv2dNative", "MaxPool", "Relu", "Relu6"}
)
# Ops whose shapes TensorFlow cannot know. An open first axis is taken to be the batch.
_OPAQUE = (
    "EagerPyFunc",
    "Exit",
    "LoopState",
    "Merge",
    "PyFunc",
    "TensorArray",
    "If",
    "StatelessIf",
)


class Shapes:
    """Completes the shapes of one graph's nodes, in order."""

    def __init__(self) -> None:
        self._graph: tf.Graph | None = None
        self._stand_ins: dict[tuple[object, ...], tf.Tensor] = {}

    def complete(self, node: Node) -> None:
        """Replaces open sizes in the shapes of a node's outputs, where its inputs settle them."""
        if all(value.is_static() for value in node.outputs):
            return
        for value, sizes in zip(node.outputs, self._infer(node), strict=False):
            if value.shape is None:
                value.shape = sizes
            elif sizes is not None and len(sizes) == len(value.shape):
                pairs = zip(value.shape, sizes, strict=True)
                value.shape = tuple(new if old is None else old for old, new in pairs)

    def _infer(self, node: Node) -> Sequence[Shape | None]:
        shape = node.outputs[0].shape
        if node.loop is not None:
            return [value.shape for value in node.loop.outputs]
        if node.type.startswith("TensorList"):
            return [_of_list(node)]
        if not node.inputs or node.type.startswith(_OPAQUE):
            known = [each.shape[0] for each in node.inputs if each.shape and each.shape[0]]
            if node.type == "Merge" and node.inputs[0].is_static():
                return [node.inputs[0].shape]
            return [v.shape and (known[0] if known else 1, *v.shape[1:]) for v in node.outputs]
        first = node.inputs[0].shape
        if node.type == "ExpandDims" and None in (first or ()) and (shape or ())[:2] == (1, None):
            return []  # One image of open size is made a batch, so its first axis was no batch.
        if node.type in _BATCH_FIRST and first and shape and None not in shape[1:]:
            return [(first[0], *shape[1:])]
        return self._remake(node)

    def _remake(self, node: Node) -> Sequence[Shape | None]:
        if any(value.tensor.dtype in (tf.resource, tf.variant) for value in node.inputs):
            return [_of_gather(node)] if node.type == "ResourceGather" else []
        attributes = node.attrs()
        if any(value.HasField("func") for value in attributes.values()):
            return []
        self._graph = self._graph or tf.Graph()
        with self._graph.as_default():
            inputs = [self._stand_in(value) for value in node.inputs]
            try:
                op = self._graph.create_op(node.op.type, inputs, attrs=attributes)
            except ValueError as error:
                shapes = [value.shape for value in node.inputs]
                raise MorphtoolsError(
                    f"The model does not run at this input shape: the {node.type} op in "
                    f"{node.layer!r} cannot take inputs of shapes {shapes}."
                ) from error
        return [shape_of(tensor) for tensor in op.outputs]

    def _stand_in(self, value: Value) -> tf.Tensor:
        dtype = value.tensor.dtype.base_dtype
        known = fold(value) if dtype.is_integer else None
        key = dtype, value.shape, None if known is None else known.tobytes()
        if key not in self._stand_ins:
            self._stand_ins[key] = (
                tf.compat.v1.placeholder(dtype, value.shape)
                if known is None
                else tf.constant(known, dtype)
            )
        return self._stand_ins[key]


def shape_of(tensor: tf.Tensor) -> Shape | None:
    """Returns a tensor's static shape."""
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape.as_list())


def _of_gather(node: Node) -> Shape | None:
    """Returns the shape of an embedding lookup."""
    ids, own = node.inputs[1].shape, node.outputs[0].shape
    return None if ids is None or own is None else (*ids, *own[len(ids) :])


def _of_list(node: Node) -> Shape | None:
    """Follows a shape through the lists that a recurrent layer reads its steps from and fills."""
    source = node.inputs[0]
    maker = source.node
    if node.type == "TensorListGetItem" and maker.type == "TensorListFromTensor":
        whole = maker.inputs[0].shape
        return whole and whole[1:]
    if node.type == "TensorListStack" and maker.loop is not None:
        write = maker.loop.outputs[maker.outputs.index(source)].node
        if write.type == "TensorListSetItem" and write.inputs[2].shape is not None:
            return (maker.loop.trips, *write.inputs[2].shape)
    return None
