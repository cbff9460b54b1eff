"""Trains a model down to a budget."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from morphtools._util import files, folder_lock
from morphtools.calibration.data_ranking import DataRanking
from morphtools.keras_compat.protocols import Model
from morphtools.pruning import made_up_inputs
from morphtools.pruning.result import Result
from morphtools.report import cpu_latency, page
from morphtools.selection.target import Budget, Target
from morphtools.training import data_checks, model_copies
from morphtools.training.checkpoint_folder import CheckpointFolder
from morphtools.training.checkpoints import Checkpoints, RunState
from morphtools.training.fitting import Fitting
from morphtools.training.plan import Plan, Settings
from morphtools.training.progress import Progress
from morphtools.training.stages import Stages
from morphtools.training.timings import with_timings
from morphtools.training.workers import Workers, lost_worker_errors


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
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    steps_per_call: int = 32,
    callbacks: Sequence[Any] | None = None,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    validation_freq: int | Sequence[int] = 1,
    shuffle: bool = True,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Result:
    """Trains a copy of a model until it fits a budget, and returns it physically smaller.

    It is `fit` with a budget, and runs the model's own `train_step` and `test_step`. In the first
    part of the run the least useful channels are chosen a few at a time, and fade to zero. Those
    are cut, and the rest of the run trains the smaller model.

    Args:
        model: A model of Keras 3 or tf_keras, of any class. It is not changed. Its loss, metrics
            and distribution strategy are used. With labels it must be compiled.
        train: Arrays `x`, `(x, y)` or `(x, y, sample_weight)`, or a `tf.data.Dataset`, a
            `PyDataset` or a generator of such batches. They go through the model's preprocessor,
            if it has one. With no labels, and no loss that does without, the given model teaches.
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
            default for gates and for scores of your own. "refit" starts with the cut that
            `prune(data=...)` makes, and is the default with no labels, and for a large trained
            model in a short run.
        distill: Whether the given model teaches the smaller one. By default it does if it has been
            trained, and for as long as it is the better of the two.
        round_to: Layers that shrink keep a multiple of this many channels.
        min_width: Layers that shrink keep at least this many channels.
        optimizer: Its settings are used, in a new optimizer. The default is Adam with a warm-up
            and a cosine decay, not the model's own, whose schedule has usually run out. It takes
            over that one's moving average, gradient accumulation and clipping.
        learning_rate: The peak rate of that default optimizer. Unless given it is 0.01, higher
            for a deep cut, or lower where a short probe shows the need.
        batch_size: The batch size for arrays, over all replicas. Unless given it is 64, or with no
            labels 16 for each replica.
        steps_per_epoch: Needed for a generator, and for a dataset that repeats forever.
        steps_per_call: The most steps that one call from the host runs.
        callbacks: Keras callbacks, which see one run across the cut. Whatever they stop or
            restore, the result meets its budget.
        class_weight: As for `fit`.
        sample_weight: As for `fit`.
        validation_split: As for `fit`: this share is held out from the end of arrays.
        validation_steps: As for `fit`.
        validation_freq: As for `fit`.
        shuffle: As for `fit`: whether arrays, and the batches of a `PyDataset`, are shuffled.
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
        fitting=Fitting(
            callbacks=callbacks or (),
            class_weight=class_weight,
            sample_weight=sample_weight,
            validation_split=validation_split,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
            shuffle=shuffle,
        ),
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
        return Stages(plan, progress, state, checkpoints).result()


def write_report(folder: str, plan: Plan, result: Result, data: str = "validation") -> None:
    """Times both models, and writes the page. `data` names what the metrics were measured on."""
    ramp, analysis = plan.ramp, plan.analysis
    inputs = plan.batch[0] if plan.batch else made_up_inputs.noise(analysis.graph)
    course = page.Course(
        model_name=plan.model.name,
        unit=analysis.unit,
        costs=[(0, analysis.full_cost), *ramp.costs, (plan.steps, result.cost_after)],
        score_name=result.score if result.score == DataRanking.name else ramp.ranking.name,
        scores=ramp.ranks,
        keep=ramp.keep,
        latency=cpu_latency.cpu_latency([plan.model, result.model], inputs),
        params_before=plan.model.count_params(),
        data=data,
    )
    page.write(folder, result, course)
