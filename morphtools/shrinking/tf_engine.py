"""`shrink`'s engine on TensorFlow."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from morphtools.calibration.data_ranking import DataRanking
from morphtools.cutting import cut, factored
from morphtools.cutting.cut import Choice, Cut
from morphtools.data.feed import Feed
from morphtools.frontend import made_up_inputs
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.report import cpu_latency, page
from morphtools.report.result import Result
from morphtools.shrinking import faithfulness, model_copies, one_shot, step_trials, study
from morphtools.shrinking.engine import Engine, Kinds
from morphtools.shrinking.guidance import Guidance
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.state import Timings
from morphtools.shrinking.step_trials import OwnStep
from morphtools.shrinking.study import Study
from morphtools.surgery import obstacles
from morphtools.teaching.feature_maps import Features
from morphtools.teaching.imitation import Imitation, Lesson
from morphtools.trainer.loop import Loop, averaged


@dataclasses.dataclass(frozen=True)
class TfEngine(Engine):
    """Chooses and cuts by its `study`."""

    study: Study

    KINDS = Kinds(Loop, Guidance, Imitation)

    @staticmethod
    def check(model: Model) -> None:
        obstacles.check(model)

    @staticmethod
    def must_imitate(model: Model, element: Nest) -> bool:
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
    ) -> "TfEngine":
        """A step of the user's is tried on the model, before and after a cut."""
        has_step = libraries.is_own(model, "train_step") and not imitates
        own = OwnStep.of(model, feed.element) if has_step else None
        found = study.carry_out(model, feed, settings, imitates, own, timings, verbose)
        if own is not None:
            step_trials.try_a_cut(found.analysis, settings.target, feed.element)
        return cls.on(found)

    @staticmethod
    def on(found: Study) -> "TfEngine":
        """Returns that of a study."""
        parts = found.feed, found.copying, found.ramp, found.teacher, found.timings
        return TfEngine(*parts, found.findings(), found)

    def identity(self) -> dict[str, Any]:
        return self.study.identity()

    def lesson(self, done: Cut) -> Lesson:
        features = Features.of(self.study.analysis, self.study.ramp.keep, done.surgery)
        return Lesson.of(done.surgery.model, self.copying.model, features, self.feed.batch[0])

    def first_cut(self, verbose: bool) -> Cut:
        self.note(done := one_shot.cut(self.study, verbose))
        return done

    def cut_as_prune(self) -> Cut:
        return one_shot.as_prune(self.study)

    def note(self, done: Cut) -> None:
        one_shot.note(self.study, done)

    def splits(self, done: Cut) -> Sequence[Any]:
        return factored.stored(done)

    def repeated_cut(self, splits: Sequence[Any]) -> Cut:
        self.study.ramp.count_splits(done := factored.bare(self._choice, splits))
        return done if self.study.settings.score else done.with_result(score=DataRanking.name)

    def gate_logits(self) -> list[list[float]]:
        return [each.numpy().tolist() for each in self._gates]

    def faded_cut(self, logits: Sequence[Sequence[float]] | None) -> Cut:
        if logits is not None:
            for gate, values in zip(self._gates, logits, strict=True):
                gate.assign(np.asarray(values, np.float32))
        return cut.plain(self._choice, inputs=self.study.batch and self.study.batch[0])

    def appraised(self, result: Result, has_chosen: bool) -> Result:
        return faithfulness.appraised(self.study, result, has_chosen)

    def write_report(self, folder: str, result: Result) -> None:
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
