"""Reports on a `fit` with an attached regularizer."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from morphtools._util import files, tensorboard
from morphtools.cutting import dead_channels
from morphtools.errors import MorphtoolsError
from morphtools.frontend import made_up_inputs
from morphtools.keras_compat import libraries
from morphtools.regularizer.regularizer import Regularizer, parts_of
from morphtools.report import cpu_latency, page
from morphtools.report.result import Result
from morphtools.selection import budgets
from morphtools.selection.selector import Selector
from morphtools.surgery import obstacles


def callback(
    regularizer: Regularizer, log_dir: str | os.PathLike[str], budget: float | None = None
) -> Any:
    """Returns a callback for `fit`, of the Keras library that the regularizer's model uses.

    After each epoch it writes TensorBoard scalars: the logs, the alive cost, the strength and the
    penalty. At the end it writes `report.html`, on the model as `prune` would leave it.

    Args:
        log_dir: The folder for both.
        budget: Shown beside the cost, and not enforced. Up to 1 a share, above 1 absolute.
    """
    if not isinstance(regularizer, Regularizer) or not libraries.is_model(parts_of(regularizer)[0]):
        raise MorphtoolsError(
            f"Expected the morphtools.Regularizer of a Keras model, found {regularizer!r}."
        )
    model, analysis = parts_of(regularizer)
    writes = getattr(model.distribute_strategy.extended, "should_save_summary", True)
    course = Course.of(log_dir, budget, analysis.full_cost, analysis.unit, writes)
    return recorder(regularizer, model, course, functools.partial(write_report, regularizer))


@dataclasses.dataclass(frozen=True)
class Course:
    """What a `fit` has been through, and whether this worker writes that to `folder`."""

    folder: str
    budget: float | None
    writes: bool
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    costs: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls, log_dir: Any, budget: float | None, full: float, unit: str, writes: bool
    ) -> "Course":
        """Returns one that has not begun, for a model whose cost is `full`."""
        absolute = None if budget is None else budgets.absolute(budget, full, unit, 0, "", "")
        return cls(os.path.expanduser(log_dir), absolute, writes)


def recorder(regularizer: Any, model: Any, course: Course, report: Callable[[Course], None]) -> Any:
    """Returns the callback, for the regularizer of either backend."""
    made = _Recorder(regularizer, model, course, report)
    return libraries.of(model).LIBRARY.callbacks.LambdaCallback(
        on_train_begin=made.begin, on_epoch_end=made.end_epoch, on_train_end=made.end
    )


def write_report(regularizer: Regularizer, course: Course) -> None:
    """Writes the page, on the model as `prune` would leave it."""
    model, analysis = parts_of(regularizer)
    scores = analysis.scores()
    keep = Selector(analysis).alive(scores)
    try:
        obstacles.check(model)
        done = dead_channels.remove(analysis, Selector(analysis))
    except MorphtoolsError as error:  # The training is not lost for the report's sake.
        costs = analysis.full_cost, analysis.cost_of(keep), None
        result = Result(model, analysis.structure(keep), *costs, analysis.frozen, math.nan)
        latency = cpu_latency.Latency(problem=str(error))
    else:
        result, keep = done.result, done.choice.keep
        inputs = made_up_inputs.noise(analysis.graph)
        latency = cpu_latency.cpu_latency([model, result.model], inputs)
    if course.writes:
        result = dataclasses.replace(result, budget=course.budget, history=course.history)
        parts = model.name, analysis.unit, course.costs, analysis.ranking.name, scores, keep
        page.write(course.folder, result, page.Course(*parts, latency))


@dataclasses.dataclass(eq=False)
class _Recorder:
    _regularizer: Any
    _model: Any
    _course: Course
    _report: Callable[[Course], None]

    def begin(self, logs: Any) -> None:
        self._note_cost()
        if self._course.writes:
            files.check_writable(self._course.folder)
            page.check_place(self._course.folder)
            self._scalars = tensorboard.Scalars(self._course.folder)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        (step, cost), course = self._note_cost(), self._course
        given = self._regularizer.strength
        strength = 0.0 if given is None else float(np.asarray(given))
        values = {name: float(value) for name, value in logs.items() if _is_number(value)}
        penalty = strength * float(self._regularizer.term())
        course.history.append(values | {"cost": cost, "strength": strength, "penalty": penalty})
        if course.writes:
            budget = {} if course.budget is None else {"budget": course.budget}
            self._scalars.write(step, course.history[-1] | budget)
            self._scalars.flush()

    def end(self, logs: Any) -> None:
        if self._course.writes:
            self._scalars.close()
        self._report(self._course)

    def _note_cost(self) -> tuple[int, float]:
        step, cost = int(self._model.optimizer.iterations.numpy()), float(self._regularizer.cost())
        self._course.costs.append((step, cost))
        return step, cost


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (hasattr(value, "shape") and not np.ndim(value))
