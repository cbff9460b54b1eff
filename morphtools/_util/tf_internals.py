"""Every private TensorFlow name that the core relies on. Each has a test."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.distribute import packed_distributed_variable
from tensorflow.python.eager import context, execute, record, wrap_function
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


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Runs ops eagerly, even inside a graph or where eager execution is disabled."""
    return context.eager_mode()


def scratch_graph() -> tf.Graph:
    """Returns an empty graph that captures eager variables, as the body of a function does."""
    return tf.__internal__.FuncGraph("morphtools_trace")


def part_of(
    graph: tf.Graph, feeds: list[tf.Tensor], fetches: list[tf.Tensor]
) -> Callable[..., Any]:
    """Returns a part of a trace as a function."""
    # The part is lifted out of `graph`, so the function itself can be an empty one.
    wrapped = wrap_function.wrap_function(lambda: None, [])
    wrapped._func_graph = graph
    # Without a signature, each call would first fail to match one, and print its tensors.
    specs = tuple(tf.TensorSpec(each.shape, each.dtype) for each in feeds)
    return wrapped.prune(feeds, fetches, input_signature=(specs, {}))


def eager_kernel(op: tf.Operation) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
    """Returns a function that runs an op of a trace on eager tensors."""
    if op.type == "Const":
        value = tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)
        return lambda _: [value]
    definitions, kind, count = op.op_def.attr, op.type, len(op.outputs)
    # Only a function can read the packed handle of a distributed variable.
    is_packed = any("_composite_device" in each.op.node_def.attr for each in op.inputs)
    if is_packed or any(a.type.endswith(("func", "func)", "shape", "shape)")) for a in definitions):
        return function_kernel(op)
    attrs = tuple(part for each in definitions for part in (each.name, op.get_attr(each.name)))
    eager = context.context()
    return lambda inputs: execute.quick_execute(kind, count, inputs, attrs, eager) or ()


def function_kernel(
    op: tf.Operation, jit_compile: bool | None = None
) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
    """Returns a `tf.function` of one op, which may be a call or a loop."""

    def run(inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        graph, attrs = tf.compat.v1.get_default_graph(), dict(op.node_def.attr)
        for attr in attrs.values():
            for function in filter(None, (each.name for each in (attr.func, *attr.list.func))):
                graph._add_function_recursive(op.graph._get_function(function))
        return graph.create_op(op.type, inputs, attrs=attrs).outputs

    return tf.function(run, autograph=False, jit_compile=jit_compile, reduce_retracing=True)


def pass_gradient(op: tf.Operation) -> None:
    """Gives an op of a trace the gradient of an identity."""
    op._set_attr("_gradient_op_type", tf.compat.v1.AttrValue(s=b"Identity"))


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


def meta_graphs(folder: str) -> Sequence[tf.compat.v1.MetaGraphDef]:
    """Parses a SavedModel as its loader does, and runs nothing."""
    return tf.__internal__.saved_model.parse_saved_model(folder).meta_graphs


def v1_entry_points(graph: tf.compat.v1.MetaGraphDef) -> tuple[list[Any], list[str], list[str]]:
    """Returns a TF1 model's assets, and the names of its initializers and of its outputs."""
    held = graph.collection_def
    packed = held["saved_model_assets"].any_list.value
    assets = graph.asset_file_def or [
        meta_graph_pb2.AssetFileDef.FromString(a.value) for a in packed
    ]
    keys = "saved_model_main_op", "legacy_init_op", "table_initializer"
    initializers = [name for key in keys for name in held[key].node_list.value]
    variables = map(variable_pb2.VariableDef.FromString, held["local_variables"].bytes_list.value)
    initializers += [each.initializer_name for each in variables]
    outputs: list[str] = []
    for key, signature in graph.signature_def.items():
        infos = list(signature.outputs.values())
        for info in infos:  # It grows by the parts of composite tensors.
            infos += info.composite_tensor.components
            names = info.name, *(name for _, name in info.coo_sparse.ListFields())
            (initializers if key == "__saved_model_init_op" else outputs).extend(names)
    return list(assets), initializers, outputs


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
