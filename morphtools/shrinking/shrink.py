"""Trains a model down to a budget."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from morphtools._util import devices, files, folder_lock, tf_errors
from morphtools.data.fitting import Fitting
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Optimizer
from morphtools.report import page
from morphtools.report.result import Result
from morphtools.selection.target import Budget, Target
from morphtools.shrinking.cut_then_train import cut_then_train
from morphtools.shrinking.fade_then_cut import fade_then_cut
from morphtools.shrinking.job import Job
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.setup import Setup, prepare
from morphtools.shrinking.state import stored_timings
from morphtools.trainer import weight_guard
from morphtools.trainer.checkpoint_folder import CheckpointFolder
from morphtools.trainer.checkpoints import Checkpoints
from morphtools.trainer.progress import Progress
from morphtools.trainer.workers import Workers, lost_worker_errors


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
    factor: bool | None = None,
    optimizer: Optimizer | str | None = None,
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
    resume: bool = False,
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
            `prune(data=...)` makes, and is the default with no labels, and for a trained
            model in a run too short to fade its channels.
        distill: Whether the given model teaches the smaller one. By default it does if it has been
            trained, and for as long as it is the better of the two.
        round_to: Layers that shrink keep a multiple of this many channels.
        factor: Whether a run that cuts first may factor layers, as `prune` does. By default it
            may in a large model.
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
            and one with other weights, other data or another loss is an error.
        resume: Whether to go on with the run in `checkpoint_dir` although the model's weights or
            a stream's examples differ from that run's, as they do when they are drawn at random.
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
        target=Target(budget, cost, round_to, min_width, factor),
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
    if resume and not checkpoint_dir:
        raise MorphtoolsError("resume=True needs the checkpoint_dir of the run to go on with.")
    saves, logs = (os.path.expanduser(each) if each else None for each in (checkpoint_dir, log_dir))
    is_chief = Workers(devices.strategy_of(model)).is_chief
    resumes = "The same call goes on from the last checkpoint."
    advice = resumes if saves else "With checkpoint_dir, the same call would go on from there."
    with (
        folder_lock.locked(*(saves, logs) if is_chief else ()),
        lost_worker_errors(advice),
        devices.memory_errors(),
    ):
        if logs:
            page.check_place(logs)
        folder = CheckpointFolder(saves) if saves else None
        setup = prepare(model, train, validation_data, settings, stored_timings(folder), verbose)
        result = carry_out(setup, folder, logs, verbose, resume=resume)
        if logs and is_chief:
            write_report(logs, setup, result)
    return result


def carry_out(
    setup: Setup,
    folder: CheckpointFolder | None,
    log_dir: str | None,
    verbose: bool,
    tag: str = "",
    resume: bool = False,
) -> Result:
    """Runs a setup, or the rest of it. TensorBoard's file in `log_dir` has `tag` in its name."""
    workers = setup.workers
    origin = "" if folder is None else libraries.digest(setup.model)
    state = setup.new_state(origin, is_saved=folder is not None)
    checkpoints = Checkpoints(folder, state, workers)
    resumes = checkpoints.resume(resume)
    log_dir = log_dir if workers.is_chief else None
    if log_dir is not None:
        files.check_writable(log_dir)
    lengths = setup.settings.epochs, setup.feed.steps_per_epoch
    progress = Progress(*lengths, verbose and workers.is_chief, log_dir, tag)
    with progress, tf_errors.data_errors(), weight_guard.unchanged(setup.model):
        for frozen in setup.findings.frozen:
            progress.say(f"Kept whole: {frozen}.")
        if resumes:
            progress.say(f"Resuming from step {state.step} of {setup.steps}.")
        state.choices = state.choices or setup.choices()
        method = cut_then_train if state.choices["refits"] else fade_then_cut
        return Job(setup, progress, state, checkpoints).result(method)


def write_report(folder: str, setup: Setup, result: Result) -> None:
    """Times both models, and writes the page."""
    setup.engine.write_report(folder, result)
