"""Keeps work on the client of a cluster.

Connecting to a TPU pod makes its first worker the default device. That machine has another disk,
and cannot call this process's Python.
"""

import contextlib

import tensorflow as tf

_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def device() -> str | None:
    """Returns this process's CPU if it is connected to remote workers, and otherwise None."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return None
    names = [each.name for each in tf.config.list_logical_devices("CPU")]
    has_workers = any(not name.startswith("/job:localhost/") for name in names)
    return _DEVICE if has_workers and _DEVICE in names else None


def scope() -> contextlib.AbstractContextManager[None]:
    """Places ops in this process."""
    return tf.device(name) if (name := device()) else contextlib.nullcontext()


def checkpoint_options() -> tf.train.CheckpointOptions:
    """Returns the options with which this process reads and writes a checkpoint's files."""
    return tf.train.CheckpointOptions(experimental_io_device=device())
