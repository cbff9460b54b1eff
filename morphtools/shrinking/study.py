"""Finds out on TensorFlow what a run of `shrink` needs to know of its model and its data."""

import dataclasses
import math
from collections.abc import Sequence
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
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.options import Options, parse_options
from morphtools.runtimes.bench import TimedRun
from morphtools.selection.analysis import Costs, Frozen, WeightAnalysis, by_weights
from morphtools.selection.scores import choose
from morphtools.shrinking import model_copies
from morphtools.shrinking.cost_ramp import CostRamp
from morphtools.shrinking.settings import Settings, fading_method
from morphtools.shrinking.state import Timings
from morphtools.shrinking.step_trials import OwnStep
from morphtools.surgery import gate_edits, holds, proof, surgery
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery
from morphtools.teaching import skill
from morphtools.teaching.teacher import Teacher
from morphtools.trainer import default_rate

_SHARE_BEFORE_CUT = {"saliency": 0.3, "regularizer": 0.5}
# With more channels than this, and so many for each step before the cut, saliency cannot keep up.
_MANY_CHANNELS, _CHANNELS_PER_STEP = 64, 10
_TRIAL_EXAMPLES, _TRIAL_BATCHES = 256, 8


@dataclasses.dataclass(frozen=True)
class Findings:
    """The plain values of a study.

    Attributes:
        method: How channels are chosen, unless the run starts with the cut.
        refits: Whether a new run starts with the cut.
        rate: The peak rate that the size of the kernels calls for, if any.
        share: The part of the cost that stays, under the tightest budget.
        loss_scale: The size of the loss, or 0 if that is unknown.
        is_known_trained: Whether the model has been trained, and its test step can tell if it gets
            worse.
        has_own_optimizers: Whether the step does without the optimizer of `compile`.
        hides_loss: Whether the step is the user's, and no probe could judge it.
    """

    method: str
    steps_before_cut: int
    refits: bool
    can_refit: bool
    rate: float | None
    share: float
    full_cost: float
    budget: float
    unit: str
    frozen: Sequence[Frozen]
    has_gates: bool
    loss_scale: float
    is_known_trained: bool
    has_own_optimizers: bool
    hides_loss: bool


