"""Makes the distribution strategy for a TPU, for several workers, or for local devices."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from morphtools._util import backend_check
from morphtools.cloud import workers
from morphtools.cloud.health import Node
from morphtools.errors import MorphtoolsError, cause_of, check_amount

_INSTALL = (
    "pip uninstall -y tensorflow && "
    "pip install --force-reinstall --no-deps tensorflow-tpu==2.20.0 libtpu==0.0.14"
)


def connect(
    tpu: str | None = None,
    *,
    devices: Sequence[str] | str | None = None,
    zone: str | None = None,
    project: str | None = None,
    credentials: Any = None,
    discovery_url: str | None = None,
    timeout: float = 1200,
) -> tf.distribute.Strategy:
    """Returns a strategy to build or load the model under. Call it before TensorFlow runs anything.

    With no `tpu` and no `devices`, that is one over the workers of TF_CONFIG if it is set, and
    otherwise over the GPUs, or the default strategy. What is asked for is never replaced by a CPU.

    Args:
        tpu: "local" on a TPU VM, or the name of a TPU or a pod, or the grpc:// addresses of its
            workers, joined by commas.
        devices: Local devices, such as ["GPU:0", "GPU:1"], or a type for all of it, such as "GPU".
        zone: Of a named TPU, like `project`. By default those of this Compute Engine machine.
        credentials: Of google-auth. By default the application's default ones.
        discovery_url: Where the Cloud TPU API describes itself, if not at Google's address.
        timeout: The seconds to wait for a named TPU to be ready, and for its workers to answer.

    Raises:
        MorphtoolsError: Names what is missing, and the remedy.
    """
    backend_check.only_tensorflow("cloud.connect", "Use keras.distribution.")
    if not is_shared(tpu, devices, zone, project):
        return _local_devices(devices)
    if tpu is None:
        return _workers()
    resolver_class = tf.distribute.cluster_resolver.TPUClusterResolver
    if tpu.lower() == "local":
        _check_local_install()
        return _start(resolver_class("local"))
    check_amount("timeout", timeout)
    deadline = time.monotonic() + timeout
    if tpu.startswith("grpc://"):
        return _start(resolver_class(tpu), deadline)
    node = Node(tpu, zone, project, credentials, discovery_url)
    node.wait(timeout, functools.partial(workers.check_runtime, tpu))
    return _start(resolver_class(**node.arguments()), deadline)


def is_shared(
    tpu: str | None, devices: Sequence[str] | str | None, zone: str | None, project: str | None
) -> bool:
    """Checks `connect`'s arguments, and returns whether it would reset a TPU or join workers."""
    if tpu is None:
        if zone or project:
            raise MorphtoolsError("zone and project belong to a named TPU. Give its name as tpu.")
        return devices is None and _has_workers()
    if devices is not None:
        raise MorphtoolsError("Ask for either a tpu or devices, not both.")
    if not tpu:
        raise MorphtoolsError('tpu is empty. Give "local" on a TPU VM, or the name of a TPU.')
    return True


def _start(resolver: Any, deadline: float | None = None) -> tf.distribute.Strategy:
    """Starts a TPU. A remote one has a `deadline`, by which its workers must have answered."""
    try:
        if deadline is not None:
            addresses = resolver.cluster_spec().job_tasks(resolver.get_job_name())
            workers.wait_for(addresses, deadline - time.monotonic())
            tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except MorphtoolsError:
        raise
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise MorphtoolsError(
            f"The TPU could not be started ({cause_of(error)}). Check that no other process holds "
            "it. From v5e on, set NEXT_PLUGGABLE_DEVICE_USE_C_API=true and "
            "TF_PLUGGABLE_DEVICE_LIBRARY_PATH to libtpu.so, and for a pod TPU_LOAD_LIBRARY=0."
        ) from error


def _check_local_install() -> None:
    if not _is_installed("tensorflow-tpu"):
        raise MorphtoolsError(f"This TensorFlow has no TPU kernels. On a TPU VM: {_INSTALL}")
    if _is_installed("tensorflow"):
        raise MorphtoolsError(
            f"tensorflow is installed beside tensorflow-tpu, and overwrites it. {_INSTALL}"
        )
    if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
        raise MorphtoolsError("libtpu is missing: pip install libtpu==0.0.14")


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def _has_workers() -> bool:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster", {})
        if cluster and config["task"]["index"] >= len(cluster[config["task"]["type"]]):
            raise ValueError("its task is not in its cluster")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MorphtoolsError(
            f"TF_CONFIG cannot be read ({error!r}). Expected JSON such as "
            '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return bool(cluster)


def _workers() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise MorphtoolsError(
            f"The workers of TF_CONFIG could not be joined: {error} Call connect first, before "
            "TensorFlow runs anything."
        ) from error


def _local_devices(wanted: Sequence[str] | str | None) -> tf.distribute.Strategy:
    present = [each.name.removeprefix("/device:") for each in tf.config.list_logical_devices()]
    if wanted is None:
        gpus = [name for name in present if name.startswith("GPU:")]
        if len(gpus) > 1:
            return tf.distribute.MirroredStrategy(gpus)
        return tf.distribute.get_strategy()
    chosen = chosen_devices(wanted, [name for name in present if not name.startswith("TPU")])
    if len(chosen) == 1:
        return tf.distribute.OneDeviceStrategy(chosen[0])
    return tf.distribute.MirroredStrategy(chosen)


def chosen_devices(wanted: Sequence[str] | str, present: Sequence[str]) -> list[str]:
    """Returns those of the devices, such as "GPU:0", that are asked for by name or by type."""
    chosen = []
    for given in [wanted] if isinstance(wanted, str) else wanted:
        name = given.upper().removeprefix("/").removeprefix("DEVICE:")
        found = [each for each in present if name in (each, each.partition(":")[0])]
        if not found:
            raise MorphtoolsError(
                f"There is no device {given!r} to use here. Found {', '.join(present)}. For a TPU, "
                'ask for tpu="local".'
            )
        chosen += found
    if not chosen:
        raise MorphtoolsError(f"devices is empty. Expected some of {', '.join(present)}.")
    return list(dict.fromkeys(chosen))
