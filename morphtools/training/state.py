"""The state of a `shrink` run, and its checkpoints."""

import json
import os
import random
from typing import Any

import tensorflow as tf

from morphtools import _state
from morphtools.errors import MorphtoolsError
from morphtools.training.restoring import restore
from morphtools.training.steering import Steering

_KEY = "run/.ATTRIBUTES/py_state"
_SAVED = ("step", "seed", "history", "metrics_before", "cut", "origin")


class RunState(_state.JsonState):
    """What a run has done, apart from what its variables hold.

    Args:
        settings: What a run must share with the one whose checkpoint it resumes.
        origin: A digest of the weights that the run started from.

    Attributes:
        seed: Orders the training data.
        history: The logs of each finished epoch.
        cut: Once the model is cut, the output shift and the logits that its gates had.
    """

    def __init__(self, settings: dict[str, Any], origin: str, steering: Steering) -> None:
        self._settings, self._steering = settings, steering
        self.step, self.seed, self.origin = 0, random.getrandbits(31), origin
        self.history: list[dict[str, float]] = []
        self.metrics_before: dict[str, float] = {}
        self.cut: dict[str, Any] | None = None

    def identity(self) -> dict[str, Any]:
        return self._settings

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED} | {"steering": self._steering.state()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self._steering.set_state(state["steering"])


class Checkpoints:
    """Keeps the last two checkpoints of a run in a folder, if there is one."""

    def __init__(self, folder: str | os.PathLike[str] | None, state: RunState) -> None:
        self._folder = None if folder is None else os.path.expanduser(folder)
        self._state = state
        self._pending: str | None = None
        self._manager: tf.train.CheckpointManager | None = None

    def resume(self) -> bool:
        """Reads the run's state from the last checkpoint, and returns whether there is one."""
        if self._folder is None:
            return False
        try:
            tf.io.gfile.makedirs(self._folder)
            self._pending = tf.train.latest_checkpoint(self._folder)
            if self._pending is None:
                return False
            saved = tf.train.load_checkpoint(self._pending).get_tensor(_KEY)
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            raise MorphtoolsError(
                f"{self._folder} cannot be used for the checkpoints of a shrink run. Choose "
                f"another folder. TensorFlow says: {str(error).strip().splitlines()[0]}"
            ) from error
        if problems := self._state.differences(saved):
            advice = "Repeat that run as it was, or choose another folder"
            raise _state.mismatch(f"The run in {self._folder}", [*problems, advice])
        self._state.set_state(json.loads(saved)["state"])
        return True

    def track(self, variables: dict[str, list[tf.Variable]]) -> None:
        """Saves these variables from now on, and first restores them, if the run is resuming."""
        if self._folder is None:
            return
        checkpoint = tf.train.Checkpoint(run=self._state, **variables)
        if self._pending is not None:
            restore(checkpoint, self._pending)
            self._pending = None
        self._manager = tf.train.CheckpointManager(checkpoint, self._folder, max_to_keep=2)

    def save(self) -> None:
        """Writes a checkpoint, which counts only once it is whole."""
        if self._manager is not None:
            # The cut comes between two steps, and must not overwrite the checkpoint before it.
            try:
                self._manager.save(self._state.step + (self._state.cut is not None))
            except tf.errors.OpError as error:
                raise MorphtoolsError(
                    f"Cannot write a checkpoint to {self._folder}: {error.message}"
                ) from error
