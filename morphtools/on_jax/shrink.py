"""`shrink`: the child cuts and refits, and the model's own `fit` trains on the user's devices."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import keras
import numpy as np

from morphtools._util.progress_bar import ProgressBar
from morphtools.data.fitting import Fitting
from morphtools.errors import MorphtoolsError, check_count, look_up
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.on_jax import results, tasks, twin
from morphtools.on_jax.training_data import TrainingData
from morphtools.pruning.prune import prune
from morphtools.report.result import Result
from morphtools.shrinking import faithfulness, one_shot
from morphtools.shrinking import shrink as on_tensorflow
from morphtools.surgery import optimizer_state
from morphtools.trainer import batch_norm_refresh, callbacks, default_rate, learning_rate
from morphtools.trainer.loop import averaged

_REGULARIZE = "Train with an attached morphtools.Regularizer, and then call morphtools.prune."
_FROM_PRUNE = ("budget", "cost", "score", "round_to", "min_width", "verbose")
# For a model with no batch norms, whose own optimizer has no rate to take.
_GENTLE_RATE = 1e-4


@functools.wraps(on_tensorflow.shrink)
def shrink(*args: Any, **kwargs: Any) -> Result:
    bound = inspect.signature(on_tensorflow.shrink).bind(*args, **kwargs)
    bound.apply_defaults()
    asked, model = bound.arguments, bound.arguments["model"]
    _check(asked)
    given = twin.Twin(model, asked["options"].get("input_shape"))
    if not libraries.is_compiled(model):
        raise MorphtoolsError(f"Model {model.name!r} needs a loss to train on. Compile it first.")
    settings = {each.name: asked[each.name] for each in dataclasses.fields(Fitting)}
    settings["callbacks"] = asked["callbacks"] or ()
    fitting = Fitting(**settings)
    callbacks.check(fitting.callbacks, model)
    sizes = asked["batch_size"], asked["steps_per_epoch"]
    data = TrainingData(model, asked["train"], asked["validation_data"], *sizes, fitting)
    chosen = learning_rate.given_optimizer(model, asked["optimizer"], asked["learning_rate"])

    arguments = {name: asked[name] for name in _FROM_PRUNE} | {"factor": False} | asked["options"]
    arguments |= {"data": data.examples(), "validation_data": data.judged}
    kept = results.Kept()
    made = given.call(tasks.apply, functools.partial(tasks.quietly, prune), arguments, kept.key)
    cut: Result = results.unpacked(made, model, kept)
    small, start = cut.model, cut.model.get_weights()

    steps = (
        None if callbacks.set_the_rate(fitting.callbacks, model) else data.steps * asked["epochs"]
    )
    peak = asked["learning_rate"]
    peak = _rate(model, cut.cost_after / cut.cost_before) if peak is None else peak
    twins = _twins(model, small)
    optimizer_state.compile_afresh(
        small, model, twins, chosen or learning_rate.adam(model, peak, steps)
    )
    history = _train(small, data, asked["epochs"], ProgressBar(asked["verbose"]))
    history = [logs | {"cost": cut.cost_after} for logs in history]

    restores = any(getattr(each, "restore_best_weights", False) for each in fitting.callbacks)
    is_fitted = data.judged is None or data.is_validated_on_train
    changes = {"history": history, "warnings": (), "held_out": 0}
    changes["caveat"] = faithfulness.FITTED if is_fitted else faithfulness.CHOSEN_ON * restores
    changes["evaluated_on"] = "training" if data.is_validated_on_train else cut.evaluated_on
    summary = kept.call(small, tasks.reappraise, data.judged, changes)
    losses = [e.get("loss", math.nan) for e in (summary.fields["metrics_after"], cut.metrics_after)]
    if not data.is_weighted and one_shot.is_clearly_worse(*losses):
        ProgressBar(asked["verbose"]).say(one_shot.WON)
        small.set_weights(start)
        changes["caveat"] = changes["caveat"] or faithfulness.CHOSEN_ON
        summary = kept.call(small, tasks.reappraise, data.judged, changes)
    # The run's schedule has decayed to zero, and would make further training do nothing.
    optimizer_state.compile_afresh(small, model, twins)
    return results.JaxResult.of(small, summary, kept)


def _check(asked: dict[str, Any]) -> None:
    check_count("epochs", asked["epochs"])
    if asked["method"] is not None:
        look_up("method", asked["method"], dict.fromkeys(["saliency", "regularizer", "refit"]))
    keeps = "Pass callbacks that save the model, which is the smaller one from the first step."
    refused = {
        "method": (asked["method"] not in (None, "refit"), f"Leave it out. Or: {_REGULARIZE}"),
        "score": (asked["score"] == "gate", _REGULARIZE),
        "distill": (bool(asked["distill"]), "Leave it out, to train on the labels alone."),
        "checkpoint_dir": (bool(asked["checkpoint_dir"]), keeps),
        "resume": (bool(asked["resume"]), keeps),
        "log_dir": (bool(asked["log_dir"]), "Pass keras.callbacks.TensorBoard in callbacks."),
    }
    for name, (is_asked, advice) in refused.items():
        if is_asked:
            raise MorphtoolsError(
                f"shrink does not take {name}={asked[name]!r} under the JAX backend. {advice}"
            )


def _rate(model: Model, share: float) -> float:
    """With no probe, a model that may be touchy keeps the rate that it was compiled with."""
    if default_rate.uses_only_batch_norm(model):
        return default_rate.usual(share)
    own: Any = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    is_adam = isinstance(own, keras.optimizers.Adam) and not learning_rate.has_schedule(own)
    return float(own.learning_rate) if is_adam else _GENTLE_RATE


def _twins(model: Any, small: Any) -> list[tuple[Any, Any]]:
    """A copy of a weight keeps its path."""
    copies = {each.path: each for each in small.weights}
    return [(each, copies[each.path]) for each in model.weights if each.path in copies]


def _train(small: Any, data: TrainingData, epochs: int, bar: ProgressBar) -> list[dict[str, Any]]:
    statistics, history = _Statistics(small, data), list[dict[str, Any]]()

    def end_epoch(epoch: int, logs: dict[str, Any]) -> None:
        history.append({name: np.asarray(value, float).tolist() for name, value in logs.items()})
        figures = (f"{name} {value:.3f}" for name, value in averaged(logs).items())
        bar.say("  ".join([f"epoch {epoch + 1}/{epochs}", *figures]))
        if not math.isfinite(loss := history[-1].get("loss", 0)):
            raise MorphtoolsError(
                f"The loss is {loss} in epoch {epoch + 1}. Check the data for NaN, or lower "
                "learning_rate. The model that was given is unchanged."
            )

    first, last = keras.callbacks.Callback(), keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)
    first.on_test_begin = statistics.refresh
    if data.fitting.callbacks:
        first.on_epoch_end = statistics.refresh
    small.fit(
        epochs=epochs, callbacks=[first, *data.fitting.callbacks, last], verbose=0, **data.for_fit
    )
    statistics.refresh()
    return history


class _Statistics:
    """Keeps those of the batch norms true, wherever they are validated, saved or restored."""

    def __init__(self, model: Any, data: TrainingData) -> None:
        self._model, self._data, self._digest = model, data, ""
        self._weights = batch_norm_refresh.statistics_of(model)
        self._forward = jax.jit(lambda *given: model.stateless_call(*given, training=True)[1])

    def refresh(self, *_: object, **__: object) -> None:
        twin.synchronize(self._model)
        if self._weights and libraries.digest(self._model) != self._digest:
            batch_norm_refresh.measure(self, self._weights, *self._data.sample())
            self._digest = libraries.digest(self._model)

    def forward_step(self, x: Nest) -> None:
        updated = self._forward(*twin.state_of(self._model), x)
        values = dict(zip(map(id, self._model.non_trainable_variables), updated, strict=True))
        for weight in self._weights:
            weight.assign(values[id(weight)])

    def average_replicas(self) -> None:
        """JAX computes them over the whole batch, on any number of devices."""
