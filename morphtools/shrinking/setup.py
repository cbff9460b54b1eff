"""Checks what `shrink` is given, and sets a run up, without taking a step."""

import dataclasses
import math
import warnings
from typing import Any

import tensorflow as tf

from morphtools._util import tf_errors
from morphtools.channels.propagation import map_channels
from morphtools.costs import measured_time
from morphtools.costs.cost import Cost, CostKind
from morphtools.costs.network import Network
from morphtools.costs.registry import COSTS
from morphtools.data import datasets, model_inputs
from morphtools.data import feed as feeding
from morphtools.data.datasets import Batch
from morphtools.data.feed import TRAIN, Feed
from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest, Optimizer
from morphtools.options import Options, parse_options
from morphtools.runtimes.bench import TimedRun
from morphtools.selection.analysis import Costs, WeightAnalysis, by_weights
from morphtools.selection.scores import choose
from morphtools.shrinking import model_copies, skill, step_trials
from morphtools.shrinking.cost_ramp import CostRamp
from morphtools.shrinking.settings import Settings, check_imitation, fading_method
from morphtools.shrinking.state import ShrinkState, Timings
from morphtools.shrinking.step_trials import OwnStep
from morphtools.shrinking.teacher import Teacher
from morphtools.surgery import gate_edits, holds, obstacles, proof, surgery
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery
from morphtools.trainer import (
    callbacks,
    default_rate,
    learning_rate,
    loss_fingerprint,
    weight_guard,
)
from morphtools.trainer.workers import Workers

