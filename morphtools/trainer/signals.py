"""Holds Ctrl-C and SIGTERM back until a run has saved itself."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def held_signals(is_wanted: bool) -> Iterator[list[int]]:
    """Yields a list that takes the first signal, which has its usual effect when the block ends.

    A second signal has it at once.
    """
    caught: list[int] = []
    usual: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def hold(number: int, frame: Any) -> None:
        caught.append(number)
        restore()

    if is_wanted and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            # None stands for a handler from outside Python, which could not be put back.
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                usual[number] = signal.signal(number, hold)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
