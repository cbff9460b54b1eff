"""What one op costs for each pair of channels, and the hardware tables."""

import operator
from collections.abc import Iterator, Mapping

import tensorflow as tf

from morphtools.costs.hardware import HARDWARE
from morphtools.errors import MorphtoolsError
from morphtools.v1.network_regularizers.cost_calculator import FLOP_OPS, get_input_activation


class _Column(Mapping[str, float]):
    """One figure of each hardware, including what was registered later."""

    def __init__(self, field: str) -> None:
        self._field = operator.attrgetter(field)

    def __getitem__(self, name: str) -> float:
        return self._field(HARDWARE[name])

    def __iter__(self) -> Iterator[str]:
        return iter(HARDWARE)

    def __len__(self) -> int:
        return len(HARDWARE)


PEAK_COMPUTE = _Column("compute")  # GFLOP/s
MEMORY_BANDWIDTH = _Column("bandwidth")  # GB/s


def is_flop_op(op: tf.Operation) -> bool:
    """Returns whether an op is a convolution or a MatMul."""
    return op.type in FLOP_OPS


def flop_coeff(op: tf.Operation) -> float:
    """Returns an op's FLOPs for one example and one pair of input and output channels."""
    if not is_flop_op(op):
        return 0.0
    if op.type == "MatMul":
        return 2.0
    # A transposed conv applies its kernel once for each input pixel.
    pixels = get_input_activation(op) if "BackpropInput" in op.type else op.outputs[0]
    is_channels_first = op.get_attr("data_format").startswith(b"NC")
    positions = (pixels.shape[2:] if is_channels_first else pixels.shape[1:-1]).num_elements()
    if positions is None:
        raise MorphtoolsError(
            f"The FLOPs of {op.name} depend on sizes that are open: {pixels.shape}. "
            "Give the input a fixed height and width."
        )
    return 2.0 * positions * num_weights_coeff(op)


def num_weights_coeff(op: tf.Operation) -> float:
    """Returns an op's kernel entries for one pair of input and output channels."""
    return float(op.inputs[1].shape[:-2].num_elements()) if is_flop_op(op) else 0.0
