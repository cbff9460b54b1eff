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
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import tensorflow as tf

from morphtools._util import files
from morphtools.errors import MorphtoolsError, abridge, first_line
from morphtools.frontend.saved_function import SavedFunction
from morphtools.io import cut_classes, formats, larq_layers, unsafe_configs
from morphtools.keras_compat import keras_hub_layers, libraries

_UNKNOWN = re.compile(r"(?:Could not locate|Could not deserialize|Unknown) [\w ]+:? '([^']+)'")


def load(
    path: str | os.PathLike[str],
    *,
    signature: str | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Any:
    """Loads a `.keras` file, an `.h5` file or a SavedModel folder, whatever its name.

    Args:
        path: Any path that TensorFlow can reach.
        signature: For a SavedModel, the signature to take, in place of any Keras layers.
        custom_objects: Your own classes and functions, by name.
        trust: Whether Python code in the file may run, as that of a Lambda layer.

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
            if found.kind == "plain" or signature is not None:
                return SavedFunction(tf.saved_model.load(str(local)), shown, signature)
            return _load_keras(local, shown, found, dict(custom_objects or {}), trust)
        except MorphtoolsError:
            raise
        except Exception as error:  # A damaged file surfaces as almost any type.
            if unknown := _UNKNOWN.search(str(error)):
                raise _needs(shown, f"{unknown[1]}, which is not installed") from error
            raise formats.damaged(shown, error) from error


@contextlib.contextmanager
def _local(path: str) -> Iterator[pathlib.Path]:
    """Yields the model's file or folder, copied here first if it is remote."""
    if not tf.io.gfile.exists(path):
        if tf.io.gfile.exists(f"{path}.index"):
            raise formats.weights_only(path)
        raise MorphtoolsError(f"There is no model at {path}.")
    path = path.removesuffix("saved_model.pb") or "."
    if not files.is_remote(path):
        yield pathlib.Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        local = pathlib.Path(folder, os.path.basename(path.rstrip("/")))
        _fetch(path, local)
        yield local


def _fetch(source: str, target: pathlib.Path) -> None:
    if not tf.io.gfile.isdir(source):
        tf.io.gfile.copy(source, target)
        return
    target.mkdir()
    for name in tf.io.gfile.listdir(source):
        _fetch(tf.io.gfile.join(source, name), target / name.strip("/"))


def _load_keras(
    path: pathlib.Path, shown: str, found: formats.Found, given: dict[str, Any], trust: bool
) -> Any:
    internals = libraries.internals(found.is_tf_keras)
    libraries.gate_class(found.is_tf_keras)
    library = internals.LIBRARY
    # A SavedModel holds what Larq's layers compute, and so needs no stand-ins.
    spares = {} if found.kind == "legacy" else larq_layers.stand_ins(library)
    spares = spares | {each.__name__: each for each in internals.APPLICATION_LAYERS}
    spares[cut_classes.NAME] = cut_classes.loader(internals)
    config, compiled = cut_classes.unfolded(found.config[0]), found.config[1]
    is_cut = config != found.config[0]
    if is_cut and found.kind != "keras":
        raise MorphtoolsError(f"{shown} holds a class that was cut, as only a .keras file can.")
    if f'"{keras_hub_layers.PACKAGE}>' in json.dumps(config):
        _register_keras_hub(shown)
    known = spares | library.saving.get_custom_objects() | given

    with library.saving.custom_object_scope(known):
        if found.kind == "legacy":
            from morphtools.io import keras2_saved_model

            return _compiled_if_possible(
                functools.partial(keras2_saved_model.load, path, known, trust), shown
            )
        model_risks, compile_risks = (
            [r for _, r in unsafe_configs.risks(c, known)] for c in (config, compiled)
        )
        if model_risks and not trust:
            raise _needs(shown, abridge(dict.fromkeys(model_risks)))
        with tempfile.TemporaryDirectory() as folder:
            if found.kind == "h5" and found.is_tf_keras:
                path = _with_plain_functions(path, found.config[0], pathlib.Path(folder, "copy.h5"))
            if is_cut:
                whole = config | ({} if compiled is None else {"compile_config": compiled})
                path = cut_classes.with_config(path, whole, pathlib.Path(folder, "copy.keras"))
            # Keras goes by the suffix.
            if path.is_file() and path.suffix != f".{found.kind}":
                link = pathlib.Path(folder, f"model.{found.kind}")
                link.symlink_to(path.resolve())
                path = link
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
    warnings.warn(f"{shown} is loaded without its loss and optimizer: {cause}", stacklevel=5)


def _needs(shown: str, what: str) -> MorphtoolsError:
    return MorphtoolsError(
        f"{shown} cannot be loaded: it needs {what}. This format does not hold what such a layer "
        "computes. Pass your classes as custom_objects, or use a SavedModel, which needs none. If "
        "you trust the file to run and import code, pass trust=True, or to the command --trust."
    )
