"""Finds what each public name stands for under the JAX backend."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from morphtools.errors import MorphtoolsError

_AS_THEY_ARE = ("Gate", "Result", "Structure", "load", "shrink")
_FORWARDED = ("add_gates", "check", "explain", "profile", "prune")
_MODULES = {
    "Pruner": "forwarded",
    "Regularizer": "regularizer",
    "callback": "regularizer",
}
_INSTEAD = {
    "gate": "Use the layer morphtools.Gate.",
    "restore": "It reads TensorFlow's checkpoints. Use morphtools.load or model.load_weights.",
}


def find(name: str, under_tensorflow: Callable[[str], Any]) -> Any:
    """Returns a function or a class. One that cannot work here refuses when it is called."""
    if name not in (*_AS_THEY_ARE, *_FORWARDED, *_MODULES):
        return _refusal(name)
    if name in (*_FORWARDED, *_MODULES, "shrink"):
        check_install()
    if name in _AS_THEY_ARE:
        return under_tensorflow(name)
    module = importlib.import_module(f"{__package__}.{_MODULES.get(name, 'forwarded')}")
    return module.function(under_tensorflow(name)) if name in _FORWARDED else getattr(module, name)


def check_install() -> None:
    """Raises unless a model can be sent to the child."""
    if importlib.util.find_spec("cloudpickle") is None:
        raise MorphtoolsError('The JAX backend needs an extra: pip install "morphtools[jax]".')


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(*args: object, **kwargs: object) -> None:
        instead = _INSTEAD.get(name, "Set KERAS_BACKEND=tensorflow.")
        raise MorphtoolsError(f"morphtools.{name} does not work under the JAX backend. {instead}")

    return refuse
