"""A short text by which a resumed run knows that it has the same loss."""

import ast
import contextlib
import functools
import inspect
import re
import types
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.data.fingerprints import digest_of, to_bytes
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model

_PLAIN = (bool, int, float, str, bytes, type(None))
_DEEPEST = 6


def of_loss(model: Model) -> str:
    """Covers the names and settings of the losses, their weights, and the code of a user's own."""
    compiled = libraries.of(model).compile_arguments(model) or {}
    loss, weights = (_describe(compiled.get(key)) for key in ("loss", "loss_weights"))
    return loss if compiled.get("loss_weights") is None else f"{loss} weighted by {weights}"


def _describe(thing: Any, depth: int = 0) -> str:
    """Returns a text that is the same in another process, and so holds no address."""
    inner = functools.partial(_describe, depth=depth + 1)
    if isinstance(thing, str):
        return thing
    if isinstance(thing, _PLAIN):
        return repr(thing)
    if isinstance(thing, np.ndarray | np.generic | tf.Tensor):
        return digest_of([to_bytes(thing)])
    if depth > _DEEPEST:
        return type(thing).__name__
    if isinstance(thing, dict):
        return ", ".join(sorted(f"{inner(key)}={inner(value)}" for key, value in thing.items()))
    if isinstance(thing, list | tuple):
        return f"[{', '.join(map(inner, thing))}]"
    if isinstance(thing, functools.partial):
        return f"{inner(thing.func)}({inner([thing.args, thing.keywords])})"
    if inspect.isroutine(function := getattr(thing, "python_function", thing)):
        return _describe_function(inspect.unwrap(function), depth)
    if callable(thing) and hasattr(thing, "call") and not hasattr(thing, "weights"):
        return f"{type(thing).__name__}({inner(_loss_settings(thing))})"
    return type(thing).__name__


def _is_stock(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(("keras.", "tf_keras.", "tensorflow."))


def _loss_settings(loss: Any) -> dict[str, Any]:
    """Leaves out what is unset, which a later Keras may have more of."""
    if _is_stock(loss):
        settings = loss.get_config()
    else:
        settings = {key: value for key, value in vars(loss).items() if not key.startswith("_")}
        settings["call"] = loss.call
    unnamed = ("name", "fn", "dtype") if _is_stock(loss) else ("name",)
    return {k: value for k, value in settings.items() if value is not None and k not in unnamed}


def _describe_function(function: Any, depth: int) -> str:
    code = getattr(function, "__code__", None)
    if code is None or _is_stock(function):
        return function.__name__
    # Lists and dicts around a function are left out: they often gather counts as it runs.
    around = inspect.getclosurevars(function).nonlocals.values()
    closed = [each for each in around if not isinstance(each, list | dict)]
    values = [_meaning(code), function.__defaults__, function.__kwdefaults__, closed]
    digest = digest_of([_describe(values, depth + 1).encode(errors="replace")])
    return f"{function.__name__} with the code {digest}"


def _meaning(code: types.CodeType) -> str:
    """Describes a function by its syntax tree, since each Python compiles it to other bytes."""
    found = []
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError):
        found = [
            node
            for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            if getattr(node, "name", "<lambda>") == code.co_name
            if [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
        ]
    if len(found) == 1:
        return _tree([found[0].args, found[0].body])
    # It has no source, or shares its line with another lambda.
    constants = [each for each in code.co_consts if isinstance(each, _PLAIN)]
    return repr([code.co_code, constants, code.co_names])


def _tree(node: object) -> str:
    """Unlike `ast.dump`, it leaves out what is unset, which a later Python has more of."""
    if isinstance(node, list):
        return f"[{', '.join(map(_tree, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{k}={_tree(v)}" for k, v in ast.iter_fields(node) if v is not None and v != [])
    return f"{type(node).__name__}({', '.join(fields)})"


def are_alike(stored: str, own: str) -> bool:
    """Returns whether they match, but for the digests of bytecode that earlier releases stored."""
    if " with the digest " in stored:
        stored, own = (re.sub(r" with the (digest|code) \w+", "", each) for each in (stored, own))
    return stored == own
