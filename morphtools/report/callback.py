"""Reports on a `fit` with an attached regularizer."""

import dataclasses
import math
import numbers
import os
from typing import Any

import numpy as np

from morphtools._util import files
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.pruning import cut, made_up_inputs
from morphtools.pruning.result import Result
from morphtools.regularizer.regularizer import Regularizer, parts_of
from morphtools.report import cpu_latency, page, tensorboard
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
    recorder = _Recorder(regularizer, os.path.expanduser(log_dir), budget)
    return libraries.of(parts_of(regularizer)[0]).LIBRARY.callbacks.LambdaCallback(
        on_train_begin=recorder.begin, on_epoch_end=recorder.end_epoch, on_train_end=recorder.end
    )


class _Recorder:
    def __init__(self, regularizer: Regularizer, folder: str, budget: float | None) -> None:
        self._regularizer, self._folder = regularizer, folder
        self._model, self._analysis = parts_of(regularizer)
        full, unit = self._analysis.full_cost, self._analysis.unit
        self._budget = None if budget is None else budgets.absolute(budget, full, unit, 0, "", "")
        self._writes = getattr(
            self._model.distribute_strategy.extended, "should_save_summary", True
        )
        self._history: list[dict[str, float]] = []
        self._costs: list[tuple[float, float]] = []

    def begin(self, logs: Any) -> None:
        self._note_cost()
        if self._writes:
            files.check_writable(self._folder)
            page.check_place(self._folder)
            self._scalars = tensorboard.Scalars(self._folder)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        step, cost = self._note_cost()
        given = self._regularizer.strength
        strength = 0.0 if given is None else float(np.asarray(given))
        values = {name: float(value) for name, value in logs.items() if _is_number(value)}
        penalty = strength * float(self._regularizer.term())
        self._history.append(values | {"cost": cost, "strength": strength, "penalty": penalty})
        if self._writes:
            budget = {} if self._budget is None else {"budget": self._budget}
            self._scalars.write(step, self._history[-1] | budget)
            self._scalars.flush()

    def end(self, logs: Any) -> None:
        analysis = self._analysis
        scores = analysis.scores()
        keep = Selector(analysis).alive(scores)
        if (obstacle := obstacles.obstacle(self._model)) is None:
            result, _ = cut.cut(analysis, keep, [], dead=scores <= analysis.ranking.threshold)
            latency = cpu_latency.cpu_latency(
                [self._model, result.model], made_up_inputs.noise(analysis.graph)
            )
        else:
            costs = analysis.full_cost, analysis.cost_of(keep), None
            result = Result(
                self._model, analysis.structure(keep), *costs, analysis.frozen, math.nan
            )
            latency = cpu_latency.Latency(problem=obstacle)
        if not self._writes:
            return
        self._scalars.close()
        result = dataclasses.replace(result, budget=self._budget, history=self._history)
        course = page.Course(
            self._model.name,
            analysis.unit,
            self._costs,
            analysis.ranking.name,
            scores,
            keep,
            latency,
        )
        page.write(self._folder, result, course)

    def _note_cost(self) -> tuple[int, float]:
        step, cost = int(self._model.optimizer.iterations.numpy()), float(self._regularizer.cost())
        self._costs.append((step, cost))
        return step, cost


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (hasattr(value, "shape") and not np.ndim(value))
