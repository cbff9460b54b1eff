"""Stands in for the methods that would build a cut class again from its config alone."""

import functools
import importlib
import pathlib
import tempfile
from typing import Any, NoReturn

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer


def guard(layer: Layer) -> None:
    """Prepares a layer or model that holds a cut class, or is one."""
    if libraries.is_model(layer) or not libraries.is_tf_keras(layer):
        vars(layer)["__reduce_ex__"] = functools.partial(_pickled, layer)
        vars(layer)["__deepcopy__"] = functools.partial(_copied, layer)
    if hasattr(type(layer), "export_to_transformers"):
        vars(layer)["export_to_transformers"] = functools.partial(_refuse_transformers, layer)


def check_caller(layer: Layer) -> None:
    """Raises if a cut class is asked for its config by code that cannot repeat the cut."""
    copying = libraries.of(layer).COPYING
    if copying.is_saving_h5():
        raise NotImplementedError(
            f"An .h5 file cannot hold the cut of {layer.name!r}. Save it as .keras."
        )
    if (caller := copying.rebuilding_caller()) == "clone_model":
        raise MorphtoolsError(
            f"clone_model would build {layer.name!r} from its config, which gives the widths from "
            "before morphtools cut it. Use copy.deepcopy(model), which also copies the weights."
        )
    if caller is not None:
        raise MorphtoolsError(
            f"The model was put together around {layer.name!r} after morphtools cut that, so "
            "Keras could not read its pickle or copy. Use model.save and morphtools.load."
        )


def own_classes(layer: Layer) -> dict[str, type]:
    """Returns the `custom_objects` with which a model's file loads, registered or not."""
    kinds = {type(each) for each in libraries.sublayers(layer) if libraries.is_custom(each)}
    return {libraries.of(layer).LIBRARY.saving.get_registered_name(kind): kind for kind in kinds}


def _pickled(layer: Layer, protocol: int) -> tuple[Any, ...]:
    """As in Keras, a pickle holds a .keras file."""
    saving, classes = libraries.of(layer).LIBRARY.saving, own_classes(layer)
    for name, kind in saving.get_custom_objects().items():
        # A pickle cannot name a class that a function defines, and Keras finds this one anyway.
        if name in classes and classes[name] is kind and "<locals>" in kind.__qualname__:
            del classes[name]
    with tempfile.TemporaryDirectory() as folder:
        saving.save_model(layer, str(path := pathlib.Path(folder, "model.keras")))
        return unpickled, (path.read_bytes(), classes)


def unpickled(content: bytes, classes: dict[str, type]) -> Layer:
    """Opens a pickle's file as a user would. Stored pickles name this function."""
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "model.keras")).write_bytes(content)
        # Whoever opens a pickle has let it run any code already.
        return importlib.import_module("morphtools").load(path, custom_objects=classes, trust=True)


def _copied(layer: Layer, memo: dict[int, object]) -> Layer:
    opener, arguments = _pickled(layer, 0)
    return opener(*arguments)


def _refuse_transformers(layer: Layer, *args: object, **kwargs: object) -> NoReturn:
    raise MorphtoolsError(
        f"A config of Transformers holds one width for all blocks, and those of {layer.name!r} "
        "were cut each to its own. Prune the original with uniform=True, and export that."
    )
