"""The epochs of one `shrink` run, which go on across the cut."""

import math
import time

import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.training.checkpoints import Checkpoints, RunState
from morphtools.training.client_batches import ClientBatches, distributed
from morphtools.training.loop import Loop
from morphtools.training.plan import Plan
from morphtools.training.progress import Progress
from morphtools.training.signals import held_signals
from morphtools.training.workers import Workers

_SECONDS_BETWEEN_SAVES = 600


class Run:
    """Feeds batches to a loop, lets the ramp act between them, and logs and saves each epoch.

    Attributes:
        batches: The endless stream of training batches.
    """

    def __init__(
        self, plan: Plan, progress: Progress, state: RunState, checkpoints: Checkpoints
    ) -> None:
        strategy = plan.model.distribute_strategy
        dataset = plan.feed.training.batches(state.seed, state.step)
        self.batches = distributed(strategy, dataset)
        self._plan, self._ramp, self._progress = plan, plan.ramp, progress
        self._state, self._checkpoints, self._workers = state, checkpoints, Workers(strategy)

    def train(self, loop: Loop, until: int) -> None:
        """Trains until the whole run has taken `until` steps. A signal to stop saves it first."""
        state, next_save = self._state, time.monotonic() + _SECONDS_BETWEEN_SAVES
        while state.step < until:
            with held_signals(self._checkpoints.are_kept) as signals:
                has_ended_epoch = self._advance(loop, until)
                is_time = time.monotonic() > next_save or bool(signals)
                if has_ended_epoch or self._workers.any(is_time):
                    self._checkpoints.save()
                    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _advance(self, loop: Loop, until: int) -> bool:
        """Takes the steps of one call from the host, and returns whether they end an epoch."""
        state, plan, ramp = self._state, self._plan, self._ramp
        if ramp.is_due(state.step):
            ramp.run_round(state.step)
        left_in_epoch = (
            plan.feed.training.steps_per_epoch - state.step % plan.feed.training.steps_per_epoch
        )
        due = ramp.steps_until_due(state.step)
        count = int(min(plan.settings.steps_per_call, left_in_epoch, until - state.step, due))
        self._take_steps(loop, count)
        state.step += count
        # Reading a metric is a collective op, so no worker may skip it by its own clock.
        logs = self._checked_logs(loop)
        self._progress.update(state.step, logs, ramp.status())
        if count == left_in_epoch:
            self._end_epoch(loop, logs)
        logs = state.history[-1] if count == left_in_epoch else logs | ramp.logs()
        self._progress.record(state.step, logs | {"budget": plan.limits[0].budget})
        return count == left_in_epoch

    def _take_steps(self, loop: Loop, count: int) -> None:
        try:
            if isinstance(self.batches, ClientBatches):
                for _ in range(count):
                    loop.train_step(next(self.batches))
            else:
                loop.train_steps(self.batches, tf.constant(count))
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            raise MorphtoolsError(
                f"train ran out of data within {self._state.step + count} steps. It must be "
                "possible to read it again for each epoch: give from_generator a function that "
                "makes a new generator."
            ) from error

    def _end_epoch(self, loop: Loop, logs: dict[str, float]) -> None:
        if (validation := self._plan.feed.validation) is not None:
            logs |= {f"val_{key}": value for key, value in loop.evaluate(validation).items()}
        loop.reset()
        self._state.history.append(logs | self._ramp.logs() | {"penalty": loop.penalty()})

    def _checked_logs(self, loop: Loop) -> dict[str, float]:
        logs = loop.logs()
        if not math.isfinite(logs["loss"]):
            raise MorphtoolsError(
                f"The loss is {logs['loss']} after {self._state.step} steps. Check the data for "
                "NaN, or lower learning_rate. The model that was given is unchanged."
            )
        return logs
