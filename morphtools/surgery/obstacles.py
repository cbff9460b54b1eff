"""Says why a model cannot be built again at other widths."""

from typing import Any

from morphtools.errors import MorphtoolsError, RebuildError, abridge
from morphtools.frontend import keras_adapter
from morphtools.frontend.saved_function import SavedFunction
from morphtools.keras_compat import libraries

_OFFER = (
    "It can still be profiled and regularized, and its structure file made, which gives the widths "
    "to build with: morphtools.Regularizer(model).structure() gives the widths that are alive, and "
    "`morphtools prune MODEL --budget B --save_structure FILE` those for a budget."
)


def obstacle(model: Any) -> str | None:
    """Returns why a model that can be analysed cannot be rebuilt, or None if it can."""
    if isinstance(model, SavedFunction):
        return "This SavedModel holds ops, and no layer configs, so it cannot be rebuilt."
    if not libraries.is_model(model):
        kind = f"{type(model).__module__.partition('.')[0]}.{type(model).__name__}"
        return f"Expected a Keras 3 model or a tf_keras one, found {kind}, which cannot be rebuilt."
    revived = filter(libraries.is_revived, libraries.sublayers(model))
    if classes := {type(each).__name__: None for each in revived if libraries.weights_of(each)}:
        return (
            f"Model {model.name!r} was loaded without the classes {abridge(classes)}, so it cannot "
            "be rebuilt. Pass them to morphtools.load as custom_objects."
        )
    return None


def check(model: Any, structure: Any = None) -> None:
    """Raises unless a model can be rebuilt. The error offers `structure`."""
    if isinstance(model, str):
        raise MorphtoolsError(
            "Expected a Keras 3 model or a tf_keras one, found a str. Load it with morphtools.load "
            "first."
        )
    if libraries.is_model(model):
        keras_adapter.check_model(model)
    if reason := obstacle(model):
        held = (
            "" if structure is None else " This error's `structure` holds what would have stayed."
        )
        raise RebuildError(f"{reason} {_OFFER}{held}", structure)
