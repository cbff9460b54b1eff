"""The data of one run, in any form that `fit` takes, as batches that the model's steps take."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client, devices, tf_errors
from morphtools.data import (
    arrays,
    client_batches,
    contents,
    datasets,
    fingerprints,
    held_out,
    labels,
    mixing,
    model_inputs,
    sources,
    value_checks,
)
from morphtools.data.arrays import ArraySource
from morphtools.data.datasets import Batch, unpacked
from morphtools.data.fitting import Fitting
from morphtools.data.python_batches import PythonBatches
from morphtools.data.sources import DataSource
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import keras_internals, libraries
from morphtools.keras_compat.protocols import Model, Nest

TRAIN, VALIDATION = "train", "validation_data"
_STEPS = {TRAIN: "train_step", VALIDATION: "test_step"}


def read(
    model: Model,
    train: object,
    validation: object,
    batch_size: int,
    steps_per_epoch: int | None,
    fitting: Fitting | None = None,
) -> "Feed":
    """Reads the data as `fit` would, as far as its first batches."""
    fitting = fitting or Fitting()
    arguments = {TRAIN: train} | ({} if validation is None else {VALIDATION: validation})
    given = {
        name: with_fitting_labels(model, _source_for(model, data, name), name)
        for name, data in arguments.items()
    }
    feed = Feed(model, _with_options(given, fitting), steps_per_epoch, fitting)
    feed.open(batch_size)
    return feed


def with_fitting_labels(model: Model, source: DataSource, argument: str) -> DataSource:
    """Gives the labels of arrays the form of the loss, unless a step of the user's takes them."""
    if isinstance(source, ArraySource) and not libraries.is_own(model, _STEPS[argument]):
        return ArraySource(labels.fitted(source.parts, model, argument))
    return source


