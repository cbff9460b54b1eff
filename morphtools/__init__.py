"""Shrinks TensorFlow models to a budget by learning which channels they can lose."""

import importlib
from typing import TYPE_CHECKING, Any

from morphtools._util import backend_check
from morphtools.errors import BudgetError, MorphtoolsError, RebuildError

if TYPE_CHECKING:
    from morphtools import cloud, extend, tpu_util
    from morphtools.channels.structure import Structure
    from morphtools.inspection.check import check
    from morphtools.inspection.explain import explain
    from morphtools.inspection.profile import profile
    from morphtools.io.load import load
    from morphtools.io.restore import restore
    from morphtools.keras_compat.gates import Gate, gate
    from morphtools.one_shot.prune import prune
    from morphtools.pruning.result import Result
    from morphtools.regularizer.regularizer import Regularizer
    from morphtools.report.callback import callback
    from morphtools.surgery.gate_edits import add_gates
    from morphtools.training.shrink import shrink

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "Gate",
    "MorphtoolsError",
    "RebuildError",
    "Regularizer",
    "Result",
    "Structure",
    "add_gates",
    "callback",
    "check",
    "cloud",
    "explain",
    "extend",
    "gate",
    "load",
    "profile",
    "prune",
    "restore",
    "shrink",
    "tpu_util",
]

# Loaded on first use, so that `morphtools --help` does not wait for TensorFlow.
_HOMES = {
    "Gate": "keras_compat.gates",
    "Regularizer": "regularizer.regularizer",
    "Result": "pruning.result",
    "Structure": "channels.structure",
    "add_gates": "surgery.gate_edits",
    "callback": "report.callback",
    "check": "inspection.check",
    "explain": "inspection.explain",
    "gate": "keras_compat.gates",
    "load": "io.load",
    "profile": "inspection.profile",
    "prune": "one_shot.prune",
    "restore": "io.restore",
    "shrink": "training.shrink",
}


def __getattr__(name: str) -> Any:
    if name in ("cloud", "extend", "tpu_util"):
        return importlib.import_module(f"morphtools.{name}")
    if name in _HOMES:
        backend_check.check()
        return getattr(importlib.import_module(f"morphtools.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'morphtools' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
