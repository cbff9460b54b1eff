"""Removes channels from a model without training it."""

import dataclasses
import math
import numbers
import os
import warnings
from typing import Any

import numpy as np

from morphtools._util import files, gc_pause
from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration.examples import Examples
from morphtools.channels.propagation import map_channels
from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, RebuildError
from morphtools.frontend import dispatch, keras_adapter
from morphtools.one_shot.drop_search import DropSearch
from morphtools.one_shot.validation import Validation
from morphtools.options import parse_options
from morphtools.pruning.made_up_inputs import noise
from morphtools.pruning.pruner import BY_DATA, Method, Pruner
from morphtools.pruning.result import Result
from morphtools.report import cpu_latency, page
from morphtools.selection.target import Budget, Target
from morphtools.surgery import holds, obstacles, optimizer_state, surgery
from morphtools.surgery.gate_edits import Ungating

# With no budget a cut should change nothing. With one, it should not wreck the model.
_NOTICEABLE_SHIFT, _LARGE_SHIFT = 0.01, 0.1


def prune(
    model: Any,
    budget: Budget | None = None,
    cost: str = "flops",
    score: str | None = None,
    round_to: int = 1,
    *,
    data: Any = None,
    validation_data: Any = None,
    max_drop: float | None = None,
    metric: str | None = None,
    min_width: int = 1,
    structure: Structure | str | os.PathLike[str] | None = None,
    threshold: float | None = None,
    input_shape: Any = None,
    log_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Result:
    """Returns a physically smaller copy of a model, with its weights.

    With a budget it removes the least useful channels until the cost fits. Given `data`, it ranks
    them by what they do for the outputs, and refits the layers that stay by least squares. With no
    data the result usually needs training. Without a budget it removes the dead channels. Gates
    are folded away.

    Args:
        model: A model of Keras 3 or tf_keras, of any class. It is not changed. If it is
            compiled, so is the result, with the optimizer's state cut to fit.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
            Or several that all hold, as in {"flops": 0.5, "params": 0.4}.
        cost: What the budget counts: "flops", "params", "activations", "bit_ops", "latency",
            "tpu_cycles", or "time" as measured on `runtime`, whose budget can also be as "8ms".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". By default the
            data does, and without it gamma where a layer has one and group_lasso elsewhere. The
            result's `score` says which.
        round_to: Layers that shrink keep a multiple of this many channels.
        data: A few hundred examples, as `predict` takes them. Any labels are ignored.
        validation_data: Labelled examples, as `evaluate` takes them, for the metrics before and
            after. The model must be compiled.
        max_drop: In place of a budget: how much worse the metric may get, in its own units. The
            result is the smallest model that was found within that.
        metric: The name of that metric. By default the first compiled one, or else the loss.
        min_width: Layers that shrink keep at least this many channels.
        structure: The channels to keep, or a file of them, in place of a budget.
        threshold: A channel is dead when its score is not above this.
        input_shape: The shape of one example, where the model leaves a size open.
        log_dir: A folder for `report.html`.
        verbose: Whether to show progress on standard error, while data is run or time measured.
        **options: As for `Regularizer`.

    Raises:
        BudgetError: The budget is below the lowest cost possible.
        RebuildError: The model cannot be rebuilt. The error holds the `structure` that was chosen.
        MorphtoolsError: The model has no channel that could be pruned, or the data does not fit
            it. The message says why.
    """
    if structure is not None and (budget is not None or round_to != 1 or min_width != 1):
        raise MorphtoolsError(
            "A structure settles every width, so budget, round_to and min_width cannot go with it."
        )
    if isinstance(structure, str | os.PathLike):
        structure = Structure.load(structure)
    _check_max_drop(max_drop, metric, validation_data, budget is not None or structure is not None)
    target = Target(budget, cost, round_to, min_width)
    parsed = dataclasses.replace(parse_options(options, score, *target.costs), verbose=verbose)
    if data is not None or validation_data is not None or log_dir is not None:
        obstacles.check(model)
        keras_adapter.check_model(model)
    if log_dir is not None:
        page.check_place(log_dir := os.path.expanduser(log_dir))
        files.check_writable(log_dir)
    validation = None if validation_data is None else Validation(model, validation_data)
    examples = None if data is None else Examples(model, data)
    chooses = budget is not None or max_drop is not None
    score = BY_DATA if score is None and examples and chooses else score
    method = Method(target.costs[0], parsed, score, threshold, structure, examples)
    bar = ProgressBar(verbose)

    pruner = _pruner(model, input_shape, method, bar)
    if validation is not None:
        validation.start(surgery.copy(pruner.analysis.graph, pruner.analysis.channels).model)
    if validation is not None and max_drop is not None:
        search = DropSearch(pruner, target, validation, validation.metric(metric), bar)
        result, cut = search.run(max_drop)
    else:
        result, cut = pruner.cut(target)
    if optimizer_state.is_compiled(model):
        optimizer_state.carry_optimizer(pruner.analysis.graph.model, cut)
    if validation is not None:
        after = result.metrics_after or validation.evaluate(result.model)
        result = dataclasses.replace(result, metrics_before=validation.before, metrics_after=after)
    elif examples is None:
        _warn_of_shift(result.output_shift, only_dead=budget is None and structure is None)
    if log_dir is not None:
        _write_report(log_dir, result, pruner)
    return result


def _check_max_drop(max_drop: Any, metric: str | None, validation: Any, has_size: bool) -> None:
    if max_drop is None:
        if metric is not None:
            raise MorphtoolsError("metric names what max_drop bounds, and there is no max_drop.")
        return
    is_number = isinstance(max_drop, numbers.Real) and not isinstance(max_drop, bool)
    if not is_number or not 0 <= max_drop < math.inf:
        raise MorphtoolsError(
            "max_drop must be a number from 0 up, such as 0.01 for one point of accuracy. "
            f"Found {max_drop!r}."
        )
    if has_size:
        raise MorphtoolsError("max_drop takes the place of a budget or a structure. Pass only one.")
    if validation is None:
        raise MorphtoolsError("max_drop needs validation_data, on which to measure the metric.")


@gc_pause.paused()
def _pruner(model: Any, input_shape: Any, method: Method, bar: ProgressBar) -> Pruner:
    can_be_cut, examples = obstacles.obstacle(model) is None, method.examples
    try:
        graph: Any
        if examples is None or input_shape is not None:
            graph = dispatch.flatten(model, input_shape)
        else:
            graph = keras_adapter.trace_at(model, examples.specs(examples.fixed_batch_size or 1))
        graph = holds.pinned(graph, strict=True) if can_be_cut else graph
        if method.ranks_by_data and any(each.role == "gate" for each in graph.weights):
            graph = _without_gates(graph)
        return Pruner(model, graph, method, bar)
    except MorphtoolsError as error:
        if isinstance(model, str) or can_be_cut:
            raise
        reason = obstacles.obstacle(model)
        raise RebuildError(f"{reason} Its structure file cannot be made either. {error}") from error


def _without_gates(graph: keras_adapter.KerasGraph) -> keras_adapter.KerasGraph:
    """A refit compares the two models op by op, and a cut folds the gates away."""
    channels = map_channels(graph)
    ungating = Ungating(graph, channels, np.ones(channels.count, bool))
    plain = surgery.copy(graph, channels, ungating.edits)
    ungating.fold(plain)
    if optimizer_state.is_compiled(graph.model):
        optimizer_state.carry_optimizer(graph.model, plain)
    return holds.pinned(plain.proven, strict=True)


def _write_report(folder: str, result: Result, pruner: Pruner) -> None:
    analysis = pruner.analysis
    model = analysis.graph.model
    course = page.Course(
        model_name=model.name,
        unit=analysis.unit,
        costs=[],
        score_name=analysis.ranking.name,
        scores=analysis.scores(),
        keep=pruner.keep,
        latency=cpu_latency.cpu_latency([model, result.model], noise(analysis.graph)),
        params_before=model.count_params(),
    )
    page.write(folder, result, course)


def _warn_of_shift(shift: float, only_dead: bool) -> None:
    if only_dead and shift > _NOTICEABLE_SHIFT:
        message = (
            f"Removing the dead channels moved the outputs by {shift:.2g}, relative to their size. "
            "A dead channel still passes on its beta or its bias, which the next layer could not "
            "take over exactly. Train the result further, or use morphtools.shrink, whose cut "
            "changes nothing."
        )
    elif shift > _LARGE_SHIFT:
        message = (
            f"The cut moved the outputs by {shift:.2g}, relative to their size, so the model has "
            "probably lost much of its accuracy. Pass some examples as data=, to rank and refit "
            "on them, or train with morphtools.shrink."
        )
    else:
        return
    warnings.warn(message, stacklevel=3)
