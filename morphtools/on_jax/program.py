"""Carries a few TensorFlow ops over to `keras.ops`, so that the term is written only once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from morphtools.errors import MorphtoolsError, abridge
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Variable

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_ATTRIBUTES = ("axis", "keep_dims", "transpose_a", "transpose_b", *_MASKS)


class Step(NamedTuple):
    """One op. `options` holds its attributes, and the `shapes` and the `dtype` of its outputs."""

    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of some of a model's weights, with tensors known by their names.

    Attributes:
        weights: The place of each among the model's weights.
    """

    weights: dict[str, int]
    constants: dict[str, np.ndarray]
    steps: Sequence[Step]
    output: str

    def __call__(self, weights: Sequence[Any]) -> Any:
        """Takes the values of `weights`, in their order."""
        values = self.constants | dict(zip(self.weights, weights, strict=True))
        for step in self.steps:
            found = _OPS[step.type](step.options, *(values[name] for name in step.inputs))
            values.update(
                zip(step.outputs, found if isinstance(found, list) else [found], strict=True)
            )
        return values[self.output]


def record(function: Callable[[], tf.Tensor], weights: Sequence[Variable]) -> Program:
    """Traces a function of a model's weights, on TensorFlow."""
    graph = tf.function(function, autograph=False).get_concrete_function().graph
    places = {id(libraries.unwrapped(each).handle): index for index, each in enumerate(weights)}
    read = {inner.name: places[id(outer)] for outer, inner in graph.captures if id(outer) in places}
    constants = {i.name: o.numpy() for o, i in graph.captures if o.dtype != tf.resource}
    needed, steps = {graph.outputs[0].name}, []
    for op in reversed(graph.get_operations()):
        outputs = [each.name for each in op.outputs]
        if needed.isdisjoint(outputs) or outputs[0] in read or outputs[0] in constants:
            continue
        if len(outputs) == 1 and (value := tf.get_static_value(op.outputs[0])) is not None:
            constants[outputs[0]] = np.asarray(value)
            continue
        options = {name: op.get_attr(name) for name in _ATTRIBUTES if name in op.node_def.attr}
        options["shapes"] = [tuple(each.shape or ()) for each in op.outputs]
        options["dtype"] = op.outputs[0].dtype.name
        steps.append(Step(op.type, [each.name for each in op.inputs], outputs, options))
        needed.update(steps[-1].inputs)
    if unknown := sorted({step.type for step in steps} - _OPS.keys()):
        raise MorphtoolsError(
            f"The score uses {abridge(unknown, 10)}, which cannot run under the JAX backend. Write "
            "it with element-wise ops, reductions, slices and matrix products."
        )
    used = {name: place for name, place in read.items() if name in needed}
    return Program(used, constants, steps[::-1], graph.outputs[0].name)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda options, *inputs: function(*inputs)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda o, x, axes: function(x, tuple(np.ravel(axes).tolist()), o["keep_dims"])


def _split(options: dict[str, Any], x: Any, axis: np.ndarray) -> list[Any]:
    ends = np.cumsum([shape[int(axis)] for shape in options["shapes"]])
    return list(ops.split(x, ends[:-1].tolist(), int(axis)))


def _slice(options: dict[str, Any], x: Any, *bounds: np.ndarray) -> Any:
    index: list[Any] = []
    for at, (begin, end, stride) in enumerate(np.transpose(bounds).tolist()):
        no_begin, no_end, is_ellipsis, is_new, drops = (options[m] >> at & 1 for m in _MASKS)
        span = slice(None if no_begin else begin, None if no_end else end, stride)
        index.append(... if is_ellipsis else None if is_new else begin if drops else span)
    return x[tuple(index)]


def _reshape(options: dict[str, Any], x: Any, *_: np.ndarray) -> Any:
    return ops.reshape(x, options["shapes"][0])


def _matmul(options: dict[str, Any], a: Any, b: Any) -> Any:
    return ops.matmul(a.T if options["transpose_a"] else a, b.T if options["transpose_b"] else b)


_SAME: dict[str, Callable[..., Any]] = {
    "Ceil": ops.ceil, "Floor": ops.floor, "Sign": ops.sign, "Neg": ops.negative,
    "Exp": ops.exp, "Expm1": ops.expm1, "Log": ops.log, "Log1p": ops.log1p, "Pow": ops.power,
    "Sqrt": ops.sqrt, "Rsqrt": ops.rsqrt, "Square": ops.square, "Reciprocal": ops.reciprocal,
    "Relu": ops.relu, "Sigmoid": ops.sigmoid, "Softplus": ops.softplus, "Tanh": ops.tanh,
    "AddV2": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "RealDiv": ops.divide,
    "DivNoNan": ops.divide_no_nan, "Equal": ops.equal, "NotEqual": ops.not_equal,
    "Greater": ops.greater, "GreaterEqual": ops.greater_equal, "Less": ops.less,
    "LessEqual": ops.less_equal, "LogicalAnd": ops.logical_and, "LogicalOr": ops.logical_or,
    "LogicalNot": ops.logical_not, "SelectV2": ops.where, "StopGradient": ops.stop_gradient,
    "Identity": lambda x: x, "ReadVariableOp": lambda x: x,
    "AddN": lambda *parts: functools.reduce(ops.add, parts),
    "SquaredDifference": lambda a, b: ops.square(a - b),
    "Transpose": lambda x, order: ops.transpose(x, order.tolist()),
    "ConcatV2": lambda *parts: ops.concatenate(parts[:-1], int(parts[-1])),
    # With TensorFlow's gradients at the kinks. JAX's would push a score of zero below zero.
    "Abs": lambda x: x * ops.sign(x),
    "Maximum": lambda a, b: ops.where(a >= b, a, b),
    "Minimum": lambda a, b: ops.where(a <= b, a, b),
}  # fmt: skip
_REDUCTIONS = {"Sum": ops.sum, "Mean": ops.mean, "Max": ops.max, "Min": ops.min, "Prod": ops.prod}
_OPS: dict[str, Any] = {
    "Cast": lambda options, x: ops.cast(x, options["dtype"]),
    "Pack": lambda options, *parts: ops.stack(parts, options["axis"]),
    "Unpack": lambda options, x: list(ops.unstack(x, axis=options["axis"])),
    "Split": lambda options, axis, x: _split(options, x, axis),
    "SplitV": lambda options, x, _, axis: _split(options, x, axis),
    "StridedSlice": _slice,
    "MatMul": _matmul,
}
_OPS |= dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshape)
_OPS |= {name: _plain(function) for name, function in _SAME.items()}
_OPS |= {name: _reduction(function) for name, function in _REDUCTIONS.items()}
