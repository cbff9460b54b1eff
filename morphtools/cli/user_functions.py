"""Calls the `module:function` entries of a run config."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from morphtools.cli.config import Function
from morphtools.errors import MorphtoolsError, suggestion
from morphtools.keras_compat.protocols import Model


def runtime(given: Function | str) -> Callable[[Model], float] | str:
    """Returns the name of a runtime as it is, and the user's own as a function of a model."""
    if isinstance(given, str):
        return given

    def seconds(model: Model) -> float:
        return call(given, model)

    seconds.__name__ = str(given)
    return seconds


def call(function: Function, *arguments: object) -> Any:
    """Calls a function, looking for it beside the config and in this folder first."""
    for folder in (os.getcwd(), str(function.folder.resolve())):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    try:
        module = importlib.import_module(function.module)
        found = getattr(module, function.name, None)
        if not callable(found):
            names = [name for name, _ in inspect.getmembers(module, inspect.isfunction)]
            raise MorphtoolsError(
                f"The module {function.module} has no function {function.name!r}. "
                f"{suggestion(function.name, names)}"
            )
        return found(*arguments)
    except MorphtoolsError:
        raise
    except Exception as error:  # The user's own code can fail in any way.
        if isinstance(error, ModuleNotFoundError) and f"{function.module}.".startswith(
            f"{error.name}."
        ):
            raise MorphtoolsError(
                f"Cannot call {function}: there is no module {function.module!r} in "
                f"{function.folder.resolve()}, the current folder or Python's path."
            ) from error
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name in (function.name, "<module>")]
        place = f" at {own[-1].filename}, line {own[-1].lineno}," if own else ""
        raise MorphtoolsError(
            f"{function} failed{place} with {type(error).__name__}: {error}"
        ) from error
