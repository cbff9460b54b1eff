"""Copies single layers: through their configs, or where those fail, attribute by attribute."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer

_PLUGGABLE = ("activation", "constraint", "initializer", "regularizer")


def resized(layer: Layer, changes: Callable[[dict[str, Any]], dict[str, Any]], is_cut: bool) -> Any:
    """Returns a new stock layer, from the config of `layer` with some `changes`."""
    config = _config(layer)
    config.pop("batch_input_shape", None)
    for key, value in config.items() if is_cut else ():
        # A constant initializer may hold an array of the old shape.
        if type(value).__name__ == "Constant" and np.ndim(value.value):
            config[key] = "zeros"
    config |= changes(config)
    if "query_shape" in config:
        # Its from_config would log a warning about the shapes that were just cleared.
        return type(layer)(
            **{k: v for k, v in config.items() if k == "output_shape" or "_shape" not in k}
        )
    return type(layer).from_config(config)


@contextlib.contextmanager
def starting_at_zero(layer: Layer) -> Iterator[None]:
    """Keeps a stock layer from drawing a random kernel, which is about to be overwritten."""
    own = vars(layer).get("kernel_initializer") if layer_kinds.has_kernel(layer) else None
    if own is not None:
        vars(layer)["kernel_initializer"] = "zeros"
    try:
        yield
    finally:
        if own is not None:
            vars(layer)["kernel_initializer"] = own


def unchanged(layer: Layer) -> Any:
    """Returns a copy of a layer of any class, which shares no weight with it."""
    if not libraries.is_layer(layer) or not any(
        libraries.weights_of(each) or hasattr(each, "seed_generator")
        for each in libraries.sublayers(layer)
    ):
        # A Lambda's function or a lookup's vocabulary would not survive a config.
        return detached(layer)
    try:
        twin = type(layer).from_config(_config(layer))
        own = {id(each) for each in libraries.sublayers(layer)}
        if own.isdisjoint(map(id, libraries.sublayers(twin))):
            return twin
        cause = "the copy holds the very layers of the original."
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).strip()
    # A nested graph of layers refers to its tensors by their addresses, which no copy keeps.
    if any(map(libraries.is_layer_graph, libraries.sublayers(layer))):
        raise cannot_copy(layer, cause)
    try:
        return _by_attributes(layer)
    except (AttributeError, TypeError, ValueError) as error:
        raise cannot_copy(layer, cause) from error


def detached(layer: Layer, **attributes: Any) -> Any:
    """Returns a layer with the very attributes of `layer` but for these, in no model's graph."""
    twin = object.__new__(type(layer))
    records = {name: [] for name in libraries.of(layer).CALL_RECORDS}  # type: ignore[var-annotated]
    vars(twin).update(vars(layer) | records | attributes)
    return twin


def cannot_copy(layer: Layer, cause: str) -> MorphtoolsError:
    """Returns the error for a layer that its config does not rebuild."""
    return MorphtoolsError(
        f"Layer {layer.name!r} ({type(layer).__name__}) cannot be copied into the smaller model. "
        f"Its get_config and from_config must rebuild it. They failed with: {cause}"
    )


def _config(layer: Layer) -> dict[str, Any]:
    config = dict(layer.get_config())
    if libraries.is_custom(layer):
        return config
    # The activation, regularizers and so on may be the user's own, so they are passed as they are.
    keys = [key for key in config if key.endswith(_PLUGGABLE) and hasattr(layer, key)]
    return config | {key: getattr(layer, key) for key in keys}


def _by_attributes(layer: Layer) -> Any:
    internals, parts = libraries.of(layer), libraries.sublayers(layer)
    # A Keras layer would copy itself by saving itself, so deepcopy is given an empty one to fill.
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    for weight in layer.variables:
        memo[id(weight)] = internals.copy_variable(weight)
    for part in parts:
        internals.fill_copy(memo[id(part)], vars(detached(part)), memo)
    return memo[id(layer)]
