"""Lets the model as it was given teach its shrinking copy (Hinton et al., arXiv 1503.02531)."""

import dataclasses
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from morphtools.data.datasets import Batch
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.outputs import kinds
from morphtools.outputs.distances import Tensor, batch_mean, for_teaching
from morphtools.outputs.kinds import Kind
from morphtools.teaching.skill import LEAST_SKILL
from morphtools.trainer.workers import Workers

# How much a faultless teacher counts, against 1 for the labels.
_WEIGHT = 3.0
_EMA_STEPS = 100
_MOST_TRIED_VALUES = 2**26


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """Adds to the loss how far each of the student's outputs is from the teacher's.

    Attributes:
        scales: By the index of each output that is taught, its distance's worth in the loss.
        loss_gap_ema: A running mean of the student's loss minus the teacher's.
    """

    model: Model
    _kinds: Sequence[Kind]
    scales: Mapping[int, float]
    _weight: float
    _pause_when_student_wins: bool
    loss_gap_ema: tf.Variable
    _replicas: int

    @classmethod
    def of(cls, model: Model, batches: Sequence[Batch], pause_when_student_wins: bool) -> "Teacher":
        """Tries a compiled copy of the given model on training batches of one replica's size.

        The loss is never looked into, only tried. That shows which outputs are class scores, and
        how much the teacher's knowledge of each output is worth in the loss's own unit.
        """
        strategy = model.distribute_strategy
        with strategy.scope():
            trials = [_Trial(model, batches[0], model(batches[0][0], training=False))]
            # The logits of a language model take gigabytes.
            most = _MOST_TRIED_VALUES // sum(int(tf.size(each)) for each in trials[0].outputs)
            trials += [_Trial(model, b, model(b[0], training=False)) for b in batches[1:most]]
            gap = tf.Variable(0.0, trainable=False)
        agree, first = Workers(strategy).agree, trials[0]
        found = kinds.of(model, first.packed(first.outputs), first.loss)
        found = list(map(Kind, agree([kind.value for kind in found]).tolist()))
        constant_loss = abs(sum(t.loss(list(map(batch_mean, t.outputs))) for t in trials))
        worths = [[trial.worth(*each) for each in enumerate(found)] for trial in trials]
        gains, distances = np.sum(worths, 0).T
        skill = float(np.clip(gains.sum() / (constant_loss or np.inf), 0, 1))
        is_taught = agree((skill > LEAST_SKILL) & (gains > 0) & (distances > 0))
        # Scaled so that a constant predictor's distance equals its extra loss.
        every = gains / np.maximum(distances, 1e-30) * strategy.num_replicas_in_sync
        scales = {
            index: float(max(every[index], 0)) for index in np.flatnonzero(is_taught).tolist()
        }
        if scales:
            with strategy.scope():
                libraries.of(model).build_training_state(model, batches[0])
        weight, replicas = _WEIGHT * skill**2, strategy.num_replicas_in_sync
        return cls(model, found, scales, weight, pause_when_student_wins, gap, replicas)

    @property
    def knows_something(self) -> bool:
        """Whether it does clearly better than a constant predictor."""
        return bool(self.scales)

    def answer(self, x: Nest, y: Nest, sample_weight: Nest) -> tuple[list[Tensor], Tensor]:
        """Returns the teacher's outputs and its loss."""
        outputs = self.model(x, training=False)
        taught = list(map(ops.stop_gradient, keras.tree.flatten(outputs)))
        return taught, self.loss(x, y, outputs, sample_weight)

    def loss(self, x: Nest, y: Nest, outputs: Nest, sample_weight: Nest) -> Tensor:
        """Returns the loss that the teacher would have with these outputs."""
        data = x, y, outputs, sample_weight
        loss = libraries.of(self.model).compute_loss(self.model, *data, training=False)
        return ops.cast(loss, "float32")

    def mix(
        self, loss: Tensor, predictions: Nest, taught: Sequence[Tensor], weight: Nest = None
    ) -> Tensor:
        """Returns what one replica minimizes, given its part of the student's loss."""
        own, weights = keras.tree.flatten(predictions), _weights(self.model, weight, predictions)
        distances = [
            scale * for_teaching(self._kinds[index], own[index], taught[index], weights[index])
            for index, scale in self.scales.items()
        ]
        total, share = sum(distances) / self._replicas, self._weight
        if self._pause_when_student_wins:
            share = share * ops.cast(self.loss_gap_ema >= 0, "float32")
        return ops.cast((ops.cast(loss, "float32") + share * total) / (1 + share), loss.dtype)

    def update(self, loss_gap: Tensor) -> None:
        """Takes in one step's gap, summed over the replicas."""
        self.loss_gap_ema.assign(self.loss_gap_ema + (loss_gap - self.loss_gap_ema) / _EMA_STEPS)


class _Trial:
    """A model's outputs on one batch, and its loss when they are changed."""

    def __init__(self, model: Model, batch: Batch, structure: Nest) -> None:
        self._model, self._batch, self._structure = model, batch, structure
        # Copies, since a loss would take the logits that Keras hangs on a softmax's own tensor.
        self.outputs = list(map(tf.identity, keras.tree.flatten(structure)))

    def packed(self, outputs: Sequence[tf.Tensor]) -> Nest:
        return keras.tree.pack_sequence_as(self._structure, list(outputs))

    def loss(self, outputs: Sequence[tf.Tensor]) -> float:
        x, y, sample_weight = self._batch
        loss_on_host = libraries.of(self._model).loss_on_host
        # In the scope, it is always one replica's part.
        with self._model.distribute_strategy.scope():
            return float(loss_on_host(self._model, x, y, self.packed(outputs), sample_weight))

    def worth(self, index: int, kind: Kind) -> np.ndarray:
        """Returns what a constant in place of one output adds to the loss, and to the distance."""
        output = self.outputs[index]
        if not output.dtype.is_floating:
            return np.zeros(2)
        changed = [*self.outputs[:index], batch_mean(output), *self.outputs[index + 1 :]]
        gain = self.loss(changed) - self.loss(self.outputs)
        weight = _weights(self._model, self._batch[2], self._structure)[index]
        return np.array([gain, float(for_teaching(kind, batch_mean(output), output, weight))])


def _weights(model: Model, sample_weight: Nest, outputs: Nest) -> list[Nest]:
    """Returns each output's sample weight. Those of a dict go by the outputs' names."""
    keys = sorted(outputs) if isinstance(outputs, Mapping) else ()
    if isinstance(sample_weight, list | tuple) and len(sample_weight) == 1:
        (sample_weight,) = sample_weight
    return libraries.for_each_output(model, sample_weight, len(keras.tree.flatten(outputs)), keys)
