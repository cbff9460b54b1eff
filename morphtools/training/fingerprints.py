"""Short texts by which a resumed run knows that it has the same data and the same loss."""

import functools
import hashlib
import inspect
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client, dataset_stages
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.training import arrays, data

_PLAIN = (bool, int, float, str, bytes, type(None))
_DEEPEST = 6


def of_arrays(parts: Any) -> str:
    """Covers every value of a nest of arrays."""
    leaves = [arrays.Rows.of(each) for each in keras.tree.flatten(parts)]
    digest = _digest(block for each in leaves for block in each.contents())
    return f"{len(leaves[0]):,} examples with the digest {digest}"


def of_dataset(dataset: tf.data.Dataset) -> str:
    """Covers its shapes, and the tensors or file names that it starts from, in any order."""
    with client.scope():
        blocks = [_rows_in_any_order(each) for each in dataset_stages.sources(dataset)]
    shapes = [getattr(each, "shape", None) for each in tf.nest.flatten(dataset.element_spec)]
    return f"a dataset with the digest {_digest([*blocks, repr(shapes).encode()])}"


def of_first_batch(dataset: tf.data.Dataset) -> str | None:
    """Covers what a dataset's maps and generators make, or is None if that is random."""
    if dataset_stages.is_shuffled(dataset):
        return None
    readings = (tf.nest.flatten(data.first_batches(dataset, 1), True) for _ in range(2))
    first, again = (_digest(map(_bytes, each)) for each in readings)
    return f"one with the digest {first}" if first == again else None


def of_loss(model: Model) -> str:
    """Covers the names and settings of the losses, their weights, and the code of a user's own."""
    compiled = libraries.of(model).compile_arguments(model) or {}
    loss, weights = (_describe(compiled.get(key)) for key in ("loss", "loss_weights"))
    return loss if compiled.get("loss_weights") is None else f"{loss} weighted by {weights}"


def _digest(blocks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:12]


def _bytes(tensor: tf.Tensor | None) -> bytes:
    return b"" if tensor is None else arrays.to_bytes(np.asarray(tensor))


def _rows_in_any_order(tensors: list[tf.Tensor]) -> bytes:
    """The order is left out, since a list of files is often shuffled before it is a dataset."""
    plain = [each for each in tensors if each.dtype not in (tf.variant, tf.resource)]
    columns = [tf.fingerprint(each if each.shape.rank else each[None]) for each in plain]
    if len({len(each) for each in columns}) == 1:
        columns = [tf.fingerprint(tf.concat(columns, 1))]
    return b"".join(np.sort(each.numpy().view(np.uint64), None).tobytes() for each in columns)


def _describe(thing: Any, depth: int = 0) -> str:
    """Returns a text that is the same in another process, and so holds no address."""
    inner = functools.partial(_describe, depth=depth + 1)
    if isinstance(thing, str):
        return thing
    if isinstance(thing, _PLAIN):
        return repr(thing)
    if isinstance(thing, np.ndarray | np.generic | tf.Tensor):
        return _digest([_bytes(thing)])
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
    constants = [each for each in code.co_consts if isinstance(each, _PLAIN)]
    # Lists and dicts around a function are left out: they often gather counts as it runs.
    around = inspect.getclosurevars(function).nonlocals.values()
    closed = [each for each in around if not isinstance(each, list | dict)]
    values = [constants, code.co_names, function.__defaults__, function.__kwdefaults__, closed]
    digest = _digest([code.co_code, _describe(values, depth + 1).encode(errors="replace")])
    return f"{function.__name__} with the digest {digest}"
