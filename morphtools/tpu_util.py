"""Moves values between a TPU loop and the host.

A tensor inside a TPU training loop cannot be fetched from outside it, but a variable can.
`maybe_convert_to_variable` finds the variable that a tensor was read from. For any other tensor,
`write_to_variable` keeps a copy in a new variable, which `read_from_variable` returns to code
that runs under `run_on_cpu`.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import tensorflow as tf

from morphtools._util import tf_internals, variable_handles
from morphtools.errors import MorphtoolsError

__all__ = [
    "get_variable_name",
    "is_intermediate_var",
    "is_on_cpu",
    "maybe_convert_to_variable",
    "read_from_variable",
    "run_on_cpu",
    "var_store",
    "write_to_variable",
]

_MIRROR = "_morphtools_mirror"
_GRAPH_MIRRORS = "_morphtools_mirrors"


class _VariableStore(MutableMapping[tf.Tensor, tf.Variable]):
    """Maps tensors, by identity, to variables, for as long as the tensors live.

    A graph variable refers to its graph, and so to the key: in a weak-key dictionary the entry
    would keep itself alive. So each tensor holds its own variable, and the store holds neither.
    """

    def __init__(self) -> None:
        self._tensors: MutableMapping[int, tf.Tensor] = weakref.WeakValueDictionary()

    def __getitem__(self, tensor: tf.Tensor) -> tf.Variable:
        if id(tensor) not in self._tensors:
            raise KeyError(tensor)
        return getattr(tensor, _MIRROR)

    def __setitem__(self, tensor: tf.Tensor, variable: tf.Variable) -> None:
        setattr(tensor, _MIRROR, variable)
        self._tensors[id(tensor)] = tensor

    def __delitem__(self, tensor: tf.Tensor) -> None:
        delattr(self._tensors.pop(id(tensor)), _MIRROR)

    def __iter__(self) -> Iterator[tf.Tensor]:
        return iter(list(self._tensors.values()))

    def __len__(self) -> int:
        return len(self._tensors)


var_store: MutableMapping[tf.Tensor, tf.Variable] = _VariableStore()
"""Maps each tensor given to `write_to_variable`, and each copy it returned, to the variable."""

_on_cpu = contextvars.ContextVar("on_cpu", default=False)


@contextlib.contextmanager
def run_on_cpu() -> Iterator[None]:
    """Marks the code inside, in this thread only, as running on the host."""
    token = _on_cpu.set(True)
    try:
        yield
    finally:
        _on_cpu.reset(token)


def is_on_cpu() -> bool:
    """Returns whether this thread is inside `run_on_cpu`."""
    return _on_cpu.get()


@tf.autograph.experimental.do_not_convert
def maybe_convert_to_variable(tensor: Any) -> Any:
    """Returns the resource variable that `tensor` was read from, or else `tensor` itself.

    It looks through Identity ops, casts between float types, control flow, function calls and
    captures, and matches variables by handle, never by name. Under a distribution strategy the
    result is the distributed variable. For a Keras 3 weight `w` it is `w.value`.

    A reference variable's tensor comes back unchanged, as does an eager tensor, which keeps no
    record of where it came from.

    Raises:
        ValueError: `tensor` reads a handle that belongs to no Python variable.
    """
    handle = variable_handles.handle_behind(tensor)
    if handle is None:
        return tensor
    variable = variable_handles.variable_of(handle, tensor.graph)
    if variable is None:
        raise MorphtoolsError(
            f"{tensor.name} reads a resource that belongs to no tf.Variable. That happens when "
            "the variable was deleted, or its graph was imported without collections. Keep a "
            "reference to the variable, or import the graph as a MetaGraph."
        )
    return variable


@tf.autograph.experimental.do_not_convert
def get_variable_name(read_variable_op: tf.Operation) -> str:
    """Returns the name, without ":0", of the variable that a ReadVariableOp reads.

    Raises:
        ValueError: The argument is not a ReadVariableOp.
    """
    if not isinstance(read_variable_op, tf.Operation) or read_variable_op.type != "ReadVariableOp":
        raise MorphtoolsError(
            f"Expected a ReadVariableOp operation, found {read_variable_op!r}. "
            "For a tensor, use maybe_convert_to_variable(tensor).name."
        )
    return maybe_convert_to_variable(read_variable_op.outputs[0]).name.rsplit(":", 1)[0]


@tf.autograph.experimental.do_not_convert
def write_to_variable(tensor: tf.Tensor, fail_if_exists: bool = True) -> tf.Tensor:
    """Mirrors `tensor` into a variable, and returns a copy of it that depends on the write.

    The variable is `var_store[tensor]`. It is not trainable and starts at zero, with length 0 on
    any axis of unknown size. In a v1 graph it is a global variable. Variable scopes have no effect
    on it.

    Args:
        tensor: The value to keep.
        fail_if_exists: Whether a second write of the same tensor is an error. If not, it reuses
            the variable.

    Raises:
        ValueError: The tensor was written before and `fail_if_exists` is true.
    """
    if not isinstance(tensor, tf.Tensor):
        raise MorphtoolsError(
            f"write_to_variable expected a tf.Tensor, found {type(tensor).__name__}. "
            "Call tf.convert_to_tensor on it first."
        )
    if fail_if_exists and tensor in var_store:
        raise MorphtoolsError(
            f"{_describe(tensor)} is already written to the variable {var_store[tensor].name}. "
            "Pass fail_if_exists=False to reuse it."
        )
    with variable_handles.entered(tensor.graph if tf.is_symbolic_tensor(tensor) else None):
        if tensor not in var_store:
            var_store[tensor] = _create_mirror(tensor)
        variable = var_store[tensor]
        with tf.control_dependencies([variable.assign(tensor, read_value=False)]):
            copy = tf.identity(tensor)
    var_store[copy] = variable
    return copy


@tf.autograph.experimental.do_not_convert
def read_from_variable(tensor: tf.Tensor) -> tf.Tensor | tf.Variable:
    """Returns the variable that mirrors `tensor` under `run_on_cpu`, and elsewhere `tensor`.

    Raises:
        ValueError: Under `run_on_cpu`, the tensor was never given to `write_to_variable`.
    """
    if not is_on_cpu():
        return tensor
    if tensor not in var_store:
        raise MorphtoolsError(
            f"{_describe(tensor)} has no variable for the host to read. "
            "Pass it to write_to_variable where it is computed."
        )
    return var_store[tensor]


@tf.autograph.experimental.do_not_convert
def is_intermediate_var(v: Any) -> bool:
    """Returns whether `v` is one of the variables in `var_store`."""
    return any(v is variable for variable in var_store.values())


def _describe(tensor: Any) -> str:
    return f"The tensor {tensor.name}" if tf.is_symbolic_tensor(tensor) else "This tensor"


def _create_mirror(tensor: tf.Tensor) -> tf.Variable:
    name = "eager"
    if tf.is_symbolic_tensor(tensor):
        name = tensor.op.name + (f"_{tensor.value_index}" if tensor.value_index else "")
    sizes = [size or 0 for size in tensor.shape.as_list()] if tensor.shape.rank else []
    functions = [
        graph
        for graph in variable_handles.enclosing_graphs(tf.compat.v1.get_default_graph())
        if graph.building_function
    ]
    # The variable must outlive any loop or function, so it is made outside them all.
    with tf.init_scope(), tf.compat.v1.name_scope(""):
        variable = tf_internals.plain_variable(
            tf.zeros(sizes, tensor.dtype),
            shape=tensor.shape,
            trainable=False,
            name=f"tpu_util__{name}",
        )
    # Functions refer to variables weakly, and a loop body's graph may go before its caller's.
    for graph in functions:
        setattr(graph, _GRAPH_MIRRORS, (*getattr(graph, _GRAPH_MIRRORS, ()), variable))
    return variable
