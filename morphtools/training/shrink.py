"""Trains a model down to a budget."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np

from morphtools._util import files, folder_lock
from morphtools.keras_compat.protocols import Model
from morphtools.pruning.cut import cut
from morphtools.pruning.result import Result
from morphtools.report import cpu_latency, page
from morphtools.selection.target import Budget, Target
from morphtools.surgery import optimizer_state
from morphtools.training import batch_norm_refresh, data_checks, model_copies
from morphtools.training.checkpoint_folder import CheckpointFolder
from morphtools.training.checkpoints import Checkpoints, RunState
from morphtools.training.loop import Loop
from morphtools.training.plan import Plan, Settings
from morphtools.training.progress import Progress
from morphtools.training.run import Run
from morphtools.training.timings import with_timings
from morphtools.training.workers import Workers, lost_worker_errors

_STATISTICS_BATCHES = 50


def shrink(
    model: Model,
    train: Any,
    budget: Budget,
    epochs: int = 3,
    validation_data: Any = None,
    *,
    cost: str = "flops",
    score: str | None = None,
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
    log_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Result:
    """Trains a copy of a model until it fits a budget, and returns it physically smaller.

    In the first part of the run the least useful channels are chosen a few at a time, and fade to
    zero. Those are cut, and the rest of the run trains the smaller model.

    Args:
        model: A compiled functional or Sequential model of Keras 3 or tf_keras. It is not changed.
            Its loss, metrics and distribution strategy are used.
        train: A batched `tf.data.Dataset`, or arrays, of `(x, y)` or `(x, y, sample_weight)`.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
            Or several that all hold, as in {"flops": 0.5, "params": 0.4}.
        epochs: The length of the whole run.
        validation_data: Data of the same kinds, to evaluate on before, after and at each epoch.
        cost: What the budget counts: "flops", "params", "activations", "bit_ops", "latency",
            "tpu_cycles", or "time" as measured on `runtime`, whose budget can also be as "8ms".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". Gates are put in
            where the model has none, and folded away in the cut.
        method: What chooses the channels. "saliency" measures what each does for the loss, and is
            the default. "regularizer" drives the scores down at a steered strength, and is the
            default for gates and for scores of your own.
        distill: Whether the given model teaches the smaller one. By default it does if it has been
            trained, and for as long as it is the better of the two.
        round_to: Layers that shrink keep a multiple of this many channels.
        min_width: Layers that shrink keep at least this many channels.
        optimizer: Its settings are used, in a new optimizer. The default is Adam with a warm-up
            and a cosine decay, not the model's own, whose schedule has usually run out.
        learning_rate: The peak rate of that default optimizer. Unless given it is 0.01, and up to
            0.03 for a budget under a quarter.
        batch_size: The batch size for arrays, over all replicas.
        steps_per_epoch: Needed for a dataset that repeats forever.
        steps_per_call: The most steps that one call from the host runs.
        checkpoint_dir: A folder to save the run to as it goes. The same call resumes from there,
            and one with other data or another loss is an error.
        log_dir: A folder for `report.html`, and for scalars that TensorBoard shows.
        verbose: Whether to show progress on standard error.
        **options: As for `Regularizer`.

    Returns:
        The result. Its model is compiled as `model` is, with a new optimizer.

    Raises:
        BudgetError: The budget is below the lowest cost possible. Nothing has been trained.
        MorphtoolsError: The model or the data does not fit, training diverged, a worker was
            lost, or another run is using one of the folders.
    """
    settings = Settings(
        target=Target(budget, cost, round_to, min_width),
        epochs=epochs,
        score=score,
        method=method,
        distill=distill,
        learning_rate=learning_rate,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        steps_per_call=steps_per_call,
        options=options,
        optimizer=optimizer,
    )
    saves, logs = (os.path.expanduser(each) if each else None for each in (checkpoint_dir, log_dir))
    is_chief = Workers(getattr(model, "distribute_strategy", None)).is_chief
    resumes = "The same call goes on from the last checkpoint."
    advice = resumes if saves else "With checkpoint_dir, the same call would go on from there."
    with folder_lock.locked(*(saves, logs) if is_chief else ()), lost_worker_errors(advice):
        if logs:
            page.check_place(logs)
        folder = CheckpointFolder(saves) if saves else None
        plan = Plan(model, train, validation_data, with_timings(settings, model, folder, verbose))
        result = carry_out(plan, folder, logs, verbose)
        if logs and is_chief:
            write_report(logs, plan, result)
    return result


def carry_out(
    plan: Plan, folder: CheckpointFolder | None, log_dir: str | None, verbose: bool, tag: str = ""
) -> Result:
    """Runs a plan, or the rest of it. TensorBoard's file in `log_dir` has `tag` in its name."""
    workers = Workers(plan.model.distribute_strategy)
    origin = "" if folder is None else model_copies.digest(plan.model)
    state = RunState({} if folder is None else plan.identity(), origin, plan.ramp)
    checkpoints = Checkpoints(folder, state, workers)
    resumes = checkpoints.resume()
    log_dir = log_dir if workers.is_chief else None
    if log_dir is not None:
        files.check_writable(log_dir)
    lengths = plan.settings.epochs, plan.feed.training.steps_per_epoch
    progress = Progress(*lengths, verbose and workers.is_chief, log_dir, tag)
    with progress, data_checks.data_errors():
        for frozen in plan.analysis.frozen:
            progress.say(f"Kept whole: {frozen}.")
        if resumes:
            progress.say(f"Resuming from step {state.step} of {plan.steps}.")
        if folder is not None and state.origin != origin:
            warnings.warn(
                f"The run in {folder.path} started from other weights than the model's. It goes "
                "on from its own. To shrink this model, choose another folder.",
                stacklevel=3,
            )
        return _train(plan, Run(plan, progress, state, checkpoints), state, checkpoints)


