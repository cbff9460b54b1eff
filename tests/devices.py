"""Two logical CPUs, and strategies over them. Import this before TensorFlow runs anything."""

import functools
import os
import tempfile

import numpy as np
import tensorflow as tf

# Should anything load libtpu, this keeps it from asking a cloud metadata host.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Tests, and the processes that they start, keep their timings out of the user's cache.
_CACHE = tempfile.TemporaryDirectory()
os.environ["MORPHTOOLS_CACHE"] = _CACHE.name

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
CPUS = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(2)]


@functools.cache
def mirrored_strategy():
    # One for the whole process, since the collective keys of two would clash.
    return tf.distribute.MirroredStrategy(CPUS)


class _TwoCoreResolver(tf.distribute.cluster_resolver.TPUClusterResolver):
    """Reports two TPU cores. With the name "local" a resolver makes no network call."""

    def get_tpu_system_metadata(self):
        names = [cpu.replace("CPU", "TPU") for cpu in CPUS]
        devices = [tf.config.LogicalDevice(name, "TPU") for name in names]
        return tf.tpu.experimental.TPUSystemMetadata(
            num_cores=2, num_hosts=1, num_of_cores_per_host=2, topology=None, devices=devices
        )


def tracing_tpu_strategy():
    """A real TPUStrategy with its variables on the CPUs. It can trace a step, not run it."""
    strategy = tf.distribute.TPUStrategy(_TwoCoreResolver("local"))
    strategy.extended._tpu_devices = np.array([[cpu] for cpu in CPUS], object)
    # There is no TPU to send batches ahead to.
    on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    distribute = strategy.experimental_distribute_dataset
    strategy.experimental_distribute_dataset = functools.partial(distribute, options=on_host)
    return strategy
