"""Sends a class that has no `get_config` by its attributes, with its sublayers by their configs.

Keras cannot save most such classes, and saves a model's default arguments in place of its own.
"""

import contextlib
import functools
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras

from morphtools.errors import MorphtoolsError, first_line, sentence
from morphtools.keras_compat import libraries
from morphtools.keras_compat.keras_internals import KERAS
from morphtools.keras_compat.protocols import Model
from morphtools.on_jax import wire

_SETTINGS = ("autocast", "supports_masking")
_OF_A_WEIGHT = ("shape", "dtype", "name", "constraint", "regularizer")


def is_without_config(kind: object) -> bool:
    """Returns whether this is a class of the user's that leaves its config to Keras."""
    if not isinstance(kind, type) or not issubclass(kind, keras.Layer):
        return False
    base = next(each for each in kind.__mro__ if each.__module__.startswith("keras"))
    is_bare = base is not kind and base in (keras.Layer, keras.Model)
    return is_bare and kind.get_config is base.get_config  # type: ignore[attr-defined]


@contextlib.contextmanager
def as_configs(model: Model) -> Iterator[list[bytes]]:
    """Has such layers give a config in this block. It points into the list that is yielded."""
    held: list[bytes] = []

    def config(layer: Any) -> dict[str, Any]:
        parts = libraries.sublayers(layer, recursive=False)[1:]
        held.append(_pickled(layer, parts))
        return {"at": len(held) - 1, "parts": list(map(keras.saving.serialize_keras_object, parts))}

    with contextlib.ExitStack() as stack:
        for layer in libraries.sublayers(model):
            if is_without_config(type(layer)):
                own = {"get_config": functools.partial(config, layer)}
                stack.enter_context(mock.patch.dict(vars(layer), own))
        yield held


def builder(kind: Any, held: list[bytes]) -> type:
    """Returns what Keras is to take for such a class. Neither its `__init__` nor `build` runs."""

    def from_config(config: dict[str, Any], **_: object) -> keras.Layer:
        with KERAS.COPYING.building_at_once():
            parts = list(map(keras.saving.deserialize_keras_object, config["parts"]))
        layer, content = kind.__new__(kind), io.BytesIO(held[config["at"]])
        (keras.Model if issubclass(kind, keras.Model) else keras.Layer).__init__(layer)
        own = [layer.add_weight(initializer="zeros", **each) for each in pickle.load(content)]
        layer.sent_parts = parts  # Keras then lists them in this order.
        del vars(layer)["sent_parts"]
        reader = pickle.Unpickler(content)
        reader.persistent_load = _members(layer, parts, own).__getitem__  # type: ignore[method-assign]
        for name, value in reader.load().items():
            setattr(layer, name, value)
        return layer

    return type(kind.__name__, (), {"from_config": staticmethod(from_config)})


def _members(layer: Any, parts: list[Any], own: list[Any]) -> list[Any]:
    """Lists what attributes may refer to, and is not pickled with them."""
    inner = [each for part in parts for each in (*libraries.sublayers(part), *part.weights)]
    return [layer, *own, *inner]


def _pickled(layer: Any, parts: list[Any]) -> bytes:
    own, content = libraries.own_weights(layer), io.BytesIO()
    places = {id(each): index for index, each in enumerate(_members(layer, parts, own))}
    named = {name for kind in type(layer).__mro__ for name in _names_in(kind)}

    def is_sent(name: str, value: object) -> bool:
        is_used = name in named or any(id(each) in places for each in keras.tree.flatten(value))
        return is_used and not _is_of_keras(name)

    class Pickler(wire.Pickler):
        def persistent_id(self, thing: object) -> int | None:
            return places.get(id(thing))

        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, keras.Metric | keras.Optimizer | keras.random.SeedGenerator):
                return type(thing).from_config, (thing.get_config(),)
            for plain in (list, dict, set):
                if isinstance(thing, plain) and type(thing).__module__.startswith("keras."):
                    return plain, (plain(thing),)  # Keras's own refer to their layer's tracker.
            return super().reducer_override(thing)

    found = {name: value for name, value in vars(layer).items() if is_sent(name, value)}
    state = (*_SETTINGS, KERAS.COPYING.BUILD_SHAPES, "built")
    found |= {name: getattr(layer, name) for name in state}
    try:
        wire.Pickler(content).dump([{n: getattr(w, n) for n in _OF_A_WEIGHT} for w in own])
        Pickler(content).dump(found)
    except Exception as error:  # Pickling runs the user's code.
        raise MorphtoolsError(
            f"{layer.name!r} ({type(layer).__name__}) cannot be sent to the process that analyses "
            f"the model, for one of its attributes: {sentence(first_line(error))} Give the class "
            "a get_config and a from_config."
        ) from error
    return content.getvalue()


def _names_in(kind: type) -> Iterator[str]:
    """Yields the attributes that the methods of a class of the user's read or set."""
    parts = () if kind.__module__.startswith("keras") else vars(kind).values()
    functions = (getattr(each, "fget", each) for each in parts)
    codes = [each.__code__ for each in functions if isinstance(each, types.FunctionType)]
    for code in codes:
        yield from code.co_names
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]


def _is_of_keras(name: str) -> bool:
    return name in _of_any_model() or name in ("history", "loss", "optimizer")


@functools.cache
def _of_any_model() -> frozenset[str]:
    return frozenset(dir(keras.Model(name="bare")))
