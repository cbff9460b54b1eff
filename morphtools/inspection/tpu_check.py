"""Finds what would keep a model from running well on a TPU."""

import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.channels.channel_map import full_size
from morphtools.costs.network import Network
from morphtools.costs.products import makers
from morphtools.costs.tpu_cycles import LANES, SUBLANES
from morphtools.graph.flat import CONTRACTION_OPS, FlatGraph
from morphtools.inspection.problems import ERROR, WARNING, Problem

# These become the structure of an XLA computation, or its arguments, and need no kernel.
_STRUCTURE = (
    *("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "VarHandleOp", "VariableV2"),
    *(
        "InfeedDequeue",
        "InfeedDequeueTuple",
        "IteratorGetNext",
        "Placeholder",
        "TPUReplicatedInput",
    ),
)
_EMULATED = {
    tf.complex128: "complex64",
    tf.float16: "bfloat16",
    tf.float64: "float32",
    tf.int64: "int32",
    tf.uint64: "uint32",
}


def problems(graph: FlatGraph, batch_size: int | None) -> list[Problem]:
    """Lists them once for each layer and cause. `batch_size` is for one core, if it is known."""
    found = [*_ops(graph), *_shapes(graph), *_types(graph), *_tiles(graph, batch_size)]
    return list(dict.fromkeys(found))


def _ops(graph: FlatGraph) -> Iterator[Problem]:
    ops = [(node.op, node.layer) for node in graph.nodes if node.type != "Input"]
    stack = [*ops, *graph.effects][::-1]
    with_strings = {
        v.node.layer or v.tensor.op.name for v in graph.ends[0] if v.tensor.dtype == tf.string
    }
    unsupported: dict[str, dict[str, None]] = {}
    seen = set()
    while stack:
        op, layer = stack.pop()
        if (id(op), layer) in seen or op.type in _STRUCTURE:
            continue
        seen.add((id(op), layer))
        bodies = tf_internals.function_bodies(op)
        stack += [(inner, layer) for body in bodies for inner in reversed(body.get_operations())]
        if "PyFunc" in op.type:
            cause = f"It calls Python on the host ({op.type}), which XLA cannot compile."
            remedy = "Write it with TensorFlow ops. Or move that into the tf.data pipeline."
            yield Problem(ERROR, layer, cause, remedy)
        elif op.type in ("PrintV2", "StringFormat"):
            yield Problem(ERROR, layer, "It prints on the host.", "Take out the tf.print.")
        elif bodies or op.type in ("Assert", "Const", "Identity"):
            continue  # XLA drops an assertion, and its message with it.
        elif any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs)):
            with_strings.add(layer)
        elif not any(_accepts(kernel, op) for kernel in tf_internals.xla_kernels(op.type)):
            unsupported.setdefault(layer, {})[op.type] = None
    for layer in sorted(with_strings):
        remedy = "Move that into the tf.data pipeline, or after the model."
        yield Problem(ERROR, layer, "It handles strings, which XLA has no type for.", remedy)
    for layer, types in unsupported.items():
        cause = f"XLA has no kernel for {', '.join(types)} with these types."
        yield Problem(ERROR, layer, cause, "Use other ops. Or move that into the tf.data pipeline.")


def _accepts(kernel: Any, op: tf.Operation) -> bool:
    attributes = op.node_def.attr
    return all(
        each in constraint.allowed_values.list.type
        for constraint in kernel.constraint
        for each in (*attributes[constraint.name].list.type, attributes[constraint.name].type)
        if each
    )


def _shapes(graph: FlatGraph) -> Iterator[Problem]:
    remedy = "Keep shapes fixed: mask with tf.where(condition, x, y), or pad to a largest size."
    for node in graph.nodes:
        # The outputs that a fused batch norm keeps for training have no shapes.
        outputs = node.outputs[:1] if node.type.startswith("FusedBatchNorm") else node.outputs
        tensors = [
            v for v in (*node.inputs, *outputs) if v.tensor.dtype not in (tf.variant, tf.resource)
        ]
        opened = [value for value in tensors if not value.is_static()]
        is_origin = opened and all(value.node is node for value in opened)
        is_opaque = "PyFunc" in node.type or tf_internals.function_bodies(node.op)
        if is_origin and node.is_activation and not is_opaque and node.type != "Merge":
            cause = f"The shape that its {node.type} op gives depends on the data."
            yield Problem(ERROR, node.layer, cause, remedy)


def _types(graph: FlatGraph) -> Iterator[Problem]:
    for node in graph.nodes:
        dtype = node.outputs[0].tensor.dtype
        # Indices such as an argmax's are int64 by default, and cost nothing to speak of.
        is_index = dtype.is_integer and node.type in ("ArgMax", "ArgMin", "Where")
        if dtype in _EMULATED and node.is_activation and not is_index:
            cause = f"It computes in {dtype.name}, which a TPU emulates."
            yield Problem(WARNING, node.layer or node.op.name, cause, f"Use {_EMULATED[dtype]}.")


def _tiles(graph: FlatGraph, batch_size: int | None) -> Iterator[Problem]:
    if batch_size is not None and _used(batch_size, SUBLANES) < 0.5:
        cause = f"A batch of {batch_size} fills {_used(batch_size, SUBLANES):.0%} of its tiles."
        yield Problem(WARNING, "", cause, f"Give each core a multiple of {SUBLANES} examples.")
    network = Network.of(graph)
    channels = network.channels
    outputs = {
        g for v in graph.ends[1] for a in channels.values.get(v, {}).values() for g in a.groups
    }
    remedy = f"Use a multiple of {LANES} channels, or of {SUBLANES} with a batch of {LANES}."
    for product in {p.node.layer: p for p in makers(network.products)}.values():
        width = full_size(product.outputs)
        if product.node.type in CONTRACTION_OPS:
            width *= product.taps
        # XLA takes the better of two layouts: the channels along the lanes, or the batch.
        across = _used(batch_size or SUBLANES, LANES) * _used(width, SUBLANES)
        used = max(_used(width, LANES), across)
        if used < 0.5 and outputs.isdisjoint(getattr(product.outputs, "groups", ())):
            cause = f"Its {width} channels fill {used:.0%} of their tiles."
            yield Problem(WARNING, product.node.layer, cause, remedy)


def _used(size: int, tile: int) -> float:
    return size / (tile * math.ceil(size / tile))
