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
        own = tf.constant(values.astype(np.int64) * self.is_chief)
        shares = self._strategy.run(tf.identity, (own,))
        total = self._strategy.reduce("SUM", shares, axis=None).numpy()
        return (total // self._chiefs_replicas()).astype(values.dtype)

    def _chiefs_replicas(self) -> int:
        # Every worker has equally many.
        return len(self._strategy.extended.worker_devices)
