"""Undoes what a model's own code notes on itself while morphtools runs it."""

import contextlib
import numbers
from collections.abc import Iterator

import keras
import tensorflow as tf

from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer


@contextlib.contextmanager
def restored(root: Layer) -> Iterator[None]:
    """Puts back the attributes of the user's layers that the block sets to tensors or numbers."""
    layers = libraries.sublayers(root) if libraries.is_layer(root) else []
    own = [each for each in layers if libraries.is_custom(each) and each.built]
    before = [(each, _public(each)) for each in own]
    contents = [
        (value, list(value) if isinstance(value, list) else dict(value))
        for _, attributes in before
        for value in attributes.values()
        if isinstance(value, list | dict)
    ]
    try:
        yield
    finally:
        for layer, attributes in before:
            for name, value in _public(layer).items():
                if name not in attributes and _holds_tensors(value):
                    del vars(layer)[name]
                elif name in attributes and value is not attributes[name]:
                    is_count = all(isinstance(v, numbers.Number) for v in (value, attributes[name]))
                    if is_count or _holds_tensors(value):
                        vars(layer)[name] = attributes[name]
        for container, old in contents:
            if _has_changed(container, old) and _holds_tensors(container):
                container.clear()
                container.extend(old) if isinstance(container, list) else container.update(old)


def _public(layer: Layer) -> dict[str, object]:
    """Keras keeps its own state, such as masks and losses, under private names."""
    return {name: value for name, value in vars(layer).items() if not name.startswith("_")}


def _has_changed(container: list | dict, old: list | dict) -> bool:
    now, then = (each.values() if isinstance(each, dict) else each for each in (container, old))
    return list(map(id, now)) != list(map(id, then))


def _holds_tensors(value: object) -> bool:
    return any(isinstance(each, tf.Tensor) for each in keras.tree.flatten(value))
