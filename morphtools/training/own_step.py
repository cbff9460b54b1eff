"""Finds out what a `train_step` of the user's does, without letting it train."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError, cause_of, first_line
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Optimizer, Variable
from morphtools.selection.analysis import Analysis
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery.editor import Editor
from morphtools.surgery.surgery import Surgery
from morphtools.training import step_hooks

# x, y and sample_weight.
Batch = tuple[Any, Any, Any]


@dataclasses.dataclass
class Rehearsal:
    """What one step did.

    Attributes:
        events: "call", "loss" and "update", in the order in which they came.
        inputs: Specs of what the model was first called on, if it was.
        optimizers: Those that were given gradients.
        trained: The positions, among the model's weights, of those that were given a gradient.
        has_labels: Whether `compute_loss` was given any.
        is_straight: Whether all this happened outside any `tf.cond` or loop.
        handles: The ids of the resources that it touched.
    """

    events: list[str] = dataclasses.field(default_factory=list)
    inputs: Any = None
    optimizers: list[Optimizer] = dataclasses.field(default_factory=list)
    trained: set[int] = dataclasses.field(default_factory=set)
    has_labels: bool = False
    is_straight: bool = True
    handles: set[int] = dataclasses.field(default_factory=set)

    @property
    def shows_loss(self) -> bool:
        """Whether it has the form of Keras's own: one call, one `compute_loss`, then updates."""
        is_usual = self.events[:2] == ["call", "loss"] and set(self.events[2:]) == {"update"}
        return is_usual and self.is_straight and self.inputs is not None


def whole_copy(model: Model) -> Any:
    """Copies a model as it is, with no need for the shapes of its inputs."""
    return Editor(model, {}, lambda weight, _: weight.numpy()).result


def needs_autograph(model: Model) -> bool:
    """Returns whether `fit` would let a step of the user's branch on a tensor."""
    is_own = step_hooks.is_own(model, "train_step") or step_hooks.is_own(model, "test_step")
    return is_own and libraries.is_tf_keras(model)


def rehearse(model: Model, element: Any) -> Rehearsal:
    """Goes through a copy's step with its updates left out. That builds its optimizers and metrics.

    Raises:
        MorphtoolsError: The step fails.
    """
    found, internals, strategy = Rehearsal(), libraries.of(model), model.distribute_strategy
    positions = {id(libraries.unwrapped(w)): i for i, w in enumerate(libraries.weights_of(model))}
    updates: dict[int, tuple[Optimizer, dict[int, Variable]]] = {}
    # By the thread of each replica. The first one speaks for all.
    graphs: dict[int, tf.Graph] = {}

    def note(event: str) -> None:
        thread, graph = next(iter(graphs.items()))
        if thread == threading.get_ident():
            found.is_straight &= tf.compat.v1.get_default_graph() is graph
            found.events.append(event)

    def called(x: Any) -> None:
        if "call" not in found.events and x is not None:
            found.inputs = tf.nest.map_structure(tf.type_spec_from_value, x)
        note("call")

    def measured(loss: tf.Tensor, x: Any, y: Any, *_: Any) -> tf.Tensor:
        found.has_labels = y is not None
        note("loss")
        return loss

    def updated(optimizer: Optimizer, gradients: list[Any], weights: Sequence[Variable]) -> None:
        updates.setdefault(id(optimizer), (optimizer, {}))[1].update({id(w): w for w in weights})
        for gradient, weight in zip(gradients, weights, strict=True):
            if gradient is not None:
                found.trained.add(positions.get(id(libraries.unwrapped(weight)), -1))
        note("update")

    def step(batch: Any) -> None:
        graphs.setdefault(threading.get_ident(), tf.compat.v1.get_default_graph())
        model.train_step(batch)

    def run(batch: Any) -> None:
        # A function that makes variables is traced twice.
        graphs.clear()
        found.events.clear()
        with (
            step_hooks.on_call(model, called),
            step_hooks.on_loss(model, measured),
            step_hooks.on_gradients(model, updated),
        ):
            strategy.run(step, (batch,))

    try:
        with strategy.scope():
            if tf.distribute.has_strategy():
                # As `fit` does, since a distributed step cannot make variables.
                with contextlib.suppress(RuntimeError, TypeError, ValueError):
                    internals.build_training_state(model, unpacked(element))
            if model.run_eagerly:
                values = [(each, each.numpy()) for each in model.non_trainable_variables]
                run(element)
                for variable, value in values:
                    variable.assign(value)
                model.reset_metrics()
            else:
                function = tf.function(run, autograph=needs_autograph(model))
                found.handles = set(
                    map(id, function.get_concrete_function(element).captured_inputs)
                )
            for optimizer, weights in updates.values():
                if not internals.optimized_weights(optimizer, model):
                    internals.build_optimizer(optimizer, list(weights.values()))
    except Exception as error:  # The user's code may fail in any way.
        raise MorphtoolsError(
            f"The train_step of {model.name!r} fails on the first batch of train: {reason(error)}"
        ) from error
    found.optimizers = [optimizer for optimizer, _ in updates.values()]
    return found


def unpacked(element: Any) -> Batch:
    """Returns the three parts of what a dataset yields."""
    return keras.utils.unpack_x_y_sample_weight(element)


def reason(error: Exception) -> str:
    """Returns what went wrong in a user's step, without the stack that Keras puts around it."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
    if isinstance(error, tf.errors.OpError):
        return cause_of(error)
    is_wrapped = text.lstrip().startswith(("in user code", "Exception encountered"))
    return " ".join(text.split())[-400:] if is_wrapped else first_line(error)


def try_a_cut(analysis: Analysis, target: Target, element: Any) -> None:
    """Raises if a step relies on widths in a way that its model's `call` does not show."""
    selector, every = Selector(analysis, target), np.ones(analysis.channels.count, bool)
    keep = selector.fit(analysis.scores(), every, selector.limits())
    small = Surgery(analysis.graph, analysis.channels, keep).model
    try:
        rehearse(small, element)
    except MorphtoolsError as error:
        raise MorphtoolsError(
            f"The train_step of {small.name!r} relies on a width that the cut would change. Leave "
            f"that layer whole with keep=[name]. After a cut: {error}"
        ) from error


class _Seen(BaseException):
    """Ends a step at its loss, past any handler of the user's or of Keras."""


class OwnStep:
    """A model's own step, tried on a copy.

    Raises:
        MorphtoolsError: The step fails, or would not train the copy alone.
    """

    def __init__(self, model: Model, element: Any) -> None:
        self._copy = copy = whole_copy(model)
        self.facts = facts = rehearse(copy, element)
        self.uses_compiled_optimizer = any(each is copy.optimizer for each in facts.optimizers)
        variables = [libraries.unwrapped(each) for each in libraries.weights_of(model)]
        parts = (part for each in variables for part in getattr(each, "values", [each]))
        if any(id(part.handle) in facts.handles for part in parts):
            raise MorphtoolsError(
                f"The train_step of {model.name!r} reaches weights of that model by another way "
                "than through `self`, so a copy's step would use the original's. Refer to its "
                "layers as attributes of `self`."
            )
        if not facts.trained:
            raise MorphtoolsError(
                f"The train_step of {model.name!r} applies gradients with no optimizer that the "
                "model holds, so its copy cannot be trained. Keep each optimizer in an attribute."
            )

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

    def as_seen(self, element: Any) -> Batch:
        """Returns a batch as a step that shows its loss hands it to the model and to the loss."""
        inputs: list[Any] = []

        def stop(loss: tf.Tensor, x: Any, y: Any, predictions: Any, weight: Any) -> tf.Tensor:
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
