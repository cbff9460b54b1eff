"""Lets a graph whose image size or length is open be analysed, and measured when it is fed.

The analysis needs static shapes, so each open size gets a stand-in. Which channels are tied does
not depend on it, and a cost is scaled from the stand-in to the size that is fed.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import tensorflow as tf

from morphtools._util import tf_internals, variable_handles
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import FUSED_NORM_OPS, KERNEL_OPS, PRODUCT_OPS, Node, Shape, Value
from morphtools.graph.static_shapes import Shapes

# It survives seven halvings, and a division by three.
_STAND_IN = 384


class _Open(NamedTuple):
    """A tensor that has a value's shape at run time, and the axes to measure on it."""

    tensor: tf.Tensor
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class OpenSizes:
    """The values that were analysed at a stand-in size.

    Attributes:
        batch: A value whose first axis is the batch.
    """

    values: Mapping[Value, _Open] = dataclasses.field(default_factory=dict)
    batch: Value | None = None

    def scale(self, value: Value, axes: Iterable[int] | None = None) -> tf.Tensor | float:
        """Returns one example's size as it is fed over its size as analysed, along some axes."""
        found = self.values.get(value)
        if found is None:
            return 1.0
        wanted = sorted(set(found.axes).intersection(found.axes if axes is None else axes))
        scale = _ratio(found.tensor, value, wanted)
        # An open first axis holds the batch, and whatever was folded into it.
        if 0 in wanted and self.batch is not None:
            scale /= _ratio(self.batch.tensor, self.batch, [0])
        return scale


def assume(
    nodes: Sequence[Node], ops: Mapping[tf.Operation, Value], end: tf.Tensor, batch: Value | None
) -> OpenSizes:
    """Gives stand-in sizes to the values of these nodes, if some product's shapes are open.

    Args:
        ops: The value of the first output of each op of the outermost graph.
        end: An output of the model. Sizes are measured beside it.
        batch: A value whose first axis is the batch.
    """
    products = (node for node in nodes if node.type in PRODUCT_OPS and node.is_activation)
    if all(value.is_static() for node in products for value in (*node.inputs, *node.outputs)):
        return OpenSizes()
    before = {v: v.shape for node in nodes for v in node.outputs if not v.is_static()}
    batch_size = (batch.shape[0] if batch and batch.shape else None) or 1
    shapes = Shapes()
    for node in nodes:
        if node.type in KERNEL_OPS:
            _fit_to_kernel(node, before, batch_size)
        _fill(node, shapes, batch_size)

    results = {
        value: op.outputs[0] for op, value in ops.items() if op.type in tf_internals.CALL_OPS
    }
    found: dict[Value, _Open] = {}
    for value, shape in before.items():
        if value.shape is None:
            continue
        alike = (
            found[v].tensor for v in value.node.inputs if v in found and v.shape == value.shape
        )
        tensors = [value.tensor, results.get(value), *alike]
        tensor = next((t for t in tensors if t is not None and _is_beside(t, end)), None)
        if tensor is None:
            value.shape = shape  # So its product is reported as uncounted.
            continue
        first = int(shape is not None and shape[0] is not None)
        found[value] = _Open(tensor, tuple(range(first, len(value.shape))))
    return OpenSizes(found, batch if batch and _is_beside(batch.tensor, end) else None)


def _fill(node: Node, shapes: Shapes, batch_size: int) -> None:
    if node.type in FUSED_NORM_OPS and node.inputs[0].shape is not None:
        node.outputs[0].shape = node.inputs[0].shape
        return
    # An op may refuse the stand-in, as a reshape to a fixed size does.
    with contextlib.suppress(MorphtoolsError):
        shapes.complete(node)
    for value in node.outputs:
        if value.shape is not None:
            guesses = (batch_size, *[_STAND_IN] * len(value.shape))
            value.shape = tuple(
                guess if size is None else size
                for size, guess in zip(value.shape, guesses, strict=False)
            )


def _fit_to_kernel(node: Node, before: Mapping[Value, Shape | None], batch_size: int) -> None:
    """Takes an open number of input channels from the kernel that reads them."""
    is_transposed = "Backprop" in node.type
    data, kernel = node.inputs[2 if is_transposed else 0], node.inputs[1].shape
    if data not in before or kernel is None:
        return
    if node.type == "MatMul":
        axis, size = -1 - node.attr("transpose_a"), kernel[node.attr("transpose_b")]
    else:
        axis = 1 - len(kernel) if node.attr("data_format").startswith("NC") else -1
        size = kernel[-1 if is_transposed else -2]
    data.shape = data.shape or (batch_size, *[_STAND_IN] * (len(kernel) - 1))
    guess, stack = data.shape[axis], [data]
    while stack and guess != size:
        value = stack.pop()
        sizes = list(value.shape or ())
        if value in before and len(sizes) == len(kernel) and sizes[axis] == guess:
            known = before[value]
            if known is None or known[axis] is None:
                sizes[axis] = size
                value.shape = tuple(sizes)
                stack += value.node.inputs


def _is_beside(tensor: tf.Tensor, end: tf.Tensor) -> bool:
    """Returns whether an op next to `end` can read a tensor: not so in a call or a branch."""
    if tensor.graph not in variable_handles.enclosing_graphs(end.graph):
        return False
    return bool(tensor.graph.is_fetchable(tensor) or not end.graph.is_fetchable(end))


def _ratio(tensor: tf.Tensor, value: Value, axes: Sequence[int]) -> tf.Tensor | float:
    axes = [axis for axis in axes if tf.compat.dimension_value(tensor.shape[axis]) is None]
    if not axes:
        return 1.0
    sizes = cast(Sequence[int], value.shape)
    fed = tf.unstack(tf.cast(tf.shape(tensor), tf.float64), len(sizes))
    # In float64, so that a cost which is a whole number comes out as one.
    return math.prod(fed[axis] for axis in axes) / (math.prod(sizes[axis] for axis in axes) or 1)
