"""The data of one run, in any form that `fit` takes, as batches that the model's steps take."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import keras_internals
from morphtools.keras_compat.protocols import Model
from morphtools.training import (
    arrays,
    client_batches,
    data,
    data_checks,
    fingerprints,
    held_out,
    python_batches,
    step_hooks,
    value_checks,
)
from morphtools.training.arrays import Reader
from morphtools.training.fitting import Fitting
from morphtools.training.own_step import Batch, reason, unpacked
from morphtools.training.python_batches import PythonBatches

TRAIN, VALIDATION = "train", "validation_data"
_STEPS = {TRAIN: "train_step", VALIDATION: "test_step"}


class Feed:
    """Training and validation batches, which have been through the model's preprocessor.

    Attributes:
        element: One replica's part of the first training batch, as a step is given it.
        batch: The same as (x, y, sample_weight).
        first: That of each argument, by its name.
    """

    training: data.TrainingData
    validation: tf.data.Dataset | None
    first: dict[str, Batch]

    def __init__(
        self,
        model: Model,
        train: Any,
        validation: Any,
        batch_size: int,
        steps_per_epoch: int | None,
        fitting: Fitting | None = None,
    ) -> None:
        self._model, self._fitting = model, fitting or Fitting()
        self._steps_per_epoch, self._imitates = steps_per_epoch, False
        self._replicas = model.distribute_strategy.num_replicas_in_sync
        has_preprocessor = getattr(model, "preprocessor", True) is not None
        self._preprocess = getattr(model, "preprocess_samples", None) if has_preprocessor else None
        # Kept, since a reader's datasets work only while it lives.
        self._sources = {TRAIN: self._source(train, TRAIN)}
        if self._fitting.sample_weight is not None:
            self._add_weights(self._fitting.sample_weight)
        if validation is not None:
            self._sources[VALIDATION] = self._source(validation, VALIDATION)
        elif self._fitting.validation_split:
            self._split_off(self._fitting.validation_split)
        self.open(batch_size)

    def open(self, batch_size: int) -> None:
        """Makes the datasets, with arrays in batches of this size."""
        fitting, source = self._fitting, self._sources[TRAIN]
        with data_checks.data_errors():
            training = data.for_training(source, batch_size, self._steps_per_epoch, fitting.shuffle)
            data.check_split(training, self._replicas)
            self.training = training.then(self._preprocessed)
            if fitting.class_weight:
                self.training = self.training.then(self._weighted)
            self.element = self._first_part(self.training.preview(), TRAIN)
            self.batch = unpacked(self.element)
            self.validation, self.first = None, {TRAIN: self.batch}
            if VALIDATION in self._sources:
                source, steps = self._sources[VALIDATION], fitting.validation_steps
                self.validation = self._preprocessed(data.for_validation(source, batch_size, steps))
                self.first[VALIDATION] = unpacked(self._first_part(self.validation, VALIDATION))

    def hold_out(self, batch_size: int, keeps_validation: bool) -> None:
        """Prepares for a run with no labels, which needs examples that it does not train on."""
        self._imitates = True
        if not keeps_validation:
            self._sources.pop(VALIDATION, None)
        if VALIDATION not in self._sources and isinstance(source := self._sources[TRAIN], Reader):
            if source.count < 2:
                raise MorphtoolsError(held_out.TOO_FEW)
            count = min(-(-source.count // held_out.STRIDE), held_out.MOST)
            parts = np.split(np.random.default_rng(0).permutation(source.count), [count])
            self._sources = dict(zip((VALIDATION, TRAIN), map(source.select, parts), strict=True))
            whole = (source.count - count) // self._replicas * self._replicas
            batch_size = min(batch_size, whole or batch_size)
        self.open(batch_size)
        if self.validation is None:
            with data_checks.data_errors():
                self.training, self.validation = held_out.split(self.training)
                self.first[VALIDATION] = unpacked(self._first_part(self.validation, TRAIN))

    def trials(self, examples: int, batches: int) -> Iterator[Any]:
        """Yields one replica's batch at a time, until either of the two numbers is reached."""
        for element in data.each_batch(self.training.preview()):
            for part in self._parts(element):
                yield part
                examples, batches = examples - data.size_of(part), batches - 1
                if examples <= 0 or batches <= 0:
                    return

    def stock_arguments(self) -> list[str]:
        """Returns those whose data goes to a step of Keras's own, and so straight to the model."""
        return [
            name
            for name, (_, y, _) in self.first.items()
            if (self._imitates and y is None) or not step_hooks.is_own(self._model, _STEPS[name])
        ]

    def check_values(self, model: Model) -> None:
        """Looks for NaN and labels out of range. Of a training dataset it takes the first batch."""
        for argument in self.stock_arguments():
            source, x = self._sources.get(argument), self.first[argument][0]
            with data_checks.data_errors():
                checks = value_checks.ValueChecks(model, x, argument)
                if isinstance(source, Reader) and self._preprocess is None:
                    checks.check_arrays(source.parts)
                elif argument == TRAIN:
                    checks.check_batches([self.batch])
                else:
                    checks.check_batches(data.each_batch(self.validation))

    def identity(self) -> dict[str, Any]:
        """Returns what tells this data from other data. None stands for what cannot be told."""
        shape = tf.nest.flatten(self.training.preview().element_spec)[0].shape
        found = {"validation data": "none", "batch_size": shape[0] if shape.rank else None}
        for argument, source in self._sources.items():
            name = "training data" if argument == TRAIN else "validation data"
            if isinstance(source, Reader):
                found[name] = fingerprints.of_arrays(source.parts)
            elif isinstance(source, PythonBatches):
                shapes = [each.shape[1:] for each in tf.nest.flatten(source.first[0])]
                found[name] = f"{source.count or 'any number of'} batches of the shapes {shapes}"
            else:
                found[name] = fingerprints.of_dataset(source)
                found[f"first batch of the {name}"] = fingerprints.of_first_batch(source)
        return found

    def _source(self, given: Any, argument: str) -> data.Source:
        if isinstance(given, tf.data.Dataset):
            return given
        if python_batches.is_source(given):
            return PythonBatches(given, argument)
        parts = arrays.as_rows(given, argument, len(getattr(self._model, "inputs", None) or "x"))
        if len(parts) > 1 and not step_hooks.is_own(self._model, _STEPS[argument]):
            parts = data_checks.with_fitting_labels(parts, self._model, argument)
        return Reader(parts)

    def _arrays(self, option: str) -> Reader:
        if not isinstance(source := self._sources[TRAIN], Reader):
            raise MorphtoolsError(
                f"{option} needs train to be arrays. Other data yields its own sample weights, "
                "and goes with validation_data."
            )
        return source

    def _add_weights(self, weights: Any) -> None:
        parts = self._arrays("sample_weight").parts
        if len(parts) != 2:
            raise MorphtoolsError(
                f"sample_weight goes with train=(x, y), but train has {len(parts)} parts."
            )
        self._sources[TRAIN] = Reader(arrays.as_rows((*parts, weights), "train and sample_weight"))

    def _split_off(self, share: float) -> None:
        """As in Keras, the last examples are held out."""
        reader = self._arrays("validation_split")
        kept = math.floor(reader.count * (1 - share))
        if not 0 < kept < reader.count:
            raise MorphtoolsError(
                f"validation_split={share} leaves one side of {reader.count} examples empty. Pass "
                "more data, or another share."
            )
        parts = map(reader.select, np.split(np.arange(reader.count), [kept]))
        self._sources = dict(zip((TRAIN, VALIDATION), parts, strict=True))

    def _preprocessed(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return _mapped(dataset, self._preprocess, "The model's preprocessor")

    def _weighted(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        _, y, weight = unpacked(dataset.element_spec)
        if y is None or weight is not None or keras.tree.is_nested(y):
            raise MorphtoolsError(
                "class_weight needs the labels of one output, and no sample weights. Otherwise "
                "give each example its class's weight as part of sample_weight."
            )
        weigh = keras_internals.class_weighting(self._fitting.class_weight or {})
        return _mapped(dataset, weigh, "class_weight")

    def _first_part(self, dataset: tf.data.Dataset, argument: str) -> Any:
        return self._parts(data.first_element(dataset, argument))[0]

    def _parts(self, element: Any) -> list[Any]:
        """An eager call holds all its activations, and on one device."""
        if self._replicas == 1 or not (count := data.size_of(element)):
            return [element]
        size = -(-count // self._replicas)
        with client.scope():
            return [_rows(element, start, start + size) for start in range(0, count, size)]


def _rows(element: Any, start: int, end: int) -> Any:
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
            f"takes. It says: {reason(error)}"
        ) from error
