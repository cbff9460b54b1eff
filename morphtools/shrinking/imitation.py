"""Trains a cut model with no labels, to do what the given model does.

With few examples, matching class scores overfits, and matching the last feature map does not.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import Axis
from morphtools.data.datasets import Batch, unpacked
from morphtools.graph.flat import SHAPE_READERS, Node, all_nodes
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer, Model, Nest
from morphtools.outputs import kinds
from morphtools.outputs.distances import batch_mean, for_teaching
from morphtools.selection.analysis import Analysis
from morphtools.shrinking import augmentation
from morphtools.shrinking.guidance import Guidance
from morphtools.surgery.surgery import Surgery
from morphtools.trainer import step_hooks
from morphtools.trainer.loop import Logs, Loop


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    """A tensor that has positions.

    Attributes:
        layers: What makes it, in the given model and in the cut one.
        kept: For each of its axes that is cut, the indices that stay.
    """

    layers: tuple[Layer, Layer]
    kept: dict[int, np.ndarray]

    def cut(self, given: tf.Tensor) -> tf.Tensor:
        """Returns what the cut model has of the given one's."""
        for axis, kept in self.kept.items():
            given = tf.gather(given, kept, axis=axis)
        return given


@dataclasses.dataclass(frozen=True)
class Features:
    """The last feature map on each path to a later product: one for each of a model's towers.

    Attributes:
        skip_output_loss: Whether every layer that can shrink leads to one, so that matching them
            is enough.
    """

    maps: Sequence[FeatureMap]
    skip_output_loss: bool

    @staticmethod
    def of(analysis: Analysis, keep: np.ndarray, surgery: Surgery) -> "Features | None":
        """Finds them in the model that `surgery` has cut to the mask `keep`."""
        graph, uses = analysis.graph, analysis.graph.uses()
        # A product in the body of a loop counts as that loop.
        outer = {inner: node for node in graph.nodes for inner in all_nodes([node])}
        products = [(outer.get(each.node), each.outputs) for each in analysis.products]
        nodes = {node for node, _ in products if node is not None}
        after, before = set(nodes), _upstream(nodes)
        for node in graph.nodes:
            if any(each.node in after for each in node.inputs):
                after.add(node)
        calls = {
            call.outputs[0].node: call
            for call in graph.leaves()
            if libraries.is_layer(call.layer) and uses[id(call.layer)] == 1 == len(call.outputs)
            if id(call.layer) not in surgery.editor.pairs
            if call.outputs[0].node in before and call.outputs[0].node in after
            if _has_positions(call.outputs[0].shape) and call.outputs[0].tensor.dtype.is_floating
        }
        covered = _upstream(calls)
        maps = []
        for call in (call for node, call in calls.items() if node not in covered):
            axes = analysis.channels.values.get(call.outputs[0], {})
            masks = {index: keep[axis.ids] for index, axis in axes.items()}
            kept = {index: np.flatnonzero(each) for index, each in masks.items() if not each.all()}
            maps.append(FeatureMap((call.layer, surgery.copy_of(call.layer)), kept))
        covered |= calls.keys()
        rest = [axis for node, axis in products if node not in covered and isinstance(axis, Axis)]
        is_enough = not any(analysis.is_prunable[axis.ids].any() for axis in rest)
        return Features(maps, is_enough) if maps else None


def _upstream(nodes: Iterable[Node]) -> set[Node]:
    """Returns the nodes whose values these are made from."""
    found: set[Node] = set()
    stack = list(nodes)
    while stack:
        if (node := stack.pop()).type not in SHAPE_READERS:
            fresh = {each.node for each in node.inputs} - found
            found |= fresh
            stack += fresh
    return found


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

    updates_statistics = False

    def __init__(
        self, model: Model, element: Nest, given: Model, features: Features | None, held_out: Batch
    ) -> None:
        self._given, self._features, self._held_out = given, features, held_out
        self.has_labels = held_out[1] is not None and getattr(model, "loss", None) is not None
        self._kinds: list[kinds.Kind] = []
        self._output_unit, self._feature_units = 1.0, list[float]()
        super().__init__(model, element, Guidance(model))

    @classmethod
    def of(
        cls, model: Model, element: Nest, given: Model, features: Features | None, held_out: Batch
    ) -> "Imitation":
        """Returns one in which each distance counts as a share of a constant predictor's."""
        loop = cls(model, element, given, features, held_out)
        with model.distribute_strategy.scope():
            outputs, found = loop._answer(given, unpacked(element)[0])
        loop._kinds = kinds.of(model, outputs)
        constant = keras.tree.map_structure(batch_mean, outputs)
        loop._output_unit = float(loop._distance(constant, outputs)) or 1.0
        loop._feature_units = [float(np.var(each)) or 1.0 for each in found]
        return loop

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

    def _build(self, element: Nest) -> None:
        if self.has_labels and not libraries.is_own(self.model, "test_step"):
            self._internals.build_training_state(self.model, self._held_out)
        self._least = tf.Variable(math.inf, trainable=False)
        self._best = [tf.Variable(w.numpy(), trainable=False) for w in self.model.trainable_weights]

    def _train(self, batch: Nest) -> Nest:
        optimizer = self.model.optimizer
        x = augmentation.varied(unpacked(batch)[0], tf.convert_to_tensor(optimizer.iterations))
        taught, wanted = self._answer(self._given, x)
        with tf.GradientTape() as tape:
            outputs, found = self._answer(self.model, x)
            loss = self._distance(outputs, taught) / self._output_unit
            if self._features:
                # Even at zero it gives the last layers a gradient, which optimizers expect.
                loss *= float(not self._features.skip_output_loss)
                parts = self._features.maps, found, wanted, self._feature_units
                for each, own, given, unit in zip(*parts, strict=True):
                    loss += tf.reduce_mean(tf.square(own - each.cut(given))) / unit
            own_part = tf.nn.scale_regularization_loss(loss)
        self._internals.minimize(optimizer, own_part, self.model.trainable_weights, tape)
        self._loss.update_state(loss)
        return {}

    def _test(self, batch: Nest) -> Nest:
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

    def _answer(self, model: Model, x: Nest) -> tuple[Nest, list[tf.Tensor]]:
        """Returns a model's outputs, and its feature maps."""
        seen: dict[int, tf.Tensor] = {}

        def note(index: int, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            seen[index] = tf.cast(keras.tree.flatten(output)[0], tf.float32)
            return output

        with contextlib.ExitStack() as hooks:
            for index, each in enumerate(self._features.maps if self._features else ()):
                layer, hook = each.layers[model is not self._given], functools.partial(note, index)
                hooks.enter_context(step_hooks.replaced(layer, "call", hook))
            outputs = model(x, training=False)
        return outputs, [seen[index] for index in sorted(seen)]

    def _distance(self, outputs: Nest, taught: Nest) -> tf.Tensor:
        parts = zip(self._kinds, *map(keras.tree.flatten, (outputs, taught)), strict=True)
        return tf.add_n(
            [tf.constant(0.0), *(for_teaching(*e) for e in parts if e[1].dtype.is_floating)]
        )
