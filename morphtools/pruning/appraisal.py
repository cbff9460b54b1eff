"""Gives a cut its figures, or searches for the cut that they allow."""

import functools
from collections.abc import Mapping

import numpy as np

from morphtools.cutting.cut import Cut
from morphtools.data import examples, validation
from morphtools.data.examples import Examples
from morphtools.errors import MorphtoolsError, look_up
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat.protocols import Model
from morphtools.outputs import fidelity
from morphtools.outputs.fidelity import Fidelity, Judge
from morphtools.pruning.baseline import Baseline
from morphtools.pruning.drop_search import ENOUGH_TO_HALVE, DropSearch, FidelityBound, MetricBound
from morphtools.pruning.evidence import Evidence

_TOO_FEW = (
    "These figures are of the examples that max_drop chose on, and so flatter the model. From "
    f"{ENOUGH_TO_HALVE} examples on, half are kept apart for them."
)
_RETREATED = (
    "The first choice missed max_drop on the examples that were kept apart for these figures, so "
    "those had a say in the choice, and flatter the model a little."
)


class Appraiser:
    """Holds the given model's side of every comparison."""

    def __init__(self, model: Model, evidence: Evidence) -> None:
        self._model, self._evidence = model, evidence
        self._judges: dict[int, Judge] = {}

    @functools.cached_property
    def baseline(self) -> Baseline | None:
        """The metrics on `validation_data`, if it has any."""
        if not self._evidence.has_metrics:
            return None
        return Baseline.of(self._model, self._evidence.source[0])

    def check(self) -> None:
        """Raises before the long work if the model cannot be evaluated."""
        if self.baseline is not None:
            self.baseline.check()

    def judge(self, graph: KerasGraph, judged: Examples | None) -> Judge | None:
        """Returns the same one for the same examples."""
        if judged is not None and id(judged) not in self._judges:
            self._judges[id(judged)] = Judge(graph, judged)
        return self._judges.get(id(judged))

    def appraised(self, done: Cut) -> Cut:
        """Adds the fidelity and the metrics."""
        judge = self.judge(done.choice.analysis.graph, self._evidence.parts().judged)
        return self._with_metrics(_with_fidelity(done, judge), self.baseline)

    def bounds_fidelity(self, metric: str | None) -> bool:
        """Returns whether `max_drop` is of a key of the fidelity, and not of a compiled metric."""
        self.check()
        if self.baseline is None:
            if self._evidence.has_validation and self._evidence.source[1] and not metric:
                validation.check_compiled(self._model)
            return True
        if metric is None or metric in self.baseline.metrics:
            return False
        if metric.rpartition("_")[2] not in fidelity.KEYS:
            look_up("metric", metric, dict.fromkeys([*self.baseline.metrics, *fidelity.KEYS]))
        return True

    def searched(
        self, search: DropSearch, graph: KerasGraph, max_drop: float, metric: str | None
    ) -> Cut:
        """Returns the smallest cut within a bound, with its figures."""
        on_fidelity, baseline = self.bounds_fidelity(metric), self.baseline
        judged = self._evidence.parts(on_fidelity).judged
        if on_fidelity and judged is None:
            raise MorphtoolsError("max_drop needs more examples, on which to measure the drop.")
        if on_fidelity:
            assert judged is not None
            halves = [_half(judged, i) for i in (0, 1)] if judged.count >= ENOUGH_TO_HALVE else []
            bounds = [FidelityBound(Judge(graph, e), metric, max_drop) for e in halves or [judged]]
            found = search.run(bounds[0], bounds[1] if halves else None)
            assert isinstance(found.figures, Fidelity)
            done = found.cut.with_result(fidelity=found.figures, judge=bounds[-1].judge)
            is_shared = self._evidence.has_validation and not self._evidence.is_fitted
            done = self._with_metrics(
                done, baseline.half(1) if baseline and halves and is_shared else baseline
            )
        else:
            assert baseline is not None
            metric = metric or baseline.first_metric()
            direction = baseline.direction(metric)
            is_halved = baseline.metrics[metric].examples >= ENOUGH_TO_HALVE
            parts = [baseline.half(0), baseline.half(1)] if is_halved else [baseline]
            limits = [MetricBound(each, metric, direction, max_drop, is_halved) for each in parts]
            found = search.run(limits[0], limits[1] if is_halved else None)
            halves = [_half(judged, 1)] if is_halved and judged else []
            done = _with_fidelity(
                found.cut, Judge(graph, halves[0]) if halves else self.judge(graph, judged)
            )
            done = self._with_metrics(done, parts[-1], found.figures)
        caveat = "" if found.is_fresh else _RETREATED if halves else _TOO_FEW
        return done.with_result(caveat=caveat)

    def _with_metrics(
        self, done: Cut, baseline: Baseline | None, after: Mapping[str, float] | None = None
    ) -> Cut:
        if baseline is None:
            return done
        return done.with_result(
            metrics_before=dict(baseline.metrics),
            metrics_after=after or done.metrics_on(baseline.data),
            evaluated_on="training" if self._evidence.is_fitted else "validation",
        )


def _with_fidelity(done: Cut, judge: Judge | None) -> Cut:
    return done.with_result(fidelity=done.fidelity_by(judge), judge=judge) if judge else done


def _half(judged: Examples, which: int) -> Examples:
    return judged.only(np.asarray(examples.in_half(judged.keys, which)))
