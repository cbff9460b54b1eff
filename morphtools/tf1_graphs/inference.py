"""Copies the inference pass of a v1 model into another graph, with placeholders for its weights.

Batch norms use their moving statistics, gates their inference masks, dropout is left out, and each
cond takes its false branch. So the copy is the same in whichever mode the model was built.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from morphtools.costs.network import Network
from morphtools.frontend.batch_norms import Norm
from morphtools.frontend.tensor_adapter import TensorGraph
from morphtools.graph.flat import FUSED_NORM_OPS, Node, Value
from morphtools.keras_compat import gates

tf1 = tf.compat.v1
# Changes the inputs of a node, before it is copied.
Edit = Callable[[Node, list[tf.Tensor]], list[tf.Tensor]]

_V1_LOOP_OPS = ("Exit", "LoopCond", "LoopState", "NextIteration")
_HANDLES = (tf.resource, tf.variant)


class Inference:
    """One copy, in the default graph.

    Args:
        keep: The mask of the channels that the model has, of which a gate may force the first.
        twin: An earlier copy, with which this shares its inputs and random numbers.

    Attributes:
        weights: The placeholder of each variable, by its name.
        sources: What cannot be copied, and is fed: inputs, pipelines, and the results of loops.
        learnt: The nodes that depend on a weight.
    """

    def __init__(
        self,
        network: Network[TensorGraph],
        norms: Mapping[Node, Norm],
        keep: np.ndarray,
        twin: "Inference | None" = None,
        edit: Edit = lambda _, inputs: inputs,
    ) -> None:
        self._channels, self._keep = network.channels, keep
        self.tensors: dict[Value, tf.Tensor] = {}
        self.weights: dict[str, tf.Tensor] = {}
        self.sources: list[Value] = []
        self.learnt: set[Node] = set()
        statistics = {
            value: (variable, [-1] if node.type in FUSED_NORM_OPS else value.shape)
            for node, norm in norms.items()
            for value, variable in zip(norm.statistics, norm.moving, strict=True)
        }
        for node in network.graph.nodes:
            first = node.outputs[0]
            is_learnt = node.weight or node.table or first in statistics
            if is_learnt or any(each.node in self.learnt for each in node.inputs):
                self.learnt.add(node)
            is_own = node in self.learnt and not _is_random(node) and not _is_opaque(node)
            outputs: Sequence[tf.Tensor]
            if twin is not None and not is_own:
                outputs = [twin.tensors[each] for each in node.outputs]
            elif first in statistics:
                variable, shape = statistics[first]
                outputs = [tf.cast(tf.reshape(self._read(variable), shape), _dtype(first))]
            elif _is_opaque(node):
                outputs = list(map(self._source, node.outputs))
            else:
                inputs = edit(node, [self.tensors[each] for each in node.inputs])
                outputs = self._copy(node, inputs, node in norms)
            # A Merge and a gate's marker have further outputs, which no layer reads.
            self.tensors |= dict.fromkeys(node.outputs, outputs[0])
            self.tensors.update(zip(node.outputs, outputs, strict=False))

    def feeds(self, values: Mapping[str, np.ndarray]) -> dict[tf.Tensor, np.ndarray]:
        """Returns the feed dict for the weights."""
        return {placeholder: values[name] for name, placeholder in self.weights.items()}

    def _read(self, variable: tf.Variable) -> tf.Tensor:
        if (name := name_of(variable)) not in self.weights:
            self.weights[name] = tf1.placeholder(variable.dtype.base_dtype, variable.shape)
        return self.weights[name]

    def _source(self, value: Value) -> tf.Tensor:
        op, shape = value.node.op, value.tensor.shape
        if is_mode(value):
            return tf.constant(False)
        self.sources.append(value)
        default = tf.get_static_value(op.inputs[0]) if op.type == "PlaceholderWithDefault" else None
        if default is not None:
            return tf1.placeholder_with_default(default, shape)
        return tf1.placeholder(_dtype(value), shape, op.name)

    def _copy(self, node: Node, inputs: list[tf.Tensor], is_norm: bool) -> Sequence[tf.Tensor]:
        op = node.op
        if node.weight is not None:
            return [self._read(node.weight.variable)]
        if node.table is not None:
            return [tf.gather(self._read(node.table.variable), inputs[1])]
        if node.type == "Merge":  # The false branch is the first in a v1 cond, and else the last.
            return [inputs[0 if op.type == "Merge" else -1]]
        if node.type == "Gate":
            return [self._gate(node, inputs[0])]
        if _is_dropout(node):
            return [self.tensors[node.inputs[1].node.inputs[0]]]
        if node.type == "Mean" and inputs[0].dtype.is_floating:
            # In float32, that of a large image is off in the third digit.
            mean = tf.reduce_mean(tf.cast(inputs[0], tf.float64), inputs[1], node.attr("keep_dims"))
            return [tf.cast(mean, inputs[0].dtype)]
        if op.name.endswith(("/renorm_r", "/renorm_d")):  # Batch renormalization's corrections.
            return [(tf.ones_like if op.name.endswith("r") else tf.zeros_like)(inputs[0])]
        # Private attributes place an op, as on a TPU or beside a variable.
        attrs = {name: attr for name, attr in op.node_def.attr.items() if name[0] != "_"}
        if is_norm and "is_training" in attrs:
            attrs["is_training"] = tf1.AttrValue(b=False)
        return tf1.get_default_graph().create_op(op.type, inputs, attrs=attrs).outputs

    def _gate(self, node: Node, logits: tf.Tensor) -> tf.Tensor:
        mask = gates.inference_mask(logits, soft=node.op.inputs[2].op.type != "Cast")
        axis = self._channels.axis(node.inputs[0], 0)
        if axis is None or not forces_first_channel(node):
            return mask
        return tf.maximum(mask, tf.one_hot(self._keep[axis.ids].argmax(), len(axis.ids)))


def name_of(variable: tf.Variable) -> str:
    """Returns a variable's key in a checkpoint."""
    return str(variable.name.rpartition(":")[0])


def is_mode(value: Value) -> bool:
    """Returns whether an input is a flag such as is_training, which is false in inference."""
    return _dtype(value) == tf.bool and not value.tensor.shape.rank


def forces_first_channel(gate: Node) -> bool:
    """Returns whether a gate has `keep_first_channel_alive`."""
    return bool(gate.op.inputs[0].op.type == "ConcatV2")


def _dtype(value: Value) -> tf.DType:
    return value.tensor.dtype.base_dtype


def _is_random(node: Node) -> bool:
    return node.type.startswith(("Random", "StatelessRandom")) and "Queue" not in node.type


def _is_dropout(node: Node) -> bool:
    """Matches where(uniform >= rate, x / (1 - rate), 0)."""
    if node.type != "SelectV2" or node.inputs[1].node.type not in ("Mul", "RealDiv"):
        return False
    test = node.inputs[0].node
    return test.type == "GreaterEqual" and _is_random(test.inputs[0].node)


def _is_opaque(node: Node) -> bool:
    if node.weight or node.table or node.type == "Merge" or _is_random(node):
        return False
    definition = node.op.op_def
    return (
        node.type in ("Input", *_V1_LOOP_OPS)
        or definition.is_stateful
        or any("func" in each.type for each in definition.attr)
        or any(_dtype(each) in _HANDLES for each in (*node.inputs, *node.outputs))
    )
