"""Small programs that show how a runtime behaves, whatever the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from morphtools.runtimes.program import Program

KINDS = ("convolution", "depthwise", "dense")

_STEPS = (32, 16, 8, 4)
_BASES = (64, 128, 192)
WIDTHS = (*_STEPS, *_BASES, *(base + step for base in _BASES[:2] for step in _STEPS))


class Step(NamedTuple):
    """A kernel computes whole blocks of `size` output channels, and never fewer than `least`."""

    size: int
    least: int


# Where nothing can be measured: the floats of two NEON registers, or of one of AVX2.
USUAL_STEP = Step(8, 8)


def empty() -> Program:
    """Returns a program that costs only its call."""
    return Program(lambda x: [-x], [tf.TensorSpec([1])])


def yardstick() -> Program:
    """Returns a program whose time shows how fast the machine is just now."""
    return probe("convolution", 256)


def probe(kind: str, width: int) -> Program:
    """Returns one product of a kind, with this many output channels."""
    data, shape, function = {
        "convolution": ((1, 28, 28, 32), (3, 3, 32, width), tf.nn.conv2d),
        "depthwise": ((1, 28, 28, width), (5, 5, width, 1), tf.nn.depthwise_conv2d),
        "dense": ((256, 256), (256, width), None),
    }[kind]
    with tf.init_scope():
        kernel = tf.Variable(np.full(shape, 0.01, np.float32), trainable=False)

    def run(x: tf.Tensor) -> list[tf.Tensor]:
        return [function(x, kernel, [1] * 4, "SAME") if function else tf.matmul(x, kernel)]

    return Program(run, [tf.TensorSpec(data)])


def step_of(seconds: Sequence[float]) -> Step:
    """Finds a kernel's step from its times at `WIDTHS`.

    That is the finest one whose multiples lie on the line through the multiples of 64.
    """
    times = dict(zip(WIDTHS, seconds, strict=True))
    slope, start = np.polyfit(_BASES, [times[base] for base in _BASES], 1)
    if slope * _BASES[-1] < 0.3 * times[_BASES[-1]]:
        return USUAL_STEP  # The device is too fast for the probe to tell.
    size = _BASES[0]
    for step in _STEPS:
        widths = [base + step for base in _BASES[:2]]
        if np.mean([times[w] - start - slope * w for w in widths]) > 0.5 * step * slope:
            break
        size = step
    has_half = times.get(size // 2, np.inf) < 0.8 * times[size]
    return Step(size, size // 2 if has_half else size)
