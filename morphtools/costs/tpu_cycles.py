"""The cycles of convolutions and matrix products on a TPU, padding included.

XLA lays a tensor out in one of two ways: channels padded to 128 and the batch to 8, or the batch
padded to 128 and channels to 8. It takes the one that pads less, which is not always the faster.
Each pair of layouts, of an op's input and output, has its own rate of work, fitted to the compiler.

The v4 rates were fitted to programs compiled for one of its two cores, while `tpu compile` targets
the whole chip, so the two disagree. To refit them, delete benchmarks/data/v4.csv and run
`make calibrate`.
"""

import functools
import importlib.resources
import json
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import full_size
from morphtools.costs.cost import DenseForm
from morphtools.costs.hardware import chip_name
from morphtools.costs.network import Network
from morphtools.costs.op_widths import DenseWidths, OpWidths
from morphtools.costs.products import Product
from morphtools.graph.flat import Node
from morphtools.options import Options

LANES, SUBLANES = 128, 8
# An input of more elements than this no longer fits in on-chip memory, and costs more to read.
_NEAR_ELEMENTS = 2.0**25
# Where a step is flat, the slope is still this share of the average one.
_LEAST_SLOPE = 0.05
_TF = types.SimpleNamespace(
    ceil=tf.math.ceil, maximum=tf.maximum, minimum=tf.minimum, where=tf.where
)


class Rates(NamedTuple):
    """Cycles for each op, for each element read or written, and for each padded multiplication.

    A multiplication's rate goes by what lies along the lanes in the input, and then in the output.
    """

    op: float
    read: float
    far_read: float
    write: float
    channels_channels: float
    channels_batch: float
    batch_channels: float
    batch_batch: float
    depthwise: float


class Ops(NamedTuple):
    """What does not change with the widths, as one entry for each op, for one example.

    Attributes:
        work: The multiplications for each pair of an input and an output channel.
        pixels_in: The elements of the input for each channel, like `pixels_out`.
        input_lanes: What channels on the lanes of the input are padded to.
    """

    work: np.ndarray
    pixels_in: np.ndarray
    pixels_out: np.ndarray
    input_lanes: np.ndarray
    is_depthwise: np.ndarray
    batch: np.ndarray


@functools.cache
def rates_of(chip: str) -> Rates:
    """Returns the rates that were fitted for a chip."""
    fitted = importlib.resources.files("morphtools.costs").joinpath("tpu_cycles.json")
    return Rates(**json.loads(fitted.read_text())[chip])


def estimate(rates: Rates, ops: Ops, x: Any, y: Any) -> Any:
    """Returns each op's cycles at `x` input and `y` output channels, in NumPy or in TensorFlow."""
    xp: Any = _TF if tf.is_tensor(x) else np

    def padded(size: Any, tile: Any) -> Any:
        return xp.ceil(size / tile) * tile

    def laid_out(width: Any, lanes: Any) -> tuple[Any, Any, Any]:
        """Returns whether the batch is on the lanes, the padded width, and the padded batch."""
        wide, narrow = padded(width, lanes), padded(width, SUBLANES)
        long, short = padded(ops.batch, LANES), padded(ops.batch, SUBLANES)
        by_batch = narrow * long < wide * short
        return by_batch, xp.where(by_batch, narrow, wide), xp.where(by_batch, long, short)

    x = xp.where(ops.is_depthwise, y, x)
    x_by_batch, inputs, input_batch = laid_out(x, ops.input_lanes)
    y_by_batch, outputs, batch = laid_out(y, LANES)
    rate = xp.where(
        x_by_batch,
        xp.where(y_by_batch, rates.batch_batch, rates.batch_channels),
        xp.where(y_by_batch, rates.channels_batch, rates.channels_channels),
    )
    by_output = xp.where(ops.is_depthwise, rates.depthwise, rate * inputs)
    read, written = ops.pixels_in * inputs * input_batch, ops.pixels_out * outputs * batch
    far = xp.maximum(read - _NEAR_ELEMENTS, 0.0)
    moving = rates.read * read + rates.write * written
    return (
        rates.op + rates.far_read * far + xp.maximum(by_output * ops.work * outputs * batch, moving)
    )


