"""What the checkpoints of a `shrink` run hold, besides its variables."""

import contextlib
import json
from typing import Any

import tensorflow as tf

from morphtools._util import figures
from morphtools.selection.analysis import keys_at_worst
from morphtools.shrinking.cost_ramp import Ramp
from morphtools.trainer import loss_fingerprint
from morphtools.trainer.checkpoint_folder import READ_ERRORS, STATE_KEY, CheckpointFolder
from morphtools.trainer.checkpoints import RunState

Timings = dict[str, list[float]]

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
# What a stream gave. With random batches from Python it can differ on the same data.
_EXAMPLES = ("examples of the training data", "examples of the validation data")
_ARRAYS = ("arrays of the training data", "arrays of the validation data")
_SAVED = ("step", "seed", "history", "metrics_before", "cut", "origin")
# What version 3 added, as it was in the runs before it.
_ADDED = {"is_stopped": False, "choices": {"refits": False, "inherits": False, "rate": None}}


class ShrinkState(RunState):
    """The state of one run.

    Args:
        settings: What a run must share with the one whose checkpoint it resumes.
        origin: A digest of the weights that the run started from.
        timings: Those that a budget of time has used.

    Attributes:
        cut: Once the model is cut, the output shift, the logits that its gates had, and any splits.
        choices: What the run chose at its start, where the call left it open.
    """

    version = 3

    def __init__(self, settings: dict[str, Any], origin: str, ramp: Ramp, timings: Timings) -> None:
        super().__init__()
        self._settings, self.origin, self._ramp, self._timings = settings, origin, ramp, timings
        self.metrics_before: dict[str, float] = {}
        self.cut: dict[str, Any] | None = None
        self.choices: dict[str, Any] = {}

    @property
    def phase(self) -> int:
        return int(self.cut is not None)

    def identity(self) -> dict[str, Any]:
        return self._settings

    def differences(self, saved: str | bytes) -> list[str]:
        lines = super().differences(saved)
        skipped = [*_EXAMPLES, *_ARRAYS]
        stored = json.loads(saved).get("identity", {}).get("loss") or ""
        if loss_fingerprint.are_alike(stored, self._settings.get("loss", "")):
            skipped.append("loss: ")
        return [each for each in lines if not each.startswith(tuple(skipped))]

    def optional_keys(self) -> tuple[str, ...]:
        return *_INPUTS, *_FITTING, "factor", *keys_at_worst(self._settings)

    def doubts(self, saved: dict[str, Any]) -> list[str]:
        theirs, own = saved["identity"], self._settings
        found = [
            f"the {key} differ"
            for key in (*_EXAMPLES, *_ARRAYS)
            if None not in (theirs.get(key), own.get(key)) and theirs[key] != own[key]
        ]
        is_other = self.origin and saved["state"]["origin"] != self.origin
        return ["it started from other weights than the model's", *found] if is_other else found

    def state(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_SAVED, *_ADDED)}
        timings = {"timings": self._timings} if self._timings else {}
        own["intervals"] = figures.intervals_of(self.metrics_before)
        return own | {"steering": self._ramp.state() | timings}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in (*_SAVED, *_ADDED):
            setattr(self, name, (_ADDED | state)[name])
        self.metrics_before = figures.with_intervals(
            self.metrics_before, state.get("intervals", {})
        )
        self._ramp.set_state(state["steering"])


def stored_timings(folder: CheckpointFolder | None) -> Timings:
    """Returns those of a folder's last checkpoint, with which a run under a time budget goes on."""
    # Resuming says what is wrong with a checkpoint that cannot be read, or is of another run.
    with contextlib.suppress(*READ_ERRORS, KeyError):
        if folder is not None and (prefix := folder.latest()) is not None:
            saved = json.loads(tf.train.load_checkpoint(prefix).get_tensor(STATE_KEY))
            return saved["state"]["steering"]["timings"]
    return {}
