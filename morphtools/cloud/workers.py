"""Checks that the workers of a remote TPU can serve this TensorFlow, before it commits to them."""

import contextlib
import re
from collections.abc import Sequence

import grpc
import tensorflow as tf

from morphtools.errors import MorphtoolsError, abridge

_RUNTIME = re.compile(r"tpu-vm-tf-(?P<release>\d+\.\d+)\.\d+(?P<variant>.*)")
# What a joining client asks first. Its request is an empty message.
_GET_STATUS = "/tensorflow.WorkerService/GetStatus"
_CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 5000))
_LEAST_SECONDS = 1.0


def check_runtime(tpu: str, runtime: str) -> None:
    """Raises unless a node's `runtimeVersion` starts servers of this TensorFlow's release."""
    found, ours = _RUNTIME.fullmatch(runtime), ".".join(tf.__version__.split(".")[:2])
    if found is None:
        problem = "which is not one of TensorFlow's"
    elif found["release"] != ours:
        problem = f"whose TensorFlow is {found['release']}"
    elif "-pod" not in found["variant"]:
        problem = "which is for one VM and not for a pod"
    else:
        return
    raise MorphtoolsError(
        f"TPU {tpu!r} has the runtime {runtime}, {problem}. This is TensorFlow {tf.__version__}, "
        f"which needs tpu-vm-tf-{ours}.*-pod-pjrt. On a single TPU VM, run there with "
        'tpu="local". On a pod, start a server of this TensorFlow on each worker, and give their '
        'grpc:// addresses as tpu: see "When the runtime does not match" in docs/tpu.md.'
    )


def wait_for(addresses: Sequence[str], seconds: float) -> None:
    """Returns once each address answers as a TensorFlow server. TensorFlow would wait for ever."""
    seconds = max(seconds, _LEAST_SECONDS)
    with contextlib.ExitStack() as stack:
        calls = {}
        for address in dict.fromkeys(addresses):
            channel = stack.enter_context(grpc.insecure_channel(address, _CHANNEL_OPTIONS))
            ask = channel.unary_unary(_GET_STATUS)
            calls[address] = ask.future(b"", timeout=seconds, wait_for_ready=True)
        codes = {address: call.code() for address, call in calls.items()}
    failures = [f"{at} ({code.name})" for at, code in codes.items() if code != grpc.StatusCode.OK]
    if failures:
        raise MorphtoolsError(
            f"{len(failures)} of the TPU's {len(codes)} workers did not answer as a TensorFlow "
            f"server within {seconds:.0f} s: {abridge(failures)}. Check that each runs one, and "
            "that this machine is in their network, with that port open."
        )
