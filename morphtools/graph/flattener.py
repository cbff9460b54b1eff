"""Walks back from TensorFlow tensors, and collects the nodes of a flat graph."""

import itertools
import re
from collections.abc import Callable, Sequence

import tensorflow as tf

from morphtools import tpu_util
from morphtools._util import tf_internals, variable_handles
from morphtools.errors import MorphtoolsError
from morphtools.graph import loops, size_guard, static_shapes
from morphtools.graph.flat import (
    FUSED_NORM_OPS,
    GATE_MARKER,
    PRODUCT_OPS,
    SHAPE_READERS,
    Loop,
    Node,
    Shape,
    Value,
    Weight,
    all_nodes,
    weight_behind,
)

# Each output of these is the first input, so they need no node.
_ALIASES = frozenset({"Enter", "Identity", "RefEnter", "RefSwitch", "Switch"})
_CONDS = frozenset({"If", "StatelessIf"})
_BRANCHING = _CONDS | {"Case", "StatelessCase"}
_LOOPS = frozenset({"StatelessWhile", "While"})
# Stateful ops that have no effect of their own.
_NO_EFFECT = frozenset({"ReadVariableOp", "VarHandleOp", *tf_internals.CALL_OPS})
_GATE_NAME = re.compile(rf"(^|/){GATE_MARKER}(_\d+)?$")
_FEEDS = frozenset(
    {"InfeedDequeue", "InfeedDequeueTuple", "IteratorGetNext", "Placeholder"}
    | {"PlaceholderWithDefault", "TPUReplicatedInput"}
)

# The values of one graph or one inlined call, by the id of their tensors.
Known = dict[int, Value]


def hides_products(op: tf.Operation) -> bool:
    """Returns whether a convolution or matrix product lies inside a call, loop or cond."""
    inner = (each for body in tf_internals.function_bodies(op) for each in body.get_operations())
    return any(each.type in PRODUCT_OPS or hides_products(each) for each in inner)


