"""Sums a resource function over a model's ops, and lists the op types that are counted."""

from collections.abc import Callable, Iterable

import tensorflow as tf

from morphtools.costs import roofline
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import FUSED_NORM_OPS, Node, Value
from morphtools.v1.framework.op_regularizer_manager import OpRegularizerManager
from morphtools.v1.network_regularizers import _op_shapes
from morphtools.v1.network_regularizers._op_shapes import Amount

CONV2D_OPS = ("Conv2D", "Conv2DBackpropInput", "DepthwiseConv2dNative")
CONV3D_OPS = ("Conv3D", "Conv3DBackpropInputV2")
CONV_OPS = CONV2D_OPS + CONV3D_OPS
FLOP_OPS = (*CONV_OPS, "MatMul")
SUPPORTED_OPS = (
    *FLOP_OPS,
    *FUSED_NORM_OPS,
    *("Add", "AddN", "AddV2", "ConcatV2", "Mul", "Relu", "Relu6", "Sum"),
)

# Its arguments are listed under `CostCalculator`.
ResourceFunction = Callable[..., Amount]


def get_input_activation(op: tf.Operation) -> tf.Tensor:
    """Returns the activations that an op reads, as opposed to its kernel or a shape."""
    return op.inputs[2 if "BackpropInput" in op.type else 0]


class CostCalculator:
    """The cost and the regularization term of a model, under any price for an op.

    Args:
        op_regularizer_manager: A regularizer's manager, which gives the scores.
        resource_function: Called for each op of `SUPPORTED_OPS` that computes activations in
            inference, with `(op, is_regularization, num_alive_inputs, num_alive_outputs,
            reg_inputs, reg_outputs)`. The last four are float32 scalars: the alive channels, and
            the sums of their scores. It returns the op's term or its cost.
    """

    def __init__(
        self, op_regularizer_manager: OpRegularizerManager, resource_function: ResourceFunction
    ) -> None:
        if not isinstance(op_regularizer_manager, OpRegularizerManager):
            raise MorphtoolsError(
                "Expected a regularizer's op_regularizer_manager, found "
                f"{type(op_regularizer_manager).__name__}."
            )
        if not callable(resource_function):
            raise MorphtoolsError(
                "resource_function must be a function such as resource_function.flop_function, "
                f"found {resource_function!r}."
            )
        self._manager, self._function = op_regularizer_manager, resource_function
        graph = op_regularizer_manager.analysis.graph
        free = roofline.training_only(graph)
        self._nodes = [
            node
            for node in graph.nodes
            if node.type in SUPPORTED_OPS and node.is_activation and node not in free
        ]

    @tf.autograph.experimental.do_not_convert
    def get_cost(self, ops: Iterable[tf.Operation] | None = None) -> tf.Tensor:
        """Returns the cost of the alive channels, for `ops` or else for all ops."""
        with self._manager.building("morphtools_cost"):
            return self._total(False, ops)

    @tf.autograph.experimental.do_not_convert
    def get_regularization_term(self, ops: Iterable[tf.Operation] | None = None) -> tf.Tensor:
        """Returns the scalar to add to the loss, for `ops` or else for all ops."""
        with self._manager.building("morphtools_term"):
            return self._total(True, ops)

    def _total(self, is_regularization: bool, ops: Iterable[tf.Operation] | None) -> tf.Tensor:
        wanted = set(ops or ())
        nodes = [node for node in self._nodes if not wanted or node.op in wanted]
        return tf.add_n([tf.constant(0.0), *(self._price(n, is_regularization) for n in nodes)])

    def _price(self, node: Node, is_regularization: bool) -> tf.Tensor:
        output, axis = node.outputs[0], _op_shapes.format_axis(node.op)
        if node.type in FLOP_OPS:
            data = node.inputs[2 if "BackpropInput" in node.type else 0]
        elif node.type == "ConcatV2":
            data = output  # Which has the channels of all its inputs.
        else:
            data = next(value for value in node.inputs if value.node.is_activation)
        is_transposed = node.type == "MatMul" and node.attr("transpose_a")
        alive_in, scores_in = self._sums(data, 0 if is_transposed else axis)
        alive_out, scores_out = self._sums(output, axis)
        price = self._function(
            node.op, is_regularization, alive_in, alive_out, scores_in, scores_out
        )
        if price is None:
            raise MorphtoolsError(
                f"The resource function returned None for the {node.type} op {node.op.name!r}. "
                "Return 0.0 for an op that costs nothing."
            )
        return tf.cast(price, tf.float32)

    def _sums(self, value: Value, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the number of alive channels along an axis, and the sum of their scores."""
        vectors = self._manager.vectors_of(value, axis)
        if vectors is None:
            return tf.convert_to_tensor(_op_shapes.size(value.tensor, axis)), tf.constant(0.0)
        alive = tf.reduce_sum(tf.cast(vectors.alive_vector, tf.float32))
        return alive, tf.reduce_sum(vectors.regularization_vector)
