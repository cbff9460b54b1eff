"""Keeps what is peculiar to an accelerator out of measurements and messages."""

import contextlib
import re
from collections.abc import Iterator

import keras
import tensorflow as tf

from morphtools.errors import OutOfMemoryError, cause_of


def strategy_of(model: object) -> tf.distribute.Strategy:
    """Returns the strategy that a model was built under. For one of JAX that is the default."""
    return getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()


def replicas_of(model: object) -> int:
    """Returns into how many parts a batch is split."""
    if keras.backend.backend() == "tensorflow" or not (found := keras.distribution.distribution()):
        return strategy_of(model).num_replicas_in_sync
    return int(found.device_mesh.shape[found.device_mesh.axis_names.index(found.batch_dim_name)])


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
