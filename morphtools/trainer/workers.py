"""Keeps the worker processes of one run in step."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import client
from morphtools.errors import MorphtoolsError

_BROKEN_OFF = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError)
# A survivor's collective ops fail under any error code.
_ABORTED_COLLECTIVE = re.compile("Collective ops is aborted|CoordinationServiceError")


@contextlib.contextmanager
def lost_worker_errors(advice: str) -> Iterator[None]:
    """Turns the pages that TensorFlow raises when another process dies into one line."""
    try:
        yield
    except (tf.errors.OpError, MorphtoolsError) as error:
        cause = error if isinstance(error, tf.errors.OpError) else error.__cause__
        if not isinstance(cause, tf.errors.OpError):
            raise
        # A bucket that does not answer has the same codes, and a message of its own.
        is_broken_off = cause is error and isinstance(cause, _BROKEN_OFF)
        if (
            not is_broken_off
            and not _ABORTED_COLLECTIVE.search(cause.message)
            and client.workers_answer()
        ):
            raise
        raise MorphtoolsError(
            f"A worker was lost: it was killed or preempted, or cannot be reached. {advice}"
        ) from cause


class Workers:
    """The processes of a strategy. A TPU pod is driven from one."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.are_several = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        self.is_chief = not self.are_several or bool(strategy.extended.should_checkpoint)

    def agree(self, values: np.ndarray | list[int]) -> np.ndarray:
        """Returns the chief's integers or flags. Every worker must call it at the same point."""
        values = np.asarray(values)
        if not self.are_several:
            return values
        total = self._sum(values.astype(np.int64) * self.is_chief)
        return (total // self._chiefs_replicas()).astype(values.dtype)

    def share(self, weights: Iterable[Any]) -> None:
        """Gives every worker the chief's values of these weights, but for those of integers."""
        for weight in weights if self.are_several else ():
            if (value := weight.numpy()).dtype.kind == "f":
                total = self._sum(value.astype(np.float64) * self.is_chief)
                weight.assign((total / self._chiefs_replicas()).astype(value.dtype))

    def any(self, flag: bool) -> bool:
        """Returns whether some worker sets its flag. All must call it at the same point."""
        return bool(self._sum(np.array(flag, np.int64))) if self.are_several else flag

    def _sum(self, own: np.ndarray) -> np.ndarray:
        shares = self.strategy.run(tf.identity, (tf.constant(own),))
        return self.strategy.reduce("SUM", shares, axis=None).numpy()

    def _chiefs_replicas(self) -> int:
        # Every worker has equally many.
        return len(self.strategy.extended.worker_devices)
