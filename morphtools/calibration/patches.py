"""The patches that a convolution multiplies by its kernel, at chosen output positions."""

import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from morphtools.channels.layouts import Layout
from morphtools.graph.flat import Node

Sizes = tuple[int, ...]


class Window(NamedTuple):
    """How a convolution moves over the spatial axes. `padding` is its name, or what goes first."""

    sizes: Sizes
    strides: Sizes
    dilations: Sizes
    padding: str | Sizes
    is_transposed: bool

    @classmethod
    def of(cls, node: Node, at: Layout) -> "Window":
        """Reads a convolution's attributes."""
        sizes = tuple(size or 1 for size in (at.kernel.shape or ())[:-2])
        spatial = [axis for axis in range(1, len(sizes) + 2) if axis != at.data_axis]
        strides, dilations = (
            tuple(node.attr(name)[axis] for axis in spatial) for name in ("strides", "dilations")
        )
        if (padding := node.attr("padding")) == "EXPLICIT":
            padding = tuple(node.attr("explicit_paddings")[2 * axis] for axis in spatial)
        return cls(sizes, strides, dilations, padding, at.is_transposed)


def patches(window: Window, data: tf.Tensor, positions: Sizes, rows: np.ndarray) -> tf.Tensor:
    """Returns a tensor of (row, tap, channel).

    Args:
        data: The convolution's input, with the channels last.
        positions: The shape of its output without the channels, into which `rows` are flat indices.
    """
    count, *sizes, channels = data.shape
    examples, places = np.divmod(rows, math.prod(positions[1:]))
    sources = _sources(window, tuple(sizes), positions[1:])[places]
    pixels = math.prod(sizes)
    flat = tf.raw_ops.Reshape(tensor=data, shape=(count * pixels, channels))
    padded = tf.raw_ops.Pad(input=flat, paddings=((0, 1), (0, 0)))
    indices = np.where(sources < 0, count * pixels, sources + (examples * pixels)[:, None])
    return tf.raw_ops.GatherV2(params=padded, indices=indices, axis=0)


@functools.lru_cache(16)
def _sources(window: Window, inputs: Sizes, outputs: Sizes) -> np.ndarray:
    """Returns for each output position and tap the flat position that it reads, or -1."""
    sizes, strides, dilations = map(np.array, window[:3])
    wide, narrow = map(np.array, (outputs, inputs) if window.is_transposed else (inputs, outputs))
    if isinstance(window.padding, str):
        missing = (narrow - 1) * strides + (sizes - 1) * dilations + 1 - wide
        padding = np.maximum(missing, 0) // 2 * (window.padding == "SAME")
    else:
        padding = np.array(window.padding)
    places = np.indices(outputs).reshape(len(sizes), -1).T[:, None]
    taps = np.indices(window.sizes).reshape(len(sizes), -1).T * dilations
    if window.is_transposed:
        sources, between = np.divmod(places + padding - taps, strides)
        sources[between != 0] = -1
    else:
        sources = places * strides - padding + taps
    flat = np.ravel_multi_index(tuple(np.moveaxis(sources, -1, 0)), inputs, "clip")
    return np.where(((sources < 0) | (sources >= inputs)).any(-1), -1, flat).astype(np.int32)
