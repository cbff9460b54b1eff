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

_SECONDS_BETWEEN_LOOKS = 0.25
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
    ) -> None:
        dataset = training.batches(state.seed, state.step)
        self.batches = iter(strategy.experimental_distribute_dataset(dataset))
        self._steps_per_epoch = training.steps_per_epoch
        self._validation, self._steering, self._progress = validation, steering, progress
        self._state, self._checkpoints = state, checkpoints

    def train(self, loop: Loop, until: int) -> None:
        """Trains until the whole run has taken `until` steps."""
        state, next_look, next_save = self._state, 0.0, time.monotonic() + _SECONDS_BETWEEN_SAVES
        while state.step < until:
            if self._steering.is_due(state.step):
                self._checked_logs(loop)
                self._steering.run_round(state.step)
            loop.train_step(self._next_batch())
            state.step += 1
            ends_epoch = state.step % self._steps_per_epoch == 0
            if ends_epoch:
                self._end_epoch(loop)
            elif state.step == until or time.monotonic() > min(next_look, next_save):
                self._progress.update(state.step, self._checked_logs(loop), self._steering.status())
                next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if ends_epoch or time.monotonic() > next_save:
                self._checkpoints.save()
                next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _next_batch(self) -> object:
        batch = next(self.batches, None)
        if batch is None:
            raise MorphtoolsError(
                f"train ran out of data after {self._state.step} steps. It must be possible to "
                "read it again for each epoch: give from_generator a function that makes a new "
                "generator."
            )
        return batch

    def _end_epoch(self, loop: Loop) -> None:
        logs = self._checked_logs(loop)
        self._progress.update(self._state.step, logs, self._steering.status())
        if self._validation is not None:
            logs |= {f"val_{key}": value for key, value in loop.evaluate(self._validation).items()}
        loop.reset()
        self._state.history.append(
            logs | {"cost": self._steering.cost, "strength": self._steering.strength}
        )

    def _checked_logs(self, loop: Loop) -> dict[str, float]:
        logs = loop.logs()
        if not math.isfinite(logs["loss"]):
            raise MorphtoolsError(
                f"The loss is {logs['loss']} after {self._state.step} steps. Check the data for "
                "NaN, or lower learning_rate. The model that was given is unchanged."
            )
        return logs
