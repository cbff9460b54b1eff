"""Lets the model as it was given teach its shrinking copy (Hinton et al., arXiv 1503.02531)."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.training.workers import Workers

_TEMPERATURE = 2.0
# How much a faultless teacher counts, against 1 for the labels.
_WEIGHT = 3.0
# A model that saves less than this share of a constant predictor's loss may just be lucky.
_LEAST_SKILL = 0.25
_LEAD_STEPS = 100
_NUMBERS, _LOGITS, _PROBABILITIES = range(3)


class Teacher:
    """Adds to the loss how far each of the student's outputs is from the teacher's.

    The loss is never looked into, only tried. That shows which outputs are class scores, and how
    much the teacher's knowledge of each output is worth in the loss's own unit.

    Args:
        model: A compiled copy of the given model.
        batches: A few training batches, as (x, y, sample_weight).
        gives_way: Whether teaching pauses while the student is the better of the two.

    Attributes:
        knows_something: Whether it does clearly better than a constant predictor.
        lead: A running mean of the student's loss minus the teacher's.
    """

    def __init__(
        self, model: Model, batches: Sequence[tuple[Any, Any, Any]], gives_way: bool
    ) -> None:
        self._model, self._internals, self._gives_way = model, libraries.of(model), gives_way
        strategy = model.distribute_strategy
        with strategy.scope():
            trials = [_Trial(model, *batch) for batch in batches]
            self.lead = tf.Variable(0.0, trainable=False)
        agree, outputs = Workers(strategy).agree, range(len(trials[0].outputs))
        self._kinds = agree([trials[0].kind(index) for index in outputs])
        constant_loss = abs(
            sum(trial.loss(list(map(batch_mean, trial.outputs))) for trial in trials)
        )
        worths = [[trial.worth(index, self._kinds[index]) for index in outputs] for trial in trials]
        gains, distances = np.sum(worths, 0).T
        skill = float(np.clip(gains.sum() / (constant_loss or np.inf), 0, 1))
        is_taught = agree((skill > _LEAST_SKILL) & (gains > 0) & (distances > 0))
        self._weight = _WEIGHT * skill**2
        # Scaled so that a constant predictor's distance equals its extra loss.
        scales = gains / np.maximum(distances, 1e-30) * strategy.num_replicas_in_sync
        self._scales = {index: max(scales[index], 0) for index in outputs if is_taught[index]}
        self.knows_something = bool(self._scales)
        if self.knows_something:
            with strategy.scope():
                self._internals.build_training_state(model, batches[0])

    def answer(self, x: Any, y: Any, sample_weight: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the teacher's outputs and its loss."""
        outputs = self._model(x, training=False)
        data = x, y, outputs, sample_weight
        loss = self._internals.compute_loss(self._model, *data, training=False)
        return keras.tree.flatten(outputs), tf.cast(loss, tf.float32)

    def mix(self, loss: tf.Tensor, predictions: Any, taught: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns what one replica minimizes, given its part of the student's loss."""
        own = keras.tree.flatten(predictions)
        distances = [
            float(scale) * _distance(self._kinds[index], own[index], taught[index])
            for index, scale in self._scales.items()
        ]
        distance = tf.nn.scale_regularization_loss(tf.add_n(distances))
        weight = tf.where(self.lead >= 0, self._weight, 0.0) if self._gives_way else self._weight
        return tf.cast((tf.cast(loss, tf.float32) + weight * distance) / (1 + weight), loss.dtype)

    def update(self, lead: tf.Tensor) -> None:
        """Takes in one step's lead, summed over the replicas."""
        self.lead.assign(self.lead + (lead - self.lead) / _LEAD_STEPS)


def batch_mean(output: tf.Tensor) -> tf.Tensor:
    """Replaces each prediction with the batch's mean, as a constant predictor would give."""
    if not output.dtype.is_floating or not output.shape.rank:
        return output
    return tf.broadcast_to(tf.reduce_mean(output, 0), tf.shape(output))


class _Trial:
    """A model's outputs on one batch, and its loss when they are changed."""

    def __init__(self, model: Model, x: Any, y: Any, sample_weight: Any) -> None:
        self._model, self._batch = model, (x, y, sample_weight)
        self._structure = model(x, training=False)
        # Copies, since a loss would take the logits that Keras hangs on a softmax's own tensor.
        self.outputs = list(map(tf.identity, keras.tree.flatten(self._structure)))
        self._loss = self.loss(self.outputs)

    def loss(self, outputs: Sequence[tf.Tensor]) -> float:
        x, y, sample_weight = self._batch
        packed = keras.tree.pack_sequence_as(self._structure, list(outputs))
        loss_on_host = libraries.of(self._model).loss_on_host
        # In the scope, it is always one replica's part.
        with self._model.distribute_strategy.scope():
            return float(loss_on_host(self._model, x, y, packed, sample_weight))

    def kind(self, index: int) -> int:
        output = self.outputs[index]
        if not output.dtype.is_floating or output.shape.rank < 2 or output.shape[-1] < 2:
            return _NUMBERS
        values = np.asarray(output, np.float32)
        if values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.02):
            return _PROBABILITIES
        # A softmax alone does not mind one number being added to all of its inputs.
        shifted = self._loss_with(index, output + tf.cast(values.std() + 1, output.dtype))
        return _LOGITS if np.isclose(shifted, self._loss, rtol=0.02, atol=1e-6) else _NUMBERS

    def worth(self, index: int, kind: int) -> np.ndarray:
        """Returns what a constant in place of one output adds to the loss, and to the distance."""
        output = self.outputs[index]
        if not output.dtype.is_floating:
            return np.zeros(2)
        gain = self._loss_with(index, batch_mean(output)) - self._loss
        return np.array([gain, float(_distance(kind, batch_mean(output), output))])

    def _loss_with(self, index: int, output: tf.Tensor) -> float:
        return self.loss([*self.outputs[:index], output, *self.outputs[index + 1 :]])


def _distance(kind: int, own: tf.Tensor, taught: tf.Tensor) -> tf.Tensor:
    own, taught = tf.cast(own, tf.float32), tf.cast(taught, tf.float32)
    if kind == _NUMBERS:
        return tf.reduce_mean(tf.square(own - taught))
    if kind == _PROBABILITIES:
        own, taught = tf.math.log(own + 1e-12), tf.math.log(taught + 1e-12)
    own, taught = tf.nn.log_softmax(own / _TEMPERATURE), tf.nn.log_softmax(taught / _TEMPERATURE)
    return tf.reduce_mean(tf.reduce_sum(tf.exp(taught) * (taught - own), -1))
