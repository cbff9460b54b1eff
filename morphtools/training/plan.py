"""Checks what `shrink` is given, and sets a run up, without taking a step."""

import dataclasses
import math
from typing import Any

from morphtools.errors import MorphtoolsError, check_count, look_up
from morphtools.frontend import keras_adapter
from morphtools.keras_compat.protocols import Model
from morphtools.options import parse_options
from morphtools.selection.analysis import by_weights
from morphtools.selection.scores import MIXED, choose
from morphtools.selection.target import Target
from morphtools.surgery import holds, obstacles, optimizer_state
from morphtools.training import (
    callbacks,
    data,
    data_checks,
    fingerprints,
    learning_rate,
    model_copies,
    own_step,
    step_hooks,
)
from morphtools.training.cost_ramp import CostRamp
from morphtools.training.feed import TRAIN, Feed
from morphtools.training.fitting import Fitting
from morphtools.training.teacher import Teacher
from morphtools.training.workers import Workers

_SHARE_BEFORE_CUT = {"saliency": 0.3, "regularizer": 0.5}
_METHODS = dict.fromkeys([*_SHARE_BEFORE_CUT, "refit"])
# With more channels than this, and so many for each step before the cut, saliency cannot keep up.
_MANY_CHANNELS, _CHANNELS_PER_STEP = 1000, 10
_BATCH_SIZE, _BATCH_WITHOUT_LABELS = 64, 16
_CALIBRATION_EXAMPLES = 512
# A gate, or a user's own score, is there to be trained or to rank channels itself.
_SCORES_WITH_SALIENCY = ("gamma", "group_lasso")
_TRIAL_EXAMPLES, _TRIAL_BATCHES = 256, 8


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `shrink` that settle what it does to the model."""

    target: Target
    epochs: int
    score: str | None
    method: str | None
    distill: bool | None
    learning_rate: float | None
    batch_size: int | None
    steps_per_epoch: int | None
    steps_per_call: int
    options: dict[str, Any]
    optimizer: Any = None
    seed: int | None = None
    fitting: Fitting = dataclasses.field(default_factory=Fitting)

    def __post_init__(self) -> None:
        for name in ("epochs", "steps_per_call"):
            check_count(name, getattr(self, name))
        for name in ("batch_size", "steps_per_epoch"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.distill not in (None, True, False):
            raise MorphtoolsError(f"distill must be True, False or None, found {self.distill!r}.")


class Plan:
    """A run that is ready for its first step.

    Args:
        is_held_out: Whether `validation` is other data than `train`.

    Attributes:
        imitates: Whether there are no labels, so that the given model is all there is to learn.
        method: How channels are chosen, unless the run starts with the cut.
        given: The graph of the model that was given.
        copying: Made the copy that the run trains.
        batch: One replica's batch as the model and its loss get it, if the step shows that.
        losses: On that batch.
    """

    def __init__(
        self,
        model: Model,
        train: Any,
        validation: Any,
        settings: Settings,
        is_held_out: bool = True,
    ) -> None:
        self.model, self.settings, score = model, settings, settings.score
        self._options = parse_options(settings.options, score, *settings.target.costs)
        method = _method(settings)
        obstacles.check(model)
        callbacks.check(settings.fitting.callbacks, model)

        size, steps = settings.batch_size, settings.steps_per_epoch
        self.feed = feed = Feed(
            model, train, validation, size or _BATCH_SIZE, steps, settings.fitting
        )
        self.imitates = model_copies.must_imitate(model, feed.element)
        model_copies.check_trainable(model, needs_loss=not self.imitates)
        if self.imitates:
            _check_imitation(settings)
            replicas = model.distribute_strategy.num_replicas_in_sync
            feed.hold_out(size or _BATCH_WITHOUT_LABELS * replicas, is_held_out)
        self.steps = settings.epochs * feed.training.steps_per_epoch
        self._own: own_step.OwnStep | None = None
        self.batch: own_step.Batch | None = feed.batch
        if step_hooks.is_own(model, "train_step") and not self.imitates:
            self._own = own_step.OwnStep(model, feed.element)
            self.batch = self._own.as_seen(feed.element) if self._own.facts.shows_loss else None

        self.given = keras_adapter.trace(model, self._example_shapes())
        if score == "gate":
            self.given = holds.pinned(self.given, strict=True)
        self.copying = model_copies.working_copy(self.given, with_gates=score == "gate")
        self._choose_by(method, holds.pinned(self.copying.proven, strict=True))
        self.limits = self.ramp.limits
        self._share = min(each.budget / (each.full or 1) for each in self.limits)
        self._optimizer = self._given_optimizer()
        self.losses = self._try_the_data()
        self._shows_skill = self.losses is not None and self.losses.show_skill
        if self.ramp.strength:
            self.ramp.strength.scale_to(self.losses.scale if self.losses else 1.0)
        if self._own is not None:
            own_step.try_a_cut(self.analysis, settings.target, feed.element)
        if (self.imitates or settings.method == "refit") and (reason := self._why_no_refit()):
            raise MorphtoolsError(f"Model {model.name!r} cannot be refitted: {reason}.")
        self.teacher = None if self.imitates else self._teacher()

    def choices(self) -> dict[str, Any]:
        """Returns what a new run settles at its start, but for a rate that takes a probe."""
        settings, channels = self.settings, self.analysis.is_prunable.sum()
        is_rushed = channels > max(_MANY_CHANNELS, _CHANNELS_PER_STEP * self.steps_before_cut)
        is_open = settings.method is None and settings.score is None and not self._why_no_refit()
        is_trained = not self.imitates and self._shows_skill
        is_better = is_open and is_rushed and is_trained
        refits = self.imitates or settings.method == "refit" or is_better
        rate = self._rate_by_kernels() if is_trained and self.method == "saliency" else None
        return {"refits": bool(refits), "inherits": True, "rate": rate}

    def examples(self) -> list[Any]:
        """Returns batches of what the model is called on, to rank and refit by."""
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        batches = self._seen(_CALIBRATION_EXAMPLES, self.feed.training.steps_per_epoch * replicas)
        return [batch[0] for batch in batches]

    @property
    def needs_probe(self) -> bool:
        """Whether the rate is left open, for a model that has knowledge to lose by it."""
        is_open = self._optimizer is None and self.settings.learning_rate is None
        # The probe judges by the test step, which has to take the batches of the training step.
        can_judge = self._own is None or step_hooks.is_own(self.model, "test_step")
        is_trained = can_judge and self._shows_skill
        return is_open and (
            self.imitates or (is_trained and not learning_rate.bears_any(self.model))
        )

    def optimizer(self, choices: dict[str, Any]) -> Any:
        """Returns the optimizer whose settings the run uses."""
        if self._optimizer is not None:
            return self._optimizer
        rates = self.settings.learning_rate, choices["rate"], learning_rate.usual(self._share)
        is_set = callbacks.set_the_rate(self.settings.fitting.callbacks, self.model)
        peak = next(each for each in rates if each is not None)
        steps = None if is_set else self.steps
        return learning_rate.adam(self.model, peak, steps, choices["inherits"])

    def identity(self) -> dict[str, Any]:
        """Returns what a run must share with the one whose checkpoint it resumes."""
        same = ("epochs", "learning_rate", "distill")
        return {
            **self.analysis.identity(),
            **{f"budget of {each.name}": each.budget for each in self.limits},
            **{name: getattr(self.settings, name) for name in same},
            **self.settings.fitting.identity(),
            "round_to": self.settings.target.round_to,
            "min_width": self.settings.target.min_width,
            "method": self.method,
            "method asked for": self.settings.method or "the default",
            "steps_per_epoch": self.feed.training.steps_per_epoch,
            "optimizer": "Adam" if self._optimizer is None else type(self._optimizer).__name__,
            "prunable groups": self.analysis.prunable,
            "loss": fingerprints.of_loss(self.model),
            "seed": self.settings.seed,
            # The other workers may each read a part of the data.
            **(self.feed.identity() if Workers(self.model.distribute_strategy).is_chief else {}),
        }

    def _rate_by_kernels(self) -> float | None:
        """Returns None unless each layer that can shrink has a batch norm."""
        if choose(self.analysis.network, self._options, mixes=True) != "gamma":
            return None
        size = data.size_of(self.feed.element) * self.model.distribute_strategy.num_replicas_in_sync
        return learning_rate.by_kernels(self.model, self._share, self.steps, size)

    def _example_shapes(self) -> Any:
        """Returns those of the model's inputs in training, or None if it is never called there."""
        inputs = {name: self.feed.first[name][0] for name in self.feed.stock_arguments()}
        if self._own is not None and self._own.facts.inputs is not None:
            inputs = {TRAIN: self._own.facts.inputs} | inputs
        shapes = {k: data_checks.example_shapes(self.model, x, k) for k, x in inputs.items()}
        return shapes.get(TRAIN)

    def _choose_by(self, method: str, graph: keras_adapter.KerasGraph) -> None:
        """Sets up a method, or the other one where the model's step rules it out."""
        settings, self.method = self.settings, method
        self.steps_before_cut = math.ceil(self.steps * _SHARE_BEFORE_CUT[method])
        cost, mixes = settings.target.costs[0], method == "saliency"
        self.analysis = by_weights(graph, settings.score, cost, options=self._options, mixes=mixes)
        self.ramp = CostRamp(self.analysis, settings.target, self.steps_before_cut, method)
        if self._own is None or self.ramp.saliency is None or settings.method == "refit":
            return
        if self._own.gives_gradients(graph.model, self.ramp.saliency.watched):
            return
        if settings.method == "saliency":
            raise MorphtoolsError(
                f"The train_step of {self.model.name!r} does not give each layer that can shrink a "
                'gradient in every step, which saliency needs. Choose method="regularizer".'
            )
        self._choose_by("regularizer", graph)

    def _try_the_data(self) -> data_checks.Losses | None:
        """Checks the values of both kinds of data, and the loss on them."""
        feed, copy = self.feed, self.copying.model
        if optimizer_state.is_compiled(self.model):
            model_copies.compile_to_evaluate(self.copying, self.model)
        feed.check_values(copy)
        batches = {name: feed.first[name] for name in feed.stock_arguments()} | {TRAIN: self.batch}
        has_loss = getattr(self.model, "loss", None) is not None
        return {
            name: data_checks.losses(copy, batch, name)
            for name, batch in batches.items()
            if batch and (not self.imitates or (has_loss and batch[1] is not None))
        }.get(TRAIN)

    def _why_no_refit(self) -> str | None:
        if self.batch is None:
            return "its train_step does not show what the model is called on. Leave out method"
        if any(each.role == "gate" for each in self.given.weights):
            return "it has gates. Fold them away first, with morphtools.prune(model, score='gate')"
        return None

    def _given_optimizer(self) -> Any:
        """Returns None where the default is to be used."""
        model, settings, own = self.model, self.settings, self._own
        given = learning_rate.given_optimizer(model, settings.optimizer, settings.learning_rate)
        is_asked = given is not None or settings.learning_rate is not None
        if own is not None and not own.uses_compiled_optimizer:
            if is_asked:
                raise MorphtoolsError(
                    f"The train_step of {model.name!r} has optimizers of its own, so optimizer and "
                    "learning_rate would do nothing. Leave them out, and compile it as you want."
                )
            return model.optimizer
        is_known = own is None or (own.facts.shows_loss and step_hooks.is_own(model, "test_step"))
        if not is_known and not is_asked:
            # No probe can judge an unknown loss, so the user's rate is the best guess.
            return None if learning_rate.has_schedule(model.optimizer) else model.optimizer
        is_set = callbacks.set_the_rate(settings.fitting.callbacks, model)
        if given is not None and is_set and learning_rate.has_schedule(given):
            raise MorphtoolsError(
                "A callback sets the learning rate, but the optimizer has a schedule. Drop one."
            )
        return given

    def _teacher(self) -> Teacher | None:
        distill = self.settings.distill
        if distill and self.batch is None:
            raise MorphtoolsError(
                f"Model {self.model.name!r} cannot teach: its train_step does not call the model "
                "and then compute_loss, once each. Leave out distill."
            )
        if distill is False or self.batch is None:
            return None
        with data_checks.data_errors():
            batches = self._seen(_TRIAL_EXAMPLES, _TRIAL_BATCHES)
            return model_copies.teacher_for(self.given, batches, distill)

    def _seen(self, examples: int, batches: int) -> list[own_step.Batch]:
        see = own_step.unpacked if self._own is None else self._own.as_seen
        return list(map(see, self.feed.trials(examples, batches)))


def _check_imitation(settings: Settings) -> None:
    if (
        settings.distill is False
        or settings.method not in (None, "refit")
        or _method(settings) != "saliency"
    ):
        raise MorphtoolsError(
            "train has no labels, so the given model ranks the channels and teaches. Pass (x, y), "
            "or leave out distill, method and score."
        )


def _method(settings: Settings) -> str:
    suits_saliency = settings.score in (None, MIXED, *_SCORES_WITH_SALIENCY)
    if settings.method is None:
        return "saliency" if suits_saliency else "regularizer"
    look_up("method", settings.method, _METHODS)
    if settings.method != "regularizer" and not suits_saliency:
        raise MorphtoolsError(
            f"The {settings.method} method would make no use of the score {settings.score!r}. "
            'Choose method="regularizer", or one of the scores '
            f"{' and '.join(_SCORES_WITH_SALIENCY)}."
        )
    return "regularizer" if settings.method == "regularizer" else "saliency"
