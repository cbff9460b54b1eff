"""Makes more images out of a few. Any change will do, since the teacher sees the same one."""

from collections.abc import Callable

from keras import ops

from morphtools.keras_compat.protocols import Nest
from morphtools.outputs.distances import Tensor

_LEAST_SIDE, _MOST_COLOURS = 8, 4
_MOST_SHIFT = 0.25


def varied(x: Nest, uniform: Callable[[list[Tensor]], Tensor]) -> Nest:
    """Flips and shifts a batch of images, and pastes parts of some into others.

    Anything but one batch of images, with the channels last, is returned as it is.
    """
    if not ops.is_tensor(x) or len(x.shape) != 4 or None in tuple(x.shape[1:]):
        return x
    height, width, colours = x.shape[1:]
    if min(height, width) < _LEAST_SIDE or colours > _MOST_COLOURS:
        return x
    draws = uniform([7, ops.shape(x)[0], 1, 1, 1])
    flips, pastes, top, left, size, down, right = ops.unstack(draws, 7)

    x = ops.where(flips < 0.5, x[:, :, ::-1], x)
    shifts = (
        ops.cast((2 * draw[0, 0, 0, 0] - 1) * _MOST_SHIFT * length, "int32")
        for draw, length in ((down, height), (right, width))
    )
    x = ops.roll(x, list(shifts), [1, 2])
    rows, columns = (ops.arange(each, dtype="float32") / (each - 1) for each in (height, width))
    is_inside = ops.abs(rows[:, None, None] - top) < size / 2
    is_inside &= ops.abs(columns[:, None] - left) < size / 2
    return ops.where(is_inside & (pastes < 0.5), x[::-1], x)
