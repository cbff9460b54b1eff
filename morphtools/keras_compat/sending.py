"""The private Keras 3 names by which a JAX model goes to another process, and holds more state."""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.saving import object_registration
from keras.src.utils import python_utils

is_stateless = in_stateless_scope


@contextlib.contextmanager
def noting_code() -> Iterator[dict[str, Any]]:
    """Yields the user's classes and functions that are saved in the block, by their names there."""
    found: dict[str, Any] = {}
    stock = object_registration.get_registered_name

    def name_of(thing: Any) -> str:
        name = stock(thing)
        if str(thing.__module__).partition(".")[0] not in ("keras", "keras_hub", "morphtools"):
            while found.setdefault(name, thing) is not thing:
                name += "_"
        return name

    # Keras would save a lambda's bytecode, without the globals that it reads.
    with (
        mock.patch.object(object_registration, "get_registered_name", name_of),
        mock.patch.object(python_utils, "func_dump", lambda f: (name_of(f), None, None)),
    ):
        yield found


def finding_lambdas(code: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which to load what `noting_code` saw being saved."""

    def find(name: Any, **_: object) -> Any:
        return code[name if isinstance(name, str) else name[0]]

    return mock.patch.object(python_utils, "func_load", find)


def set_extra_state(model: keras.Model, key: object, variable: keras.Variable | None) -> None:
    """Has a variable pass for a seed, which a step is given and no file holds. None ends that."""
    held = model._seed_generators
    held[:] = [each for each in held if getattr(each, "key", None) != id(key)]
    if variable is not None and id(variable) not in map(id, model.variables):
        held.append(types.SimpleNamespace(key=id(key), state=variable))
    model.predict_function = None
