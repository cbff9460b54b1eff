"""Finds what in a Keras file would run code that the file chooses, or reach outside the model."""

import builtins
import functools
import inspect
import os
import pathlib
import re
import sys
import tempfile
import zipfile
from collections.abc import Container, Iterator
from typing import Any

import h5py
import tensorflow as tf

from morphtools._util import files, tf_internals
from morphtools.io import presets, unsafe_graphs
from morphtools.keras_compat import keras_hub_layers

_KERAS_PACKAGES = ("keras.", "tf_keras.", "tensorflow.keras.", "tensorflow.python.keras.")
# Where Keras defines the functions that a model is made of. Its others download, save and so on.
_MODEL_PARTS = re.compile(r"keras\.(src\.)?(activations|backend|legacy|losses|metrics|ops)\b")
_TENSOR_CLASSES = ("RaggedTensor", "SparseTensor", "sparse.SparseTensor")
_TENSOR_METHODS = (*vars(tf.RaggedTensor), *vars(tf.SparseTensor))
_LOADING_LAYERS = ("TFSMLayer", "TorchModuleWrapper")
# The settings of stock layers, feature columns and KerasHub's tokenizers that can be paths.
_PATHS = ("ckpt_to_load_from", "merges", "proto", "vocabulary", "vocabulary_file")
_WEIGHTS = "model.weights.h5"


def risks(
    config: Any, known: Container[str], model: pathlib.Path
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each such entry with a description. The classes of the names in `known` are safe."""
    stack = [config]
    while stack:
        entry = stack.pop()
        if isinstance(entry, dict) and (risk := _risk(entry, known, model)):
            yield entry, risk
        elif isinstance(entry, dict | list):
            stack += entry.values() if isinstance(entry, dict) else entry


def weight_risks(model: pathlib.Path, kind: str) -> Iterator[str]:
    """Describes each way in which a model's weights or assets come from outside it."""
    if kind == "h5":
        yield from _h5_links(model)
    elif model.is_dir():
        tops = [model / name for name in ("assets", "variables", _WEIGHTS)]
        for part in (*tops, *(each for top in tops for each in top.rglob("*"))):
            if not unsafe_graphs.is_inside(part, model):
                yield f"the link {part.relative_to(model)}"
        if kind == "keras":
            yield from _h5_links(model / _WEIGHTS)
        for part in presets.weight_files(model, str(model)) if kind == "preset" else ():
            if unsafe_graphs.is_inside(part, model):
                yield from _h5_links(part)
            else:
                yield f"the weights {str(part)!r}"
    else:
        with zipfile.ZipFile(model) as archive, tempfile.TemporaryDirectory() as folder:
            if _WEIGHTS in archive.namelist():
                yield from _h5_links(pathlib.Path(archive.extract(_WEIGHTS, folder)))
            elif "model.weights.npz" in archive.namelist():
                yield "weights in a format that can hold pickled code"


def _h5_links(path: pathlib.Path) -> Iterator[str]:
    with h5py.File(path, "r") as file:
        names: list[bytes] = []
        file.id.links.visit(names.append)
        for name in names:
            kind = file.id.links.get_info(name).type
            part = file[name] if kind == h5py.h5l.TYPE_HARD else None
            is_elsewhere = isinstance(part, h5py.Dataset) and (part.external or part.is_virtual)
            if is_elsewhere or kind == h5py.h5l.TYPE_EXTERNAL:
                yield f"the weights {os.fsdecode(name)!r}, which are in another file"


def _risk(entry: dict[str, Any], known: Container[str], model: pathlib.Path) -> str | None:
    if "class_name" not in entry:
        return None
    kind, config, module = str(entry["class_name"]), entry.get("config"), entry.get("module")
    if risk := _layer_risk(kind, config if isinstance(config, dict) else {}, known, model):
        return risk
    name = config if kind == "function" and isinstance(config, str) else kind
    registered = entry.get("registered_name", kind)
    # tf_keras looks a function up by its name, and a class by its registered name.
    if (name if kind == "function" else registered) in known or not isinstance(module, str):
        return None
    # Failing that, it takes either name from the module, and follows a dot in the first.
    names = name, str(registered)
    if module == "builtins":  # Keras writes this for any function, and looks for it among its own.
        is_safe = not any(hasattr(builtins, each.partition(".")[0]) for each in names)
    elif f"{module}.".startswith(_KERAS_PACKAGES):
        is_safe = "." not in name and not any(_is_tool(module, each) for each in names)
    else:
        is_safe = keras_hub_layers.has_layer(module, name)
    return None if is_safe else f"{name} from the module {module}"


def _layer_risk(
    kind: str, settings: dict[str, Any], known: Container[str], model: pathlib.Path
) -> str | None:
    layer, plain = f"the layer {settings.get('name')!r}", kind.rpartition(">")[2]
    if kind == "__lambda__":
        return "Python bytecode"
    if plain == "Lambda" and not _names_known_functions(settings, known):
        return f"Python code in {layer}, a Lambda"
    if kind.endswith("OpLambda") and not _is_op(str(settings.get("function"))):
        return f"a call of tf.{settings.get('function')} in {layer}"
    if plain == "ClassMethod" and settings.get("cls_symbol") not in _TENSOR_CLASSES:
        return f"a call of tf.{settings.get('cls_symbol')} in {layer}"
    if plain == "InstanceMethod" and settings.get("attr_name") not in _TENSOR_METHODS:
        return f"a call of the method {settings.get('attr_name')} in {layer}"
    if plain == "TensorFlowOpLayer" and _holds_unsafe_op(settings.get("node_def")):
        return f"the op in {layer}"
    if plain in _LOADING_LAYERS:
        return f"another model, which {layer} would load"
    for path in map(settings.get, _PATHS):
        if isinstance(path, str) and _is_foreign(path, model):
            return f"the file {path!r}, which {layer} would read"
    return None


def _is_foreign(path: str, model: pathlib.Path) -> bool:
    """Returns whether a text names a file that is neither in a model's folder nor beside it."""
    if files.is_remote(path) or not os.path.exists(path.partition("\0")[0]):
        return files.is_remote(path)
    if model.is_dir():
        return not unsafe_graphs.is_inside(path, model)
    real = pathlib.Path(path).resolve()
    return real.parent != model.parent.resolve() or real.name.startswith(".")


def _is_tool(module: str, name: str) -> bool:
    """Returns whether a name in Keras is a function such as `get_file`, which no model holds."""
    found = (getattr(sys.modules.get(each), name, None) for each in (module, f"tf_{module}"))
    return any(inspect.isroutine(f) and not _MODEL_PARTS.search(str(f.__module__)) for f in found)


def _holds_unsafe_op(node: object) -> bool:
    return not isinstance(node, dict) or unsafe_graphs.can_reach_outside(str(node.get("op")))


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
    name = symbol.rpartition(".")[2]
    calls_python = name in ("py_func", "py_function", "numpy_function")
    is_unsafe = calls_python or unsafe_graphs.can_reach_outside(name)
    return tf_internals.is_dispatched(function) and not is_unsafe
