"""Lets a run under a budget of time go on with the timings that it began with."""

import contextlib
import dataclasses
import json

import tensorflow as tf

from morphtools.costs.registry import is_measured
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model
from morphtools.options import TimedRun
from morphtools.training.checkpoint_folder import READ_ERRORS, STATE_KEY, CheckpointFolder
from morphtools.training.plan import Settings


def with_timings(
    settings: Settings, model: Model, folder: CheckpointFolder | None, verbose: bool = True
) -> Settings:
    """Adds the timings of the folder's last checkpoint to the options, if time is a cost."""
    if not is_measured(*settings.target.costs):
        return settings
    strategy = getattr(model, "distribute_strategy", None)
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        raise MorphtoolsError(
            'cost="time" cannot be used with several worker processes, which would each measure '
            "other times. Find the widths with prune in one process, and train its result."
        )
    timings = {}
    # Resuming says what is wrong with a checkpoint that cannot be read, or is of another run.
    with contextlib.suppress(*READ_ERRORS, KeyError):
        if folder is not None and (prefix := folder.latest()) is not None:
            saved = json.loads(tf.train.load_checkpoint(prefix).get_tensor(STATE_KEY))
            timings = saved["state"]["steering"]["timings"]
    added = {"timed_run": TimedRun(model, timings), "verbose": verbose}
    return dataclasses.replace(settings, options=settings.options | added)
