"""Picks the loader for a saved model."""

import contextlib
import functools
import importlib
import json
import os
import pathlib
import re
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import tensorflow as tf

from morphtools._util import files
from morphtools.errors import MorphtoolsError, abridge, first_line, printable, sentence
from morphtools.frontend.saved_function import SavedFunction
from morphtools.io import (
    cut_classes,
    formats,
    larq_layers,
    presets,
    unsafe_configs,
    unsafe_graphs,
)
from morphtools.keras_compat import keras_hub_layers, libraries
from morphtools.surgery import record

_UNKNOWN = re.compile(r"(?:Could not locate|Could not deserialize|Unknown) [\w ]+:? '([^']+)'")


def load(
    path: str | os.PathLike[str],
    *,
    signature: str | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Any:
    """Loads a `.keras` file, an `.h5` file, a SavedModel or a KerasHub preset, by its content.

    Args:
        path: Any path that TensorFlow can reach.
        signature: For a SavedModel, the signature to take, in place of any Keras layers.
        custom_objects: Your own classes and functions, by name.
        trust: Whether the file may run Python code, as that of a Lambda layer, write files, and
            read them outside its own folder.

    Returns:
        A model of the library that wrote the file, Keras 3 or tf_keras. A class that morphtools
        has cut is built from its config, and cut again in the same way. For a SavedModel with no
        Keras layers, a function that can be called, profiled, checked and regularized.

    Raises:
        MorphtoolsError: Names the path, and why it holds no model that can be loaded.
    """
    shown = os.path.expanduser(path)
    with _local(shown) as local:
        found = formats.detect(local, shown)
        is_saved_model = found.kind in ("legacy", "plain")
        if signature is not None and not is_saved_model:
            raise MorphtoolsError(f"Only a SavedModel has signatures, and {shown} is a Keras file.")
        try:
            if not trust:
                _check_reach(local, shown, found.kind, is_saved_model)
            if found.kind == "plain" or signature is not None:
                return SavedFunction(tf.saved_model.load(str(local)), shown, signature)
            model = _load_keras(local, shown, found, dict(custom_objects or {}), trust)
            if found.kind != "legacy" and not libraries.is_layer(model):
                raise ValueError("its config describes no model")
            if libraries.is_layer(model):
                record.guard(model)
            return model
        except MorphtoolsError:
            raise
        except Exception as error:  # A damaged file surfaces as almost any type.
            if unknown := _UNKNOWN.search(str(error)):
                raise _needs(shown, f"{unknown[1]}, which is not installed") from error
            if (name := _class_at_fault(error)) is not None:
                cause = re.sub(r"[\w.]+\.<locals>\.", "", first_line(error))
                raise MorphtoolsError(
                    f"{shown} cannot be loaded, since the class {name} cannot be built from the "
                    f"config that it saved: {sentence(cause)} Its __init__ must take "
                    "all that its get_config returns, and pass **kwargs on to Keras."
                ) from error
            raise formats.damaged(shown, error) from error


def _class_at_fault(error: BaseException | None) -> str | None:
    """Returns the innermost class from outside Keras that was being built when loading failed."""
    name = None
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for key in ("cls", "self"):
                kind = frame.f_locals.get(key)
                kind = kind if isinstance(kind, type) else type(kind)
                is_ours = kind.__module__.partition(".")[0] in ("keras", "morphtools", "tf_keras")
                is_building = frame.f_code.co_name in ("__init__", "build", "from_config")
                if is_building and not is_ours and hasattr(kind, "get_config"):
                    name = kind.__name__
        error = error.__context__
    return name


@contextlib.contextmanager
def _local(path: str) -> Iterator[pathlib.Path]:
    """Yields the model's file or folder, copied here first if it is remote."""
    with files.reworded(f"Cannot read {path}"):
        try:
            is_there = tf.io.gfile.exists(path)
        except tf.errors.UnimplementedError as error:
            raise MorphtoolsError(
                f"TensorFlow cannot reach {path}: {sentence(error.message)} Copy it to a local "
                "folder first."
            ) from error
    if not is_there:
        if tf.io.gfile.exists(f"{path}.index"):
            raise formats.weights_only(path)
        raise MorphtoolsError(f"There is no model at {path}.")
    path = path.removesuffix("saved_model.pb") or "."
    if not files.is_remote(path):
        yield pathlib.Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        local = pathlib.Path(folder, os.path.basename(path.rstrip("/")))
        with files.reworded(f"Cannot read {path}"):
            _fetch(path, local)
        yield local


def _fetch(source: str, target: pathlib.Path) -> None:
    if not tf.io.gfile.isdir(source):
        tf.io.gfile.copy(source, target)
        return
    target.mkdir()
    for name in tf.io.gfile.listdir(source):
        _fetch(tf.io.gfile.join(source, name), target / name.strip("/"))


def _check_reach(path: pathlib.Path, shown: str, kind: str, is_saved_model: bool) -> None:
    ops = unsafe_graphs.risks(path) if is_saved_model else ()
    if risks := dict.fromkeys([*ops, *unsafe_configs.weight_risks(path, kind)]):
        raise MorphtoolsError(
            f"{shown} is not loaded, since it could write a file or reach outside its own folder, "
            f"by {abridge(risks)}. If you trust it, pass trust=True, or to the command --trust."
        )


def _load_keras(
    path: pathlib.Path, shown: str, found: formats.Found, given: dict[str, Any], trust: bool
) -> Any:
    internals = libraries.internals(found.is_tf_keras)
    libraries.gate_class(found.is_tf_keras)
    library = internals.LIBRARY
    # A SavedModel holds what Larq's layers compute, and so needs no stand-ins.
    spares = {} if found.kind == "legacy" else larq_layers.stand_ins(library)
    spares = spares | {each.__name__: each for each in internals.APPLICATION_LAYERS}
    spares[cut_classes.NAME] = cut_classes.loader(internals, trust)
    config, compiled = cut_classes.unfolded(found.config), found.compile_config
    is_cut = config != found.config
    if is_cut and found.kind not in ("keras", "preset"):
        raise MorphtoolsError(f"{shown} holds a class that was cut, as only a .keras file can.")
    if f'"{keras_hub_layers.PACKAGE}>' in json.dumps(config):
        _register_keras_hub(shown)
    known = spares | library.saving.get_custom_objects() | given

    with library.saving.custom_object_scope(known):
        if found.kind == "legacy":
            from morphtools.io import keras2_saved_model

            return _compiled_if_possible(
                functools.partial(keras2_saved_model.load, path, shown, known, trust), shown
            )
        model_risks, compile_risks = (
            [r for _, r in unsafe_configs.risks(c, known, path)] for c in (config, compiled)
        )
        if model_risks and not trust:
            raise _needs(shown, abridge(dict.fromkeys(model_risks)))
        if found.kind == "preset":
            return presets.load(path, shown, config, trust)
        with tempfile.TemporaryDirectory() as folder:
            if found.kind == "h5" and found.is_tf_keras:
                path = _with_plain_functions(path, config, pathlib.Path(folder, "copy.h5"))
            if is_cut:
                whole = config | ({} if compiled is None else {"compile_config": compiled})
                path = cut_classes.with_config(path, whole, pathlib.Path(folder, "copy.keras"))
            # Keras goes by the suffix.
            if path.is_file() and path.suffix != f".{found.kind}":
                path = formats.linked(path, pathlib.Path(folder, f"model.{found.kind}"))
            read = functools.partial(library.saving.load_model, str(path), safe_mode=not trust)
            if compile_risks and not trust:
                _warn_uncompiled(shown, f"it needs {abridge(compile_risks)}")
                return read(compile=False)
            return _compiled_if_possible(lambda compile: read(compile=compile), shown)


def _register_keras_hub(shown: str) -> None:
    try:
        importlib.import_module(keras_hub_layers.PACKAGE)
    except ImportError as error:
        raise MorphtoolsError(
            f"{shown} is a KerasHub model, and keras-hub cannot be imported: {first_line(error)}"
        ) from error


def _with_plain_functions(path: pathlib.Path, config: Any, spare: pathlib.Path) -> pathlib.Path:
    """Rewrites custom activations, which tf_keras writes to .h5 in a form that it cannot read."""

    def by_name(entry: dict[str, Any]) -> Any:
        return entry["config"] if entry.get("class_name") == "function" else entry

    plain = json.loads(json.dumps(config), object_hook=by_name)
    if plain == config:
        return path
    with h5py.File(shutil.copyfile(path, spare), "r+") as file:
        file.attrs["model_config"] = json.dumps(plain)
    return spare


def _compiled_if_possible(read: Callable[[bool], Any], shown: str) -> Any:
    try:
        return read(True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        model = read(False)
        _warn_uncompiled(shown, first_line(error))
        return model


def _warn_uncompiled(shown: str, cause: str) -> None:
    message = f"{shown} is loaded without its loss and optimizer: {cause}"
    warnings.warn(printable(message), stacklevel=5)


def _needs(shown: str, what: str) -> MorphtoolsError:
    return MorphtoolsError(
        f"{shown} cannot be loaded: it needs {what}. This format does not hold what such a layer "
        "computes. Pass your classes as custom_objects, or use a SavedModel, which needs none. If "
        "you trust the file to do what it names, pass trust=True, or to the command --trust."
    )
