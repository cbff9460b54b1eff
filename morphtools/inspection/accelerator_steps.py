"""Reads a flat graph as the steps that an accelerator's manual speaks of, such as conv2d."""

import dataclasses
from collections.abc import Sequence

from morphtools.channels import layouts
from morphtools.graph.flat import FUSED_NORM_OPS, PRODUCT_OPS, FlatGraph, Node, weight_source

_RANKED = [
    f"{k}conv" for k in ("", "depthwise_", "dilated_", "grouped_", "separable_", "transposed_")
]
LAYERS = ("dense", "attention", "recurrent", *(f"{k}{n}d" for k in _RANKED for n in (1, 2, 3)))

_SAME_NAME = (
    *("Elu", "Maximum", "Minimum", "Relu", "Relu6", "Selu", "Sigmoid", "Softmax", "Softplus"),
    *("Softsign", "Tanh", "Transpose"),
)
_BY_OP = {
    **{op: op.lower() for op in _SAME_NAME},
    **dict.fromkeys(FUSED_NORM_OPS, "batch_norm"),
    **dict.fromkeys(("Add", "AddN", "AddV2", "BiasAdd"), "add"),
    **dict.fromkeys(("AvgPool", "AvgPool3D"), "avg_pool"),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), "max_pool"),
    **dict.fromkeys(("MirrorPad", "Pad", "PadV2"), "pad"),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "Tile"), "resize"),
    **dict.fromkeys(("Split", "SplitV"), "split"),
    **dict.fromkeys(("GatherV2", "ResourceGather"), "gather"),
    **{"ConcatV2": "concat", "LeakyRelu": "leaky_relu", "Max": "global_max_pool"},
    **{"Mean": "global_avg_pool", "Mul": "multiply", "StridedSlice": "slice", "Sub": "subtract"},
}
# Steps whose ops fork and join among themselves, each with the ops that identify it.
_COMPOUNDS = (
    ({"Softmax", "product"}, "attention"),
    ({"Rsqrt"}, "layer_norm"),
    ({"Erf"}, "gelu"),
    ({"Erfc"}, "gelu"),
    ({"Pow", "Tanh"}, "gelu"),
    ({"Softplus", "Tanh"}, "mish"),
    ({"Sigmoid"}, "swish"),
    ({"Relu6"}, "hard_swish"),
    ({"Neg", "Relu"}, "prelu"),
)
_OTHERS = ("clip", "dropout", "hard_sigmoid", "matmul", "other", "rescaling")
_SHAPES = ("flatten", "reshape", "unit_reshape")
KINDS = {*LAYERS, *_BY_OP.values(), *(k for _, k in _COMPOUNDS), *_OTHERS, *_SHAPES}

