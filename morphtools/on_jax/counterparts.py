"""Sends an object that refers to the child's models, so that it refers to the parent's."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.surgery.plan import addresses


def packed(thing: object, models: Sequence[Model]) -> bytes:
    """Pickles it, with each layer and weight of the models as its place among them."""
    places = {id(each): place for place, each in enumerate(_parts(models))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            is_other = id(part) not in places and isinstance(part, tf.Variable)
            return (id(part), part.numpy()) if is_other else places.get(id(part))

    Pickler(buffer := io.BytesIO()).dump(thing)
    return buffer.getvalue()


def unpacked(content: bytes, models: Sequence[Model]) -> Any:
    """Returns it with the same parts of these models, and its other variables as Keras's."""
    parts, others = _parts(models), dict[int, keras.Variable]()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, int):
                return parts[key]
            if key[0] not in others:
                others[key[0]] = keras.Variable(key[1], dtype=key[1].dtype.name, trainable=False)
            return others[key[0]]

    return Unpickler(io.BytesIO(content)).load()


def _parts(models: Sequence[Model]) -> list[Any]:
    layers = [each for model in models for each in addresses(model).values()]
    return layers + [libraries.unwrapped(each) for model in models for each in model.weights]
