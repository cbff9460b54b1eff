"""Reads a batch of JPEGs that need no rotation or colour conversion, outside Python's lock.

The pixels are those that Pillow gives, since both call libjpeg-turbo. But Pillow's threads wait for
each other, and stream at under half of this rate on two cores already.
"""

import functools
import os
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from morphtools._util import client


def read(paths: Iterable[str], shape: tuple[int, int, int], rescale: float) -> np.ndarray:
    """Returns the images at this height, width and number of channels, times `rescale`."""
    # The caller holds a thread of TensorFlow's pool, and could wait for ever on a full one.
    with client.scope(), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return np.asarray(_reader(shape, rescale)(tf.constant(list(map(os.fsencode, paths)))))


@functools.cache
def _reader(shape: tuple[int, int, int], rescale: float) -> Callable[[tf.Tensor], tf.Tensor]:
    def one(path: tf.Tensor) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(tf.io.read_file(path), shape[2], dct_method="INTEGER_ACCURATE")
        resized = tf.image.resize(pixels, shape[:2])
        return resized if rescale == 1 else resized * rescale

    @tf.function(autograph=False)
    def batch(paths: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(one, paths, fn_output_signature=tf.TensorSpec(shape))

    return batch.get_concrete_function(tf.TensorSpec([None], tf.string))
