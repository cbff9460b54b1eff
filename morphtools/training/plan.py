"""Checks what `shrink` is given, and sets a run up, without taking a step."""

import dataclasses
import math
from typing import Any

from morphtools.errors import MorphtoolsError, check_count, look_up
from morphtools.frontend import keras_adapter
from morphtools.keras_compat.protocols import Model
from morphtools.options import parse_options
from morphtools.selection.analysis import by_weights
from morphtools.selection.scores import MIXED
from morphtools.selection.target import Target
from morphtools.surgery import holds, obstacles, optimizer_state
from morphtools.training import client_batches, fingerprints, model_copies
from morphtools.training.cost_ramp import CostRamp
from morphtools.training.feed import Feed
from morphtools.training.workers import Workers

_SHARE_BEFORE_CUT = {"saliency": 0.3, "regularizer": 0.5}
# A gate, or a user's own score, is there to be trained or to rank channels itself.
_SCORES_WITH_SALIENCY = ("gamma", "group_lasso")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `shrink` that settle what it does to the model."""

    target: Target
    epochs: int
    score: str | None
    method: str | None
    distill: bool | None
    learning_rate: float | None
    batch_size: int
    steps_per_epoch: int | None
    steps_per_call: int
    options: dict[str, Any]
    optimizer: Any = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "steps_per_call", "batch_size"):
            check_count(name, getattr(self, name))
        if self.steps_per_epoch is not None:
            check_count("steps_per_epoch", self.steps_per_epoch)
        if self.distill not in (None, True, False):
            raise MorphtoolsError(f"distill must be True, False or None, found {self.distill!r}.")


class Plan:
    """A run that is ready for its first step.

    Attributes:
        given: The graph of the model that was given.
        copying: Made the copy that the run trains.
    """

    def __init__(self, model: Model, train: Any, validation: Any, settings: Settings) -> None:
        self.model, self.settings, score = model, settings, settings.score
        costs = settings.target.costs
        options = parse_options(settings.options, score, *costs)
        self.method = _method(settings)
        obstacles.check(model)
        model_copies.check_trainable(model)

        self.feed = feed = Feed(
            model, train, validation, settings.batch_size, settings.steps_per_epoch
        )
        self.steps = settings.epochs * feed.training.steps_per_epoch
        self.steps_before_cut = math.ceil(self.steps * _SHARE_BEFORE_CUT[self.method])
        self.given = keras_adapter.trace(model, feed.shapes)
        if score == "gate":
            self.given = holds.pinned(self.given, strict=True)
        self.copying = model_copies.working_copy(self.given, with_gates=score == "gate")
        copy = self.copying.model
        graph = holds.pinned(self.copying.proven, strict=True)
        mixes = self.method == "saliency"
        self.analysis = by_weights(graph, score, costs[0], options=options, mixes=mixes)
        self.ramp = CostRamp(self.analysis, settings.target, self.steps_before_cut, self.method)
        self.limits = self.ramp.limits

        share = min(each.budget / (each.full or 1) for each in self.limits)
        self._optimizer = model_copies.optimizer_for(
            model, settings.optimizer, settings.learning_rate, self.steps, share
        )
        optimizer_state.compile_afresh(copy, model, self.copying.twins, self._optimizer)
        feed.check_values(copy)
        scale = feed.loss_scale(copy)
        if self.ramp.strength:
            self.ramp.strength.scale_to(scale)
        with client_batches.beside(batches := feed.training.batches(0, 0)):
            self.teacher = model_copies.teacher_for(self.given, batches, settings.distill)

    def identity(self) -> dict[str, Any]:
        """Returns what a run must share with the one whose checkpoint it resumes."""
        same = ("epochs", "learning_rate", "distill")
        return {
            **self.analysis.identity(),
            **{f"budget of {each.name}": each.budget for each in self.limits},
            **{name: getattr(self.settings, name) for name in same},
            "round_to": self.settings.target.round_to,
            "min_width": self.settings.target.min_width,
            "method": self.method,
            "steps_per_epoch": self.feed.training.steps_per_epoch,
            "optimizer": type(self._optimizer).__name__,
            "prunable groups": self.analysis.prunable,
            "loss": fingerprints.of_loss(self.model),
            "seed": self.settings.seed,
            # The other workers may each read a part of the data.
            **(self.feed.identity() if Workers(self.model.distribute_strategy).is_chief else {}),
        }


def _method(settings: Settings) -> str:
    suits_saliency = settings.score in (None, MIXED, *_SCORES_WITH_SALIENCY)
    if settings.method is None:
        return "saliency" if suits_saliency else "regularizer"
    look_up("method", settings.method, _SHARE_BEFORE_CUT)
    if settings.method == "saliency" and not suits_saliency:
        raise MorphtoolsError(
            f"The saliency method would make no use of the score {settings.score!r}. Choose "
            f'method="regularizer", or one of the scores {" and ".join(_SCORES_WITH_SALIENCY)}.'
        )
    return settings.method
