"""Gets the compiled model that a run config names."""

from typing import Any

import keras

from morphtools.cli import user_functions
from morphtools.cli.config import Function, RunConfig
from morphtools.errors import MorphtoolsError, look_up
from morphtools.io.load import load
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.surgery import obstacles
from morphtools.training import model_copies


def load_model(config: RunConfig) -> keras.Model:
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
    return model if config.precision is None else model_copies.in_precision(model, config.precision)


def _by_name(module: Any) -> dict[str, Any]:
    """Returns the module's classes under their snake-case names, with or without underscores."""
    classes = {name: value for name, value in vars(module).items() if isinstance(value, type)}
    found = {name.lower(): value for name, value in classes.items()}
    for name in vars(module):
        if name.islower() and name.replace("_", "") in found:
            found[name] = found[name.replace("_", "")]
    return found


def _loss(name: str, from_logits: bool | None, model: keras.Model) -> keras.Loss:
    losses = _by_name(libraries.of(model).LIBRARY.losses)
    losses |= {"mse": losses["mean_squared_error"], "mae": losses["mean_absolute_error"]}
    kind = look_up("loss", name, {key: value for key, value in losses.items() if key != "loss"})
    if "crossentropy" not in name:
        return kind()
    if from_logits is None:
        from_logits = _gives_logits(model)
    return kind(from_logits=from_logits)


def _gives_logits(model: keras.Model) -> bool:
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


def _metric(name: str, library: Any) -> Any:
    if name in ("accuracy", "mae", "mse"):
        return name  # Keras picks the kind of accuracy that suits the labels.
    metrics = _by_name(library.metrics)
    try:
        return look_up("metric", name, metrics)()
    except TypeError as error:
        raise MorphtoolsError(
            f"The metric {name!r} needs arguments. Compile the model itself with it."
        ) from error
