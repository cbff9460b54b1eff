"""The patches that a convolution multiplies by its kernel, at chosen output positions."""

import numpy as np

from morphtools.channels.layouts import Layout
from morphtools.graph.flat import Node


def patches(
    node: Node, at: Layout, data: np.ndarray, sizes: tuple[int, ...], rows: np.ndarray
) -> np.ndarray:
    """Returns an array of (row, tap, channel).

    Args:
        data: The convolution's input.
        sizes: The shape of its output without the channels, into which `rows` are flat indices.
    """
    spatial = [axis for axis in range(1, data.ndim) if axis != at.data_axis]
    window = np.array((at.kernel.shape or ())[:-2])
    strides, dilations = (np.take(node.attr(name), spatial) for name in ("strides", "dilations"))
    data = np.moveaxis(data, at.data_axis, -1)
    wide, narrow = np.array(data.shape[1:-1]), np.array(sizes[1:])
    if at.is_transposed:
        wide, narrow = narrow, wide
    if node.attr("padding") == "EXPLICIT":
        padding = np.take(node.attr("explicit_paddings")[::2], spatial)
    else:
        missing = (narrow - 1) * strides + (window - 1) * dilations + 1 - wide
        padding = np.maximum(missing, 0) // 2 * (node.attr("padding") == "SAME")

    examples, *places = np.unravel_index(rows, sizes)
    outputs = np.stack(places, -1)[:, None]
    taps = np.indices(window.tolist()).reshape(len(window), -1).T * dilations
    if at.is_transposed:
        sources, between = np.divmod(outputs + padding - taps, strides)
        sources[between != 0] = -1
    else:
        sources = outputs * strides - padding + taps
    is_outside = ((sources < 0) | (sources >= data.shape[1:-1])).any(-1)
    sources[is_outside] = 0
    found = data[(examples[:, None], *np.moveaxis(sources, -1, 0))]
    found[is_outside] = 0
    return found
