"""The epochs of one `shrink` run, which go on across the cut."""

import math
import time

import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.training.data import TrainingData
from morphtools.training.loop import Loop
from morphtools.training.progress import Progress
from morphtools.training.state import Checkpoints, RunState
from morphtools.training.steering import Steering
from morphtools.training.workers import Workers

_SECONDS_BETWEEN_SAVES = 600


class Run:
    """Feeds batches to a loop, lets the steering act between them, and logs and saves each epoch.

    Attributes:
        batches: The endless stream of training batches.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        training: TrainingData,
        validation: tf.data.Dataset | None,
        steering: Steering,
        progress: Progress,
        state: RunState,
        checkpoints: Checkpoints,
        steps_per_call: int,
    ) -> None:
        dataset = training.batches(state.seed, state.step)
        self.batches = iter(strategy.experimental_distribute_dataset(dataset))
        self._steps_per_epoch = training.steps_per_epoch
        self._validation, self._steering, self._progress = validation, steering, progress
        self._state, self._checkpoints = state, checkpoints
        self._steps_per_call, self._workers = steps_per_call, Workers(strategy)

    def train(self, loop: Loop, until: int) -> None:
        """Trains until the whole run has taken `until` steps."""
        state, next_save = self._state, time.monotonic() + _SECONDS_BETWEEN_SAVES
        while state.step < until:
            if self._steering.is_due(state.step):
                self._steering.run_round(state.step)
            left_in_epoch = self._steps_per_epoch - state.step % self._steps_per_epoch
            due = self._steering.steps_until_due(state.step)
            count = int(min(self._steps_per_call, left_in_epoch, until - state.step, due))
            self._take_steps(loop, count)
            state.step += count
            # Reading a metric is a collective op, so no worker may skip it by its own clock.
            logs = self._checked_logs(loop)
            self._progress.update(state.step, logs, self._steering.status())
            if count == left_in_epoch:
                self._end_epoch(loop, logs)
            if count == left_in_epoch or self._workers.agree([time.monotonic() > next_save])[0]:
                self._checkpoints.save()
                next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _take_steps(self, loop: Loop, count: int) -> None:
        try:
            loop.train_steps(self.batches, tf.constant(count))
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            raise MorphtoolsError(
                f"train ran out of data within {self._state.step + count} steps. It must be "
                "possible to read it again for each epoch: give from_generator a function that "
                "makes a new generator."
            ) from error

    def _end_epoch(self, loop: Loop, logs: dict[str, float]) -> None:
        if self._validation is not None:
            logs |= {f"val_{key}": value for key, value in loop.evaluate(self._validation).items()}
        loop.reset()
        self._state.history.append(logs | self._steering.logs() | {"penalty": loop.penalty()})

    def _checked_logs(self, loop: Loop) -> dict[str, float]:
        logs = loop.logs()
        if not math.isfinite(logs["loss"]):
            raise MorphtoolsError(
                f"The loss is {logs['loss']} after {self._state.step} steps. Check the data for "
                "NaN, or lower learning_rate. The model that was given is unchanged."
            )
        return logs
