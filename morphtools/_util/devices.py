"""Keeps what is peculiar to an accelerator out of measurements and messages."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from morphtools.errors import OutOfMemoryError, cause_of


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Rewords what TensorFlow raises when a device is full."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        # Keras puts its own lines around TensorFlow's.
        said = re.search(r"OOM when[^\n\x1b]*", error.message)
        raise OutOfMemoryError(
            "The device ran out of memory. Free it of other programs, use smaller examples or "
            "batches, or run on the CPU with CUDA_VISIBLE_DEVICES=-1. TensorFlow says: "
            f"{said[0] if said else cause_of(error)}"
        ) from error


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off. Its products keep three digits, which hides whether a cut is exact."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)
