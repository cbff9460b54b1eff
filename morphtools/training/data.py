"""Turns the data that `shrink` is given into batches, and checks them against the model."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from morphtools._util import client, dataset_stages
from morphtools.errors import MorphtoolsError
from morphtools.training import client_batches
from morphtools.training.arrays import Reader, Rows

# A resumed run reads a dataset again up to where it stopped, unless that is further than this.
_MOST_SKIPPED = 20_000


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """Batches of (x, y) or (x, y, sample_weight), and how many of them make an epoch.

    Attributes:
        batches: Takes a seed and a step, and gives the endless batches from that step on.
    """

    batches: Callable[[int, int], tf.data.Dataset]
    steps_per_epoch: int


def for_training(
    data: tf.data.Dataset | Reader, batch_size: int, steps_per_epoch: int | None
) -> TrainingData:
    """Arrays are shuffled and batched. A dataset is used as it is."""
    if not isinstance(data, Reader):
        return _from_dataset(_checked(data, "train"), steps_per_epoch)
    size = min(batch_size, data.count)
    # Whole batches keep shapes static. A pass over files fills its last batch, as a dataset's
    # does. One over arrays leaves a few examples out, and other ones each time.
    fills = any(each.is_streamed for each in keras.tree.flatten(data.parts))
    per_pass = -(-data.count // size) if fills else data.count // size

    def shuffled(seed: int, step: int) -> tf.data.Dataset:
        def one_pass(index: tf.Tensor) -> tf.data.Dataset:
            order = tf.random.experimental.stateless_shuffle(tf.range(data.count), [seed, index])
            order = tf.concat([order, order[:size]], 0)[: per_pass * size]
            return tf.data.Dataset.from_tensor_slices(tf.reshape(order, [per_pass, size]))

        with client.scope():
            passes = tf.data.Dataset.counter(step // per_pass)
            return data.gather(passes.flat_map(one_pass).skip(step % per_pass))

    return TrainingData(shuffled, steps_per_epoch or per_pass)


def _from_dataset(dataset: tf.data.Dataset, steps_per_epoch: int | None) -> TrainingData:
    with client_batches.beside(dataset):
        endless, count = _at_one_size(dataset), steps_per_epoch or _count_batches(dataset)
    fills = endless.element_spec != dataset.element_spec

    def repeated(seed: int, step: int) -> tf.data.Dataset:
        with client_batches.beside(dataset):
            rest = dataset_stages.repeated_from(dataset, step, fills) if step else None
            if rest is None or rest.element_spec != endless.element_spec:
                rest = endless.skip(step if step <= _MOST_SKIPPED else 0)
            return rest.prefetch(1)

    return TrainingData(repeated, count)


def _at_one_size(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Repeats it, and fills a pass's short last batch from the next, to keep shapes static."""
    endless = dataset.repeat()
    specs = tf.nest.flatten(endless.element_spec)
    if not all(
        isinstance(s, tf.TensorSpec) and s.shape.rank and s.shape[1:].is_fully_defined()
        for s in specs
    ):
        return endless
    if all(spec.shape[0] is not None for spec in specs):
        return endless
    x, _, _ = first_batch(dataset, "train")
    return endless.rebatch(len(tf.nest.flatten(x)[0]), drop_remainder=True)


def check_split(training: TrainingData, replicas: int) -> None:
    """Raises unless each replica gets an equal part of a batch."""
    shape = tf.nest.flatten(training.batches(0, 0).element_spec)[0].shape
    if shape.rank and shape[0] and shape[0] % replicas:
        raise MorphtoolsError(
            f"A batch of {shape[0]} cannot be split evenly over {replicas} replicas. Use a "
            f"multiple of {replicas}."
        )


def for_validation(data: tf.data.Dataset | Reader, batch_size: int) -> tf.data.Dataset:
    """Returns every example once, in batches."""
    if isinstance(data, Reader):
        with client.scope():
            return data.gather(tf.data.Dataset.range(data.count).batch(batch_size))
    with client_batches.beside(data):
        is_endless = data.cardinality() == tf.data.INFINITE_CARDINALITY
    if is_endless:
        raise MorphtoolsError("validation_data repeats forever. Leave out repeat(), or add take().")
    return _checked(data, "validation_data")


def each_batch(dataset: tf.data.Dataset) -> Iterator[Any]:
    """Reads a dataset. On a worker a plain loop would end with a traceback that is ignored."""
    with client_batches.beside(dataset):
        batches = iter(dataset)
    while True:
        with client_batches.beside(dataset):
            if not (found := batches.get_next_as_optional()).has_value():
                return
            batch = found.get_value()
        yield batch


def first_batches(dataset: tf.data.Dataset, count: int) -> list[Any]:
    """Reads some batches, on the machine where the dataset is."""
    with client_batches.beside(dataset):
        return list(each_batch(dataset.take(count)))


def first_batch(dataset: tf.data.Dataset, argument: str) -> tuple[Any, Any, Any]:
    """Returns the x, y and sample weight of one batch."""
    for batch in first_batches(dataset, 1):
        return keras.utils.unpack_x_y_sample_weight(batch)
    raise MorphtoolsError(f"{argument} holds no examples.")


def _checked(dataset: tf.data.Dataset, argument: str) -> tf.data.Dataset:
    spec = dataset.element_spec
    if not isinstance(spec, tuple) or len(spec) not in (2, 3):
        raise MorphtoolsError(
            f"{argument} must yield (x, y) or (x, y, sample_weight), found {spec}."
        )
    return dataset


def as_rows(data: Any, argument: str) -> tuple[Any, ...]:
    """Returns (x, y) or (x, y, sample_weight), with `Rows` for each array."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise MorphtoolsError(
            f"{argument} must be a batched tf.data.Dataset, or arrays (x, y) or "
            f"(x, y, sample_weight). Found {type(data).__name__}."
        )
    parts = tuple(_to_arrays(part) for part in data)
    lengths = [len(rows) if rows.source.ndim else 0 for rows in keras.tree.flatten(parts)]
    if len(set(lengths)) > 1:
        raise MorphtoolsError(f"The arrays of {argument} must be equally long, found {lengths}.")
    if not lengths[0]:
        raise MorphtoolsError(f"{argument} holds no examples.")
    return parts


def _to_arrays(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _to_arrays(value) for key, value in part.items()}
    # As in Keras, a list of arrays is several inputs or outputs.
    if isinstance(part, list | tuple) and part and all(getattr(each, "shape", ()) for each in part):
        return tuple(_to_arrays(each) for each in part)
    return Rows.of(part)


def _count_batches(dataset: tf.data.Dataset) -> int:
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise MorphtoolsError("train repeats forever. Pass steps_per_epoch, or leave out repeat().")
    return count if count >= 0 else int(dataset.reduce(0, lambda total, _: total + 1))
