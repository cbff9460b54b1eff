"""Feeds a pod with batches that only its client can make, from its own memory or disk."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from morphtools._util import client, tf_dataset_internals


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


def _is_on_client(dataset: tf.data.Dataset) -> bool:
    return tf_dataset_internals.device(dataset) == client.device()


def beside(dataset: tf.data.Dataset) -> contextlib.AbstractContextManager[None]:
    """Places ops on the client if a dataset is there, since it cannot be sent to a worker."""
    return client.scope() if _is_on_client(dataset) else contextlib.nullcontext()


def distributed(strategy: tf.distribute.Strategy, dataset: tf.data.Dataset) -> Iterator[Any]:
    """Returns an iterator whose batches `strategy.run` takes."""
    if _is_on_client(dataset):
        return ClientBatches(strategy, dataset)
    return iter(strategy.experimental_distribute_dataset(dataset))
