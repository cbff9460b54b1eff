"""Turns the data that `shrink` is given into batches, and checks them against the model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError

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


def for_training(data: Any, batch_size: int, steps_per_epoch: int | None) -> TrainingData:
    """Arrays are shuffled and batched. A dataset is used as it is."""
    if isinstance(data, tf.data.Dataset):
        dataset = _checked(data, "train")

        endless = _at_one_size(dataset)

        def repeated(seed: int, step: int) -> tf.data.Dataset:
            return endless.skip(step if step <= _MOST_SKIPPED else 0).prefetch(1)

        return TrainingData(repeated, steps_per_epoch or _count_batches(dataset))

    tensors = tf.nest.map_structure(tf.convert_to_tensor, _checked_arrays(data, "train"))
    count = len(tf.nest.flatten(tensors)[0])
    size = min(batch_size, count)
    per_pass = count // size

    def shuffled(seed: int, step: int) -> tf.data.Dataset:
        def one_pass(index: tf.Tensor) -> tf.data.Dataset:
            order = tf.random.experimental.stateless_shuffle(tf.range(count), [seed, index])
            # Whole batches keep shapes static. The shuffle leaves out other examples each pass.
            return tf.data.Dataset.from_tensor_slices(
                tf.reshape(order[: per_pass * size], [-1, size])
            )

        indices = tf.data.Dataset.counter(step // per_pass).flat_map(one_pass).skip(step % per_pass)
        gathered = indices.map(
            lambda rows: tf.nest.map_structure(lambda t: tf.gather(t, rows), tensors)
        )
        options = tf.data.Options()
        # Each worker makes the same batches, and takes its own part of each.
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        return gathered.prefetch(1).with_options(options)

    return TrainingData(shuffled, steps_per_epoch or per_pass)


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


def for_validation(data: Any, batch_size: int) -> tf.data.Dataset:
    """Returns every example once, in batches."""
    if not isinstance(data, tf.data.Dataset):
        arrays = _checked_arrays(data, "validation_data")
        return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise MorphtoolsError("validation_data repeats forever. Leave out repeat(), or add take().")
    return _checked(data, "validation_data")


def first_batch(dataset: tf.data.Dataset, argument: str) -> tuple[Any, Any, Any]:
    """Returns the x, y and sample weight of one batch."""
    for batch in dataset.take(1):
        return keras.utils.unpack_x_y_sample_weight(batch)
    raise MorphtoolsError(f"{argument} holds no examples.")


def _checked(dataset: tf.data.Dataset, argument: str) -> tf.data.Dataset:
    spec = dataset.element_spec
    if not isinstance(spec, tuple) or len(spec) not in (2, 3):
        raise MorphtoolsError(
            f"{argument} must yield (x, y) or (x, y, sample_weight), found {spec}."
        )
    return dataset


def _checked_arrays(data: Any, argument: str) -> tuple[Any, ...]:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise MorphtoolsError(
            f"{argument} must be a batched tf.data.Dataset, or arrays (x, y) or "
            f"(x, y, sample_weight). Found {type(data).__name__}."
        )
    parts = tuple(_to_arrays(part) for part in data)
    lengths = [len(array) if array.ndim else 0 for array in keras.tree.flatten(parts)]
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
    array = np.asarray(part)
    return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array


def _count_batches(dataset: tf.data.Dataset) -> int:
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise MorphtoolsError("train repeats forever. Pass steps_per_epoch, or leave out repeat().")
    return count if count >= 0 else int(dataset.reduce(0, lambda total, _: total + 1))