class TpuCycles:
    """A `Cost` that rises in steps, and now and then falls, as a layer gets wider."""

    has_steps = True

    def __init__(self, network: Network, options: Options) -> None:
        products, batches = network.products, (network.graph.batch_size, options.inference_batch)
        self.nodes: Sequence[Node] = [each.node for each in products]
        self.widths = OpWidths(
            [(p.inputs, p.outputs) for p in products], len(network.channels.sizes)
        )
        self._rates = rates_of(chip_name(options.hardware))
        rows = np.array([_row(each, *batches) for each in products], np.float32)
        ops = Ops(*rows.reshape(-1, len(Ops._fields)).T)
        self._ops = ops._replace(is_depthwise=ops.is_depthwise > 0)

    def at(self, x: Any, y: Any) -> Any:
        """Returns each op's cycles at these widths."""
        return estimate(self._rates, self._ops, x, y)

    def slopes(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Returns what one more input, and one more output, costs each op over a whole step.

        The true slope is zero almost everywhere, and would tell training nothing.
        """
        xp: Any = _TF if tf.is_tensor(x) else np
        x, y = xp.maximum(x, 2.0), xp.maximum(y, 2.0)
        here = self.at(x, y)
        lower_x, lower_y = xp.maximum(x - LANES, 1.0), xp.maximum(y - LANES, 1.0)
        least = _LEAST_SLOPE * (here - self._rates.op)
        return (
            xp.maximum((here - self.at(lower_x, y)) / (x - lower_x), least / x),
            xp.maximum((here - self.at(x, lower_y)) / (y - lower_y), least / y),
        )

    def __call__(self, counts: np.ndarray) -> float:
        return float(self.each(counts).sum())

    def each(self, counts: np.ndarray) -> np.ndarray:
        return self.at(*self.widths(counts))

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        return self.widths.by_group(*self.slopes(*self.widths(counts)))

    def good_counts(self, sizes: np.ndarray, family: np.ndarray) -> np.ndarray:
        """Returns the counts worth cutting a family to, while the rest is whole, from the top down.

        Each is the widest that saves, for each channel since the last one, half of the average.
        """
        size = int(sizes[family][0])
        x, y = self.widths(sizes)
        dx, dy = (
            matrix @ np.append(family, False).astype(float)
            for matrix in (self.widths.x, self.widths.y)
        )
        touched = (dx != 0) | (dy != 0)
        removed = np.arange(size)[:, None]
        ops = Ops(*(column[touched] for column in self._ops))
        widths = (whole[touched] - removed * step[touched] for whole, step in ((x, dx), (y, dy)))
        costs = estimate(self._rates, ops, *widths).sum(1)
        worthwhile = 0.5 * (costs[0] - costs.min()) / size
        edges = [0]
        for cut in range(1, size):
            if costs[edges[-1]] - costs[cut] > worthwhile * (cut - edges[-1]):
                edges.append(cut)
        return size - np.array(edges)

    def dense_form(self, order: Sequence[int], fixed: np.ndarray) -> DenseForm:
        return _Stepped(self, DenseWidths(self.widths, order, fixed))


class _Stepped:
    """The dense form, whose term follows the average slope of the steps."""

    def __init__(self, cost: TpuCycles, widths: DenseWidths) -> None:
        self._cost, self._widths = cost, widths

    def cost(self, counts: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._cost.at(*self._widths.at(counts)))

    def term(self, counts: tf.Tensor, score_sums: tf.Tensor) -> tf.Tensor:
        by_x, by_y = self._cost.slopes(*self._widths.at(counts))
        dx, dy = self._widths.changes(score_sums)
        return tf.reduce_sum(by_x * dx + by_y * dy)


def _row(product: Product, traced_batch: int, batch: int) -> tuple[float, ...]:
    inputs, outputs = full_size(product.inputs), full_size(product.outputs)
    data, output = product.activations or (product.node.inputs[0], product.node.outputs[0])
    trips = product.trips or 1
    pixels_in = trips * data.size() / traced_batch / (outputs if product.is_channelwise else inputs)
    pixels_out = trips * output.size() / traced_batch / outputs
    # XLA packs the few channels of an image together with the kernel's taps.
    lanes = SUBLANES if inputs <= 4 and not product.is_channelwise else LANES
    return product.repeats, pixels_in, pixels_out, lanes, product.is_channelwise, batch
