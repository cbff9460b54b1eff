"""Keeps the worker processes of one run in step."""

import numpy as np
import tensorflow as tf


class Workers:
    """The processes of a strategy. A TPU pod is driven from one."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._are_several = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        self.is_chief = not self._are_several or bool(strategy.extended.should_checkpoint)

    def agree(self, values: np.ndarray | list[int]) -> np.ndarray:
        """Returns the chief's integers or flags. Every worker must call it at the same point."""
        values = np.asarray(values)
        if not self._are_several:
            return values
        total = self._sum(values.astype(np.int64) * self.is_chief)
        return (total // self._chiefs_replicas()).astype(values.dtype)

    def any(self, flag: bool) -> bool:
        """Returns whether some worker sets its flag. All must call it at the same point."""
        return bool(self._sum(np.array(flag, np.int64))) if self._are_several else flag

    def _sum(self, own: np.ndarray) -> np.ndarray:
        shares = self._strategy.run(tf.identity, (tf.constant(own),))
        return self._strategy.reduce("SUM", shares, axis=None).numpy()

    def _chiefs_replicas(self) -> int:
        # Every worker has equally many.
        return len(self._strategy.extended.worker_devices)