class Flattener:
    """Collects the nodes that given tensors depend on.

    Args:
        inputs: Tensors behind which nothing is visited.
        layer_of: Names the layer of an op, given that of the call that it lies in, if any.
        shapes: For the inputs, where they are to be more exact than the tensors' own.

    Attributes:
        tensors: For each value that the outermost graph can see, its first tensor there.
        ops: Each op of the outermost graph that was visited, with the value of its first output.
    """

    def __init__(
        self,
        inputs: Sequence[tf.Tensor],
        layer_of: Callable[[tf.Operation, str | None], str],
        shapes: Sequence[Shape] = (),
    ) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[int, Weight] = {}  # By the id of the variable.
        self.ops: dict[tf.Operation, Value] = {}
        self.tensors: dict[Value, tf.Tensor] = {}
        self._layer_of = layer_of
        self._known: Known = {}
        self._branches: dict[tuple[int, int], list[tuple[tf.Graph, Known]]] = {}
        self._back_edges: list[tf.Tensor] = []
        self._has_left_a_loop = False
        self._shapes = static_shapes.Shapes()
        self._op_counter = size_guard.OpCounter()
        self._graphs: list[tuple[tf.Graph, str]] = []
        for tensor, shape in itertools.zip_longest(inputs, shapes):
            node = Node(tensor.op, "Input", layer_of(tensor.op, None), is_activation=True)
            value = self._known[id(tensor)] = self._finish(node, [tensor])[0]
            value.shape = value.shape if shape is None else shape
            self.tensors[value] = tensor

    def effects(self, outermost: tf.Graph | None) -> list[tuple[tf.Operation, str]]:
        """Returns the stateful ops that no output needs, but that run all the same."""
        seen = {id(node.op) for node in all_nodes(self.nodes)}
        graphs = [*self._graphs, *([] if outermost is None else [(outermost, None)])]
        return [
            (op, self._layer_of(op, caller))
            for graph, caller in graphs
            for op in graph.get_operations()
            if id(op) not in seen and op.type not in _NO_EFFECT and tf_internals.is_stateful(op)
        ]

    def values(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        """Returns the values of tensors of the outermost graph, adding the nodes they need."""
        values = self._visit(tensors, self._known, None)
        # A v1 loop within the model has to be followed round. One around the model must not be.
        while self._has_left_a_loop and self._back_edges:
            self._visit([self._back_edges.pop()], self._known, None)
        return values

    def known(self, tensor: tf.Tensor) -> Value | None:
        """Returns the value of a tensor of the outermost graph, if anything has needed it."""
        return self._known.get(id(tensor))

    def _visit(self, tensors: Sequence[tf.Tensor], known: Known, caller: str | None) -> list[Value]:
        # An explicit stack, because a deep model would overflow Python's.
        stack: list[tuple[tf.Tensor, str, Sequence[tf.Tensor]]] = [
            (tensor, "", ()) for tensor in reversed(tensors)
        ]
        while stack:
            tensor, kind, needs = stack.pop()
            if id(tensor) in known:
                continue
            op = tensor.op
            if not kind:
                if caller is None:
                    self._op_counter.add(op)
                kind, needs = self._classify(op, inlined=caller is not None)
                if needs:
                    stack.append((tensor, kind, needs))
                    stack += [(each, "", ()) for each in reversed(needs) if id(each) not in known]
                    continue
            inputs = tuple([known[id(each)] for each in needs])
            layer = self._layer_of(op, caller)
            if kind == "Cond":
                known[id(tensor)] = self._join_branches(tensor, inputs, layer, known)
            else:
                outputs = self._add(op, kind, inputs, layer)
                known.update(zip(map(id, op.outputs), outputs, strict=False))
            if caller is None:
                for each in (each for each in op.outputs if id(each) in known):
                    self.tensors.setdefault(known[id(each)], each)
                self.ops.setdefault(op, known.get(id(op.outputs[0]), known[id(tensor)]))
        return [known[id(tensor)] for tensor in tensors]

    def _classify(self, op: tf.Operation, inlined: bool) -> tuple[str, Sequence[tf.Tensor]]:
        """Returns the type of node that an op becomes, and the tensors that it needs first."""
        kind = op.type
        if kind in _ALIASES:
            return "Alias", op.inputs[:1]
        if kind == "ReadVariableOp" and not inlined:
            return kind, ()
        if kind == "Placeholder" and not inlined:
            outer = variable_handles.captured(op.outputs[0])
            if outer is not None and tf.is_symbolic_tensor(outer):
                return "Alias", [outer]
        if kind in _FEEDS and op.outputs[0].dtype != tf.resource:
            return "Input", ()
        if kind == "IdentityN" and len(op.inputs) == 3 and _GATE_NAME.search(op.name):
            # How the mask is drawn has no bearing on its channels, which are the logits'.
            return "Gate", op.inputs[1:2]
        if kind == "Merge" and op.inputs[-1].op.type == "NextIteration":
            self._back_edges.append(op.inputs[-1])
            return "LoopState", op.inputs[:1]
        if kind == "Exit":
            self._has_left_a_loop = True
        # With a product inside, the cost would depend on the branch.
        if kind in _CONDS and len(tf_internals.function_bodies(op)) == 2 and not hides_products(op):
            return "Cond", op.inputs[1:]
        return kind, op.inputs

    def _add(
        self, op: tf.Operation, kind: str, inputs: tuple[Value, ...], layer: str
    ) -> Sequence[Value]:
        if kind == "Alias":
            return inputs * len(op.outputs)
        if kind == "IdentityN":
            return inputs
        if kind in tf_internals.CALL_OPS:
            for body in tf_internals.function_bodies(op):
                self._graphs.append((body, layer))
                arguments = dict(zip(map(id, body.inputs), inputs, strict=False))
                return self._visit(body.outputs[: len(op.outputs)], arguments, layer)

        node = Node(op, kind, layer, inputs)
        if kind in ("ReadVariableOp", "VariableV2"):
            self._resolve(node)
        else:
            node.is_activation = _is_activation(node)
        if kind == "ResourceGather":
            handle = inputs[0].tensor
            node.table = self._weight_of(variable_handles.variable_of(handle, handle.graph), layer)
        if kind in _LOOPS:
            node.loop = self._enter_loop(node)
        if kind in _BRANCHING and hides_products(op):
            node.branches = self._enter_branches(node)
        if kind == "Gate" and (logits := weight_behind(inputs[0])):
            logits.role = "gate"
        return self._finish(node, op.outputs)

    def _enter_loop(self, loop: Node) -> Loop | None:
        """Flattens a loop's body apart from the rest, so that its work can be counted."""
        bodies = tf_internals.function_bodies(loop.op)
        condition = tf_internals.loop_condition(loop.op)
        if not bodies or condition is None:
            return None
        outer_nodes, self.nodes = self.nodes, []
        states = loops.states(loop, bodies[0])

        def outputs_of(function: tf.Graph) -> list[Value]:
            known = dict(zip(map(id, function.inputs), states, strict=False))
            return self._visit(function.outputs, known, loop.layer)

        updates, goes_on = outputs_of(bodies[0]), outputs_of(condition)[0]
        nodes, self.nodes = self.nodes, outer_nodes
        limits = loops.trip_limits(goes_on, states, updates)
        most = min((each for each in limits if each is not None), default=None)
        return Loop(nodes, states, updates, None if None in limits else most, most)

    def _enter_branches(self, cond: Node) -> list[list[Node]]:
        """Flattens each branch by itself, so that its weights stay out of the analysis."""
        branches = []
        for body in tf_internals.function_bodies(cond.op):
            inner = Flattener((), self._layer_of)
            arguments = dict(zip(map(id, body.inputs), cond.inputs[1:], strict=False))
            try:
                inner._visit(body.outputs, arguments, cond.layer)
            except MorphtoolsError:  # A branch for other shapes, which leaves the cond uncounted.
                return []
            branches.append(inner.nodes)
        return branches

    def _join_branches(
        self, tensor: tf.Tensor, inputs: tuple[Value, ...], layer: str, known: Known
    ) -> Value:
        """Inlines one output of a cond. The others may be there for the gradient alone."""
        key = id(tensor.op), id(known)
        if key not in self._branches:
            self._branches[key] = [
                (body, dict(zip(map(id, body.inputs), inputs, strict=False)))
                for body in tf_internals.function_bodies(tensor.op)
            ]
        results = tuple(
            self._visit([body.outputs[tensor.value_index]], arguments, layer)[0]
            for body, arguments in self._branches[key]
        )
        node = Node(tensor.op, "Merge", layer, results)
        node.is_activation = _is_activation(node)
        return self._finish(node, [tensor])[0]

    def _finish(self, node: Node, tensors: Sequence[tf.Tensor]) -> Sequence[Value]:
        if node.weight is not None:
            node.outputs = (Value(node, tensors[0], node.weight.shape),)
        elif node.type in FUSED_NORM_OPS:
            # The other outputs are statistics for training. Asking their shapes only costs time.
            rest = [Value(node, tensor, None) for tensor in tensors[1:]]
            node.outputs = (Value(node, tensors[0], node.inputs[0].shape), *rest)
        else:
            node.outputs = tuple([Value(node, t, static_shapes.shape_of(t)) for t in tensors])
            self._shapes.complete(node)
        self.nodes.append(node)
        return node.outputs

    def _resolve(self, read: Node) -> None:
        if read.type == "VariableV2":
            variable = variable_handles.reference_variable(read.op.outputs[0])
        elif read.inputs:
            # A function's body can't tell which variable a call hands it, so ask at the call.
            handle = read.inputs[0].tensor
            variable = variable_handles.variable_of(handle, handle.graph)
        else:
            variable = tpu_util.maybe_convert_to_variable(read.op.outputs[0])
        read.weight = self._weight_of(variable, read.layer)
        if read.weight is not None:
            read.inputs = ()

    def _weight_of(self, variable: tf.Variable | None, layer: str) -> Weight | None:
        if variable is None or not variable.shape.is_fully_defined():
            return None
        if id(variable) not in self.weights:
            self.weights[id(variable)] = Weight(variable, tuple(variable.shape.as_list()), layer)
        return self.weights[id(variable)]


def _is_activation(node: Node) -> bool:
    if node.type == "Input":
        return True
    if node.type in PRODUCT_OPS:
        # A graph may be fed a constant, so only a product of two weights is ruled out.
        return not all(value.node.weight for value in node.inputs)
    if node.type in SHAPE_READERS or not any(value.node.is_activation for value in node.inputs):
        return False
    if node.type == "Mean":
        axes = node.inputs[1].constant()
        return axes is None or 0 not in axes
    return True
