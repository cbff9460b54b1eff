"""Follows a tensor back to the resource handle it was read from, and that to its variable."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from morphtools._util import tf_internals

# Ops whose outputs are their first input, moved into or around control flow.
_FORWARDING_OPS = frozenset({"Enter", "Identity", "Switch"})
_CAPTURES = "_morphtools_captures"
_REFERENCES = "_morphtools_reference_variables"


def handle_behind(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the outermost handle whose value `tensor` is, or None if it is no variable read."""
    calls: list[tf.Operation] = []
    read = _origin(tensor, calls)
    if not tf.is_symbolic_tensor(read) or read.op.type != "ReadVariableOp":
        return None
    return _origin(read.op.inputs[0], calls)


def variable_of(handle: tf.Tensor, graph: tf.Graph) -> tf.Variable | None:
    """Returns the variable behind a handle that `graph` uses, or None if there is none."""
    handle = _origin(handle, [])
    owner = tf_internals.owner_of_handle(handle)
    if owner is None:
        # Variables rebuilt from a MetaGraph or passed as arguments leave no link on the handle.
        owner = next((copy for copy in _known_copies(graph) if copy.handle is handle), None)
    return None if owner is None else tf_internals.whole_variable(owner)


def reference_variable(tensor: tf.Tensor) -> tf.Variable | tf.Tensor:
    """Returns the variable of a VariableV2 op's output, or that tensor if none is on record."""
    index = getattr(tensor.graph, _REFERENCES, {})
    if tensor.op not in index:
        keys = tf.compat.v1.GraphKeys.GLOBAL_VARIABLES, tf.compat.v1.GraphKeys.LOCAL_VARIABLES
        index = {each.op: each for key in keys for each in tensor.graph.get_collection(key)}
        setattr(tensor.graph, _REFERENCES, index)
    return index.get(tensor.op, tensor)


def v1_graph_of(variable: tf.Variable | tf.Tensor) -> tf.Graph | None:
    """Returns the graph whose sessions hold a variable's value, or None if it is eager."""
    if isinstance(variable, tf.distribute.DistributedValues):
        variable = variable.values[0]
    tensor = variable if tf.is_symbolic_tensor(variable) else getattr(variable, "handle", None)
    # A reference variable has no handle.
    return variable.graph if tensor is None or tf.is_symbolic_tensor(tensor) else None


def entered(graph: tf.Graph | None) -> contextlib.AbstractContextManager[object]:
    """Enters a v1 graph, unless it or a function or loop in it is being built already."""
    if graph is None or graph.building_function:
        return contextlib.nullcontext()
    current = enclosing_graphs(tf.compat.v1.get_default_graph())
    is_inside = not tf.executing_eagerly() and graph in current
    return contextlib.nullcontext() if is_inside else graph.as_default()


def enclosing_graphs(graph: tf.Graph) -> Iterator[tf.Graph]:
    """Yields `graph` and then each graph that it is being built in, outwards."""
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def _known_copies(graph: tf.Graph) -> Iterator[tf.Variable]:
    for scope in enclosing_graphs(graph):
        candidates = list(getattr(scope, "variables", ()))
        for key in scope.get_all_collection_keys():
            candidates += scope.get_collection(key)
        for candidate in candidates:
            if isinstance(candidate, tf.distribute.DistributedValues):
                yield from candidate.values
            elif isinstance(candidate, tf.Variable) and hasattr(candidate, "handle"):
                yield candidate


def _origin(tensor: tf.Tensor, calls: list[tf.Operation]) -> tf.Tensor:
    """Steps back over everything that only passes a value on. `calls` is the call stack."""
    while tf.is_symbolic_tensor(tensor):
        previous = _step_back(tensor, calls)
        if previous is None:
            break
        tensor = previous
    return tensor


def _step_back(tensor: tf.Tensor, calls: list[tf.Operation]) -> tf.Tensor | None:
    op = tensor.op
    kind = op.type
    if kind in _FORWARDING_OPS:
        return op.inputs[0]
    if kind == "TPUReplicatedInput":
        # Replicas share a variable, but each is fed values of its own.
        shared = tensor.dtype == tf.resource or all(each is op.inputs[0] for each in op.inputs)
        return op.inputs[0] if shared else None
    if kind == "IdentityN":
        return op.inputs[tensor.value_index]
    if kind == "Cast":
        return op.inputs[0] if tensor.dtype.is_floating and op.inputs[0].dtype.is_floating else None
    if kind in tf_internals.CALL_OPS:
        body = tf_internals.function_graph(op.graph, op.get_attr("f").name)
        if body is None or tensor.value_index >= len(body.outputs):
            return None
        calls.append(op)
        return body.outputs[tensor.value_index]
    if kind != "Placeholder":
        return None
    if not calls:
        return captured(tensor)
    position = next((i for i, each in enumerate(op.graph.inputs) if each is tensor), None)
    return None if position is None else calls.pop().inputs[position]


def captured(placeholder: tf.Tensor) -> tf.Tensor | None:
    """Returns the outer tensor that a function's placeholder stands for."""
    graph = placeholder.graph
    if not graph.building_function:
        return None
    # The index saves a scan of all captures for each of a model's weights.
    index = getattr(graph, _CAPTURES, {})
    if id(placeholder) not in index:
        index = {id(inner): outer for outer, inner in graph.captures}
        setattr(graph, _CAPTURES, index)
    outer = index.get(id(placeholder))
    # A loaded function may capture the variable itself.
    return outer.handle if isinstance(outer, tf.Variable) else outer
