"""Starts the process that runs Keras on TensorFlow, and has it do tasks. One serves all calls."""

import atexit
import contextlib
import inspect
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from morphtools.errors import MorphtoolsError, printable
from morphtools.on_jax import wire

_SETTINGS = {
    "KERAS_BACKEND": "tensorflow",
    "KERAS_NNX_ENABLED": "false",
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOAD_LIBRARY": "0",
    "TPU_SKIP_MDS_QUERY": "1",
}
# They are meant for the parent's devices. TensorFlow aborts on a flag that only JAX knows.
_LEFT_OUT = ("TF_CONFIG", "TF_PLUGGABLE_DEVICE", "NEXT_PLUGGABLE_DEVICE", "XLA_FLAGS")
_START = "from morphtools.on_jax import server; server.main()"
_LOCK, _KEYS = threading.RLock(), itertools.count()
_RUNNING: dict[int, "Child"] = {}
# What answers the child's questions, by the key that those start with.
ANSWERERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_key() -> int:
    """Returns a number by which both processes can know something."""
    return next(_KEYS)


def current() -> "Child":
    """Returns this process's child, which may still be starting."""
    with _LOCK:
        if (found := _RUNNING.get(os.getpid())) is None or not found.is_alive:
            found = _RUNNING[os.getpid()] = Child()
        return found


class Child:
    """A process on the CPU. It ends with its parent, and with any task that is interrupted."""

    def __init__(self) -> None:
        own = {name: v for name, v in os.environ.items() if not name.startswith(_LEFT_OUT)}
        path = os.pathsep.join(each or os.getcwd() for each in sys.path)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._released: list[int] = []
        self._parent = os.getpid()
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"TF_CPP_MIN_LOG_LEVEL": "3", **own, **_SETTINGS, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        atexit.register(self.stop)

    @property
    def is_alive(self) -> bool:
        """Whether it can take a task."""
        return self._parent == os.getpid() and self.process.poll() is None

    def keep_for(self, owner: object, key: int) -> None:
        """Has it forget what it keeps under `key`, with the first task after `owner` is gone."""
        weakref.finalize(owner, self._released.append, key)

    def stop(self) -> None:
        """Ends it at once."""
        if self._parent == os.getpid():
            self.process.kill()
            self.process.wait()
            for each in (self.process.stdin, self.process.stdout, self._log):
                with contextlib.suppress(OSError):
                    each.close()

    def call(
        self, function: Callable[..., Any], *args: object, meanwhile: Callable[[], object] = bool
    ) -> Any:
        """Returns `function(*args)` as the child computes it, or raises its error."""
        try:
            task = wire.dumps((function, args))
        except Exception as error:  # Pickling runs the user's code.
            raise MorphtoolsError(
                f"An argument cannot be sent to the process that analyses the model: {error}"
            ) from error
        with _LOCK:
            released = [self._released.pop() for _ in range(len(self._released))]
            context = os.getcwd(), sys.path, sys.stderr.isatty(), released
            try:
                self._write("task", (*context, task))
                meanwhile()
                kind, content, warned = self._wait()
            except BaseException:
                self.stop()
                raise
        for message, category in warned:
            warnings.warn(message, category, stacklevel=_depth_of_caller())
        if kind == "error":
            raise content
        return content

    def _wait(self) -> tuple[str, Any, list[Any]]:
        warned = []
        while True:
            try:
                kind, packed = wire.read(self.process.stdout)
            except EOFError:
                raise self._death() from None
            content = wire.loads(packed)
            if kind == "text":
                print(content[1], end="", file=getattr(sys, content[0]), flush=True)
            elif kind == "warning":
                warned.append(content)
            elif kind == "question":
                answerer = ANSWERERS.get(content[0])
                self._write("answer", answerer and answerer.answer(*content[1:]))
            else:
                return kind, content, warned

    def _write(self, kind: str, content: object) -> None:
        try:
            wire.write(self.process.stdin, kind, wire.dumps(content))
        except BrokenPipeError:
            raise self._death() from None

    def _death(self) -> MorphtoolsError:
        status = self.process.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        why = "It was killed, as happens when memory runs out." if status == -9 else printable(last)
        return MorphtoolsError(
            f"The process that analyses the model ended with status {status}. {why}".strip()
        )


def _depth_of_caller() -> int:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    are_ours = [each.f_globals.get("__name__", "").startswith("morphtools.") for each in frames]
    return [*are_ours, False].index(False)
