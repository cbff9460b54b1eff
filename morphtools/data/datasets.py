"""Turns any source of data into datasets of batches."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from morphtools._util import client, tf_dataset_internals
from morphtools.data import arrays, client_batches
from morphtools.data.arrays import ArraySource
from morphtools.data.python_batches import PythonBatches
from morphtools.data.sources import DataSource
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Nest

# x, y and sample_weight.
Batch = tuple[Nest, Nest, Nest]

# A resumed run reads a dataset again up to where it stopped, unless that is further than this.
_MOST_SKIPPED = 20_000


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """Batches of x, (x, y) or (x, y, sample_weight), and how many of them make an epoch.

    Attributes:
        batches: Takes a seed and a step, and gives the endless batches from that step on.
        sample: Endless batches to look at, where a look into `batches` would change them.
    """

    batches: Callable[[int, int], tf.data.Dataset]
    steps_per_epoch: int
    sample: tf.data.Dataset | None = None

    def preview(self) -> tf.data.Dataset:
        """Returns endless batches, for all that is not the training itself."""
        return self.batches(0, 0) if self.sample is None else self.sample

    def then(self, change: Callable[[tf.data.Dataset], tf.data.Dataset]) -> "TrainingData":
        """Returns this data after one more stage."""
        sample = None if self.sample is None else change(self.sample)
        return TrainingData(lambda *at: change(self.batches(*at)), self.steps_per_epoch, sample)


def for_training(
    data: DataSource, batch_size: int, steps_per_epoch: int | None, shuffle: bool = True
) -> TrainingData:
    """Arrays are shuffled and batched, and a `PyDataset` shuffled. All else is used as it is."""
    if isinstance(data, PythonBatches):
        if (steps := steps_per_epoch or data.count) is None:
            raise MorphtoolsError("The length of train is unknown. Pass steps_per_epoch.")
        batches = functools.partial(data.for_training, shuffle)
        return TrainingData(batches, steps, data.preview(shuffle))
    if not isinstance(data, ArraySource):
        return _from_dataset(data, steps_per_epoch)
    size = min(batch_size, data.count)
    # Whole batches keep shapes static. A pass over files fills its last batch, as a dataset's
    # does. One over arrays leaves a few examples out, and other ones each time.
    fills = not shuffle or any(each.is_streamed for each in keras.tree.flatten(data.parts))
    per_pass = -(-data.count // size) if fills else data.count // size

    def shuffled(seed: int, step: int) -> tf.data.Dataset:
        def one_pass(index: tf.Tensor) -> tf.data.Dataset:
            order = tf.range(data.count)
            if shuffle:
                order = tf.random.experimental.stateless_shuffle(order, [seed, index])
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
            rest = tf_dataset_internals.repeated_from(dataset, step, fills) if step else None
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
    return endless.rebatch(size_of(first_element(dataset, "train")), drop_remainder=True)


def check_split(training: TrainingData, replicas: int) -> None:
    """Raises unless each replica gets an equal part of a batch."""
    shape = tf.nest.flatten(training.preview().element_spec)[0].shape
    if shape.rank and shape[0] and shape[0] % replicas:
        raise MorphtoolsError(
            f"A batch of {shape[0]} cannot be split evenly over {replicas} replicas. Use a "
            f"multiple of {replicas}."
        )


def for_validation(data: DataSource, batch_size: int, steps: int | None = None) -> tf.data.Dataset:
    """Returns every example once, or the first `steps` batches."""
    if isinstance(data, PythonBatches):
        return data.for_validation(steps)
    if isinstance(data, ArraySource):
        with client.scope():
            count = min(data.count, batch_size * (steps or data.count))
            return data.gather(tf.data.Dataset.range(count).batch(batch_size))
    with client_batches.beside(data):
        data = data if steps is None else data.take(steps)
        is_endless = data.cardinality() == tf.data.INFINITE_CARDINALITY
    if is_endless:
        raise MorphtoolsError(
            "validation_data repeats forever. Pass validation_steps, or leave out repeat()."
        )
    return data


def each_batch(dataset: tf.data.Dataset) -> Iterator[Nest]:
    """Reads a dataset. On a worker a plain loop would end with a traceback that is ignored."""
    with client_batches.beside(dataset):
        batches = iter(dataset)
    while True:
        with client_batches.beside(dataset):
            if not (found := batches.get_next_as_optional()).has_value():
                return
            batch = found.get_value()
        yield batch


def first_batches(dataset: tf.data.Dataset, count: int) -> list[Nest]:
    """Reads some batches, on the machine where the dataset is."""
    with client_batches.beside(dataset):
        return list(each_batch(dataset.take(count)))


def first_element(dataset: tf.data.Dataset, argument: str) -> Nest:
    """Returns one batch."""
    for batch in first_batches(dataset, 1):
        return batch
    raise arrays.empty(argument)


def unpacked(element: Nest) -> Batch:
    """Returns the three parts of what a dataset yields."""
    return keras.utils.unpack_x_y_sample_weight(element)


def size_of(batch: Nest) -> int:
    """Returns the number of examples in a batch."""
    shape = tf.nest.flatten(batch)[0].shape
    return shape[0] if len(shape) else 0


def _count_batches(dataset: tf.data.Dataset) -> int:
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise MorphtoolsError("train repeats forever. Pass steps_per_epoch, or leave out repeat().")
    return count if count >= 0 else int(dataset.reduce(0, lambda total, _: total + 1))