class Feed:
    """Training and validation batches, which have been through the model's preprocessor.

    Attributes:
        element: One replica's part of the first training batch, as a step is given it.
        batch: The same as (x, y, sample_weight).
        first: That of each argument, by its name.
        prefix: Starts the names of the validation figures in an epoch's logs.
    """

    training: datasets.TrainingData
    validation: tf.data.Dataset | None
    first: dict[str, Batch]
    prefix = "val_"

    def __init__(
        self, model: Model, given: dict[str, DataSource], steps: int | None, fitting: Fitting
    ) -> None:
        self._model, self.fitting = model, fitting
        self._steps_per_epoch, self._imitates = steps, False
        self.replicas = devices.replicas_of(model)
        self._preprocess = model_inputs.preprocessor(model)
        # Kept, since the datasets of arrays work only while their source lives.
        self._sources = given
        self._unprocessed: datasets.TrainingData | None = None

    def open(self, batch_size: int) -> None:
        """Makes the datasets, with arrays in batches of this size."""
        fitting, source = self.fitting, self._sources[TRAIN]
        with tf_errors.data_errors():
            if self._unprocessed is None or isinstance(source, ArraySource):
                # A stateful layer goes on from the batch before, so a stream keeps its order.
                mixes = not _is_stateful(self._model)
                steps, shuffle = self._steps_per_epoch, fitting.shuffle
                self._unprocessed = mixing.for_training(source, batch_size, steps, shuffle, mixes)
            training = self._unprocessed
            datasets.check_split(training, self.replicas)
            self.training = training.then(self._preprocessed)
            if fitting.class_weight:
                self.training = self.training.then(self._weighted)
            self.element = self._first_part(self.training.preview(), TRAIN)
            self.batch = unpacked(self.element)
            self.validation, self.first = None, {TRAIN: self.batch}
            if VALIDATION in self._sources:
                source, steps = self._sources[VALIDATION], fitting.validation_steps
                self.validation = self._preprocessed(
                    datasets.for_validation(source, batch_size, steps)
                )
                self.first[VALIDATION] = unpacked(self._first_part(self.validation, VALIDATION))

    @property
    def steps_per_epoch(self) -> int:
        """The number of training batches in an epoch."""
        return self.training.steps_per_epoch

    def hold_out(self, batch_size: int, keeps_validation: bool) -> None:
        """Prepares for a run with no labels, which needs examples that it does not train on."""
        self._imitates = True
        if not keeps_validation:
            self._sources.pop(VALIDATION, None)
        if VALIDATION not in self._sources and isinstance(
            source := self._sources[TRAIN], ArraySource
        ):
            if source.count < 2:
                raise MorphtoolsError(held_out.TOO_FEW)
            count = min(-(-source.count // held_out.STRIDE), held_out.MOST)
            parts = np.split(np.random.default_rng(0).permutation(source.count), [count])
            self._sources = dict(zip((VALIDATION, TRAIN), map(source.select, parts), strict=True))
            whole = (source.count - count) // self.replicas * self.replicas
            batch_size = min(batch_size, whole or batch_size)
        self.open(batch_size)
        if self.validation is None:
            with tf_errors.data_errors():
                self.training, self.validation = held_out.split(self.training)
                self.first[VALIDATION] = unpacked(self._first_part(self.validation, TRAIN))

    def validating(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context of an epoch's validation, of which a `PyDataset` is told."""
        source = self._sources.get(VALIDATION)
        return source.epoch() if isinstance(source, PythonBatches) else contextlib.nullcontext()

    def plain_inputs(self, most: int) -> Nest:
        """Returns the arrays of x, if the model takes them as they are and there are few."""
        source = self._sources[TRAIN]
        if not isinstance(source, ArraySource) or self._preprocess or source.count > most:
            return None
        return source.parts[0]

    def trials(self, examples: int, batches: int) -> Iterator[Nest]:
        """Yields one replica's batch at a time, until either of the two numbers is reached."""
        for element in datasets.each_batch(self.training.preview()):
            for part in self._parts(element):
                yield part
                examples, batches = examples - datasets.size_of(part), batches - 1
                if examples <= 0 or batches <= 0:
                    return

    def stock_arguments(self) -> list[str]:
        """Returns those whose data goes to a step of Keras's own, and so straight to the model."""
        return [
            name
            for name, (_, y, _) in self.first.items()
            if (self._imitates and y is None) or not libraries.is_own(self._model, _STEPS[name])
        ]

    def validation_batches(self) -> Iterator[Nest]:
        """Yields one pass."""
        return datasets.each_batch(self.validation)

    def to_check(self, argument: str) -> Iterator[Nest]:
        """Yields all the data of one argument, but of a training dataset only the first batch."""
        source = self._sources.get(argument)
        if isinstance(source, ArraySource) and self._preprocess is None:
            return value_checks.blocks(source.parts)
        return iter([self.batch]) if argument == TRAIN else self.validation_batches()

    def identity(self) -> dict[str, Any]:
        """Returns what tells this data from other data. None stands for what cannot be told."""
        shape = tf.nest.flatten(self.training.preview().element_spec)[0].shape
        found = {"validation data": "none", "batch_size": shape[0] if shape.rank else None}
        for argument, source in self._sources.items():
            name = "training data" if argument == TRAIN else "validation data"
            if isinstance(source, ArraySource):
                found[name] = fingerprints.of_arrays(source.parts)
            elif isinstance(source, PythonBatches):
                shapes = [each.shape[1:] for each in tf.nest.flatten(source.first[0])]
                found[name] = f"{source.count or 'any number of'} batches of the shapes {shapes}"
            else:
                found[name] = fingerprints.of_dataset(source)
                found[f"first batch of the {name}"] = fingerprints.of_first_batch(source)
            if not isinstance(source, ArraySource):
                examples, held = fingerprints.of_stream(source)
                found |= {f"examples of the {name}": examples, f"arrays of the {name}": held}
        return found

    def evaluates_fitted(self) -> bool:
        """Returns whether the examples that are evaluated are trained on too, or may be."""
        train, validation = self._sources[TRAIN], self._sources.get(VALIDATION)
        if self.validation is None:
            return False
        with tf_errors.data_errors():
            if validation is None:  # Held out by content, which an augmented copy does not share.
                return not contents.is_repeatable(train)
            keys = map(contents.inputs_of, (validation, train))
            return validation is train or contents.overlap(*keys)

    def _preprocessed(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return _mapped(dataset, self._preprocess, "The model's preprocessor")

    def _weighted(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        _, y, weight = unpacked(dataset.element_spec)
        if y is None or weight is not None or keras.tree.is_nested(y):
            raise MorphtoolsError(
                "class_weight needs the labels of one output, and no sample weights. Otherwise "
                "give each example its class's weight as part of sample_weight."
            )
        weigh = keras_internals.class_weighting(self.fitting.class_weight or {})
        return _mapped(dataset, weigh, "class_weight")

    def _first_part(self, dataset: tf.data.Dataset, argument: str) -> Nest:
        return self._parts(datasets.first_element(dataset, argument))[0]

    def _parts(self, element: Nest) -> list[Nest]:
        """An eager call holds all its activations, and on one device."""
        if self.replicas == 1 or not (count := datasets.size_of(element)):
            return [element]
        size = -(-count // self.replicas)
        with client.scope():
            return [_rows(element, start, start + size) for start in range(0, count, size)]


def check_values(feed: Feed, model: Model) -> None:
    """Looks for NaN, and for labels out of range."""
    for argument in feed.stock_arguments():
        with tf_errors.data_errors():
            checks = value_checks.ValueChecks(model, feed.first[argument][0], argument)
            checks.check_batches(feed.to_check(argument))


def _with_options(given: dict[str, Any], fitting: Fitting) -> dict[str, Any]:
    """Applies `sample_weight` and `validation_split` to the sources of the two arguments."""
    if fitting.sample_weight is not None:
        given[TRAIN] = _with_weights(_arrays(given[TRAIN], "sample_weight"), fitting.sample_weight)
    if VALIDATION not in given and fitting.validation_split:
        return _split(_arrays(given[TRAIN], "validation_split"), fitting.validation_split)
    return given


def _source_for(model: Model, given: object, argument: str) -> DataSource:
    """Reads one argument as `fit` would."""
    return sources.read(given, argument, len(getattr(model, "inputs", None) or "x"))


def _is_stateful(model: Model) -> bool:
    return any(getattr(each, "stateful", False) for each in libraries.sublayers(model))


def _arrays(source: DataSource, option: str) -> ArraySource:
    if not isinstance(source, ArraySource):
        raise MorphtoolsError(
            f"{option} needs train to be arrays. Other data yields its own sample weights, and "
            "goes with validation_data."
        )
    return source


def _with_weights(source: ArraySource, weights: object) -> ArraySource:
    if len(source.parts) != 2:
        raise MorphtoolsError(
            f"sample_weight goes with train=(x, y), but train has {len(source.parts)} parts."
        )
    return ArraySource(arrays.as_parts((*source.parts, weights), "train and sample_weight"))


def _split(source: ArraySource, share: float) -> dict[str, DataSource]:
    """As in Keras, the last examples are held out."""
    kept = math.floor(source.count * (1 - share))
    if not 0 < kept < source.count:
        raise MorphtoolsError(
            f"validation_split={share} leaves one side of {source.count} examples empty. Pass "
            "more data, or another share."
        )
    parts = map(source.select, np.split(np.arange(source.count), [kept]))
    return dict(zip((TRAIN, VALIDATION), parts, strict=True))


def _rows(element: Nest, start: int, end: int) -> Nest:
    return tf.nest.map_structure(lambda a: None if a is None else a[start:end], element)


def _mapped(
    dataset: tf.data.Dataset, function: Callable[..., Any] | None, subject: str
) -> tf.data.Dataset:
    if function is None:
        return dataset
    try:
        with client_batches.beside(dataset):
            return dataset.map(function).prefetch(1)
    except (TypeError, ValueError) as error:
        raise MorphtoolsError(
            f"{subject} cannot take batches of {dataset.element_spec}. Pass what the model's `fit` "
            f"takes. It says: {tf_errors.reason(error)}"
        ) from error
