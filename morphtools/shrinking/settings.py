"""The arguments of `shrink`, and the method that they ask for."""

import dataclasses
from typing import Any

from morphtools.data.fitting import Fitting
from morphtools.errors import MorphtoolsError, check_count, look_up
from morphtools.keras_compat.protocols import Optimizer
from morphtools.selection.scores import MIXED
from morphtools.selection.target import Target

_METHODS = dict.fromkeys(["saliency", "regularizer", "refit"])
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
    batch_size: int | None
    steps_per_epoch: int | None
    steps_per_call: int
    options: dict[str, Any]
    optimizer: Optimizer | str | None = None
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


def check_imitation(settings: Settings) -> None:
    """Raises unless these settings go with data that has no labels."""
    if (
        settings.distill is False
        or settings.method not in (None, "refit")
        or fading_method(settings) != "saliency"
    ):
        raise MorphtoolsError(
            "train has no labels, so the given model ranks the channels and teaches. Pass (x, y), "
            "or leave out distill, method and score."
        )


def fading_method(settings: Settings) -> str:
    """Returns what chooses the channels to fade, unless the run starts with the cut."""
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
