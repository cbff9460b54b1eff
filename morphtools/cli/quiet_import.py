"""Imports TensorFlow for the command, without its start-up messages."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator

from morphtools._util import backend_check
from morphtools.errors import MorphtoolsError


def leave_jax(command: str, action: str | None) -> None:
    """A command goes from files to files, which any backend reads. So it runs on TensorFlow."""
    if not backend_check.wants_jax():
        return
    if command == "shrink" or action == "selftest":
        raise MorphtoolsError(
            f"`morphtools {' '.join(filter(None, (command, action)))}` trains on TensorFlow, and "
            "Keras's backend is JAX. Set KERAS_BACKEND=tensorflow, or to train on JAX's devices "
            "call shrink from Python."
        )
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
