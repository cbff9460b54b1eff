"""What one op costs, and the hardware tables.

Each `*_function` takes an op, the numbers of its alive input and output channels, and the sums of
their scores. It returns the op's cost, or with `is_regularization` its term: the first-order change
of that cost along the scores. Where a size of the op is open, the result follows what is fed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf

from morphtools.costs.hardware import HARDWARE, find
from morphtools.errors import check_count
from morphtools.v1.network_regularizers import _op_shapes
from morphtools.v1.network_regularizers._op_shapes import Amount
from morphtools.v1.network_regularizers.cost_calculator import (
    FLOP_OPS,
    SUPPORTED_OPS,
    ResourceFunction,
    get_input_activation,
)


class _Column(Mapping[str, float]):
    """One figure of each hardware, including what was registered later."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __getitem__(self, name: str) -> float:
        return getattr(HARDWARE[name], self._field)

    def __iter__(self) -> Iterator[str]:
        return iter(HARDWARE)

    def __len__(self) -> int:
        return len(HARDWARE)


PEAK_COMPUTE = _Column("compute")  # GFLOP/s
MEMORY_BANDWIDTH = _Column("bandwidth")  # GB/s


def is_flop_op(op: tf.Operation) -> bool:
    """Returns whether an op is a convolution or a MatMul."""
    return op.type in FLOP_OPS


def flop_coeff(op: tf.Operation) -> Amount:
    """Returns an op's FLOPs for one example and one pair of input and output channels."""
    if not is_flop_op(op):
        return 0.0
    # A transposed conv applies its kernel once for each input pixel.
    is_transposed = "BackpropInput" in op.type
    positions = _op_shapes.input_positions if is_transposed else _op_shapes.output_positions
    return 2.0 * num_weights_coeff(op) * positions(op)


def num_weights_coeff(op: tf.Operation) -> float:
    """Returns an op's kernel entries for one pair of input and output channels."""
    return float(op.inputs[1].shape[:-2].num_elements()) if is_flop_op(op) else 0.0


class _Widths(NamedTuple):
    """An op's widths in a cost, or their changes in a term."""

    is_term: bool
    alive_in: Amount
    alive_out: Amount
    scores_in: Amount
    scores_out: Amount

    @property
    def inputs(self) -> Amount:
        return self.scores_in if self.is_term else self.alive_in

    @property
    def outputs(self) -> Amount:
        return self.scores_out if self.is_term else self.alive_out

    def pairs(self, op: tf.Operation) -> Amount:
        """Returns the pairs of an input and an output channel that the op's kernel joins."""
        groups = _groups(op)
        if op.type == "DepthwiseConv2dNative" or (groups > 1 and op.inputs[1].shape[-2] == 1):
            return self.outputs
        if self.is_term:
            return (self.alive_in * self.scores_out + self.alive_out * self.scores_in) / groups
        return self.alive_in * self.alive_out / groups


def _resource_function(count: Callable[[tf.Operation, _Widths, int], Amount]) -> ResourceFunction:
    """Gives a function of an op, its widths and a batch size the arguments that MorphNet's have."""

    def function(
        op: tf.Operation,
        is_regularization: bool,
        num_alive_inputs: Amount,
        num_alive_outputs: Amount,
        reg_inputs: Amount,
        reg_outputs: Amount,
        batch_size: int = 1,
    ) -> Amount:
        sums = num_alive_inputs, num_alive_outputs, reg_inputs, reg_outputs
        return count(op, _Widths(is_regularization, *sums), batch_size)

    functools.update_wrapper(function, count, ("__name__", "__qualname__", "__doc__"))
    delattr(function, "__wrapped__")  # Or its signature would be given as that of `count`.
    return function


@_resource_function
def flop_function(op: tf.Operation, widths: _Widths, batch_size: int) -> Amount:
    """Counts the FLOPs of a batch."""
    return batch_size * flop_coeff(op) * widths.pairs(op)