_RESHAPES = ("ExpandDims", "Reshape", "Squeeze")
# Ops that a layer puts around its main one.
_PLUMBING = (*_RESHAPES, "BatchToSpaceND", "SpaceToBatchND", "Transpose")
_AFFINE = ("Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "Sub")


@dataclasses.dataclass(eq=False)
class Step:
    """One thing that a model does, and the steps whose results it reads."""

    kind: str
    layer: str
    sources: list["Step"]
    is_channels_first: bool = False


def find(graph: FlatGraph) -> tuple[list[Step], list[Step]]:
    """Returns all steps in order, of the kind "input" too, and those that give the outputs."""
    steps: list[Step] = []
    owner: dict[Node, Step] = {}
    for nodes in _layers(graph):
        types = {"product" if node.type in PRODUCT_OPS else node.type for node in nodes}
        has_main = not types <= {*_PLUMBING, "Cast"}
        for part, whole_kind in _split(nodes, types):
            node = part[0]
            outer = (v.node for each in part for v in each.inputs if v.node not in part)
            sources = list({id(owner[n]): owner[n] for n in outer if n in owner}.values())
            kind = whole_kind or _kind(node, has_main)
            before = sources[0] if len(sources) == 1 else None
            if before is not None and (merged := _merged(before, kind, node)):
                before.kind, step = merged, before
            else:
                step = Step(kind or "other", node.layer or node.op.name, sources)
                steps.append(step)
            step.is_channels_first |= any(map(_is_channels_first, part))
            owner.update(dict.fromkeys(part, step))
    return steps, [owner[value.node] for value in graph.ends[1] if value.node in owner]


def _layers(graph: FlatGraph) -> list[list[Node]]:
    """Returns the runs of ops on activations that belong to one layer."""
    runs: list[list[Node]] = []
    # Where layers go by name scopes, an attention layer's projections have their own.
    scopes = (node.layer.rpartition("/") for node in graph.nodes)
    attention = {outer for outer, _, inner in scopes if inner == "attention_output"}

    def layer(node: Node) -> str:
        outer = node.layer.rpartition("/")[0]
        return outer if outer in attention else node.layer

    for node in (each for each in graph.nodes if each.is_activation):
        last = runs[-1][-1] if runs else None
        if last and "Input" not in (node.type, last.type) and layer(last) == layer(node):
            runs[-1].append(node)
        else:
            runs.append([node])
    return runs


def _split(nodes: Sequence[Node], types: set[str]) -> list[tuple[Sequence[Node], str | None]]:
    """Returns single ops, and those that make one step together with that step's kind."""
    if any(node.loop is not None for node in nodes):
        return [(nodes, "recurrent")]
    if "Softmax" in types and sum(node.type in PRODUCT_OPS for node in nodes) > 2:
        return [(nodes, "attention")]
    # A layer norm is spelled out, or is a fused batch norm of reshaped inputs in training mode.
    is_training = any(node.attr("is_training") for node in nodes if node.type in FUSED_NORM_OPS)
    if "product" not in types and ("Rsqrt" in types or (is_training and "Reshape" in types)):
        return [(nodes, "layer_norm")]
    # An activation function comes last, after any product and its bias.
    ends = [i for i, node in enumerate(nodes) if node.type in (*PRODUCT_OPS, "BiasAdd")]
    start = ends[-1] + 1 if ends else 0
    while ends and start < len(nodes) and nodes[start].type in _PLUMBING:
        start += 1
    tail = nodes[start:]
    found = {node.type for node in tail}
    joins = any(sum(v.node.is_activation for v in node.inputs) > 1 for node in tail)
    kind = next((kind for needed, kind in _COMPOUNDS if needed <= found), None) if joins else None
    if not joins and found >= {"AddV2", "Relu6"}:
        kind = "hard_sigmoid"
    singles: list[tuple[Sequence[Node], str | None]] = [([node], None) for node in nodes]
    first = next((i for i, node in enumerate(nodes) if node.type in PRODUCT_OPS), None)
    if first and (kernel := weight_source(nodes[first].inputs[1])) and kernel.input_bits:
        # The quantizer of a layer's input is a part of that layer.
        singles[: first + 1] = [(nodes[: first + 1], _product_kind(nodes[first]))]
        start -= first
    return singles if kind is None else [*singles[:start], (tail, kind)]


def _kind(node: Node, has_main: bool) -> str | None:
    """Returns the kind of a single op, or None for one that is only a part of its neighbour."""
    if node.type == "Input":
        return "input"
    if node.type in PRODUCT_OPS:
        return _product_kind(node)
    if node.type == "Cast" or (node.type in _PLUMBING and has_main):
        return None
    if node.type in _RESHAPES:
        before, after = (
            [n for n in (v.shape or ())[1:] if n != 1] for v in (node.inputs[0], node.outputs[0])
        )
        is_flat = len(node.outputs[0].shape or ()) == 2
        return "unit_reshape" if before == after else "flatten" if is_flat else "reshape"
    fixed = [value.node for value in node.inputs if not value.node.is_activation]
    if node.type == "SelectV2" and not node.inputs[0].node.is_activation:
        return "dropout"
    if node.type == "ClipByValue" or (node.type in ("Maximum", "Minimum") and fixed):
        return "clip"
    if node.type in _AFFINE and fixed:
        near = [fixed[0], *(value.node for value in fixed[0].inputs)]
        return "batch_norm" if any(each.type == "Rsqrt" for each in near) else "rescaling"
    return _BY_OP.get(node.type, "other")


def _merged(before: Step, kind: str | None, node: Node) -> str | None:
    """Returns the kind of the step before, if an op only continues it."""
    is_same_layer = before.layer == node.layer
    if kind is None:
        return before.kind
    is_bias = node.type == "BiasAdd" or (is_same_layer and node.type in ("Add", "AddV2"))
    if kind == "rescaling" and is_bias and before.kind in (*LAYERS, "batch_norm"):
        return before.kind
    if not is_same_layer:
        return None
    if before.kind.startswith("depthwise") and kind.startswith("conv"):
        return before.kind.replace("depthwise", "separable")
    if (before.kind, kind) == ("rescaling", "dropout"):
        return kind
    repeats = kind == before.kind and kind in ("clip", "other", "rescaling", "resize")
    return kind if repeats else None


def _product_kind(node: Node) -> str:
    at = layouts.layout_of(node)
    if at is None or at.kernel.node.is_activation:
        return "matmul"
    if "Conv" not in node.type:
        return "dense"
    feeders = [at.data.node, *(value.node for value in at.data.node.inputs[:1])]
    rank = len(node.attr("data_format")) - 2 - (at.data.node.type == "ExpandDims")
    if at.is_depthwise or (at.groups > 1 and (at.kernel.shape or ())[at.kernel_in] == 1):
        return f"depthwise_conv{rank}d"
    if at.is_transposed or at.groups > 1:
        return f"{'transposed' if at.is_transposed else 'grouped'}_conv{rank}d"
    is_dilated = max(node.attr("dilations")) > 1 or any(n.type == "SpaceToBatchND" for n in feeders)
    return f"{'dilated_' * is_dilated}conv{rank}d"


def _is_channels_first(node: Node) -> bool:
    if "Conv" not in node.type and "Pool" not in node.type:
        return False
    # On a CPU, Keras 3 transposes around the op instead.
    source = node.inputs[-1 if "Backprop" in node.type else 0].node
    while source.type in ("ExpandDims", "SpaceToBatchND"):
        source = source.inputs[0].node
    is_moved = source.type == "Transpose" and source.layer == node.layer
    has_format = "data_format" in node.op.node_def.attr
    return is_moved or (has_format and node.attr("data_format").startswith("NC"))
