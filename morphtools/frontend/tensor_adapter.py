"""Makes a flat graph from tensors alone: of a v1 graph, or of any traced function."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import tensorflow as tf

from morphtools.frontend import weight_roles
from morphtools.graph import open_sizes
from morphtools.graph.flat import KERNEL_OPS, FlatGraph, Node, Pin, Shape, Value, weight_behind
from morphtools.graph.flattener import Flattener

# The name scopes that TensorFlow's own functions open inside a layer's.
_INNER_SCOPE = re.compile(
    r"/((Conv[123]D|Gelu|Repeat|TensorArray\w+|Tensordot|batchnorm|convolution|einsum|moments|while)"
    r"(_\d+)?/|conv1d_transpose/(?=Exp|Squ)|resize/Resize|separable_conv2d/(?=depthwise$)).*"
)


@dataclasses.dataclass(frozen=True)
class TensorGraph(FlatGraph):
    """A flat graph, with the value of the first output of each op that it was made from."""

    ops: Mapping[tf.Operation, Value]


def from_tensors(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor] = (),
    *,
    name: str = "graph",
    keep_outputs: bool = True,
    shapes: Sequence[Shape] = (),
) -> TensorGraph:
    """Returns the flat graph of what lies between some tensors.

    Args:
        outputs: The ends of the model.
        inputs: Tensors at which to stop. The model's own sources need not be listed.
        name: What messages call the model.
        keep_outputs: Whether the channels of `outputs` must stay.
        shapes: For `inputs`, where they are to be more exact than the tensors' own.
    """
    flattener = Flattener(inputs, _scope, shapes)
    ends = flattener.values(outputs)
    nodes = flattener.nodes
    weight_roles.find_gammas(nodes)
    _name_layers(nodes)
    sources = [value for node in nodes if node.type == "Input" for value in node.outputs]
    pins = [Pin("tied to the model's input", sources)]
    if keep_outputs:
        pins.append(Pin("part of the model's output", ends))
    return TensorGraph(
        name=name,
        nodes=nodes,
        weights=list(flattener.weights.values()),
        pins=pins,
        batch_size=_batch_size(nodes, sources),
        ends=(sources, ends),
        # A v1 graph holds much more than the model.
        effects=flattener.effects(outputs[0].graph if outputs[0].graph.building_function else None),
        ops=flattener.ops,
    )


def assume_sizes(graph: TensorGraph, output: tf.Tensor) -> open_sizes.OpenSizes:
    """Gives open sizes stand-ins, in place. The real ones can be measured beside `output`."""
    return open_sizes.assume(graph.nodes, graph.ops, output, _first_layers_input(graph.nodes))


def _scope(op: tf.Operation, caller: str | None) -> str:
    scope = _INNER_SCOPE.sub("/", op.name).rpartition("/")[0]
    # The calls that a SavedModel is wrapped in are no layers.
    if caller is None or re.fullmatch(r"(Stateful)?PartitionedCall(_\d+)?", caller):
        return scope or op.name
    return caller


def _name_layers(nodes: Sequence[Node]) -> None:
    """Gives each kernel's ops a layer name of their own, after their name scope."""
    names: dict[object, str] = {}
    taken: dict[str, int] = {}
    for node in nodes:
        if node.type not in KERNEL_OPS:
            continue
        key = weight_behind(node.inputs[1]) or node
        if key not in names:
            is_own = "/" in node.op.name or node.layer.endswith("PartitionedCall")
            scope = _scope(node.op, None) if is_own else node.layer
            count = taken.get(scope, 0)
            names[key] = f"{scope}:{count}" if count else scope
            # A separable conv is one layer, which its pointwise half speaks for.
            taken[scope] = count + (node.type != "DepthwiseConv2dNative")
        node.layer = names[key]


def _batch_size(nodes: Sequence[Node], sources: Sequence[Value]) -> int:
    """Returns the leading size of the input, of which the first layer may see a multiple."""
    first = _first_layers_input(nodes)
    seen = (first.shape[0] if first and first.shape else None) or 1
    leading = (value.shape[0] for value in sources if value.shape and len(value.shape) > 1)
    return next((size for size in leading if size and seen % size == 0), seen)


def _first_layers_input(nodes: Sequence[Node]) -> Value | None:
    """Returns what the first convolution or dense layer is given."""
    for node in nodes:
        if node.type not in KERNEL_OPS or not node.is_activation:
            continue
        value = node.inputs[2 if "Backprop" in node.type else 0]
        if node.type == "MatMul" and value.node.type == "Reshape":
            # A dense layer above rank 2 folds the other axes into the batch, and keeps the last.
            unfolded = value.node.inputs[0]
            if unfolded.shape and value.shape and unfolded.shape[-1] == value.shape[-1]:
                value = unfolded if len(unfolded.shape) > 2 else value
        while value.node.type in ("ExpandDims", "SpaceToBatchND") and value.node.inputs[0].shape:
            if value.node.type == "ExpandDims" and value.node.inputs[1].constant() == 0:
                break
            value = value.node.inputs[0]
        return value
    return None
