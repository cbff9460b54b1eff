"""`prune`, `Pruner` and the other entry points whose whole work the child does."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from morphtools.keras_compat.protocols import Model
from morphtools.on_jax import results, streams, tasks
from morphtools.on_jax.twin import Twin
from morphtools.pruning import pruner


def by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a call by their names, with any streams ready for the child."""
    signature = inspect.signature(function)
    found = dict(signature.bind(*args, **kwargs).arguments)
    for name, parameter in signature.parameters.items():
        found |= found.pop(name, {}) if parameter.kind is parameter.VAR_KEYWORD else {}
    served: dict[int, streams.Served] = {}
    for name in ("data", "validation_data"):
        if streams.is_stream(data := found.get(name)):
            found[name] = served.setdefault(id(data), streams.Served(data))
    return found


@functools.cache
def function(real: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a public function whose first argument is a model, for a JAX model."""

    @functools.wraps(real)
    def forward(*args: Any, **kwargs: Any) -> Any:
        arguments = by_name(real, args, kwargs)
        return call(real, arguments.pop("model"), arguments)

    return forward


def call(real: Callable[..., Any], model: Model, arguments: dict[str, Any]) -> Any:
    """Returns `real(model, **arguments)`."""
    twin, kept = Twin(model, arguments.get("input_shape")), results.Kept()
    return results.unpacked(twin.call(tasks.apply, real, arguments, kept.key), model, kept)


class Proxy:
    """Stands for an object of the class `REAL`, whose first argument is a model."""

    REAL: type

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = by_name(self.REAL, args, kwargs)
        self._model = self._arguments.pop("model")
        self._twin = Twin(self._model, self._arguments.get("input_shape"))
        self._made_in: object = None

    def in_child(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns `method(real, *args, **kwargs)`."""
        options, kept = by_name(method, (None, *args), kwargs), results.Kept()
        del options[next(iter(options))]
        # The data may be large, and goes to each child once.
        arguments = {} if self._made_in is kept.child else self._arguments
        found = self._twin.call(tasks.use, self.REAL, arguments, method, options, kept.key)
        self._made_in = kept.child
        return results.unpacked(found, self._model, kept)


class Pruner(Proxy):
    """`morphtools.Pruner`. What it has measured stays in the child."""

    REAL = pruner.Pruner

    @functools.wraps(pruner.Pruner.prune)
    def prune(self, *args: Any, **kwargs: Any) -> Any:
        return self.in_child(pruner.Pruner.prune, *args, **kwargs)
