"""Makes a run's loops and cuts, which is all of `shrink` that depends on Keras's backend."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from morphtools.calibration.data_ranking import DataRanking
from morphtools.cutting import cut, factored
from morphtools.cutting.cut import Choice, Cut
from morphtools.data.feed import VALIDATION, Feed
from morphtools.frontend import made_up_inputs
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.report import cpu_latency, page
from morphtools.report.result import Result
from morphtools.shrinking import faithfulness, model_copies, one_shot, step_trials, study
from morphtools.shrinking.cost_ramp import Ramp
from morphtools.shrinking.guidance import Guidance
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.state import Timings
from morphtools.shrinking.step_trials import OwnStep
from morphtools.shrinking.study import Findings, Study
from morphtools.surgery import obstacles
from morphtools.surgery.surgery import Surgery
from morphtools.teaching.feature_maps import Features
from morphtools.teaching.imitation import Imitation, Lesson
from morphtools.teaching.teacher import Teacher
from morphtools.trainer.loop import Extension, Loop, averaged


class Kinds(NamedTuple):
    """The classes that take the steps."""

    loop: type[Loop]
    guidance: Any
    imitation: type[Imitation]


@dataclasses.dataclass(frozen=True)
class Engine:
    """That of TensorFlow. JAX's takes its own steps, and asks one of these for all the rest.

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
    study: Study

    KINDS = Kinds(Loop, Guidance, Imitation)

    @staticmethod
    def check(model: Model) -> None:
        """Raises unless this is a model that can be shrunk."""
        obstacles.check(model)

    @staticmethod
    def must_imitate(model: Model, element: Nest) -> bool:
        """Returns whether a batch has no labels, and the model no loss that does without them."""
        return model_copies.must_imitate(model, element)

    @classmethod
    def of(
        cls,
        model: Model,
        feed: Feed,
        settings: Settings,
        imitates: bool,
        timings: Timings,
        verbose: bool,
    ) -> "Engine":
        """Studies the model. A step of the user's is tried on it, before and after a cut."""
        has_step = libraries.is_own(model, "train_step") and not imitates
        own = OwnStep.of(model, feed.element) if has_step else None
        found = study.carry_out(model, feed, settings, imitates, own, timings, verbose)
        if own is not None:
            step_trials.try_a_cut(found.analysis, settings.target, feed.element)
        return cls.on(found)

    @staticmethod
    def on(found: Study) -> "Engine":
        """Returns that of a study."""
        parts = found.feed, found.copying, found.ramp, found.teacher, found.timings
        return Engine(*parts, found.findings(), found)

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

    def identity(self) -> dict[str, Any]:
        """Returns what a resumed run must have the same of the model and the budget."""
        return self.study.identity()

    def lesson(self, done: Cut) -> Lesson:
        """Returns what a cut model is to match of the copy."""
        features = Features.of(self.study.analysis, self.study.ramp.keep, done.surgery)
        return Lesson.of(done.surgery.model, self.copying.model, features, self.feed.batch[0])

    def first_cut(self, verbose: bool) -> Cut:
        """Cuts and refits the copy, before any step."""
        self.note(done := one_shot.cut(self.study, verbose))
        return done

    def cut_as_prune(self) -> Cut:
        """Does that after the run, from the weights of the given model."""
        return one_shot.as_prune(self.study)

    def note(self, done: Cut) -> None:
        """Makes the ramp, which checkpoints and the report read, tell of a refitted cut."""
        one_shot.note(self.study, done)

    def splits(self, done: Cut) -> Sequence[Any]:
        """Returns what a checkpoint needs of a cut's factored layers."""
        return factored.stored(done)

    def repeated_cut(self, splits: Sequence[Any]) -> Cut:
        """Makes the layers of the first cut again, for the weights of a checkpoint."""
        self.study.ramp.count_splits(done := factored.bare(self._choice, splits))
        return done if self.study.settings.score else done.with_result(score=DataRanking.name)

    def gate_logits(self) -> list[list[float]]:
        """Returns those of the copy."""
        return [each.numpy().tolist() for each in self._gates]

    def faded_cut(self, logits: Sequence[Sequence[float]] | None) -> Cut:
        """Removes the channels that the ramp has chosen.

        A cut that is repeated needs the `logits` of that time: some configs take over their scale.
        """
        if logits is not None:
            for gate, values in zip(self._gates, logits, strict=True):
                gate.assign(np.asarray(values, np.float32))
        return cut.plain(self._choice, inputs=self.study.batch and self.study.batch[0])

    def appraised(self, result: Result, has_chosen: bool) -> Result:
        """Adds the fidelity. `has_chosen` says whether the validation data chose the weights."""
        return faithfulness.appraised(self.study, result, has_chosen)

    def write_report(self, folder: str, result: Result) -> None:
        """Times both models, and writes the page."""
        model, ramp, analysis = self.study.model, self.study.ramp, self.study.analysis
        batch, steps = self.study.batch, self.study.settings.epochs * self.feed.steps_per_epoch
        inputs = batch[0] if batch else made_up_inputs.noise(analysis.graph)
        course = page.Course(
            model_name=model.name,
            unit=analysis.unit,
            costs=[(0, analysis.full_cost), *ramp.costs, (steps, result.cost_after)],
            score_name=result.score if result.score == DataRanking.name else ramp.ranking.name,
            scores=ramp.ranks,
            keep=ramp.keep,
            latency=cpu_latency.cpu_latency([model, result.model], inputs),
        )
        history = list(map(averaged, result.history))
        page.write(folder, dataclasses.replace(result, history=history), course)

    @property
    def _choice(self) -> Choice:
        return Choice(self.study.analysis, self.study.ramp.keep, self.study.ramp.limits)

    @property
    def _gates(self) -> list[Any]:
        return [e.variable for e in self.study.analysis.graph.weights if e.role == "gate"]
