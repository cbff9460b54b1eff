"""The epochs of one `shrink` run, which go on across the cut."""

import math
import time

import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.training.callbacks import Callbacks
from morphtools.training.checkpoints import Checkpoints, RunState
from morphtools.training.client_batches import ClientBatches, distributed
from morphtools.training.loop import Logs, Loop
from morphtools.training.plan import Plan
from morphtools.training.progress import Progress
from morphtools.training.signals import held_signals
from morphtools.training.workers import Workers

_SECONDS_BETWEEN_SAVES = 600


class Run:
    """Feeds batches to a loop, lets the ramp and the callbacks act between them, and saves.

    Attributes:
        batches: The endless stream of training batches.
    """

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        state: RunState,
        checkpoints: Checkpoints,
        callbacks: Callbacks,
    ) -> None:
        strategy = plan.model.distribute_strategy
        dataset = plan.feed.training.batches(state.seed, state.step)
        self.batches = distributed(strategy, dataset)
        self._plan, self._ramp, self._progress = plan, plan.ramp, progress
        self._state, self._checkpoints, self._workers = state, checkpoints, Workers(strategy)
        self._callbacks, self._is_in_epoch = callbacks, False

    def train(self, loop: Loop, until: int) -> None:
        """Trains until the whole run has taken `until` steps, or a callback stops it.

        A signal to stop saves it first.
        """
        state, next_save = self._state, time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._callbacks.show(loop.model)
        while state.step < until and not state.is_stopped:
            with held_signals(self._checkpoints.are_kept) as signals:
                has_ended_epoch = self._advance(loop, until)
                is_time = time.monotonic() > next_save or bool(signals)
                if has_ended_epoch or self._workers.any(is_time):
                    self._checkpoints.save()
                    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _advance(self, loop: Loop, until: int) -> bool:
        """Takes the steps of one call from the host, and returns whether they end an epoch."""
        state, plan, ramp, callbacks = self._state, self._plan, self._ramp, self._callbacks
        epoch, batch = divmod(state.step, plan.feed.training.steps_per_epoch)
        if not self._is_in_epoch:
            callbacks.all.on_epoch_begin(epoch)
        due = math.inf
        if state.cut is None:
            if ramp.is_due(state.step):
                ramp.run_round(state.step)
            due = ramp.steps_until_due(state.step)
        left_in_epoch = plan.feed.training.steps_per_epoch - batch
        most = 1 if callbacks.watch_batches else plan.settings.steps_per_call
        count = int(min(most, left_in_epoch, until - state.step, due))
        if callbacks.watch_batches:
            callbacks.all.on_train_batch_begin(batch)
        self._take_steps(loop, count)
        state.step += count
        # Reading a metric is a collective op, so no worker may skip it by its own clock.
        logs = self._checked_logs(loop)
        if callbacks.watch_batches:
            callbacks.all.on_train_batch_end(batch, dict(logs))
        self._progress.update(state.step, logs, ramp.status())
        self._is_in_epoch = count < left_in_epoch and not self._is_to_stop()
        if not self._is_in_epoch:
            self._end_epoch(loop, epoch, logs)
            state.is_stopped = self._is_to_stop()
        logs = logs | ramp.logs() if self._is_in_epoch else state.history[-1]
        self._progress.record(state.step, logs | {"budget": plan.limits[0].budget})
        return not self._is_in_epoch

    def _is_to_stop(self) -> bool:
        has_callbacks = bool(self._plan.settings.fitting.callbacks)
        return has_callbacks and self._workers.any(self._callbacks.want_to_stop)

    def _take_steps(self, loop: Loop, count: int) -> None:
        try:
            loop.take_steps(self.batches, count, isinstance(self.batches, ClientBatches))
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            raise MorphtoolsError(
                f"train ran out of data within {self._state.step + count} steps. A generator must "
                "last for epochs * steps_per_epoch. A dataset is read again for each epoch: give "
                "from_generator a function that makes a new generator."
            ) from error

    def _end_epoch(self, loop: Loop, epoch: int, logs: Logs) -> None:
        loop.average_replicas()
        validation, callbacks = self._plan.feed.validation, self._callbacks
        if validation is not None and self._plan.settings.fitting.validates_after(epoch):
            found = loop.evaluate(validation, callbacks.all if callbacks.watch_tests else None)
            logs |= {f"val_{key}": value for key, value in found.items()}
        loop.reset()
        logs |= self._ramp.logs() | {"penalty": loop.penalty()}
        self._state.history.append(callbacks.end_epoch(epoch, logs))

    def _checked_logs(self, loop: Loop) -> Logs:
        logs = loop.logs()
        for name in ["loss"] if "loss" in logs else [each for each in logs if "loss" in each]:
            if not math.isfinite(value := logs[name]):
                raise MorphtoolsError(
                    f"The {name} is {value} after {self._state.step} steps. Check the data for "
                    "NaN, or lower learning_rate. The model that was given is unchanged."
                )
        return logs
