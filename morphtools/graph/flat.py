"""The flat graph: ops in topological order, with calls inlined and variable reads resolved."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Shape = tuple[int | None, ...]

KERNEL_OPS = (
    "Conv2D",
    "Conv2DBackpropInput",
    "Conv3D",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNative",
    "MatMul",
)
CONTRACTION_OPS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum")
PRODUCT_OPS = frozenset((*KERNEL_OPS, *CONTRACTION_OPS))
# Ops that read the shape of their input, and none of its values.
SHAPE_READERS = ("OnesLike", "Rank", "Shape", "Size", "ZerosLike")
FUSED_NORM_OPS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
# The name of the IdentityN op that a gate leaves. Its inputs: final mask, logits, drawn mask.
GATE_MARKER = "LogisticSigmoidGating"


@dataclasses.dataclass(eq=False, slots=True)
class Weight:
    """A variable that the graph reads. The adapter fills in its layer and its role."""

    variable: tf.Variable  # Or the tensor of a reference variable that is in no collection.
    shape: tuple[int, ...]
    layer: str = ""
    # "gamma", "beta", "gate", "table" for an embedding, "recurrent" for a recurrent kernel, or "".
    role: str = ""
    # What the quantizers of its layer leave of it, and of the input that it multiplies.
    bits: int | None = None
    input_bits: int | None = None


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """One output of a node. `shape` is None when even the rank is unknown."""

    node: Node
    tensor: tf.Tensor
    shape: Shape | None

    def constant(self) -> np.ndarray | None:
        """Returns the value, if it is known without running the graph."""
        return tf.get_static_value(self.tensor)

    def is_static(self) -> bool:
        """Returns whether all sizes are known."""
        return self.shape is not None and None not in self.shape

    def size(self) -> int:
        """Returns the number of elements, or 0 if that is not known."""
        return 0 if self.shape is None else math.prod(size or 0 for size in self.shape)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op. A variable read has a `weight` and no inputs."""

    op: tf.Operation
    type: str
    layer: str
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    weight: Weight | None = None
    # Whether it varies by example, unlike weights, constants, shapes and batch statistics.
    is_activation: bool = False
    # Whether the sizes in its constant arguments, such as the bounds of a slice, follow a cut.
    is_adjustable: bool = False
    # For a reshape that splits channels into groups, whether a cut takes whole groups.
    cuts_whole_groups: bool = False
    # For the reshape that ends a repeat along an axis, that axis, if the repeats follow a cut.
    repeated_axis: int | None = None
    loop: Loop | None = None
    # For the loop of a recurrent layer, the axis of its states that has the channels.
    state_axis: int = -1
    # The nodes of each branch of a cond or case that is not inlined. They are only counted.
    branches: Sequence[Sequence[Node]] = ()
    # The weight that an embedding lookup reads rows of.
    table: Weight | None = None

    def attr(self, name: str) -> Any:
        """Returns one of the op's attributes, with bytes decoded."""
        value = self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def attrs(self) -> dict[str, Any]:
        """Returns the attributes with which to make the op again."""
        return {k: v for k, v in self.op.node_def.attr.items() if not k.startswith("_")}

    def is_gate(self) -> bool:
        """Returns whether this is a gate's mask, cast and shaped to fit the activations."""
        node = self
        while node.type in ("Cast", "Reshape"):
            node = node.inputs[0].node
        return node.type == "Gate"


@dataclasses.dataclass(frozen=True)
class Loop:
    """The body of a loop, and how often it runs and can run, where the graph settles those."""

    nodes: Sequence[Node]
    states: Sequence[Value]
    outputs: Sequence[Value]
    trips: int | None
    max_trips: int | None


