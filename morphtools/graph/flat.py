"""The flat graph: ops in topological order, with calls inlined and variable reads resolved."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools import _handles, _tf_internals, tpu_util

Shape = tuple[int | None, ...]


@dataclasses.dataclass(eq=False, slots=True)
class Weight:
    """A variable that the graph reads. The adapter fills in its layer and its role."""

    variable: tf.Variable
    shape: tuple[int, ...]
    layer: str = ""
    role: str = ""


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """One output of a node. `shape` is None when even the rank is unknown."""

    node: Node
    tensor: tf.Tensor
    shape: Shape | None

    def constant(self) -> np.ndarray | None:
        """Returns the value, if it is known without running the graph."""
        return tf.get_static_value(self.tensor)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op. A variable read has a `weight` and no inputs."""

    op: tf.Operation
    type: str
    layer: str
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    weight: Weight | None = None
    # Whether it depends on the model's inputs, and not on weights and constants alone.
    is_activation: bool = False

    def attr(self, name: str) -> Any:
        """Returns one of the op's attributes, with bytes decoded."""
        value = self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value


@dataclasses.dataclass(frozen=True)
class Pin:
    """Tensors and weights whose shapes must stay as they are, and why."""

    reason: str
    values: Sequence[Value] = ()
    weights: Sequence[Weight] = ()


@dataclasses.dataclass(frozen=True)
class FlatGraph:
    """Everything that the analysis knows about a model."""

    name: str
    nodes: Sequence[Node]
    weights: Sequence[Weight]
    pins: Sequence[Pin]
    batch_size: int


class Flattener:
    """Collects the nodes that given tensors depend on.

    Args:
        inputs: The model's input tensors. Nothing behind them is visited.
        layer_of: Names the layer that an op of the outermost graph belongs to.
    """

    def __init__(
        self, inputs: Sequence[tf.Tensor], layer_of: Callable[[tf.Operation], str]
    ) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[int, Weight] = {}  # By the id of the variable.
        self._layer_of = layer_of
        self._values: dict[int, Value] = {}
        for tensor in inputs:
            node = Node(tensor.op, "Input", layer_of(tensor.op), is_activation=True)
            node.outputs = (Value(node, tensor, _shape(tensor)),)
            self.nodes.append(node)
            self._values[id(tensor)] = node.outputs[0]

    def values(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        """Returns the values of tensors of the outermost graph, adding the nodes they need."""
        return self._visit(tensors, self._values, None)

    def _visit(
        self, tensors: Sequence[tf.Tensor], known: dict[int, Value], layer: str | None
    ) -> list[Value]:
        # An explicit stack, because a deep model would overflow Python's.
        stack = list(reversed(tensors))
        while stack:
            if id(stack[-1]) in known:
                stack.pop()
                continue
            op = stack[-1].op
            missing = [tensor for tensor in op.inputs if id(tensor) not in known]
            if missing:
                stack += reversed(missing)
                continue
            inputs = tuple(known[id(tensor)] for tensor in op.inputs)
            outputs = self._add(op, inputs, layer)
            known.update(zip(map(id, op.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in tensors]

    def _add(
        self, op: tf.Operation, inputs: tuple[Value, ...], caller: str | None
    ) -> Sequence[Value]:
        kind = op.type
        layer = self._layer_of(op) if caller is None else caller
        if kind in _tf_internals.CALL_OPS:
            body = _tf_internals.function_graph(op.graph, op.get_attr("f").name)
            if body is not None:
                arguments = dict(zip(map(id, body.inputs), inputs, strict=False))
                return self._visit(body.outputs[: len(op.outputs)], arguments, layer)
        if kind in ("Identity", "IdentityN"):
            return inputs

        node = Node(op, kind, layer, inputs)
        node.is_activation = any(value.node.is_activation for value in inputs)
        node.outputs = tuple(Value(node, tensor, _shape(tensor)) for tensor in op.outputs)
        if kind == "ReadVariableOp":
            self._resolve(node, inlined=caller is not None)
        self.nodes.append(node)
        return node.outputs

    def _resolve(self, read: Node, inlined: bool) -> None:
        if inlined:
            # A function's body can't tell which variable a call hands it, so ask at the call.
            handle = read.inputs[0].tensor
            variable = _handles.variable_of(handle, handle.graph)
        else:
            variable = tpu_util.maybe_convert_to_variable(read.outputs[0].tensor)
        if variable is None or not variable.shape.is_fully_defined():
            return
        if id(variable) not in self.weights:
            self.weights[id(variable)] = Weight(variable, tuple(variable.shape), read.layer)
        read.weight = self.weights[id(variable)]
        read.inputs = ()
        read.outputs[0].shape = read.weight.shape


def _shape(tensor: tf.Tensor) -> Shape | None:
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape)
