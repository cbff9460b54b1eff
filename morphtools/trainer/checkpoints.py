"""The state of a run, and its checkpoints."""

import json
import random
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import client, files, json_state, tf_internals
from morphtools.errors import MorphtoolsError, first_line
from morphtools.trainer.checkpoint_folder import READ_ERRORS, STATE_KEY, CheckpointFolder
from morphtools.trainer.restore import restore
from morphtools.trainer.workers import Workers


class RunState(json_state.JsonState):
    """What a run has done, apart from what its variables hold. A subclass says what is saved.

    Attributes:
        seed: Orders the training data.
        history: The logs of each finished epoch.
        is_stopped: Whether a callback has ended the training.
    """

    def __init__(self) -> None:
        self.step, self.seed, self.is_stopped = 0, random.getrandbits(31), False
        self.history: list[dict[str, float]] = []

    @property
    def phase(self) -> int:
        """How often the run's model has been replaced."""
        return 0

    def doubts(self, saved: dict[str, Any]) -> list[str]:
        """Lists the signs that a checkpoint is of another job, which only the user can dismiss."""
        return []


class Checkpoints:
    """Keeps the last two checkpoints of a run in a folder, if there is one."""

    def __init__(self, folder: CheckpointFolder | None, state: RunState, workers: Workers) -> None:
        self._folder = folder
        self.are_kept = folder is not None
        self.state, self.workers = state, workers
        self._pending: str | None = None
        self._manager: tf.train.CheckpointManager | None = None
        self._pairs: list[tuple[tf.Variable, tf.Variable]] = []
        self._weights: list[tf.Variable] = []

    @property
    def is_resuming(self) -> bool:
        """Whether the next variables to be tracked will be restored."""
        return self._pending is not None

    def resume(self, is_sure: bool = False) -> bool:
        """Reads the run's state from the last checkpoint, and returns whether there is one."""
        if self._folder is None:
            self.state.seed = int(self.workers.agree([self.state.seed])[0])
            return False
        self._pending = read_state(self._folder, self.state, is_sure)
        step, self.state.seed = self.workers.agree([self.state.step, self.state.seed]).tolist()
        if step != self.state.step:
            raise MorphtoolsError(
                f"The chief resumes from step {step}, and this worker from {self.state.step}. All "
                f"workers must see the same folder at {self._folder.path}, such as a bucket."
            )
        if self.workers.is_chief:
            self._folder.claim()
        return self._pending is not None

    def track(self, variables: dict[str, list[tf.Variable]]) -> None:
        """Saves these variables from now on, and first restores them, if the run is resuming."""
        if self._folder is None:
            return
        # Copies on the host, since all workers must read a variable that only the chief writes.
        with tf.device(client.device() or "CPU:0"):
            copies = {name: list(map(_host_copy, part)) for name, part in variables.items()}
        self._pairs = [
            pair for name in copies for pair in zip(variables[name], copies[name], strict=True)
        ]
        self._weights = copies["model"]
        checkpoint = tf.train.Checkpoint(run=self.state, **copies)
        if self._pending is not None:
            with client.scope():
                restore(checkpoint, self._pending)
            self._pending = None
            for variable, copy in self._pairs:
                variable.assign(copy.value())
        if self.workers.is_chief:
            self._manager = tf.train.CheckpointManager(
                checkpoint, self._folder.path, max_to_keep=2, checkpoint_name=self._folder.name
            )

    def save(self) -> None:
        """Writes a checkpoint, which counts only once it is whole."""
        for variable, copy in self._pairs:
            value = variable.numpy()
            with client.scope():
                copy.assign(value)
        # The loss shows a bad update only in the step after it.
        if any(w.dtype.is_floating and np.isnan(w.numpy()).any() for w in self._weights):
            raise MorphtoolsError(
                f"The weights hold NaN after {self.state.step} steps, and are not saved. Check "
                "the data, or lower learning_rate. The model that was given is unchanged."
            )
        if self._folder is None or self._manager is None:
            return
        with files.reworded(f"Cannot write a checkpoint to {self._folder.path}"), client.scope():
            # A new model comes between two steps, and must not overwrite the last one's checkpoint.
            number = self.state.step + self.state.phase
            self._manager.save(number, options=client.checkpoint_options())
        self._folder.sweep(self._manager.checkpoints)


def read_state(folder: CheckpointFolder, state: RunState, is_sure: bool = False) -> str | None:
    """Sets `state` from the folder's last checkpoint, and returns its prefix, if there is one.

    `is_sure` says that the run is the one to go on with, whatever `state.doubts`.

    Raises:
        MorphtoolsError: The checkpoint is damaged, or of another run.
    """
    folder.check()
    anew = "To start anew, choose another folder, or pass --overwrite to the command"
    try:
        if (prefix := folder.latest()) is None:
            return None
        saved = tf.train.load_checkpoint(prefix).get_tensor(STATE_KEY)
    except READ_ERRORS as error:
        raise MorphtoolsError(
            f"The last checkpoint in {folder.path} cannot be read. {anew}. TensorFlow says: "
            f"{first_line(error)}"
        ) from error
    if problems := state.differences(saved):
        mismatch = json_state.mismatch(f"The run in {folder.path}", problems)
        raise MorphtoolsError(f"{mismatch}\nRepeat that run as it was. {anew}.")
    if not is_sure and (doubts := state.doubts(json.loads(saved))):
        raise MorphtoolsError(
            f"The run in {folder.path} may be another job's: {', and '.join(doubts)}. To start "
            "anew, choose another folder. To go on with that run, from its own weights, pass "
            "resume=True."
        )
    state.set_state(json.loads(saved)["state"])
    return prefix


def _host_copy(variable: tf.Variable) -> tf.Variable:
    return tf_internals.plain_variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