@_resource_function
def model_size_function(op: tf.Operation, widths: _Widths, batch_size: int) -> Amount:
    """Counts kernel entries, whatever the batch."""
    return num_weights_coeff(op) * widths.pairs(op)


@_resource_function
def activation_count_function(op: tf.Operation, widths: _Widths, batch_size: int) -> Amount:
    """Counts the output channels of convolutions and MatMuls, whatever the batch."""
    return float(is_flop_op(op)) * widths.outputs


@_resource_function
def memory_function(op: tf.Operation, widths: _Widths, batch_size: int) -> tf.Tensor:
    """Counts the bytes that a batch reads and writes: the activations, and the kernel once."""
    if op.type not in SUPPORTED_OPS or not op.outputs[0].dtype.is_floating:
        return tf.constant(0.0)
    if is_flop_op(op):
        moved = _op_shapes.input_positions(op) * widths.inputs
        moved += _op_shapes.output_positions(op) * widths.outputs
        elements = batch_size * moved + num_weights_coeff(op) * widths.pairs(op)
    else:
        elements = batch_size * _moved(op, widths)
    return tf.cast(op.outputs[0].dtype.size * elements, tf.float32)


def latency_function(
    op: tf.Operation,
    is_regularization: bool,
    num_alive_inputs: Amount,
    num_alive_outputs: Amount,
    reg_inputs: Amount,
    reg_outputs: Amount,
    peak_compute: float,
    memory_bandwidth: float,
    batch_size: int = 1,
) -> tf.Tensor:
    """Counts nanoseconds by a roofline, from GFLOP/s and GB/s. The slower side gives the term."""

    def sides(is_term: bool) -> tuple[tf.Tensor, tf.Tensor]:
        arguments = op, is_term, num_alive_inputs, num_alive_outputs, reg_inputs, reg_outputs
        flops = tf.cast(flop_function(*arguments, batch_size), tf.float32)
        return flops / peak_compute, memory_function(*arguments, batch_size) / memory_bandwidth

    compute, memory = sides(False)
    if is_regularization:
        return tf.where(compute >= memory, *sides(True))
    return tf.maximum(compute, memory)


def latency_function_factory(hardware: str, batch_size: int) -> ResourceFunction:
    """Returns `latency_function` for named hardware, as `CostCalculator` takes it."""
    check_count("batch_size", batch_size)
    found = find(hardware)
    return functools.partial(
        latency_function,
        peak_compute=found.compute,
        memory_bandwidth=found.bandwidth,
        batch_size=batch_size,
    )


def _groups(op: tf.Operation) -> int:
    if op.type not in ("Conv2D", "Conv3D"):
        return 1
    width = get_input_activation(op).shape[_op_shapes.format_axis(op)]
    width, rows = map(tf.compat.dimension_value, (width, op.inputs[1].shape[-2]))
    return width // rows if width and rows else 1


def _moved(op: tf.Operation, widths: _Widths) -> Amount:
    """Returns the elements of one example that an op with no kernel reads and writes."""
    output, axis = op.outputs[0], _op_shapes.format_axis(op)
    moved = _op_shapes.positions(output, axis) * widths.outputs
    if op.type == "ConcatV2":
        return 2 * moved
    if op.type not in ("Add", "AddN", "AddV2", "Mul"):
        return moved + _op_shapes.positions(op.inputs[0], axis) * widths.inputs
    # With a constant for an input, nothing tells the activations but their rank.
    operands = list(filter(_op_shapes.is_activation, op.inputs)) or [
        each for each in op.inputs if each.shape.rank == output.shape.rank
    ]
    if op.type != "Mul" and len(operands) == 1 and all(each.shape.rank for each in op.inputs):
        return 0.0  # A bias is fused into the op before it.
    for each in operands:
        is_broadcast = each.shape[axis] == 1 and output.shape[axis] != 1
        width = float(not widths.is_term) if is_broadcast else widths.outputs
        moved += _op_shapes.positions(each, axis) * width
    return moved
