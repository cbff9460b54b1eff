"""Imports TensorFlow for the command, without its start-up messages."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator

from morphtools._util import backend_check
from morphtools.errors import MorphtoolsError


def leave_jax(arguments: argparse.Namespace) -> None:
    """A command goes from files to files, which any backend reads. So only `shrink` needs JAX."""
    if not backend_check.wants_jax():
        return
    if getattr(arguments, "action", None) == "selftest":
        raise MorphtoolsError(
            "`morphtools tpu selftest` tries TensorFlow's way to a TPU, and Keras's backend is "
            "JAX. Set KERAS_BACKEND=tensorflow, or run examples/tpu_jax.py."
        )
    if arguments.command == "shrink":
        if arguments.dry_run:  # A job that is running may have the accelerators.
            os.environ["JAX_PLATFORMS"] = "cpu"
        return
    os.environ.update(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")
    os.environ.pop("XLA_FLAGS", None)  # TensorFlow aborts on a flag that only JAX knows.


def import_tensorflow() -> None:
    """Imports TensorFlow quietly, unless TF_CPP_MIN_LOG_LEVEL is set."""
    is_quiet = "TF_CPP_MIN_LOG_LEVEL" not in os.environ and "tensorflow" not in sys.modules
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with _held_messages() if is_quiet else contextlib.nullcontext():
        backend_check.check()
        import tensorflow as tf

        # Looking for accelerators has messages of its own.
        tf.config.list_physical_devices()


@contextlib.contextmanager
def _held_messages() -> Iterator[None]:
    """Drops what native code writes before it reads the log level, unless the block crashes."""
    sys.stderr.flush()
    usual = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        has_crashed = False
        try:
            yield
        except (ImportError, OSError, RuntimeError):
            has_crashed = True
            raise
        finally:
            sys.stderr.flush()
            os.dup2(usual, 2)
            os.close(usual)
            if has_crashed:
                held.seek(0)
                shutil.copyfileobj(held, sys.stderr.buffer)
