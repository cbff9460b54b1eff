"""Every private TensorFlow name that the core relies on. Each has a test."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.distribute import packed_distributed_variable
from tensorflow.python.eager import record, wrap_function
from tensorflow.python.framework import kernels, ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable import base, data_structures

CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_PACKED_OWNER = "_morphtools_owner"
_FUNCTION_ATTRS = {
    **dict.fromkeys(CALL_OPS, ("f",)),
    **dict.fromkeys(["Case", "StatelessCase"], ("branches",)),
    **dict.fromkeys(["If", "StatelessIf"], ("then_branch", "else_branch")),
    **dict.fromkeys(["While", "StatelessWhile"], ("body",)),
}


def function_graph(graph: tf.Graph, name: str) -> tf.Graph | None:
    """Returns the body of the function that `graph` knows as `name`, if it has one in Python."""
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            return function.graph
        graph = getattr(graph, "outer_graph", None)
    return None


def scratch_graph() -> tf.Graph:
    """Returns an empty graph that captures eager variables, as the body of a function does."""
    return tf.__internal__.FuncGraph("morphtools_trace")


def runnable(graph: tf.Graph) -> Any:
    """Returns an object whose `prune(feeds, fetches)` makes a function of a part of a trace."""
    # The parts are lifted out of `graph`, so the function itself can be an empty one.
    wrapped = wrap_function.wrap_function(lambda: None, [])
    wrapped._func_graph = graph
    return wrapped


def keep_weights_outside_flatbuffer(converter: Any) -> None:
    """Spares LiteRT's converter a pass in Python over all weights, and its limit of 2 GB."""
    converter._experimental_use_buffer_offset = True


def untracked(thing: Any) -> Any:
    """Returns the list, dict or tuple inside a wrapper of TensorFlow's, and otherwise None."""
    if type(thing) is data_structures.ListWrapper:
        return list(thing)
    is_proxy = type(thing) in (data_structures._DictWrapper, data_structures._TupleWrapper)
    return thing.__wrapped__ if is_proxy else None


def tracked(container: object) -> Any:
    """Wraps a list, dict or tuple, so that checkpoints see what it holds."""
    return data_structures.wrap_or_unwrap(container)


def function_like(function: Any, python_function: Callable[..., Any]) -> Any:
    """Returns a `tf.function` with the settings of another."""
    return tf.function(
        python_function,
        input_signature=function.input_signature,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
        reduce_retracing=function._reduce_retracing,
    )


def autograph_converter() -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns what converts a function as AutoGraph would here, even where it is turned off."""
    autograph = tf.__internal__.autograph
    return functools.partial(autograph.tf_convert, ctx=autograph.control_status_ctx())


def is_dependency(thing: object) -> bool:
    """Returns whether this is an edge of a checkpoint's graph, with a `name` and a `ref`."""
    return isinstance(thing, base.TrackableReference)


def function_bodies(op: tf.Operation) -> list[tf.Graph]:
    """Returns the bodies of the functions that a call, loop or cond runs."""
    functions = []
    for name in _FUNCTION_ATTRS.get(op.type, ()):
        functions += tf.nest.flatten(op.get_attr(name))
    bodies = [function_graph(op.graph, function.name) for function in functions]
    return [body for body in bodies if body is not None]


def is_dispatched(function: Any) -> bool:
    """Returns whether a function is an op of TensorFlow's, which other types can overload."""
    return hasattr(function, "_tf_fallback_dispatchers")


def is_stateful(op: tf.Operation) -> bool:
    """Returns whether an op runs even where nothing reads its outputs."""
    return op._is_stateful


def xla_kernels(op_type: str) -> list[Any]:
    """Returns the definitions of the XLA kernels of an op: a TPU's, or in their absence a CPU's."""
    by_device = _xla_kernels()
    return (by_device.get("XLA_TPU_JIT") or by_device["XLA_CPU_JIT"]).get(op_type, [])


@functools.cache
def _xla_kernels() -> dict[str, dict[str, list[Any]]]:
    # XLA registers its kernels when it first compiles. The TPU wheel does so, and then fails.
    negate = tf.function(lambda x: -x, jit_compile=True, autograph=False)
    with tf.init_scope(), contextlib.suppress(ValueError):
        negate.experimental_get_compiler_ir(tf.constant(1.0))("hlo")
    found: dict[str, dict[str, list[Any]]] = {}
    for kernel in kernels.get_all_registered_kernels().kernel:
        found.setdefault(kernel.device_type, {}).setdefault(kernel.op, []).append(kernel)
    return found


def loop_condition(op: tf.Operation) -> tf.Graph | None:
    """Returns the function that tells a loop whether to go on."""
    return function_graph(op.graph, op.get_attr("cond").name)


def owner_of_handle(handle: tf.Tensor) -> tf.Variable | None:
    """Returns the variable that created `handle`, if it is still alive."""
    if getattr(handle, "is_packed", False) and not hasattr(handle, _PACKED_OWNER):
        _link_packed_handles()
    reference = getattr(handle, _PACKED_OWNER, None) or getattr(handle, "_parent_trackable", None)
    owner = reference() if reference else None
    return owner if isinstance(owner, tf.Variable) else None


def _link_packed_handles() -> None:
    # TPUStrategy packs the replicas' handles into one, which nothing links to its variable, and
    # which no graph lists. One pass over the heap links them all.
    for candidate in gc.get_objects():
        if type(candidate) is packed_distributed_variable.PackedDistributedVariable:
            setattr(candidate.packed_handle, _PACKED_OWNER, weakref.ref(candidate))


def whole_variable(variable: tf.Variable) -> tf.Variable:
    """Returns the distributed variable that a per-replica or packed copy belongs to."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable
    copy = getattr(variable, "_distributed_variables", [variable])[0]
    reference = getattr(copy.handle, "_distributed_container", None)
    container = reference() if reference else None
    return variable if container is None else container


def plain_variable(initial_value: tf.Tensor, **options: Any) -> tf.Variable:
    """Creates a resource variable that no variable scope, strategy or `tf.function` intercepts."""
    return resource_variable_ops.ResourceVariable(initial_value, **options)


def control_flow_context(graph: tf.Graph) -> object:
    """Returns the v1 loop, cond or TPU computation that is being built, or None."""
    return graph._get_control_flow_context()


def is_recording_gradients() -> bool:
    """Returns whether a gradient tape is active."""
    return record.could_possibly_record()


def is_saving() -> bool:
    """Returns whether a SavedModel is being written."""
    return save_context.in_save_context()


def on_trace_end(callback: Callable[[], None]) -> None:
    """Calls back when the function that is being traced is complete."""
    ops.add_exit_callback_to_default_func_graph(callback)


def handle_in(graph: tf.Graph, variable: tf.Variable) -> tf.Tensor | None:
    """Returns the tensor by which a graph writes to a variable, or to its first replica."""
    primary = getattr(variable, "_primary", variable)
    handle = primary.handle if hasattr(primary, "handle") else primary.op.outputs[0]
    if tf.is_symbolic_tensor(handle) and handle.graph is graph:
        return handle
    return next((inner for outer, inner in getattr(graph, "captures", ()) if outer is handle), None)


def checkpoint_graph(path: str) -> Any:
    """Returns the proto of the objects in a checkpoint."""
    return checkpoint.object_metadata(path)
