"""The state of a `shrink` run, and its checkpoints."""

import json
import os
import random
from typing import Any

import tensorflow as tf

from morphtools._util import files, json_state, tf_internals
from morphtools.errors import MorphtoolsError, first_line
from morphtools.io.restore import restore
from morphtools.training.cost_ramp import CostRamp
from morphtools.training.workers import Workers

_KEY = "run/.ATTRIBUTES/py_state"
_SAVED = ("step", "seed", "history", "metrics_before", "cut", "origin")


class RunState(json_state.JsonState):
    """What a run has done, apart from what its variables hold.

    Args:
        settings: What a run must share with the one whose checkpoint it resumes.
        origin: A digest of the weights that the run started from.

    Attributes:
        seed: Orders the training data.
        history: The logs of each finished epoch.
        cut: Once the model is cut, the output shift and the logits that its gates had.
    """

    def __init__(self, settings: dict[str, Any], origin: str, ramp: CostRamp) -> None:
        self._settings, self._ramp = settings, ramp
        self.step, self.seed, self.origin = 0, random.getrandbits(31), origin
        self.history: list[dict[str, float]] = []
        self.metrics_before: dict[str, float] = {}
        self.cut: dict[str, Any] | None = None

    def identity(self) -> dict[str, Any]:
        return self._settings

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED} | {"steering": self._ramp.state()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self._ramp.set_state(state["steering"])


class Checkpoints:
    """Keeps the last two checkpoints of a run in a folder, if there is one."""

    def __init__(
        self, folder: str | os.PathLike[str] | None, state: RunState, workers: Workers
    ) -> None:
        self._folder = None if folder is None else os.path.expanduser(folder)
        self.are_kept = folder is not None
        self._state, self._workers = state, workers
        self._pending: str | None = None
        self._manager: tf.train.CheckpointManager | None = None
        self._pairs: list[tuple[tf.Variable, tf.Variable]] = []
        self._weights: list[tf.Variable] = []

    def resume(self) -> bool:
        """Reads the run's state from the last checkpoint, and returns whether there is one."""
        found = self._folder is not None and self._read_state()
        step, self._state.seed = self._workers.agree([self._state.step, self._state.seed]).tolist()
        if step != self._state.step:
            raise MorphtoolsError(
                f"The chief resumes from step {step}, and this worker from {self._state.step}. All "
                f"workers must see the same folder at {self._folder}, such as a bucket."
            )
        return found

    def _read_state(self) -> bool:
        try:
            if self._workers.is_chief:
                tf.io.gfile.makedirs(self._folder)
            self._pending = tf.train.latest_checkpoint(self._folder)
            if self._pending is None:
                return False
            saved = tf.train.load_checkpoint(self._pending).get_tensor(_KEY)
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            raise MorphtoolsError(
                f"{self._folder} cannot be used for the checkpoints of a shrink run. Choose "
                f"another folder. TensorFlow says: {first_line(error)}"
            ) from error
        if problems := self._state.differences(saved):
            advice = "Repeat that run as it was, or delete that folder to start anew"
            raise json_state.mismatch(f"The run in {self._folder}", [*problems, advice])
        self._state.set_state(json.loads(saved)["state"])
        return True

    def track(self, variables: dict[str, list[tf.Variable]]) -> None:
        """Saves these variables from now on, and first restores them, if the run is resuming."""
        if self._folder is None:
            return
        # Copies on the host, since all workers must read a variable that only the chief writes.
        with tf.device("CPU:0"):
            copies = {name: list(map(_host_copy, part)) for name, part in variables.items()}
        self._pairs = [
            pair for name in copies for pair in zip(variables[name], copies[name], strict=True)
        ]
        self._weights = copies["model"]
        checkpoint = tf.train.Checkpoint(run=self._state, **copies)
        if self._pending is not None:
            restore(checkpoint, self._pending)
            self._pending = None
            for variable, copy in self._pairs:
                variable.assign(copy.value())
        self._manager = tf.train.CheckpointManager(checkpoint, self._folder, max_to_keep=2)

    def save(self) -> None:
        """Writes a checkpoint, which counts only once it is whole."""
        for variable, copy in self._pairs:
            copy.assign(variable.numpy())
        # The loss shows a bad update only in the step after it.
        if any(w.dtype.is_floating and tf.reduce_any(tf.math.is_nan(w)) for w in self._weights):
            raise MorphtoolsError(
                f"The weights hold NaN after {self._state.step} steps, and are not saved. Check "
                "the data, or lower learning_rate. The model that was given is unchanged."
            )
        if self._manager is None or not self._workers.is_chief:
            return
        with files.reworded(f"Cannot write a checkpoint to {self._folder}"):
            # The cut comes between two steps, and must not overwrite the checkpoint before it.
            self._manager.save(self._state.step + (self._state.cut is not None))


def _host_copy(variable: tf.Variable) -> tf.Variable:
    return tf_internals.plain_variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
