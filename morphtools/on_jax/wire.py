"""The messages between a process and its child. Both ends of the pipes are our own."""

import io
import pickle
import struct
import sys
from typing import IO, Any

import cloudpickle
import numpy as np

_LENGTH = struct.Struct("<Q")


class Pickler(cloudpickle.Pickler):
    """Pickles by value what the other side could not import, and JAX's arrays as NumPy's."""

    def reducer_override(self, thing: object) -> Any:
        if "jax" in sys.modules and isinstance(thing, sys.modules["jax"].Array):
            return np.asarray, (np.asarray(thing),)
        return super().reducer_override(thing)


def dumps(thing: object) -> bytes:
    """Returns a pickle for the other side."""
    Pickler(buffer := io.BytesIO()).dump(thing)
    return buffer.getvalue()


def write(pipe: IO[bytes], kind: str, content: bytes) -> None:
    """Sends one message."""
    for part in (kind.encode(), content):
        pipe.write(_LENGTH.pack(len(part)))
        pipe.write(part)
    pipe.flush()


def read(pipe: IO[bytes]) -> tuple[str, bytes]:
    """Returns the next message. Raises `EOFError` if the other side is gone."""

    def exactly(count: int) -> bytes:
        if len(found := pipe.read(count)) < count:
            raise EOFError
        return found

    kind, content = (exactly(*_LENGTH.unpack(exactly(_LENGTH.size))) for _ in range(2))
    return kind.decode(), content


loads = pickle.loads