@dataclasses.dataclass(frozen=True)
class Pin:
    """Tensors, weights, single axes of either, and positions along an axis that must stay.

    Attributes:
        is_inexact: Whether they may go after all, where a refit makes up for it.
        is_requested: Whether the user wants them to stay, and the model does not need them to.
    """

    reason: str
    values: Sequence[Value] = ()
    weights: Sequence[Weight] = ()
    axes: Sequence[tuple[Value | Weight, int]] = ()
    positions: Sequence[tuple[Weight, int, np.ndarray]] = ()
    is_inexact: bool = False
    is_requested: bool = False


@dataclasses.dataclass(frozen=True)
class FlatGraph:
    """Everything that the analysis knows about a model.

    Attributes:
        batch_size: The batch size that the shapes were taken at.
        ties: Sets of tensors that the user wants to keep the same channels.
        outside: Nodes beyond the user's boundary, which add nothing to the cost.
        alike: Sets of tensors that must keep the same channels, because one config sizes them.
        named_axes: By name, the widths that are no product's output: the axis of a weight that
            runs over attention heads, recurrent units or the columns of an embedding.
        balanced: Sets of axes of weights that must stay equally long.
        held_layers: The layers that cannot be cut at all, each with the reason.
        parameters: The weights that count as parameters, if not all do, and how many more
            parameters the model has, which the graph does not read.
        ends: The model's inputs, and its outputs.
        effects: Ops that run for their side effects alone, each with its layer.
        is_rebuildable: Whether surgery can cut the model, and a second trace prove the cut.
        companions: The weights that no output needs, such as statistics for training.
            Each with the axis of a weight or a tensor that has the channels of its last axis.
    """

    name: str
    nodes: Sequence[Node]
    weights: Sequence[Weight]
    pins: Sequence[Pin]
    batch_size: int
    _: dataclasses.KW_ONLY
    ties: Sequence[Sequence[Value]] = ()
    outside: frozenset[Node] = frozenset()
    alike: Sequence[Sequence[Value]] = ()
    named_axes: Mapping[str, tuple[Weight, int]] = dataclasses.field(default_factory=dict)
    balanced: Sequence[Sequence[tuple[Weight, int]]] = ()
    held_layers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parameters: tuple[Sequence[Weight], int] | None = None
    ends: tuple[Sequence[Value], Sequence[Value]] = ((), ())
    effects: Sequence[tuple[tf.Operation, str]] = ()
    is_rebuildable: bool = False
    companions: Mapping[Weight, tuple[Value | Weight, int]] = dataclasses.field(
        default_factory=dict
    )


def weight_behind(value: Value) -> Weight | None:
    """Returns the weight that `value` is, but for its type and any axes of size 1."""
    node = value.node
    while node.weight is None and node.type in ("Cast", "ExpandDims", "Reshape", "Squeeze"):
        node = node.inputs[0].node
    if node.weight is None or value.shape is None:
        return None
    sizes = [[size for size in shape if size != 1] for shape in (value.shape, node.weight.shape)]
    return node.weight if sizes[0] == sizes[1] else None


def weight_source(value: Value) -> Weight | None:
    """Returns the one weight of its size that `value` is made of, as by a quantizer."""
    if value.node.weight is not None or value.node.is_activation:
        return value.node.weight
    seen: set[Node] = set()
    found, stack = set(), [value.node]
    while stack:
        node = stack.pop()
        if node.weight is not None and math.prod(node.weight.shape) == value.size():
            found.add(node.weight)
        fresh = {each.node for each in node.inputs if node.type != "Shape"} - seen
        seen |= fresh
        stack += fresh
    return found.pop() if len(found) == 1 else None


def all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yields these nodes, and those in the bodies of their loops."""
    for node in nodes:
        yield node
        if node.loop is not None:
            yield from all_nodes(node.loop.nodes)


def weights_inside(node: Node) -> Iterator[Weight]:
    """Yields the weights that a loop or a cond reads. Each branch has its own for a variable."""
    for body in [node.loop.nodes] if node.loop else node.branches:
        for inner in body:
            yield from filter(None, (inner.weight, inner.table))
            yield from weights_inside(inner)
