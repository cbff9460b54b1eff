"""Tries a `train_step` of the user's on copies of its model, whole and cut."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.data.datasets import Batch
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.selection.analysis import Analysis
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery import planning, surgery
from morphtools.trainer import step_hooks, weight_guard
from morphtools.trainer.own_step import Rehearsal, rehearse


def try_a_cut(analysis: Analysis, target: Target, element: Nest) -> None:
    """Raises if a step relies on widths in a way that its model's `call` does not show."""
    selector, every = Selector(analysis, target), np.ones(analysis.channels.count, bool)
    keep = selector.fit(analysis.scores(), every, selector.limits())
    plan = planning.plan(analysis.graph, planning.Shapes(analysis.channels, keep), {})
    small = surgery.apply(plan, analysis.graph.model).model
    try:
        rehearse(small, element)
    except MorphtoolsError as error:
        raise MorphtoolsError(
            f"The train_step of {small.name!r} relies on a width that the cut would change. Leave "
            f"that layer whole with keep=[name]. After a cut: {error}"
        ) from error


class _Seen(BaseException):
    """Ends a step at its loss, past any handler of the user's or of Keras."""


@dataclasses.dataclass(frozen=True)
class OwnStep:
    """A model's own step, as it ran on a copy."""

    _copy: Model
    facts: Rehearsal

    @classmethod
    def of(cls, model: Model, element: Nest) -> "OwnStep":
        """Raises if the step fails, or would not train the copy alone."""
        facts = rehearse(copy := surgery.copy(model).model, element)
        variables = [libraries.unwrapped(each) for each in libraries.weights_of(model)]
        parts = (part for each in variables for part in getattr(each, "values", [each]))
        if any(id(part.handle) in facts.handles for part in parts):
            raise weight_guard.reached(model, "train_step")
        if not facts.trained:
            raise MorphtoolsError(
                f"The train_step of {model.name!r} applies gradients with no optimizer that the "
                "model holds, so its copy cannot be trained. Keep each optimizer in an attribute."
            )
        return cls(copy, facts)

    @property
    def uses_compiled_optimizer(self) -> bool:
        """Whether the step gives gradients to the optimizer of `compile`."""
        return any(each is self._copy.optimizer for each in self.facts.optimizers)

    def gives_gradients(self, copy: Model, watched: Sequence[tf.Variable]) -> bool:
        """Returns whether each step shows the gradients of these variables of another copy."""
        wanted, trainable = set(map(id, watched)), set(map(id, copy.trainable_weights))
        missed = [
            weight
            for index, weight in enumerate(libraries.weights_of(copy))
            if id(libraries.unwrapped(weight)) in wanted and index not in self.facts.trained
        ]
        # Those of frozen weights can be taken from the loss.
        are_served = self.facts.shows_loss and trainable.isdisjoint(map(id, missed))
        return self.facts.is_straight and (are_served or not missed)

    def as_seen(self, element: Nest) -> Batch:
        """Returns a batch as a step that shows its loss hands it to the model and to the loss."""
        inputs: list[Nest] = []

        def stop(loss: tf.Tensor, x: Nest, y: Nest, predictions: Nest, weight: Nest) -> tf.Tensor:
            raise _Seen(inputs[0], y, weight)

        def compute_loss(method: Any, *args: Any, **kwargs: Any) -> None:
            """Nothing is computed, since only a replica may update the metrics of a loss."""

        try:
            with (
                self._copy.distribute_strategy.scope(),
                step_hooks.replaced(self._copy, "compute_loss", compute_loss),
                step_hooks.on_call(self._copy, inputs.append),
                step_hooks.on_loss(self._copy, stop),
            ):
                self._copy.train_step(element)
        except _Seen as seen:
            return seen.args[0], seen.args[1], seen.args[2]
        raise AssertionError("The step did not come to its loss.")
