"""The child's main loop. It does one task at a time, and ends when its parent's pipe closes."""

import builtins
import io
import os
import queue
import signal
import sys
import threading
import traceback
import warnings
from typing import Any

from morphtools.errors import MorphtoolsError
from morphtools.on_jax import wire

_TASKS, _ANSWERS = queue.SimpleQueue[bytes](), queue.SimpleQueue[bytes]()
_SENDING, _ASKING = threading.Lock(), threading.Lock()
_PIPES: list[Any] = []
# What the tasks keep for the parent, by its keys.
KEPT: dict[int, Any] = {}


def ask(*question: object) -> Any:
    """Returns the parent's answer. The threads of a dataset call this too."""
    with _ASKING:
        _send("question", question)
        return wire.loads(_ANSWERS.get())


def _send(kind: str, content: object) -> None:
    packed = wire.dumps(content)
    with _SENDING:
        wire.write(_PIPES[0], kind, packed)


class _Forwarded(io.TextIOBase):
    """Stands for one of the parent's streams, which in a notebook is no file."""

    encoding = "utf-8"

    def __init__(self, name: str, is_terminal: bool) -> None:
        self._name, self._is_terminal = name, is_terminal

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        _send("text", (self._name, text))
        return len(text)


def _listen(pipe: Any) -> None:
    try:
        while True:
            kind, content = wire.read(pipe)
            (_TASKS if kind == "task" else _ANSWERS).put(content)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)  # The main thread may be busy for minutes.


def _warn(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    _send("warning", (str(message), _built_in(category)))


def _built_in(kind: type) -> type:
    """A class of the user's must not go back: unpickling it would overwrite the original."""
    return next(each for each in kind.__mro__ if each.__module__ == builtins.__name__)


def _portable(error: Exception) -> Exception:
    if isinstance(error, MorphtoolsError | OSError):
        return error
    text = "".join(traceback.format_exception(error))
    return RuntimeError(f"This failed in the process that analyses the model:\n{text}")


def _run(content: bytes) -> None:
    folder, sys.path[:], is_terminal, released, task = wire.loads(content)
    os.chdir(folder)
    for key in released:
        KEPT.pop(key, None)
    sys.stdout, sys.stderr = _Forwarded("stdout", False), _Forwarded("stderr", is_terminal)
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)  # The parent's filters decide.
        warnings.showwarning = _warn
        function, args = wire.loads(task)
        _send("result", function(*args))


def main() -> None:
    """Serves the parent, on the standard input and output that it was given."""
    _PIPES.append(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Native code prints there too.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_listen, args=[os.fdopen(os.dup(0), "rb")], daemon=True).start()
    import morphtools.on_jax.tasks  # noqa: F401  While the parent prepares the first.

    while True:
        content = _TASKS.get()
        try:
            _run(content)
        except Exception as error:  # The parent raises it.
            _send("error", _portable(error))
