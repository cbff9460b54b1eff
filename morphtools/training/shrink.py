"""Trains a model down to a budget."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import map_channels
from morphtools.errors import MorphtoolsError, check_amount, check_count
from morphtools.graph import keras_adapter
from morphtools.options import parse_options
from morphtools.pruning import compiling, gating
from morphtools.pruning.cutting import cut
from morphtools.pruning.result import Result
from morphtools.pruning.selection import Selector
from morphtools.pruning.surgery import Surgery
from morphtools.regularizers.analysis import Analysis
from morphtools.training import data, statistics
from morphtools.training.loop import Loop
from morphtools.training.progress import Progress
from morphtools.training.run import Run
from morphtools.training.steering import Steering

_SHARE_BEFORE_CUT = 0.5
_PEAK_LEARNING_RATE = 0.01
_WARMUP_SHARE = 0.05
_STATISTICS_BATCHES = 50


def shrink(
    model: keras.Model,
    train: Any,
    budget: float,
    epochs: int = 3,
    validation_data: Any = None,
    *,
    cost: str = "flops",
    score: str = "gamma",
    round_to: int = 1,
    optimizer: keras.Optimizer | str | None = None,
    learning_rate: float | None = None,
    batch_size: int = 64,
    steps_per_epoch: int | None = None,
    verbose: bool = True,
    **options: Any,
) -> Result:
    """Trains a copy of a model until it fits a budget, and returns it physically smaller.

    The first half of the run trains with the regularizer, at a strength that is steered, and fades
    the weakest channels to zero. Those are cut, and the second half trains the smaller model.

    Args:
        model: A compiled functional or Sequential Keras 3 model. It is not changed. Its loss,
            metrics and distribution strategy are used.
        train: A batched `tf.data.Dataset`, or arrays, of `(x, y)` or `(x, y, sample_weight)`.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
        epochs: The length of the whole run.
        validation_data: Data of the same kinds, to evaluate on before, after and at each epoch.
        cost: What the budget counts: "flops", "params", "activations" or "latency".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". Gates are put in
            where the model has none, and folded away in the cut.
        round_to: Layers that shrink keep a multiple of this many channels.
        optimizer: Its settings are used, in a new optimizer. The default is Adam with a warm-up
            and a cosine decay, not the model's own, whose schedule has usually run out.
        learning_rate: The peak rate of that default optimizer, 0.01 unless given.
        batch_size: The batch size for arrays, over all replicas.
        steps_per_epoch: Needed for a dataset that repeats forever.
        verbose: Whether to show progress on standard error.
        **options: As for `Regularizer`.

    Returns:
        The result. Its model is compiled as `model` is, with a new optimizer.

    Raises:
        BudgetError: The budget is below the lowest cost possible. Nothing has been trained.
        MorphtoolsError: The model or the data does not fit, or training diverged.
    """
    parsed = parse_options(options, score, cost)
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    if steps_per_epoch is not None:
        check_count("steps_per_epoch", steps_per_epoch)
    keras_adapter.check_model(model)
    _check_trainable(model)

    training = data.for_training(train, batch_size, steps_per_epoch)
    batch = data.first_batch(training.dataset, "train")
    shapes = data.example_shapes(model, batch[0], "train")
    validation = None
    if validation_data is not None:
        validation = data.for_validation(validation_data, batch_size)
        val_x, _, _ = data.first_batch(validation, "validation_data")
        data.example_shapes(model, val_x, "validation_data")

    steps = epochs * training.steps_per_epoch
    steps_before_cut = math.ceil(steps * _SHARE_BEFORE_CUT)
    given = keras_adapter.trace(model, shapes)
    copying = _copy(given, with_gates=score == "gate")
    copy = copying.model
    compiling.compile_afresh(
        copy, model, copying.twins, _optimizer(optimizer, learning_rate, steps)
    )
    analysis = Analysis(keras_adapter.trace(copy, shapes), score, cost, options=parsed)
    selector = Selector(analysis, round_to)
    budget = selector.absolute(budget)

    steering = Steering(analysis, selector, budget, steps_before_cut, _loss_scale(copy, *batch))
    loop = Loop(copy, batch, steering.penalty, steering.fader.step)
    with Progress(epochs, training.steps_per_epoch, verbose) as progress, _data_errors():
        metrics_before = {}
        if validation is not None:
            # New gates change the outputs, so then the given model is measured on another copy.
            plain = _plain_loop(given, batch) if score == "gate" else loop
            metrics_before = plain.evaluate(validation)
        run = Run(copy.distribute_strategy, training, validation, steering, progress)
        run.train(loop, until=steps_before_cut)

        result, surgery = cut(analysis, steering.keep, budget, batch[0])
        compiling.carry_optimizer(copy, surgery)
        loop = Loop(result.model, batch)
        run.train(loop, until=steps)

        statistics.refresh(loop, run.batches, min(_STATISTICS_BATCHES, training.steps_per_epoch))
        metrics_after = {} if validation is None else loop.evaluate(validation)
    # The run's schedule has decayed to zero, and would make any further training do nothing.
    finals = {id(middle): final for middle, final in surgery.twins}
    twins = [(first, finals[id(middle)]) for first, middle in copying.twins if id(middle) in finals]
    compiling.compile_afresh(result.model, model, twins)
    return dataclasses.replace(
        result, metrics_before=metrics_before, metrics_after=metrics_after, history=run.history
    )


def _check_trainable(model: keras.Model) -> None:
    if not model.compiled:
        raise MorphtoolsError(
            f"shrink takes its loss and metrics from the model, and {model.name!r} is not "
            "compiled. Call model.compile(loss=..., metrics=...) first."
        )
    if not model.trainable_weights:
        raise MorphtoolsError(
            f"Model {model.name!r} has no trainable weights. Set model.trainable = True, or use "
            "morphtools.prune, which does not train."
        )


def _copy(graph: keras_adapter.KerasGraph, with_gates: bool) -> Surgery:
    channels = map_channels(graph)
    if with_gates:
        return gating.gated_copy(graph, channels)
    return Surgery(graph, channels, np.ones(channels.count, bool))


def _plain_loop(graph: keras_adapter.KerasGraph, batch: Any) -> Loop:
    copying = _copy(graph, with_gates=False)
    compiling.compile_afresh(copying.model, graph.model, copying.twins)
    return Loop(copying.model, batch)


def _optimizer(optimizer: Any, learning_rate: float | None, steps: int) -> keras.Optimizer:
    if optimizer is not None:
        if learning_rate is not None:
            raise MorphtoolsError("Pass either optimizer or learning_rate, not both.")
        return keras.optimizers.get(optimizer)
    peak = _PEAK_LEARNING_RATE if learning_rate is None else learning_rate
    check_amount("learning_rate", peak)
    warmup = max(1, round(steps * _WARMUP_SHARE))
    schedule = keras.optimizers.schedules.CosineDecay(
        peak / warmup, max(1, steps - warmup), warmup_target=float(peak), warmup_steps=warmup
    )
    return keras.optimizers.Adam(schedule)


def _loss_scale(model: keras.Model, x: Any, y: Any, sample_weight: Any) -> float:
    """Returns the loss of knowing nothing: of one prediction for a whole batch.

    The model's own loss would not do as a scale: on data that it has learnt, it is near zero.
    """

    def blur(output: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(tf.reduce_mean(output, 0), tf.shape(output))

    try:
        with model.distribute_strategy.scope(), _data_errors():
            blurred = keras.tree.map_structure(blur, model(x, training=False))
            loss = float(model.compute_loss(x, y, blurred, sample_weight, training=False))
    except MorphtoolsError:
        raise
    except (TypeError, ValueError) as error:
        raise MorphtoolsError(
            f"The model's loss cannot be computed on the first batch of train: {error}"
        ) from error
    return (
        abs(loss) * model.distribute_strategy.num_replicas_in_sync
        if 0 < abs(loss) < math.inf
        else 1.0
    )


@contextlib.contextmanager
def _data_errors() -> Iterator[None]:
    """Rewords what TensorFlow raises on a label out of range, a broken image and the like."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        # The cause is the last line before the failed op's name, after pages of stack.
        cause = error.message.partition("[[")[0].strip().splitlines()[-1]
        raise MorphtoolsError(
            f"The data could not be read, or does not fit the model: {cause.strip()[:300]}"
        ) from error
