"""Makes a run's loops and cuts, which is all of `shrink` that depends on Keras's backend."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from morphtools.cutting.cut import Cut
from morphtools.data.feed import VALIDATION, Feed
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.report.result import Result
from morphtools.shrinking.cost_ramp import Ramp
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.state import Timings
from morphtools.shrinking.study import Findings
from morphtools.surgery.surgery import Surgery
from morphtools.teaching.imitation import Imitation, Lesson
from morphtools.teaching.teacher import Teacher
from morphtools.trainer.loop import Extension, Loop


class Kinds(NamedTuple):
    """The classes that take the steps."""

    loop: type[Loop]
    guidance: Callable[[Model, Any, Teacher | None], Extension]
    imitation: type[Imitation]


@dataclasses.dataclass(frozen=True)
class Engine(abc.ABC):
    """JAX's takes its own steps, and asks TensorFlow's for all the rest.

    Attributes:
        copying: Made the copy that the run trains.
        timings: Those that a budget of time has used. They grow, and go into the checkpoints.
    """

    feed: Feed
    copying: Surgery
    ramp: Ramp
    teacher: Teacher | None
    timings: Timings
    findings: Findings

    KINDS: ClassVar[Kinds]

    def loop(self, model: Model, guidance: Extension | None = None) -> Loop:
        """Returns the steps of a compiled model."""
        return self.KINDS.loop(model, self.feed.element, guidance)

    def guidance(self, model: Model, fades: bool = False, teaches: bool = True) -> Extension:
        """Returns what the run adds to a model's own step."""
        ramp, teacher = self.ramp if fades else None, self.teacher if teaches else None
        return self.KINDS.guidance(model, ramp, teacher)

    def imitation(self, model: Model, lesson: Lesson) -> Imitation:
        """Returns the steps of a model that has no labels to learn from."""
        return self.KINDS.imitation(model, self.feed.element, lesson, self.feed.first[VALIDATION])

    @staticmethod
    @abc.abstractmethod
    def check(model: Model) -> None:
        """Raises unless this is a model that can be shrunk."""

    @staticmethod
    @abc.abstractmethod
    def must_imitate(model: Model, element: Nest) -> bool:
        """Returns whether a batch has no labels, and the model no loss that does without them."""

    @classmethod
    @abc.abstractmethod
    def of(
        cls,
        model: Model,
        feed: Feed,
        settings: Settings,
        imitates: bool,
        timings: Timings,
        verbose: bool,
    ) -> "Engine":
        """Studies the model, and makes the checks that need its graph or its loss."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """Returns what a resumed run must have the same of the model and the budget."""

    @abc.abstractmethod
    def lesson(self, done: Cut) -> Lesson:
        """Returns what a cut model is to match of the copy."""

    @abc.abstractmethod
    def first_cut(self, verbose: bool) -> Cut:
        """Cuts and refits the copy, before any step."""

    @abc.abstractmethod
    def cut_as_prune(self) -> Cut:
        """Does that after the run, from the weights of the given model."""

    @abc.abstractmethod
    def note(self, done: Cut) -> None:
        """Makes the ramp, which checkpoints and the report read, tell of a refitted cut."""

    @abc.abstractmethod
    def splits(self, done: Cut) -> Sequence[Any]:
        """Returns what a checkpoint needs of a cut's factored layers."""

    @abc.abstractmethod
    def repeated_cut(self, splits: Sequence[Any]) -> Cut:
        """Makes the layers of the first cut again, for the weights of a checkpoint."""

    @abc.abstractmethod
    def gate_logits(self) -> list[list[float]]:
        """Returns those of the copy."""

    @abc.abstractmethod
    def faded_cut(self, logits: Sequence[Sequence[float]] | None) -> Cut:
        """Removes the channels that the ramp has chosen.

        A cut that is repeated needs the `logits` of that time: some configs take over their scale.
        """

    @abc.abstractmethod
    def appraised(self, result: Result, has_chosen: bool) -> Result:
        """Adds the fidelity. `has_chosen` says whether the validation data chose the weights."""

    @abc.abstractmethod
    def write_report(self, folder: str, result: Result) -> None:
        """Times both models, and writes the page."""