def write_report(folder: str, plan: Plan, result: Result, data: str = "validation") -> None:
    """Times both models, and writes the page. `data` names what the metrics were measured on."""
    ramp, analysis = plan.ramp, plan.analysis
    course = page.Course(
        model_name=plan.model.name,
        unit=analysis.unit,
        costs=[(0, analysis.full_cost), *ramp.costs, (plan.steps, result.cost_after)],
        score_name=ramp.ranking.name,
        scores=ramp.ranks,
        keep=ramp.keep,
        latency=cpu_latency.cpu_latency([plan.model, result.model], plan.feed.batch[0]),
        params_before=plan.model.count_params(),
        data=data,
    )
    page.write(folder, result, course)


def _train(plan: Plan, run: Run, state: RunState, checkpoints: Checkpoints) -> Result:
    copy, batch, validation = plan.copying.model, plan.feed.batch, plan.feed.validation
    gates = [each.variable for each in plan.analysis.graph.weights if each.role == "gate"]
    if state.cut is None:
        loop = Loop(copy, batch, plan.ramp, plan.teacher)
        checkpoints.track(loop.variables())
        if validation is not None and not state.step:
            # New gates change the outputs, so then the given model is measured on another copy.
            plain = model_copies.plain_loop(plan.given, batch) if gates else loop
            state.metrics_before = plain.evaluate(validation)
        run.train(loop, until=plan.steps_before_cut)
    else:
        # The cut is repeated for its layers, some of whose configs take over a gate's scale.
        for gate, logits in zip(gates, state.cut["logits"], strict=True):
            gate.assign(np.float32(logits))

    result, surgery = cut(plan.analysis, plan.ramp.keep, plan.limits, inputs=batch[0])
    optimizer_state.carry_optimizer(copy, surgery)
    loop = Loop(result.model, batch, teacher=plan.teacher)
    checkpoints.track(loop.variables())
    if state.cut is None:
        state.cut = {"shift": result.output_shift, "logits": [g.numpy().tolist() for g in gates]}
        checkpoints.save()
    run.train(loop, until=plan.steps)

    batch_norm_refresh.refresh(
        loop, run.batches, min(_STATISTICS_BATCHES, plan.feed.training.steps_per_epoch)
    )
    loop.average_replicas()
    metrics_after = {} if validation is None else loop.evaluate(validation)
    # The run's schedule has decayed to zero, and would make any further training do nothing.
    finals = {id(middle): final for middle, final in surgery.twins}
    twins = [
        (old, finals[id(middle)]) for old, middle in plan.copying.twins if id(middle) in finals
    ]
    optimizer_state.compile_afresh(result.model, plan.model, twins)
    return dataclasses.replace(
        result,
        output_shift=state.cut["shift"],
        metrics_before=state.metrics_before,
        metrics_after=metrics_after,
        history=state.history,
    )
