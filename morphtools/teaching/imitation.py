"""Trains a cut model with no labels, to do what the given model does."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from morphtools.data.datasets import Batch, unpacked
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.outputs import kinds
from morphtools.outputs.distances import Tensor, batch_mean, for_teaching
from morphtools.teaching import augmentation
from morphtools.teaching.feature_maps import Features
from morphtools.trainer import step_hooks
from morphtools.trainer.loop import Extension, Logs, Loop

# A model's outputs, and its feature maps.
Answer = tuple[Nest, list[Tensor]]


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What to match of the given model. Each distance counts as a share of its unit."""

    given: Model
    features: Features | None = None
    output_kinds: Sequence[kinds.Kind] = ()
    output_unit: float = 1.0
    feature_units: Sequence[float] = ()

    @classmethod
    def of(cls, model: Model, given: Model, features: Features | None, x: Nest) -> "Lesson":
        """Returns one whose units are the distances of a constant predictor."""
        with model.distribute_strategy.scope():
            outputs, maps = cls(given, features).answer(given, x)
        lesson = cls(given, features, kinds.of(model, outputs))
        unit = float(lesson.distance(keras.tree.map_structure(batch_mean, outputs), outputs))
        units = [float(np.var(each)) or 1.0 for each in maps]
        return dataclasses.replace(lesson, output_unit=unit or 1.0, feature_units=units)

    def answer(self, model: Model, x: Nest) -> Answer:
        """Runs the given model or the cut one, in inference mode."""
        seen: dict[int, Tensor] = {}

        def note(index: int, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            seen[index] = ops.cast(keras.tree.flatten(output)[0], "float32")
            return output

        with contextlib.ExitStack() as hooks:
            for index, each in enumerate(self.features.maps if self.features else ()):
                layer, hook = each.layers[model is not self.given], functools.partial(note, index)
                hooks.enter_context(step_hooks.replaced(layer, "call", hook))
            outputs = model(x, training=False)
        return outputs, [seen[index] for index in sorted(seen)]

    def distance(self, outputs: Nest, taught: Nest) -> Tensor:
        """Returns that of the outputs alone."""
        parts = zip(self.output_kinds, *map(keras.tree.flatten, (outputs, taught)), strict=True)
        floats = (each for each in parts if keras.backend.is_float_dtype(each[1].dtype))
        return sum((for_teaching(*each) for each in floats), ops.zeros((), "float32"))

    def loss(self, own: Answer, taught: Answer) -> Tensor:
        """Returns what the cut model minimizes."""
        loss = self.distance(own[0], taught[0]) / self.output_unit
        if self.features:
            # Even at zero it gives the last layers a gradient, which optimizers expect.
            loss *= float(not self.features.skip_output_loss)
            parts = self.features.maps, own[1], taught[1], self.feature_units
            for each, found, wanted, unit in zip(*parts, strict=True):
                loss += ops.mean(ops.square(found - each.cut(wanted))) / unit
        return loss


class _Imitating(Extension):
    def __init__(self, given: Model) -> None:
        self._given = given

    def constants(self) -> list[Any]:
        return list(self._given.variables)

    def logs(self) -> Logs:
        return {"penalty": 0.0}


class Imitation(Loop):
    """Steps of a cut model in inference mode, so that its batch-norm statistics stay.

    It holds on to the weights that did best on the held-out examples.

    Args:
        held_out: The first batch of those examples. If it has labels they are judged by the
            model's own loss, and otherwise by the distance of the outputs.
    """

    updates_statistics = False

    def __init__(self, model: Model, element: Nest, lesson: Lesson, held_out: Batch) -> None:
        self._lesson, self._held_out = lesson, held_out
        self.has_labels = held_out[1] is not None and getattr(model, "loss", None) is not None
        super().__init__(model, element, _Imitating(lesson.given))

    def variables(self) -> dict[str, list[tf.Variable]]:
        return super().variables() | {"best": [self._least, *self._best]}

    def logs(self) -> Logs:
        return {"loss": float(self._loss.result())}

    def evaluate(self, dataset: tf.data.Dataset, callbacks: Any = None) -> Logs:
        logs = super().evaluate(dataset, callbacks)
        if np.float32(logs["loss"]) < self._least.numpy():
            self._least.assign(logs["loss"])
            for best, weight in zip(self._best, self.model.trainable_weights, strict=True):
                best.assign(weight.numpy())
        return logs

    def restore_best(self, dataset: tf.data.Dataset) -> None:
        """Leaves the model with the best of the weights that were evaluated, and of its own."""
        self.evaluate(dataset)
        if math.isfinite(self._least.numpy()):
            for best, weight in zip(self._best, self.model.trainable_weights, strict=True):
                weight.assign(best.numpy())

    def _build(self, element: Nest) -> None:
        if self.has_labels and not libraries.is_own(self.model, "test_step"):
            self._internals.build_training_state(self.model, self._held_out)
        self._least = self._variable(np.float32(math.inf))
        self._best = [self._variable(each.numpy()) for each in self.model.trainable_weights]

    def _train(self, batch: Nest) -> Nest:
        lesson, x = self._lesson, augmentation.varied(unpacked(batch)[0], self._uniform)
        taught = lesson.answer(lesson.given, x)
        loss = self._minimize(lambda: lesson.loss(lesson.answer(self.model, x), taught))
        self._loss.update_state(loss)
        return {}

    def _test(self, batch: Nest) -> Nest:
        if self.has_labels:
            return super()._test(batch)
        lesson, x = self._lesson, unpacked(batch)[0]
        outputs, taught = (lesson.answer(each, x)[0] for each in (self.model, lesson.given))
        count = ops.convert_to_tensor(ops.shape(keras.tree.flatten(x)[0])[0])
        # A replica's part of the last batch can be empty.
        self._loss.update_state(ops.where(count > 0, lesson.distance(outputs, taught), 0.0), count)
        return {}

    def _logs(self, last: Any) -> Logs:
        return super()._logs(last) if self.has_labels else self.logs()

    def _variable(self, value: Any) -> Any:
        return tf.Variable(value, trainable=False)

    def _uniform(self, shape: list[Tensor]) -> Tensor:
        """Returns other draws from 0 to 1 for each step and replica."""
        step = tf.convert_to_tensor(self.model.optimizer.iterations)
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        seed = tf.stack([tf.cast(step, tf.int32), tf.cast(replica, tf.int32)])
        return tf.random.stateless_uniform(shape, seed)

    def _minimize(self, loss_of: Callable[[], Tensor]) -> Tensor:
        """Takes one step of the optimizer, and returns the loss before it."""
        with tf.GradientTape() as tape:
            own_part = tf.nn.scale_regularization_loss(loss := loss_of())
        self._internals.minimize(self.model.optimizer, own_part, self.model.trainable_weights, tape)
        return loss
