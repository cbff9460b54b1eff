"""Trains a model down to a budget."""

import dataclasses
import math
import os
import warnings
from typing import Any

import numpy as np

from morphtools.errors import check_count
from morphtools.graph import keras_adapter, rebuilding
from morphtools.options import parse_options
from morphtools.pruning import compiling
from morphtools.pruning.cutting import cut
from morphtools.pruning.result import Result
from morphtools.pruning.selection import Selector
from morphtools.regularizers import budgets
from morphtools.regularizers.analysis import Analysis
from morphtools.training import data, preparing, statistics
from morphtools.training.loop import Loop
from morphtools.training.progress import Progress
from morphtools.training.run import Run
from morphtools.training.state import Checkpoints, RunState
from morphtools.training.steering import Steering
from morphtools.training.workers import Workers

_SHARE_BEFORE_CUT = 0.5
_STATISTICS_BATCHES = 50


def shrink(
    model: Any,
    train: Any,
    budget: budgets.Budget,
    epochs: int = 3,
    validation_data: Any = None,
    *,
    cost: str = "flops",
    score: str = "gamma",
    method: str | None = None,
    distill: bool | None = None,
    round_to: int = 1,
    min_width: int = 1,
    optimizer: Any = None,
    learning_rate: float | None = None,
    batch_size: int = 64,
    steps_per_epoch: int | None = None,
    steps_per_call: int = 32,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Result:
    """Trains a copy of a model until it fits a budget, and returns it physically smaller.

    The first half of the run trains with the regularizer, at a strength that is steered, and fades
    the weakest channels to zero. Those are cut, and the second half trains the smaller model.

    Args:
        model: A compiled functional or Sequential model of Keras 3 or tf_keras. It is not changed.
            Its loss, metrics and distribution strategy are used.
        train: A batched `tf.data.Dataset`, or arrays, of `(x, y)` or `(x, y, sample_weight)`.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
            Or several that all hold, as in {"flops": 0.5, "params": 0.4}.
        epochs: The length of the whole run.
        validation_data: Data of the same kinds, to evaluate on before, after and at each epoch.
        cost: What the budget counts: "flops", "params", "activations", "bit_ops", "latency" or
            "tpu_cycles".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". Gates are put in
            where the model has none, and folded away in the cut.
        round_to: Layers that shrink keep a multiple of this many channels.
        min_width: Layers that shrink keep at least this many channels.
        optimizer: Its settings are used, in a new optimizer. The default is Adam with a warm-up
            and a cosine decay, not the model's own, whose schedule has usually run out.
        learning_rate: The peak rate of that default optimizer, 0.01 unless given.
        batch_size: The batch size for arrays, over all replicas.
        steps_per_epoch: Needed for a dataset that repeats forever.
        steps_per_call: The most steps that one call from the host runs.
        checkpoint_dir: A folder to save the run to as it goes. The same call resumes from there.
        verbose: Whether to show progress on standard error.
        **options: As for `Regularizer`.

    Returns:
        The result. Its model is compiled as `model` is, with a new optimizer.

    Raises:
        BudgetError: The budget is below the lowest cost possible. Nothing has been trained.
        MorphtoolsError: The model or the data does not fit, or training diverged.
    """
    costs = budgets.cost_names(budget, cost)
    parsed = parse_options(options, score, *costs)
    method = method or "saliency"
    check_count("epochs", epochs)
    check_count("steps_per_call", steps_per_call)
    check_count("batch_size", batch_size)
    if steps_per_epoch is not None:
        check_count("steps_per_epoch", steps_per_epoch)
    rebuilding.check(model)
    preparing.check_trainable(model)

    training = data.for_training(train, batch_size, steps_per_epoch)
    data.check_split(training, model.distribute_strategy.num_replicas_in_sync)
    batch = data.first_batch(training.batches(0, 0), "train")
    shapes = data.example_shapes(model, batch[0], "train")
    validation = None
    if validation_data is not None:
        validation = data.for_validation(validation_data, batch_size)
        val_x, _, _ = data.first_batch(validation, "validation_data")
        data.example_shapes(model, val_x, "validation_data")

    steps = epochs * training.steps_per_epoch
    steps_before_cut = math.ceil(steps * _SHARE_BEFORE_CUT)
    given = keras_adapter.trace(model, shapes)
    copying = preparing.working_copy(given, with_gates=score == "gate")
    copy = copying.model
    optimizer = preparing.optimizer_for(model, optimizer, learning_rate, steps)
    compiling.compile_afresh(copy, model, copying.twins, optimizer)
    analysis = Analysis(keras_adapter.trace(copy, shapes), score, costs[0], options=parsed)
    selector = Selector(analysis, analysis.scores(), round_to, min_width, costs, method == "saliency")
    limits = selector.limits(budget)
    scale = preparing.loss_scale(copy, *batch)
    steering = Steering(analysis, selector, limits, steps_before_cut, method, scale)
    teacher = preparing.teacher_for(given, training.batches(0, 0), distill)

    settings = analysis.identity() | {
        **{f"budget of {each.name}": each.budget for each in limits},
        **{"epochs": epochs, "steps_per_epoch": training.steps_per_epoch},
        **{"round_to": round_to, "min_width": min_width, "learning_rate": learning_rate},
        **{"optimizer": type(optimizer).__name__, "prunable groups": analysis.prunable},
    }
    origin = "" if checkpoint_dir is None else preparing.digest(model)
    strategy = copy.distribute_strategy
    workers = Workers(strategy)
    verbose = verbose and workers.is_chief
    state = RunState(settings, origin, steering)
    checkpoints = Checkpoints(checkpoint_dir, state, workers)
    gates = [each.variable for each in analysis.graph.weights if each.role == "gate"]
    with Progress(epochs, training.steps_per_epoch, verbose) as progress, preparing.data_errors():
        for frozen in analysis.frozen:
            progress.say(f"Kept whole: {frozen}.")
        if is_resuming := checkpoints.resume():
            progress.say(f"Resuming from step {state.step} of {steps}.")
        if state.origin != origin:
            warnings.warn(
                f"The run in {checkpoint_dir} started from other weights than the model's. It goes "
                "on from its own. To shrink this model, choose another folder.",
                stacklevel=2,
            )
        run = Run(
            strategy, training, validation, steering, progress, state, checkpoints, steps_per_call
        )
        if state.cut is None:
            loop = Loop(copy, batch, steering, teacher)
            checkpoints.track(loop.variables())
            if validation is not None and not is_resuming:
                # New gates change the outputs, so then the given model is measured on another copy.
                plain = preparing.plain_loop(given, batch) if score == "gate" else loop
                state.metrics_before = plain.evaluate(validation)
            run.train(loop, until=steps_before_cut)
        else:
            # The cut is repeated for its layers, some of whose configs take over a gate's scale.
            for gate, logits in zip(gates, state.cut["logits"], strict=True):
                gate.assign(np.float32(logits))

        result, surgery = cut(analysis, steering.keep, limits, inputs=batch[0])
        compiling.carry_optimizer(copy, surgery)
        loop = Loop(result.model, batch, teacher=teacher)
        checkpoints.track(loop.variables())
        if state.cut is None:
            state.cut = {
                "shift": result.output_shift,
                "logits": [g.numpy().tolist() for g in gates],
            }
            checkpoints.save()
        run.train(loop, until=steps)

        statistics.refresh(loop, run.batches, min(_STATISTICS_BATCHES, training.steps_per_epoch))
        loop.average_replicas()
        metrics_after = {} if validation is None else loop.evaluate(validation)
    # The run's schedule has decayed to zero, and would make any further training do nothing.
    finals = {id(middle): final for middle, final in surgery.twins}
    twins = [(first, finals[id(middle)]) for first, middle in copying.twins if id(middle) in finals]
    compiling.compile_afresh(result.model, model, twins)
    return dataclasses.replace(
        result,
        output_shift=state.cut["shift"],
        metrics_before=state.metrics_before,
        metrics_after=metrics_after,
        history=state.history,
    )
