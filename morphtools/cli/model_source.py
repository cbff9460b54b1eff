"""Gets the compiled model that a run config names."""

import contextlib
from types import ModuleType
from typing import Any

import keras

from morphtools.cli import user_functions
from morphtools.cli.config import Function, RunConfig
from morphtools.errors import MorphtoolsError, look_up
from morphtools.io.load import load
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model
from morphtools.shrinking import model_copies
from morphtools.surgery import obstacles


def load_model(config: RunConfig) -> Model:
    """Loads or builds the model. The config's loss and metrics replace the model's own."""
    model = (
        user_functions.call(config.model)
        if isinstance(config.model, Function)
        else load(config.model, trust=config.trust)
    )
    obstacles.check(model)
    library, compiled = libraries.of(model).LIBRARY, libraries.of(model).compile_arguments(model)
    own = compiled or {"optimizer": "adam"}
    changes: dict[str, Any] = {}
    if config.loss is not None:
        changes["loss"] = _loss(config.loss, config.from_logits, model)
    elif config.from_logits is not None:
        raise MorphtoolsError("The run config sets from_logits, which needs a loss key beside it.")
    elif own.get("loss") is None:
        raise MorphtoolsError(
            f"The model {config.model} is not compiled with a loss. Compile it, or add a line "
            "such as `loss: sparse_categorical_crossentropy` to the run config."
        )
    if config.metrics is not None:
        changes["metrics"] = [_metric(name, library) for name in config.metrics]
    elif not compiled and "crossentropy" in (config.loss or ""):
        changes["metrics"] = ["accuracy"]
    if changes and len(model.outputs) > 1:
        raise MorphtoolsError(
            "The run config's loss and metrics keys suit a model with one output, and this one "
            f"has {len(model.outputs)}. Compile the model itself."
        )
    if changes:
        model.compile(**own | changes)
    if config.precision is None:
        return model
    if keras.backend.backend() == "jax":
        from morphtools.on_jax import forwarded

        return forwarded.call(model_copies.in_precision, model, {"policy": config.precision})
    return model_copies.in_precision(model, config.precision)


def _class_named(kind: str, name: str, module: ModuleType) -> type:
    """Finds a loss or metric class by its name in any letter case, with or without underscores."""
    classes = {k.lower(): v for k, v in vars(module).items() if isinstance(v, type)}
    classes.pop(kind)  # The base class.
    with contextlib.suppress(ValueError):
        name = getattr(module.get(name), "__name__", name).lower()  # An alias, such as "mse".
    spellings = {key: classes.get(key.replace("_", "")) for key in (*classes, *vars(module), name)}
    return look_up(kind, name, {key: found for key, found in spellings.items() if found})


def _loss(name: str, from_logits: bool | None, model: Model) -> keras.Loss:
    kind = _class_named("loss", name, libraries.of(model).LIBRARY.losses)
    if "crossentropy" not in kind.__name__.lower():
        return kind()
    return kind(from_logits=_gives_logits(model) if from_logits is None else from_logits)


def _gives_logits(model: Model) -> bool:
    last = model.layers[-1]
    activation = layer_kinds.activation(last)
    if layer_kinds.kind(last) == "Softmax" or activation in ("softmax", "sigmoid"):
        return False
    if activation == "linear" and hasattr(last, "kernel"):
        return True
    raise MorphtoolsError(
        f"The model ends in {last.name!r} ({type(last).__name__}), which does not show whether it "
        "gives logits or probabilities. Add `from_logits: true` or `false` to the run config."
    )


def _metric(name: str, library: ModuleType) -> keras.Metric | str:
    if name in ("accuracy", "mae", "mse"):
        return name  # Keras picks the kind of accuracy that suits the labels.
    try:
        return _class_named("metric", name, library.metrics)()
    except TypeError as error:
        raise MorphtoolsError(
            f"The metric {name!r} needs arguments. Compile the model itself with it."
        ) from error
