"""Reaches a Cloud TPU, and compiles for one without having it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from morphtools.cloud.health import status
    from morphtools.cloud.model_step import compile_model
    from morphtools.cloud.strategy import connect

__all__ = ["compile_model", "connect", "status"]

# Loaded on first use, so that the compiler's process does not import TensorFlow.
_HOMES = {"compile_model": "model_step", "connect": "strategy", "status": "health"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"morphtools.cloud.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'morphtools.cloud' has no attribute {name!r}")
