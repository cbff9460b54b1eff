"""Trains a cut model with no labels, to do what the given model does.

With few examples, matching class scores overfits, and matching the last feature map does not.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import Axis
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.selection.analysis import Analysis
from morphtools.surgery.surgery import Surgery
from morphtools.training import augmentation, data_checks, step_hooks, teacher
from morphtools.training.loop import Logs, Loop
from morphtools.training.own_step import Batch, unpacked


@dataclasses.dataclass(frozen=True)
class Features:
    """The last tensor that has positions, ahead of a model's last product.

    Attributes:
        layers: What makes it, in the given model and in the cut one.
        kept: For each of its axes that is cut, the indices that stay.
        are_enough: Whether no layer after it can shrink.
    """

    layers: tuple[Layer, Layer]
    kept: dict[int, np.ndarray]
    are_enough: bool

    @staticmethod
    def of(analysis: Analysis, keep: np.ndarray, surgery: Surgery) -> "Features | None":
        """Finds them in the model that `surgery` has cut to the mask `keep`."""
        graph = analysis.graph
        places, uses = {node: at for at, node in enumerate(graph.nodes)}, graph.uses()
        products = [(places.get(each.node, 0), each.outputs) for each in analysis.products]
        last = max(at for at, _ in products)
        found = [
            (at, call)
            for call in graph.leaves()
            if libraries.is_layer(call.layer) and uses[id(call.layer)] == 1 == len(call.outputs)
            if (at := places.get(call.outputs[0].node, last)) < last
            if any(before <= at for before, _ in products) and _has_positions(call.outputs[0].shape)
        ]
        if not found:
            return None
        place, call = max(found, key=lambda each: each[0])
        axes = analysis.channels.values.get(call.outputs[0], {})
        later = [width for at, width in products if at > place and isinstance(width, Axis)]
        return Features(
            (call.layer, surgery.copy_of(call.layer)),
            {i: np.flatnonzero(keep[a.ids]) for i, a in axes.items() if not keep[a.ids].all()},
            not any(analysis.is_prunable[width.ids].any() for width in later),
        )


def _has_positions(shape: Sequence[int] | None) -> bool:
    return shape is not None and sum((size or 2) > 1 for size in shape[1:]) > 1


class Imitation(Loop):
    """Steps of a cut model in inference mode, so that its batch-norm statistics stay.

    It holds on to the weights that did best on the held-out examples.

    Args:
        given: The model to imitate.
        held_out: The first batch of those examples. If it has labels they are judged by the
            model's own loss, and otherwise by the distance of the outputs.
    """

    def __init__(
        self, model: Model, element: Any, given: Model, features: Features | None, held_out: Batch
    ) -> None:
        self._given, self._features, self._held_out = given, features, held_out
        self.has_labels = held_out[1] is not None and getattr(model, "loss", None) is not None
        with model.distribute_strategy.scope():
            outputs, found = self._answer(given, unpacked(element)[0])
        self._kinds = [_kind(model, each) for each in outputs]
        # Each distance counts as a share of a constant predictor's.
        constant = list(map(teacher.batch_mean, outputs))
        self._output_unit = float(self._distance(constant, outputs)) or 1.0
        self._feature_unit = 1.0 if found is None else float(np.var(found)) or 1.0
        super().__init__(model, element)

    def variables(self) -> dict[str, list[tf.Variable]]:
        return super().variables() | {"best": [self._least, *self._best]}

    def logs(self) -> Logs:
        return {"loss": float(self._loss.result())}

    def evaluate(self, dataset: tf.data.Dataset, callbacks: Any = None) -> Logs:
        logs = super().evaluate(dataset, callbacks)
        if logs["loss"] < self._least:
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

    def _build(self, element: Any) -> None:
        if self.has_labels and not step_hooks.is_own(self.model, "test_step"):
            self._internals.build_training_state(self.model, self._held_out)
        self._least = tf.Variable(math.inf, trainable=False)
        self._best = [tf.Variable(w.numpy(), trainable=False) for w in self.model.trainable_weights]

    def _train(self, batch: Any) -> Any:
        optimizer = self.model.optimizer
        x = augmentation.varied(unpacked(batch)[0], tf.convert_to_tensor(optimizer.iterations))
        taught, wanted = self._answer(self._given, x)
        with tf.GradientTape() as tape:
            outputs, found = self._answer(self.model, x)
            loss = self._distance(outputs, taught) / self._output_unit
            if self._features:
                for axis, kept in self._features.kept.items():
                    wanted = tf.gather(wanted, kept, axis=axis)
                # Even at zero it gives the last layers a gradient, which optimizers expect.
                loss *= float(not self._features.are_enough)
                loss += tf.reduce_mean(tf.square(found - wanted)) / self._feature_unit
            own_part = tf.nn.scale_regularization_loss(loss)
        self._internals.minimize(optimizer, own_part, self.model.trainable_weights, tape)
        self._loss.update_state(loss)
        return {}

    def _test(self, batch: Any) -> Any:
        if self.has_labels:
            return super()._test(batch)
        x = unpacked(batch)[0]
        outputs, taught = (self._answer(each, x)[0] for each in (self.model, self._given))
        count = tf.shape(keras.tree.flatten(x)[0])[0]
        # A replica's part of the last batch can be empty.
        self._loss.update_state(tf.where(count > 0, self._distance(outputs, taught), 0.0), count)
        return {}

    def _logs(self, last: Any) -> Logs:
        return super()._logs(last) if self.has_labels else self.logs()

    def _answer(self, model: Model, x: Any) -> tuple[list[tf.Tensor], Any]:
        """Returns a model's outputs that are numbers, and its features."""
        seen: list[tf.Tensor] = []

        def note(call: Any, *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            seen.append(tf.cast(keras.tree.flatten(output)[0], tf.float32))
            return output

        layer = self._features and self._features.layers[model is not self._given]
        with step_hooks.replaced(layer, "call", note) if layer else contextlib.nullcontext():
            outputs = keras.tree.flatten(model(x, training=False))
        return [each for each in outputs if each.dtype.is_floating], seen[-1] if seen else None

    def _distance(self, outputs: Sequence[tf.Tensor], taught: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.add_n([tf.constant(0.0), *map(teacher.distance, self._kinds, outputs, taught)])


def _kind(model: Model, output: tf.Tensor) -> int:
    if output.shape.rank < 2 or output.shape[-1] < 2:
        return teacher.NUMBERS
    if teacher.are_probabilities(np.asarray(output, np.float32)):
        return teacher.PROBABILITIES
    is_classifier = data_checks.label_form(model) in ("sparse", "categorical")
    return teacher.LOGITS if is_classifier else teacher.NUMBERS
