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
LEAST_SKILL = 0.25
_LEAD_STEPS = 100
_MOST_TRIED_VALUES = 2**26
NUMBERS, LOGITS, PROBABILITIES = range(3)


class Teacher:
    """Adds to the loss how far each of the student's outputs is from the teacher's.

    The loss is never looked into, only tried. That shows which outputs are class scores, and how
    much the teacher's knowledge of each output is worth in the loss's own unit.

    Args:
        model: A compiled copy of the given model.
        batches: Training batches of one replica's size, as (x, y, sample_weight).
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
            trials = [_Trial(model, *batches[0])]
            # The logits of a language model take gigabytes.
            most = _MOST_TRIED_VALUES // sum(int(tf.size(each)) for each in trials[0].outputs)
            trials += [_Trial(model, *batch) for batch in batches[1:most]]
            self.lead = tf.Variable(0.0, trainable=False)
        agree, outputs = Workers(strategy).agree, range(len(trials[0].outputs))
        self._kinds = agree([trials[0].kind(index) for index in outputs])
        constant_loss = abs(
            sum(trial.loss(list(map(batch_mean, trial.outputs))) for trial in trials)
        )
        worths = [[trial.worth(index, self._kinds[index]) for index in outputs] for trial in trials]
        gains, distances = np.sum(worths, 0).T
        skill = float(np.clip(gains.sum() / (constant_loss or np.inf), 0, 1))
        is_taught = agree((skill > LEAST_SKILL) & (gains > 0) & (distances > 0))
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
        return list(map(tf.stop_gradient, keras.tree.flatten(outputs))), tf.cast(loss, tf.float32)

    def mix(
        self, loss: tf.Tensor, predictions: Any, taught: Sequence[tf.Tensor], weight: Any = None
    ) -> tf.Tensor:
        """Returns what one replica minimizes, given its part of the student's loss."""
        own = keras.tree.flatten(predictions)
        distances = [
            float(scale)
            * distance(self._kinds[index], own[index], taught[index], _of(weight, index, len(own)))
            for index, scale in self._scales.items()
        ]
        total = tf.nn.scale_regularization_loss(tf.add_n(distances))
        share = tf.where(self.lead >= 0, self._weight, 0.0) if self._gives_way else self._weight
        return tf.cast((tf.cast(loss, tf.float32) + share * total) / (1 + share), loss.dtype)

    def update(self, lead: tf.Tensor) -> None:
        """Takes in one step's lead, summed over the replicas."""
        self.lead.assign(self.lead + (lead - self.lead) / _LEAD_STEPS)


def batch_mean(output: tf.Tensor) -> tf.Tensor:
    """Replaces each prediction with the batch's mean, as a constant predictor would give."""
    if not output.dtype.is_floating or not output.shape.rank:
        return output
    return tf.broadcast_to(tf.reduce_mean(output, 0), tf.shape(output))


def are_probabilities(values: np.ndarray) -> bool:
    """Returns whether an output is a distribution along its last axis."""
    return bool(values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.02))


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
            return NUMBERS
        values = np.asarray(output, np.float32)
        if are_probabilities(values):
            return PROBABILITIES
        # A softmax alone does not mind one number being added to all of its inputs.
        shifted = self._loss_with(index, output + tf.cast(values.std() + 1, output.dtype))
        return LOGITS if np.isclose(shifted, self._loss, rtol=0.02, atol=1e-6) else NUMBERS

    def worth(self, index: int, kind: int) -> np.ndarray:
        """Returns what a constant in place of one output adds to the loss, and to the distance."""
        output = self.outputs[index]
        if not output.dtype.is_floating:
            return np.zeros(2)
        gain = self._loss_with(index, batch_mean(output)) - self._loss
        weight = _of(self._batch[2], index, len(self.outputs))
        return np.array([gain, float(distance(kind, batch_mean(output), output, weight))])

    def _loss_with(self, index: int, output: tf.Tensor) -> float:
        return self.loss([*self.outputs[:index], output, *self.outputs[index + 1 :]])


def _of(sample_weight: Any, index: int, outputs: int) -> Any:
    """Returns one output's sample weight."""
    weights = keras.tree.flatten(sample_weight)
    return weights[index] if len(weights) == outputs else weights[0] if len(weights) == 1 else None


def distance(kind: int, own: tf.Tensor, taught: tf.Tensor, weight: Any = None) -> tf.Tensor:
    """Returns the mean squared error of numbers, or else the divergence of softened classes."""
    own, taught = tf.cast(own, tf.float32), tf.cast(taught, tf.float32)
    if kind == NUMBERS:
        each = tf.square(own - taught)
    else:
        if kind == PROBABILITIES:
            own, taught = tf.math.log(own + 1e-12), tf.math.log(taught + 1e-12)
        own, taught = (tf.nn.log_softmax(logits / _TEMPERATURE) for logits in (own, taught))
        each = tf.reduce_sum(tf.exp(taught) * (taught - own), -1, keepdims=True)
    if weight is not None and each.shape[: len(weight.shape)].is_compatible_with(weight.shape):
        missing = each.shape.rank - len(weight.shape)
        each *= tf.cast(weight, tf.float32)[(..., *[None] * missing)]
    return tf.reduce_mean(each)
