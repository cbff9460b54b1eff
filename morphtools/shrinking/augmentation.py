"""Makes more images out of a few. Any change will do, since the teacher sees the same one."""

import tensorflow as tf

from morphtools.keras_compat.protocols import Nest

_LEAST_SIDE, _MOST_COLOURS = 8, 4
_MOST_SHIFT = 0.25


def varied(x: Nest, step: tf.Tensor) -> Nest:
    """Flips and shifts a batch of images, and pastes parts of some into others.

    Anything but one batch of images, with the channels last, is returned as it is.
    """
    if not isinstance(x, tf.Tensor) or x.shape.rank != 4 or not x.shape[1:].is_fully_defined():
        return x
    height, width, colours = x.shape[1:]
    if min(height, width) < _LEAST_SIDE or colours > _MOST_COLOURS:
        return x
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    seed = tf.stack([tf.cast(step, tf.int32), tf.cast(replica, tf.int32)])
    draws = tf.random.stateless_uniform([7, tf.shape(x)[0], 1, 1, 1], seed)
    flips, pastes, top, left, size, down, right = tf.unstack(draws)

    x = tf.where(flips < 0.5, x[:, :, ::-1], x)
    shifts = (2 * tf.stack([down[0, 0, 0, 0], right[0, 0, 0, 0]]) - 1) * _MOST_SHIFT
    x = tf.roll(x, tf.cast(shifts * [height, width], tf.int32), [1, 2])
    rows, columns = tf.linspace(0.0, 1.0, height)[:, None, None], tf.linspace(0.0, 1.0, width)
    is_inside = (tf.abs(rows - top) < size / 2) & (tf.abs(columns[:, None] - left) < size / 2)
    return tf.where(is_inside & (pastes < 0.5), x[::-1], x)
