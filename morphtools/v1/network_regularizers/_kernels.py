"""Treats a kernel that is no plain variable as a weight of its own, as MorphNet does.

Such a kernel may be quantized, masked, normalized, joined from partitions, or a constant. It is
then scored as its op reads it, and how it was computed holds no channels.
"""

import dataclasses
from collections.abc import Iterable
from typing import cast

from morphtools.frontend.tensor_adapter import TensorGraph
from morphtools.graph.flat import KERNEL_OPS, Node, Value, Weight, weight_behind, weight_source


def as_weights(graph: TensorGraph) -> TensorGraph:
    """Returns the graph with a weight in place of each computed kernel. Its nodes are reused."""
    users = [node for node in graph.nodes if node.type in KERNEL_OPS and _is_computed(node)]
    if not users:
        return graph
    fed: set[Node] = set()
    for node in graph.nodes:
        # A scalar is a setting, such as is_training, and no example.
        is_input = node.type == "Input" and node.outputs[0].shape != ()
        if is_input or (node.is_activation and any(value.node in fed for value in node.inputs)):
            fed.add(node)

    reads: dict[object, Node] = {}
    replaced = []
    for node in users:
        data, kernel, *rest = node.inputs
        # Where no input tells them apart, either side of a MatMul may be an activation.
        may_vary = node.type == "MatMul" and kernel.node.is_activation and data.node not in fed
        if kernel.node in fed or may_vary:
            continue
        key = weight_source(kernel) or kernel, kernel.shape
        if key not in reads:
            reads[key] = _read(kernel, node.layer)
        node.inputs = (data, reads[key].outputs[0], *rest)
        replaced.append(kernel)

    unused = _behind(replaced) - _behind(graph.ends[1])
    return dataclasses.replace(
        graph,
        nodes=[*reads.values(), *(node for node in graph.nodes if node not in unused)],
        weights=[*graph.weights, *(read.weight for read in reads.values() if read.weight)],
        ops={op: value for op, value in graph.ops.items() if value.node not in unused},
    )


def _is_computed(node: Node) -> bool:
    kernel = node.inputs[1]
    # A transposed variable is a tied weight, whose channels must go in both of its layers.
    stored = kernel.node.inputs[0] if kernel.node.type == "Transpose" else kernel
    if weight_behind(stored) is not None or not kernel.is_static():
        return False
    # A tensor in a loop or a function cannot be read from outside, where the exporter is.
    graph = kernel.tensor.graph
    return not graph.building_function and graph.is_fetchable(kernel.tensor)


def _read(kernel: Value, layer: str) -> Node:
    weight = Weight(kernel.tensor, cast(tuple[int, ...], kernel.shape), layer)
    read = Node(kernel.node.op, "ReadVariableOp", layer, weight=weight)
    read.outputs = (Value(read, kernel.tensor, kernel.shape),)
    return read


def _behind(values: Iterable[Value]) -> set[Node]:
    seen: set[Node] = set()
    stack = [value.node for value in values]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += [value.node for value in node.inputs]
    return seen
