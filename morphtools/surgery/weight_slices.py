"""The part of each weight that a cut keeps."""

from collections.abc import Sequence

import numpy as np

from morphtools.channels.channel_map import ChannelMap
from morphtools.graph.flat import Weight

# For each axis of a weight that shrinks, the positions that stay. The groups of a grouped
# convolution keep different inputs, so there they have a column for each output that stays.
Kept = dict[int, np.ndarray]


def kept_parts(channels: ChannelMap, keep: np.ndarray) -> dict[Weight, Kept]:
    """Returns the part of each weight that stays under the mask `keep`."""
    parts = {}
    for weight, axes in channels.weights.items():
        masks = {index: keep[axis.ids] for index, axis in axes.items()}
        parts[weight] = {i: np.flatnonzero(mask) for i, mask in masks.items() if not mask.all()}
    for weight, groups in channels.grouped.items():
        last = len(weight.shape) - 1
        rows = np.stack([np.flatnonzero(keep[group.ids]) for group in groups], 1)
        if len(rows) < weight.shape[-2]:
            outputs = keep[channels.weights[weight][last].ids].sum()
            parts[weight][last - 1] = np.repeat(rows, outputs // len(groups), 1)
    return parts


def take(array: np.ndarray, kept: Kept) -> np.ndarray:
    """Returns the part of an array that stays."""
    for axis, indices in sorted(kept.items(), key=lambda item: item[1].ndim):
        if indices.ndim == 1:
            array = np.take(array, indices, axis)
        elif axis == array.ndim - 1:
            # A factored optimizer slot, which is a mean over the outputs.
            array = array[..., indices].mean(-1)
        else:
            array = array[..., indices, np.arange(indices.shape[1])]
    return array


def kept_shape(shape: Sequence[int], kept: Kept) -> list[int]:
    """Returns the shape of that part."""
    return [len(kept[axis]) if axis in kept else size for axis, size in enumerate(shape)]
