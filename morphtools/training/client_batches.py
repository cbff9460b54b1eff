"""Feeds a pod with batches that only its client can make, from its own memory or disk."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from morphtools._util import client, dataset_stages


class ClientBatches:
    """Reads a dataset in this process, and gives each replica its part of each batch."""

    def __init__(self, strategy: tf.distribute.Strategy, dataset: tf.data.Dataset) -> None:
        self._strategy = strategy
        with client.scope():
            self._batches = iter(dataset)

    def __iter__(self) -> "ClientBatches":
        return self

    def __next__(self) -> Any:
        with client.scope():
            batch = tf.nest.map_structure(lambda each: each.numpy(), next(self._batches))
        count = len(tf.nest.flatten(batch)[0])

        # Sent from here, since a worker has no address at which to fetch from its client.
        def part(context: tf.distribute.experimental.ValueContext) -> Any:
            size = -(-count // context.num_replicas_in_sync)
            start = size * context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda a: tf.identity(a[start : start + size]), batch)

        return self._strategy.experimental_distribute_values_from_function(part)


def distributed(strategy: tf.distribute.Strategy, dataset: tf.data.Dataset) -> Iterator[Any]:
    """Returns an iterator whose batches `strategy.run` takes."""
    if client.device() and dataset_stages.device(dataset) == client.device():
        return ClientBatches(strategy, dataset)
    return iter(strategy.experimental_distribute_dataset(dataset))