_SHARE_BEFORE_CUT = {"saliency": 0.3, "regularizer": 0.5}
# With more channels than this, and so many for each step before the cut, saliency cannot keep up.
_MANY_CHANNELS, _CHANNELS_PER_STEP = 64, 10
_BATCH_SIZE, _BATCH_WITHOUT_LABELS = 64, 16
_TRIAL_EXAMPLES, _TRIAL_BATCHES = 256, 8


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready for its first step.

    Attributes:
        imitates: Whether there are no labels, so that the given model is all there is to learn.
        own_step: The model's `train_step`, unless it is Keras's or is not used.
        batch: One replica's batch as the model and its loss get it, if the step shows that.
        copying: Made the copy that the run trains.
        method: How channels are chosen, unless the run starts with the cut.
        timings: Those that a budget of time has used. They grow, and go into the checkpoints.
        given_optimizer: None where the default is to be used.
        losses: On `batch`.
        why_no_refit: Why the run cannot start with the cut, if it cannot.
        given: A trace of `model`.
    """

    model: Model
    settings: Settings
    feed: Feed
    imitates: bool
    own_step: OwnStep | None
    batch: Batch | None
    copying: Surgery
    method: str
    analysis: WeightAnalysis
    ramp: CostRamp
    timings: Timings
    given_optimizer: Optimizer | None
    losses: skill.Losses | None
    why_no_refit: str | None
    given: keras_adapter.KerasGraph
    teacher: Teacher | None = None
    evaluated_on: str = "validation"

    @property
    def steps(self) -> int:
        """The length of the run."""
        return self.settings.epochs * self.feed.training.steps_per_epoch

    @property
    def steps_before_cut(self) -> int:
        """That of the fade."""
        return _steps_before_cut(self.steps, self.method)

    def new_state(self, origin: str, is_saved: bool = True) -> ShrinkState:
        """Returns the state before the first step. Only one that is saved needs an identity."""
        return ShrinkState(self._identity() if is_saved else {}, origin, self.ramp, self.timings)

    def seen(self, examples: int, batches: int) -> list[Batch]:
        """Returns the first batches as the model and its loss get them, up to either number."""
        see = datasets.unpacked if self.own_step is None else self.own_step.as_seen
        return list(map(see, self.feed.trials(examples, batches)))

    def choices(self) -> dict[str, Any]:
        """Returns what a new run settles at its start, but for a rate that takes a probe."""
        settings, channels = self.settings, self.analysis.is_prunable.sum()
        is_rushed = channels > max(_MANY_CHANNELS, _CHANNELS_PER_STEP * self.steps_before_cut)
        is_open = settings.method is None and settings.score is None and not self.why_no_refit
        is_trained = not self.imitates and self._shows_skill
        is_better = is_open and is_rushed and is_trained
        refits = self.imitates or settings.method == "refit" or is_better
        rate = self._rate_by_kernels() if is_trained and self.method == "saliency" else None
        return {"refits": bool(refits), "inherits": True, "rate": rate}

    @property
    def needs_probe(self) -> bool:
        """Whether the rate is left open, for a model that has knowledge to lose by it."""
        is_open = self.given_optimizer is None and self.settings.learning_rate is None
        is_touchy = self.is_known_trained and not default_rate.uses_only_batch_norm(self.model)
        return is_open and (self.imitates or is_touchy)

    @property
    def is_known_trained(self) -> bool:
        """Whether the model has been trained, and its test step can tell if it gets worse."""
        # For that it has to take the batches of the training step.
        can_judge = self.own_step is None or libraries.is_own(self.model, "test_step")
        return can_judge and self._shows_skill

    def optimizer(self, choices: dict[str, Any]) -> Optimizer:
        """Returns the optimizer whose settings the run uses."""
        if self.given_optimizer is not None:
            return self.given_optimizer
        rates = self.settings.learning_rate, choices["rate"], default_rate.usual(self._share)
        is_set = callbacks.set_the_rate(self.settings.fitting.callbacks, self.model)
        peak = next(each for each in rates if each is not None)
        steps = None if is_set else self.steps
        return learning_rate.adam(self.model, peak, steps, choices["inherits"])

    def _identity(self) -> dict[str, Any]:
        """Returns what a run must share with the one whose checkpoint it resumes."""
        same = ("epochs", "learning_rate", "distill")
        return {
            **self.analysis.identity(),
            **self.analysis.figures({f"budget of {e.name}": e.budget for e in self.ramp.limits}),
            **{name: getattr(self.settings, name) for name in same},
            **self.settings.fitting.identity(),
            "round_to": self.settings.target.round_to,
            "min_width": self.settings.target.min_width,
            "factor": self.settings.target.factor,
            "method": self.method,
            "method asked for": self.settings.method or "the default",
            "steps_per_epoch": self.feed.training.steps_per_epoch,
            "optimizer": "Adam"
            if self.given_optimizer is None
            else type(self.given_optimizer).__name__,
            "prunable groups": self.analysis.prunable,
            "loss": loss_fingerprint.of_loss(self.model),
            "seed": self.settings.seed,
            # The other workers may each read a part of the data.
            **(self.feed.identity() if Workers(self.model.distribute_strategy).is_chief else {}),
        }

    def _rate_by_kernels(self) -> float | None:
        """Returns None unless each layer that can shrink has a batch norm."""
        if choose(self.analysis.network, self.analysis.options, mixes=True) != "gamma":
            return None
        size = (
            datasets.size_of(self.feed.element)
            * self.model.distribute_strategy.num_replicas_in_sync
        )
        return default_rate.by_kernels(self.model, self._share, self.steps, size)

    @property
    def _share(self) -> float:
        return min(each.budget / (each.full or 1) for each in self.ramp.limits)

    @property
    def _shows_skill(self) -> bool:
        return self.losses is not None and self.losses.show_skill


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
    options = parse_options(settings.options, settings.score, *settings.target.costs)
    options, method = dataclasses.replace(options, verbose=verbose), fading_method(settings)
    obstacles.check(model)
    callbacks.check(settings.fitting.callbacks, model)
    feed, imitates = _read(model, train, validation, settings, is_held_out)
    own: OwnStep | None = None
    batch: Batch | None = feed.batch
    if libraries.is_own(model, "train_step") and not imitates:
        own = OwnStep.of(model, feed.element)
        batch = own.as_seen(feed.element) if own.facts.shows_loss else None

    given = keras_adapter.trace(model, _example_shapes(model, feed, own))
    if settings.score == "gate":
        copying = gate_edits.gated_copy(given := holds.pinned(given, strict=True))
    else:
        copying = surgery.copy(model)
    graph = holds.pinned(
        proof.prove(given, Shapes.whole(map_channels(given)), copying), strict=True
    )
    kinds = _cost_kinds(model, timings)
    for tried in dict.fromkeys([method, "regularizer"]):
        cost, mixes, method = settings.target.costs[0], tried == "saliency", tried
        analysis = by_weights(
            graph, settings.score, cost, None, options, False, mixes, Costs(kinds)
        )
        steps = _steps_before_cut(settings.epochs * feed.training.steps_per_epoch, method)
        ramp = CostRamp.aimed(analysis, settings.target, steps, method)
        if _suits(own, ramp, graph.model, settings):
            break

    optimizer = _given_optimizer(model, settings, own)
    losses = _try_the_data(model, copying, feed, batch, imitates)
    if ramp.strength:
        ramp.strength.scale_to(losses.scale if losses else 1.0)
    if own is not None:
        step_trials.try_a_cut(analysis, settings.target, feed.element)
    reason = None
    if batch is None:
        reason = "train_step must call the model once, and then compute_loss. Leave out method"
    elif gate_edits.has_gates(given):
        reason = "it has gates. Fold them away first, with morphtools.prune(model, score='gate')"
    if reason and (imitates or settings.method == "refit"):
        raise MorphtoolsError(f"Model {model.name!r} cannot be refitted: {reason}.")
    parts = own, batch, copying, method, analysis, ramp, timings, optimizer, losses, reason
    setup = Setup(model, settings, feed, imitates, *parts, given)
    return dataclasses.replace(setup, teacher=None if imitates else _teacher(setup))


def _read(
    model: Model, train: object, validation: object, settings: Settings, is_held_out: bool
) -> tuple[Feed, bool]:
    """Returns the data, and whether the run has to do without labels."""
    size, steps = settings.batch_size, settings.steps_per_epoch
    feed = feeding.read(model, train, validation, size or _BATCH_SIZE, steps, settings.fitting)
    imitates = model_copies.must_imitate(model, feed.element)
    model_copies.check_trainable(model, needs_loss=not imitates)
    if imitates:
        check_imitation(settings)
        replicas = model.distribute_strategy.num_replicas_in_sync
        feed.hold_out(size or _BATCH_WITHOUT_LABELS * replicas, is_held_out)
    return feed, imitates


def _steps_before_cut(steps: int, method: str) -> int:
    return math.ceil(steps * _SHARE_BEFORE_CUT[method])


def _example_shapes(model: Model, feed: Feed, own: OwnStep | None) -> Nest:
    """Returns those of the model's inputs in training, or None if it is never called there."""
    inputs = {name: feed.first[name][0] for name in feed.stock_arguments()}
    if own is not None and own.facts.inputs is not None:
        inputs = {TRAIN: own.facts.inputs} | inputs
    return {k: model_inputs.example_shapes(model, x, k) for k, x in inputs.items()}.get(TRAIN)


