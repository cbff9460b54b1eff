"""The epochs of one run, whose model may be replaced on the way."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from morphtools.data.client_batches import ClientBatches, distributed
from morphtools.data.feed import Feed
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.trainer import step_hooks
from morphtools.trainer.batch_norm_refresh import Refresher
from morphtools.trainer.callbacks import Callbacks
from morphtools.trainer.checkpoints import Checkpoints
from morphtools.trainer.loop import Logs, Loop, averaged, for_keras
from morphtools.trainer.progress import Progress
from morphtools.trainer.signals import held_signals

_SECONDS_BETWEEN_SAVES = 600

# Acts before the step with this index, and returns after how many steps it has to act again.
Schedule = Callable[[int], float]


class Status(Protocol):
    """What a run shows besides the model's own logs."""

    def logs(self) -> Logs:
        """Returns figures for the history and for TensorBoard."""

    def targets(self) -> Logs:
        """Returns figures for TensorBoard alone."""

    def status(self) -> str:
        """Returns some words for the progress bar."""


class Run:
    """Feeds batches to a loop, lets a schedule and the callbacks act between them, and saves.

    Attributes:
        batches: The endless stream of training batches.
    """

    def __init__(
        self,
        feed: Feed,
        checkpoints: Checkpoints,
        callbacks: Callbacks,
        progress: Progress,
        status: Status,
        steps_per_call: int,
    ) -> None:
        self.state, self._workers = checkpoints.state, checkpoints.workers
        dataset = feed.training.batches(self.state.seed, self.state.step)
        self.batches = distributed(self._workers.strategy, dataset)
        self._feed, self._checkpoints, self._callbacks = feed, checkpoints, callbacks
        self._progress, self._status, self._steps_per_call = progress, status, steps_per_call
        self._is_in_epoch = False
        self._refresher = Refresher(feed.training, self._workers)

    def train(self, loop: Loop, until: int, schedule: Schedule = lambda step: math.inf) -> None:
        """Trains until the whole run has taken `until` steps, or a callback stops it.

        A signal to stop saves it first.
        """
        state, next_save = self.state, time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._callbacks.show(loop.model)
        while state.step < until and not state.is_stopped:
            with held_signals(self._checkpoints.are_kept) as signals:
                has_ended_epoch = self.advance(loop, until, schedule)
                is_time = time.monotonic() > next_save or bool(signals)
                if has_ended_epoch or self._workers.any(is_time):
                    self._checkpoints.save()
                    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def advance(self, loop: Loop, until: int, schedule: Schedule) -> bool:
        """Takes the steps of one call from the host, and returns whether they end an epoch."""
        state, status, callbacks = self.state, self._status, self._callbacks
        epoch, batch = divmod(state.step, self._feed.steps_per_epoch)
        if not self._is_in_epoch:
            callbacks.all.on_epoch_begin(epoch)
        left_in_epoch = self._feed.steps_per_epoch - batch
        most = 1 if callbacks.watch_batches else self._steps_per_call
        count = int(min(most, left_in_epoch, until - state.step, schedule(state.step)))
        if callbacks.watch_batches:
            callbacks.all.on_train_batch_begin(batch)
        self._take_steps(loop, count)
        state.step += count
        # Reading a metric is a collective op, so no worker may skip it by its own clock.
        logs = self._checked_logs(loop)
        if callbacks.watch_batches:
            with self._saving_afresh(loop):
                callbacks.all.on_train_batch_end(batch, for_keras(logs))
        self._progress.update(state.step, averaged(logs), status.status())
        self._is_in_epoch = count < left_in_epoch and not self._is_to_stop()
        if not self._is_in_epoch:
            self._end_epoch(loop, epoch, logs)
            state.is_stopped = self._is_to_stop()
        logs = logs | status.logs() if self._is_in_epoch else state.history[-1]
        self._progress.record(state.step, averaged(logs) | status.targets())
        return not self._is_in_epoch

    def finish(self, loop: Loop) -> None:
        """Ends the run. The statistics are those of the weights that the callbacks leave."""
        loop.finish()
        loop.average_replicas()
        self._refresher.refresh(loop)
        self._callbacks.all.on_train_end(for_keras(self.state.history[-1]))
        if self._feed.fitting.callbacks:
            self._refresher.refresh(loop)

    @contextlib.contextmanager
    def _saving_afresh(self, loop: Loop) -> Iterator[None]:
        """Measures the statistics before a callback writes the model to a file."""

        def save(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hooks.close()  # Keras would come upon them among the model's attributes.
            self._refresher.refresh(loop)
            return method(*args, **kwargs)

        with contextlib.ExitStack() as hooks:
            # One worker may save alone, and would wait for ever on the others.
            if self._feed.fitting.callbacks and not self._workers.are_several:
                for name in ("save", "save_weights", "export"):
                    hooks.enter_context(step_hooks.replaced(loop.model, name, save))
            yield

    def _is_to_stop(self) -> bool:
        has_callbacks = bool(self._feed.fitting.callbacks)
        return has_callbacks and self._workers.any(self._callbacks.want_to_stop)

    def _take_steps(self, loop: Loop, count: int) -> None:
        try:
            loop.take_steps(self.batches, count, isinstance(self.batches, ClientBatches))
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            raise MorphtoolsError(
                f"train ran out of data within {self.state.step + count} steps. A generator must "
                "last for epochs * steps_per_epoch. A dataset is read again for each epoch: give "
                "from_generator a function that makes a new generator."
            ) from error

    def _end_epoch(self, loop: Loop, epoch: int, logs: Logs) -> None:
        loop.average_replicas()
        validation, callbacks = self._feed.validation, self._callbacks
        if not self._feed.fitting.validates_after(epoch):
            validation = None
        if validation is not None or self._feed.fitting.callbacks:
            self._refresher.refresh(loop)
        if validation is not None:
            with self._feed.validating():
                found = loop.evaluate(validation, callbacks.all if callbacks.watch_tests else None)
            logs |= {self._feed.prefix + key: value for key, value in found.items()}
        loop.reset()
        logs |= self._status.logs() | loop.extension.logs()
        with self._saving_afresh(loop):
            self.state.history.append(callbacks.end_epoch(epoch, logs))

    def _checked_logs(self, loop: Loop) -> Logs:
        logs = loop.logs()
        odd = {name: v for name, v in averaged(logs).items() if not math.isfinite(v)}
        # A metric can be NaN in a sound run, and a step of the user's can call its loss anything.
        if "loss" in odd or (odd and "loss" not in logs and _has_diverged(loop)):
            name, value = next(iter(odd.items()))
            raise MorphtoolsError(
                f"The {name} is {value} after {self.state.step} steps. Check the data for "
                "NaN, or lower learning_rate. The model that was given is unchanged."
            )
        return logs


def _has_diverged(loop: Loop) -> bool:
    weights = map(libraries.unwrapped, loop.model.trainable_weights)
    return not all(np.isfinite(each.numpy()).all() for each in weights if each.dtype.is_floating)
