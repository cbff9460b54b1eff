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
    # A client's own devices are listed without a job. A worker among workers has no such ones.
    have_jobs = {each.name.startswith("/job:") for each in tf.config.list_logical_devices("CPU")}
    return _DEVICE if have_jobs == {True, False} else None


def scope() -> contextlib.AbstractContextManager[None]:
    """Places ops in this process."""
    return tf.device(name) if (name := device()) else contextlib.nullcontext()


def workers_answer() -> bool:
    """Returns whether each remote worker, if there are any, still runs an op."""
    try:
        for each in tf.config.list_logical_devices("CPU") if device() else ():
            with tf.device(each.name):
                tf.add(0, 0).numpy()
    except (tf.errors.OpError, RuntimeError):
        return False
    return True


def checkpoint_options() -> tf.train.CheckpointOptions:
    """Returns the options with which this process reads and writes a checkpoint's files."""
    return tf.train.CheckpointOptions(experimental_io_device=device())
