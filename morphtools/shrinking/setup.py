"""Checks what `shrink` is given, and sets a run up, without taking a step."""

import dataclasses
import pkgutil
import warnings
from typing import Any

import keras

from morphtools._util import devices
from morphtools.data import feed as feeding
from morphtools.data.feed import Feed
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model, Optimizer
from morphtools.options import parse_options
from morphtools.shrinking import model_copies
from morphtools.shrinking.engine import Engine
from morphtools.shrinking.settings import Settings, check_imitation, fading_method
from morphtools.shrinking.state import ShrinkState, Timings
from morphtools.shrinking.study import Findings
from morphtools.trainer import (
    callbacks,
    default_rate,
    learning_rate,
    loss_fingerprint,
    weight_guard,
)
from morphtools.trainer.workers import Workers

_BATCH_SIZE, _BATCH_WITHOUT_LABELS = 64, 16
_ENGINES = {
    "tensorflow": "morphtools.shrinking.tf_engine:TfEngine",
    "jax": "morphtools.on_jax.engine:JaxEngine",
}


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready for its first step.

    Attributes:
        imitates: Whether there are no labels, so that the given model is all there is to learn.
        given_optimizer: None where the default is to be used.
    """

    model: Model
    settings: Settings
    feed: Feed
    imitates: bool
    engine: Engine
    given_optimizer: Optimizer | None
    evaluated_on: str = "validation"

    @property
    def findings(self) -> Findings:
        """What is known of the model."""
        return self.engine.findings

    @property
    def steps(self) -> int:
        """The length of the run."""
        return self.settings.epochs * self.feed.steps_per_epoch

    @property
    def workers(self) -> Workers:
        """The processes that take part."""
        return Workers(devices.strategy_of(self.model))

    def new_state(self, origin: str, is_saved: bool = True) -> ShrinkState:
        """Returns the state before the first step. Only one that is saved needs an identity."""
        identity = self._identity() if is_saved else {}
        return ShrinkState(identity, origin, self.engine.ramp, self.engine.timings)

    def choices(self) -> dict[str, Any]:
        """Returns what a new run settles at its start, but for a rate that takes a probe."""
        return {"refits": self.findings.refits, "inherits": True, "rate": self.findings.rate}

    @property
    def needs_probe(self) -> bool:
        """Whether the rate is left open, for a model that has knowledge to lose by it."""
        is_open = self.given_optimizer is None and self.settings.learning_rate is None
        is_robust = default_rate.uses_only_batch_norm(self.model)
        return is_open and (self.imitates or (self.findings.is_known_trained and not is_robust))

    def optimizer(self, choices: dict[str, Any]) -> Optimizer:
        """Returns the optimizer whose settings the run uses."""
        if self.given_optimizer is not None:
            return self.given_optimizer
        usual = default_rate.usual(self.findings.share)
        rates = self.settings.learning_rate, choices["rate"], usual
        is_set = callbacks.set_the_rate(self.settings.fitting.callbacks, self.model)
        peak = next(each for each in rates if each is not None)
        steps = None if is_set else self.steps
        return learning_rate.adam(self.model, peak, steps, choices["inherits"])

    def _identity(self) -> dict[str, Any]:
        """Returns what a run must share with the one whose checkpoint it resumes."""
        same = ("epochs", "learning_rate", "distill")
        return {
            **self.engine.identity(),
            **{name: getattr(self.settings, name) for name in same},
            **self.settings.fitting.identity(),
            "round_to": self.settings.target.round_to,
            "min_width": self.settings.target.min_width,
            "factor": self.settings.target.factor,
            "method asked for": self.settings.method or "the default",
            "steps_per_epoch": self.feed.steps_per_epoch,
            "optimizer": "Adam"
            if self.given_optimizer is None
            else type(self.given_optimizer).__name__,
            "loss": loss_fingerprint.of_loss(self.model),
            "seed": self.settings.seed,
            # The other workers may each read a part of the data.
            **(self.feed.identity() if self.workers.is_chief else {}),
        }


def prepare(
    model: Model,
    train: object,
    validation: object,
    settings: Settings,
    timings: Timings,
    verbose: bool = True,
    is_held_out: bool = True,
) -> Setup:
    """Makes every check that needs no training.

    Args:
        timings: Those of the run that is to be resumed.
        is_held_out: Whether `validation` is other data than `train`.
    """
    with weight_guard.unchanged(model):
        setup = _prepare(model, train, validation, settings, timings, verbose, is_held_out)
    if not setup.feed.evaluates_fitted():
        return setup
    if setup.imitates and (validation is None or not is_held_out):
        warnings.warn(
            "train may change its examples from pass to pass, so none can be held out of it, and "
            "the distance is measured on examples that are fitted. Pass validation_data.",
            stacklevel=3,
        )
    return dataclasses.replace(setup, evaluated_on="training")


def _prepare(
    model: Model,
    train: object,
    validation: object,
    settings: Settings,
    timings: Timings,
    verbose: bool,
    is_held_out: bool,
) -> Setup:
    # Mistakes in the arguments are told before any data is read.
    parse_options(settings.options, settings.score, *settings.target.costs)
    fading_method(settings)
    kind: type[Engine] = pkgutil.resolve_name(_ENGINES[keras.backend.backend()])
    kind.check(model)
    callbacks.check(settings.fitting.callbacks, model)
    optimizer = learning_rate.given_optimizer(model, settings.optimizer, settings.learning_rate)

    size, steps = settings.batch_size, settings.steps_per_epoch
    feed = feeding.read(model, train, validation, size or _BATCH_SIZE, steps, settings.fitting)
    imitates = kind.must_imitate(model, feed.element)
    model_copies.check_trainable(model, needs_loss=not imitates)
    if imitates:
        check_imitation(settings)
        feed.hold_out(size or _BATCH_WITHOUT_LABELS * feed.replicas, is_held_out)
    engine = kind.of(model, feed, settings, imitates, timings, verbose)
    optimizer = _for_the_step(model, settings, optimizer, engine.findings)
    return Setup(model, settings, feed, imitates, engine, optimizer)


def _for_the_step(
    model: Model, settings: Settings, given: Optimizer | None, findings: Findings
) -> Optimizer | None:
    """Returns the optimizer to use, or None for the default."""
    is_asked = given is not None or settings.learning_rate is not None
    if findings.has_own_optimizers:
        if is_asked:
            raise MorphtoolsError(
                f"The train_step of {model.name!r} has optimizers of its own, so optimizer and "
                "learning_rate would do nothing. Leave them out, and compile it as you want."
            )
        return model.optimizer
    if findings.hides_loss and not is_asked:
        # No probe can judge an unknown loss, so the user's rate is the best guess.
        return None if learning_rate.has_schedule(model.optimizer) else model.optimizer
    is_set = callbacks.set_the_rate(settings.fitting.callbacks, model)
    if given is not None and is_set and learning_rate.has_schedule(given):
        raise MorphtoolsError(
            "A callback sets the learning rate, but the optimizer has a schedule. Drop one."
        )
    return given