@dataclasses.dataclass(frozen=True)
class Study:
    """A copy of the model, analysed, with the ramp that takes it to the budget.

    Attributes:
        imitates: Whether there are no labels, so that the given model is all there is to learn.
        own_step: The model's `train_step`, unless it is Keras's or is not used.
        batch: One replica's batch as the model and its loss get it, if the step shows that.
        copying: Made the copy that the run trains.
        method: How channels are chosen, unless the run starts with the cut.
        timings: Those that a budget of time has used. They grow, and go into the checkpoints.
        losses: On `batch`.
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
    losses: skill.Losses | None
    given: keras_adapter.KerasGraph
    teacher: Teacher | None = None

    def seen(self, examples: int, batches: int) -> list[Batch]:
        """Returns the first batches as the model and its loss get them, up to either number."""
        see = datasets.unpacked if self.own_step is None else self.own_step.as_seen
        return list(map(see, self.feed.trials(examples, batches)))

    @property
    def why_no_refit(self) -> str | None:
        """Why the run cannot start with the cut, if it cannot."""
        if self.batch is None:
            return "train_step must call the model once, and then compute_loss. Leave out method"
        if gate_edits.has_gates(self.given):
            return "it has gates. Fold them away first, with morphtools.prune(model, score='gate')"
        return None

    def findings(self) -> Findings:
        """Settles all that takes no step."""
        settings, analysis, own, losses = self.settings, self.analysis, self.own_step, self.losses
        steps, limits = _steps_before_cut(settings, self.feed, self.method), self.ramp.limits
        is_rushed = analysis.is_prunable.sum() > max(_MANY_CHANNELS, _CHANNELS_PER_STEP * steps)
        is_open = settings.method is None and settings.score is None and not self.why_no_refit
        shows_skill = losses is not None and losses.show_skill
        is_trained = not self.imitates and shows_skill
        is_better = bool(is_open and is_rushed and is_trained)
        share = min(each.budget / (each.full or 1) for each in limits)
        # For that the test step has to take the batches of the training step.
        can_judge = own is None or libraries.is_own(self.model, "test_step")
        return Findings(
            method=self.method,
            steps_before_cut=steps,
            refits=self.imitates or settings.method == "refit" or is_better,
            can_refit=not self.why_no_refit,
            rate=self._rate_by_kernels(share) if is_trained and self.method == "saliency" else None,
            share=share,
            full_cost=limits[0].full,
            budget=limits[0].budget,
            unit=analysis.unit,
            frozen=analysis.frozen,
            has_gates=gate_edits.has_gates(analysis.graph),
            loss_scale=losses.scale if losses else 0.0,
            is_known_trained=can_judge and shows_skill,
            has_own_optimizers=own is not None and not own.uses_compiled_optimizer,
            hides_loss=own is not None and not (own.facts.shows_loss and can_judge),
        )

    def identity(self) -> dict[str, Any]:
        """Returns what a run must share of all this with the one whose checkpoint it resumes."""
        budgets = {f"budget of {each.name}": each.budget for each in self.ramp.limits}
        own = {"method": self.method, "prunable groups": self.analysis.prunable}
        return self.analysis.identity() | self.analysis.figures(budgets) | own

    def _rate_by_kernels(self, share: float) -> float | None:
        """Returns None unless each layer that can shrink has a batch norm."""
        if choose(self.analysis.network, self.analysis.options, mixes=True) != "gamma":
            return None
        steps = self.settings.epochs * self.feed.steps_per_epoch
        size = datasets.size_of(self.feed.element) * self.feed.replicas
        return default_rate.by_kernels(self.model, share, steps, size)


def carry_out(
    model: Model,
    feed: Feed,
    settings: Settings,
    imitates: bool,
    own: OwnStep | None,
    timings: Timings,
    verbose: bool,
) -> Study:
    """Makes the checks that need the model's graph, or its loss on the data."""
    options = parse_options(settings.options, settings.score, *settings.target.costs)
    options, method = dataclasses.replace(options, verbose=verbose), fading_method(settings)
    batch: Batch | None = feed.batch
    if own is not None:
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
        steps = _steps_before_cut(settings, feed, method)
        ramp = CostRamp.aimed(analysis, settings.target, steps, method)
        if _suits(own, ramp, graph.model, settings):
            break

    losses = _try_the_data(model, copying, feed, batch, imitates)
    if ramp.strength:
        ramp.strength.scale_to(losses.scale if losses else 1.0)
    parts = own, batch, copying, method, analysis, ramp, timings, losses, given
    study = Study(model, settings, feed, imitates, *parts)
    if study.why_no_refit and (imitates or settings.method == "refit"):
        raise MorphtoolsError(f"Model {model.name!r} cannot be refitted: {study.why_no_refit}.")
    return dataclasses.replace(study, teacher=None if imitates else _teacher(study))


def _steps_before_cut(settings: Settings, feed: Feed, method: str) -> int:
    return math.ceil(settings.epochs * feed.steps_per_epoch * _SHARE_BEFORE_CUT[method])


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
    if own is None or ramp.meter is None or settings.method == "refit":
        return True
    gives_gradients = own.gives_gradients(copy, ramp.meter.watched)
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
    feeding.check_values(feed, copying.model)
    batches = {name: feed.first[name] for name in feed.stock_arguments()} | {TRAIN: batch}
    has_loss = getattr(model, "loss", None) is not None
    return {
        name: skill.losses(copying.model, each, name)
        for name, each in batches.items()
        if each and (not imitates or (has_loss and each[1] is not None))
    }.get(TRAIN)


def _teacher(study: Study) -> Teacher | None:
    distill = study.settings.distill
    if distill and study.batch is None:
        raise MorphtoolsError(
            f"Model {study.model.name!r} cannot teach: its train_step does not call the model and "
            "then compute_loss, once each. Leave out distill."
        )
    if distill is False or study.batch is None:
        return None
    with tf_errors.data_errors():
        batches = study.seen(_TRIAL_EXAMPLES, _TRIAL_BATCHES)
        return model_copies.teacher_for(study.model, batches, distill)
