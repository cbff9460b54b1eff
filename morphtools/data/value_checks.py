"""Finds labels out of range and NaN in data, before any training."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.data.arrays import Parts
from morphtools.data.datasets import Batch
from morphtools.data.labels import loss_name
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest

# The lowest label of each loss for two classes, by the start of its name. The highest is 1.
_LOWEST = {"binary": 0, "bce": 0, "hinge": -1, "squaredhinge": -1}
_PARTS = ("x", "y", "sample_weight")


class ValueChecks:
    """Raises on a label that a stock loss cannot take, and on NaN that the model does not mask.

    Args:
        x: One batch, which shows the outputs of a model that declares none.
    """

    def __init__(self, model: Model, x: Nest, argument: str) -> None:
        self._model, self._x, self._argument = model, x, argument

    def check_batches(self, batches: Iterable[Nest]) -> None:
        """Checks each of them."""
        tried: set[str] = set()
        for batch in batches:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            for loss, labels in self._with_losses(y) if y is not None else ():
                self._check_labels(loss, labels, weight)
            for name, part in zip(_PARTS, (x, y, weight), strict=True):
                if name not in tried and (found := _first_not_finite(part)):
                    row, value = found
                    if not _is_masked(self._model, (x, y, weight), row):
                        raise MorphtoolsError(
                            f"{name} in {self._argument} holds "
                            f"{'NaN' if np.isnan(value) else value}. Expected finite numbers. Drop "
                            "those examples, or fill the values in."
                        )
                    tried.add(name)

    @functools.cached_property
    def _outputs(self) -> list[Any]:
        declared = getattr(self._model, "outputs", None)
        return declared or keras.tree.flatten(self._model(self._x, training=False))

    def _with_losses(self, y: Nest) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields each output's loss and labels."""
        count = len(self._outputs)
        pairs = (
            libraries.for_each_output(self._model, each, count)
            for each in (getattr(self._model, "loss", None), y)
        )
        for loss, labels in zip(*pairs, strict=True):
            if _is_dense(labels) and (labels := np.asarray(labels)).dtype.kind in "iuf":
                yield loss, labels

    def _check_labels(self, loss: Any, labels: np.ndarray, weight: Nest) -> None:
        name, classes = loss_name(loss), self._outputs[0].shape[-1]
        if _is_dense(weight) and labels.shape[: len(weight.shape)] == tuple(weight.shape):
            labels = labels[np.asarray(weight) != 0]  # What is masked can have any label.
        if (start := next(filter(name.startswith, _LOWEST), None)) is not None:
            wrong = labels[(labels < _LOWEST[start]) | (labels > 1)]
            expected = f"The model's binary loss takes labels from {_LOWEST[start]} to 1"
        elif name.startswith("sparse") and len(self._outputs) == 1 and classes:
            ignored = loss.get_config().get("ignore_class") if hasattr(loss, "get_config") else None
            wrong = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
            expected = f"The model tells {classes} classes apart, numbered from 0"
        else:
            return
        if wrong.size:
            raise MorphtoolsError(f"{expected}, but {self._argument} has the label {wrong[0]}.")


def blocks(parts: Parts) -> Iterator[Nest]:
    """Yields every example of a nest of `LazyArray`. Image files are not decoded for it."""
    held = [each for each in keras.tree.flatten(parts) if not each.is_streamed]
    for span in max((list(each.spans()) for each in held), key=len, default=[]):
        yield keras.tree.map_structure(lambda a, at=span: None if a.is_streamed else a[at], parts)


def _is_dense(thing: object) -> bool:
    return isinstance(thing, np.ndarray | tf.Tensor)


def _first_not_finite(part: Nest) -> tuple[int, float] | None:
    for array in map(np.asarray, filter(_is_dense, keras.tree.flatten(part))):
        if array.dtype.kind == "f" and array.ndim and not (is_finite := np.isfinite(array)).all():
            place = np.unravel_index(is_finite.argmin(), array.shape)
            return int(place[0]), float(array[place])
    return None


def _is_masked(model: Model, batch: Batch, row: int) -> bool:
    """Some models and losses take NaN for a missing value. A ReLU hides it only from the loss."""
    x, y, weight = keras.tree.map_structure(
        lambda each: None if each is None else tf.convert_to_tensor(each[row : row + 1]), batch
    )
    with model.distribute_strategy.scope():
        with tf.GradientTape() as tape:
            outputs = model(x, training=False)
            if y is None:
                loss = sum(
                    tf.reduce_sum(tf.cast(a, tf.float32)) for a in keras.tree.flatten(outputs)
                )
            else:
                loss = libraries.of(model).loss_on_host(model, x, y, outputs, weight)
        gradients = tape.gradient(loss, tape.watched_variables())
        model.reset_metrics()
    values = [getattr(each, "values", each) for each in (loss, *gradients) if each is not None]
    return all(np.isfinite(np.asarray(each, np.float32)).all() for each in values)
