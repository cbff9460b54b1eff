"""The state of a `shrink` run, and its checkpoints."""

import json
import random
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import client, files, json_state, tf_internals
from morphtools.errors import MorphtoolsError, first_line
from morphtools.io.restore import restore
from morphtools.training.checkpoint_folder import READ_ERRORS, STATE_KEY, CheckpointFolder
from morphtools.training.cost_ramp import CostRamp
from morphtools.training.workers import Workers

# Version 1 did not record these.
_INPUTS = (
    "loss",
    "seed",
    "batch_size",
    "training data",
    "validation data",
    "first batch of the training data",
    "first batch of the validation data",
)
# Nor version 2 these.
_FITTING = ("class_weight", "shuffle", "method asked for")
_SAVED = ("step", "seed", "history", "metrics_before", "cut", "origin")
# What version 3 added, as it was in the runs before it.
_ADDED = {"is_stopped": False, "choices": {"refits": False, "inherits": False, "rate": None}}


class RunState(json_state.JsonState):
    """What a run has done, apart from what its variables hold.

    Args:
        settings: What a run must share with the one whose checkpoint it resumes.
        origin: A digest of the weights that the run started from.

    Attributes:
        seed: Orders the training data.
        history: The logs of each finished epoch.
        cut: Once the model is cut, the output shift and the logits that its gates had.
        is_stopped: Whether a callback has ended the training.
        choices: What the run chose at its start, where the call left it open.
    """

    version = 3

    def __init__(self, settings: dict[str, Any], origin: str, ramp: CostRamp) -> None:
        self._settings, self._ramp = settings, ramp
        self.step, self.seed, self.origin = 0, random.getrandbits(31), origin
        self.history: list[dict[str, float]] = []
        self.metrics_before: dict[str, float] = {}
        self.cut: dict[str, Any] | None = None
        self.is_stopped = False
        self.choices: dict[str, Any] = {}

    def identity(self) -> dict[str, Any]:
        return self._settings

    def optional_keys(self) -> tuple[str, ...]:
        return *_INPUTS, *_FITTING

    def state(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_SAVED, *_ADDED)}
        return own | {"steering": self._ramp.state()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in (*_SAVED, *_ADDED):
            setattr(self, name, (_ADDED | state)[name])
        self._ramp.set_state(state["steering"])


class Checkpoints:
    """Keeps the last two checkpoints of a run in a folder, if there is one."""

    def __init__(self, folder: CheckpointFolder | None, state: RunState, workers: Workers) -> None:
        self._folder = folder
        self.are_kept = folder is not None
        self._state, self._workers = state, workers
        self._pending: str | None = None
        self._manager: tf.train.CheckpointManager | None = None
        self._pairs: list[tuple[tf.Variable, tf.Variable]] = []
        self._weights: list[tf.Variable] = []

    @property
    def is_resuming(self) -> bool:
        """Whether the next variables to be tracked will be restored."""
        return self._pending is not None

    def resume(self) -> bool:
        """Reads the run's state from the last checkpoint, and returns whether there is one."""
        if self._folder is None:
            self._state.seed = int(self._workers.agree([self._state.seed])[0])
            return False
        self._pending = read_state(self._folder, self._state)
        step, self._state.seed = self._workers.agree([self._state.step, self._state.seed]).tolist()
        if step != self._state.step:
            raise MorphtoolsError(
                f"The chief resumes from step {step}, and this worker from {self._state.step}. All "
                f"workers must see the same folder at {self._folder.path}, such as a bucket."
            )
        if self._workers.is_chief:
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
        checkpoint = tf.train.Checkpoint(run=self._state, **copies)
        if self._pending is not None:
            with client.scope():
                restore(checkpoint, self._pending)
            self._pending = None
            for variable, copy in self._pairs:
                variable.assign(copy.value())
        if self._workers.is_chief:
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
                f"The weights hold NaN after {self._state.step} steps, and are not saved. Check "
                "the data, or lower learning_rate. The model that was given is unchanged."
            )
        if self._folder is None or self._manager is None:
            return
        with files.reworded(f"Cannot write a checkpoint to {self._folder.path}"), client.scope():
            # The cut comes between two steps, and must not overwrite the checkpoint before it.
            number = self._state.step + (self._state.cut is not None)
            self._manager.save(number, options=client.checkpoint_options())
        self._folder.sweep(self._manager.checkpoints)


def read_state(folder: CheckpointFolder, state: RunState) -> str | None:
    """Sets `state` from the folder's last checkpoint, and returns its prefix, if there is one.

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
    state.set_state(json.loads(saved)["state"])
    return prefix


def _host_copy(variable: tf.Variable) -> tf.Variable:
    return tf_internals.plain_variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
