"""Calls the `module:function` entries of a run config."""

import importlib
import inspect
import os
import sys
import traceback
from typing import Any

from morphtools.cli.config import Function
from morphtools.errors import MorphtoolsError, suggestion


def call(function: Function) -> Any:
    """Calls a function with no arguments, looking beside the config and in this folder first."""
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
        return found()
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