def _cost_kinds(model: Model, timings: Timings) -> dict[str, CostKind]:
    """Returns the costs, with time measured against the given model and kept in `timings`."""

    def measure(network: Network, options: Options) -> Cost:
        if isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
            raise MorphtoolsError(
                'cost="time" cannot be used with several worker processes, which would each '
                "measure other times. Find the widths with prune in one process, and train its "
                "result."
            )
        return measured_time.measure(network, options, TimedRun(model, timings))

    return {
        name: CostKind(kind.unit, measure) if kind.make is measured_time.measure else kind
        for name, kind in COSTS.items()
    }


def _suits(own: OwnStep | None, ramp: CostRamp, copy: Model, settings: Settings) -> bool:
    """Returns whether the model's step gives a ramp the gradients that it needs."""
    if own is None or ramp.saliency is None or settings.method == "refit":
        return True
    gives_gradients = own.gives_gradients(copy, ramp.saliency.watched)
    if not gives_gradients and settings.method == "saliency":
        raise MorphtoolsError(
            f"The train_step of {copy.name!r} does not give each layer that can shrink a gradient "
            'in every step, which saliency needs. Choose method="regularizer".'
        )
    return gives_gradients


def _try_the_data(
    model: Model, copying: Surgery, feed: Feed, batch: Batch | None, imitates: bool
) -> skill.Losses | None:
    """Checks the values of both kinds of data, and the loss on them."""
    if libraries.is_compiled(model):
        model_copies.compile_to_evaluate(copying, model)
    feed.check_values(copying.model)
    batches = {name: feed.first[name] for name in feed.stock_arguments()} | {TRAIN: batch}
    has_loss = getattr(model, "loss", None) is not None
    return {
        name: skill.losses(copying.model, each, name)
        for name, each in batches.items()
        if each and (not imitates or (has_loss and each[1] is not None))
    }.get(TRAIN)


def _given_optimizer(model: Model, settings: Settings, own: OwnStep | None) -> Optimizer | None:
    """Returns None where the default is to be used."""
    given = learning_rate.given_optimizer(model, settings.optimizer, settings.learning_rate)
    is_asked = given is not None or settings.learning_rate is not None
    if own is not None and not own.uses_compiled_optimizer:
        if is_asked:
            raise MorphtoolsError(
                f"The train_step of {model.name!r} has optimizers of its own, so optimizer and "
                "learning_rate would do nothing. Leave them out, and compile it as you want."
            )
        return model.optimizer
    is_known = own is None or (own.facts.shows_loss and libraries.is_own(model, "test_step"))
    if not is_known and not is_asked:
        # No probe can judge an unknown loss, so the user's rate is the best guess.
        return None if learning_rate.has_schedule(model.optimizer) else model.optimizer
    is_set = callbacks.set_the_rate(settings.fitting.callbacks, model)
    if given is not None and is_set and learning_rate.has_schedule(given):
        raise MorphtoolsError(
            "A callback sets the learning rate, but the optimizer has a schedule. Drop one."
        )
    return given


def _teacher(setup: Setup) -> Teacher | None:
    distill = setup.settings.distill
    if distill and setup.batch is None:
        raise MorphtoolsError(
            f"Model {setup.model.name!r} cannot teach: its train_step does not call the model and "
            "then compute_loss, once each. Leave out distill."
        )
    if distill is False or setup.batch is None:
        return None
    with tf_errors.data_errors():
        batches = setup.seen(_TRIAL_EXAMPLES, _TRIAL_BATCHES)
        return model_copies.teacher_for(setup.model, batches, distill)
