"""Gives a kernel a low rank."""

import numpy as np

from tests.blobs import noise


def plant(kernel, first_axes, rank=3):
    """`first_axes` are those that the first factor has."""
    order = [*first_axes, *(axis for axis in range(len(kernel.shape)) if axis not in first_axes)]
    sizes = np.take(kernel.shape, order)
    rows, columns = np.prod(sizes[: len(first_axes)]), np.prod(sizes[len(first_axes) :])
    values = (noise(rows, rank) @ noise(rank, columns, seed=1) / np.sqrt(rows * rank)).astype("f4")
    kernel.assign(values.reshape(sizes).transpose(np.argsort(order)))
