"""Reaches a Cloud TPU, and compiles for one without having it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from morphtools.cloud.compiling import compile_model
    from morphtools.cloud.connecting import connect
    from morphtools.cloud.health import status

__all__ = ["compile_model", "connect", "status"]

# Loaded on first use, so that the compiler's process does not import TensorFlow.
_HOMES = {"compile_model": "compiling", "connect": "connecting", "status": "health"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"morphtools.cloud.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'morphtools.cloud' has no attribute {name!r}")
