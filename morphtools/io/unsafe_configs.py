"""Finds the entries of a saved config that would run Python code which the file chooses."""

import builtins
import functools
from collections.abc import Container, Iterator
from typing import Any

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.keras_compat import keras_hub_layers

_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow.keras", "tensorflow.python.keras")
_TENSOR_CLASSES = ("RaggedTensor", "SparseTensor", "sparse.SparseTensor")


def risks(config: Any, known: Container[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each such entry with a description. The classes of the names in `known` are safe."""
    stack = [config]
    while stack:
        entry = stack.pop()
        if isinstance(entry, dict) and (risk := _risk(entry, known)):
            yield entry, risk
        elif isinstance(entry, dict | list):
            stack += entry.values() if isinstance(entry, dict) else entry


def _risk(entry: dict[str, Any], known: Container[str]) -> str | None:
    kind, config, module = (entry.get(key) for key in ("class_name", "config", "module"))
    if not isinstance(kind, str):
        return None
    settings = config if isinstance(config, dict) else {}
    layer = f"the layer {settings.get('name')!r}"
    if kind == "__lambda__":
        return "Python bytecode"
    if kind.rpartition(">")[2] == "Lambda" and not _names_known_functions(settings, known):
        return f"Python code in {layer}, a Lambda"
    if kind.endswith("OpLambda") and not _is_op(str(settings.get("function"))):
        return f"a call of tf.{settings.get('function')} in {layer}"
    if kind == "ClassMethod" and settings.get("cls_symbol") not in _TENSOR_CLASSES:
        return f"a call of tf.{settings.get('cls_symbol')} in {layer}"

    name = config if kind == "function" and isinstance(config, str) else kind
    # tf_keras looks a function up by its name, and a class by its registered name.
    if name in known if kind == "function" else (entry.get("registered_name") or kind) in known:
        return None
    if not isinstance(module, str) or any(
        f"{module}.".startswith(f"{p}.") for p in _KERAS_PACKAGES
    ):
        return None
    if module == "builtins" and not hasattr(builtins, name):
        return None  # Keras writes this for any function. It is then found in Keras, or not at all.
    return None if keras_hub_layers.has_layer(module, name) else f"{name} from the module {module}"


def _names_known_functions(settings: dict[str, Any], known: Container[str]) -> bool:
    def is_known(function: Any) -> bool:
        name = function.get("config") if isinstance(function, dict) else function
        return isinstance(name, str) and name in known

    codes = (settings.get(f"{part}_type", "raw") for part in ("output_shape", "mask"))
    return is_known(settings.get("function")) and all(kind == "raw" for kind in codes)


def _is_op(symbol: str) -> bool:
    """Returns whether tf_keras could have made a layer of this function: only then is it an op."""
    try:
        function = functools.reduce(getattr, symbol.split("."), tf)
    except AttributeError:
        return False
    is_dispatched = tf_internals.is_dispatched(function)
    return is_dispatched and not symbol.endswith(("py_func", "py_function", "numpy_function"))
