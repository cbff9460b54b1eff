"""Finds out what a `train_step` of the user's does, without letting it train."""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from morphtools._util import tf_errors
from morphtools.data.datasets import unpacked
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest, Optimizer, Variable
from morphtools.trainer import step_hooks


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
    inputs: Nest = None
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


def needs_autograph(model: Model) -> bool:
    """Returns whether `fit` would let a step of the user's branch on a tensor."""
    is_own = libraries.is_own(model, "train_step") or libraries.is_own(model, "test_step")
    return is_own and libraries.is_tf_keras(model)


def rehearse(model: Model, element: Nest) -> Rehearsal:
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

    def called(x: Nest) -> None:
        if "call" not in found.events and x is not None:
            found.inputs = tf.nest.map_structure(tf.type_spec_from_value, x)
        note("call")

    def measured(loss: tf.Tensor, x: Nest, y: Nest, *_: Any) -> tf.Tensor:
        found.has_labels = y is not None
        note("loss")
        return loss

    def updated(optimizer: Optimizer, gradients: list[Any], weights: Sequence[Variable]) -> None:
        updates.setdefault(id(optimizer), (optimizer, {}))[1].update({id(w): w for w in weights})
        for gradient, weight in zip(gradients, weights, strict=True):
            if gradient is not None:
                found.trained.add(positions.get(id(libraries.unwrapped(weight)), -1))
        note("update")

    def step(batch: Nest) -> None:
        graphs.setdefault(threading.get_ident(), tf.compat.v1.get_default_graph())
        model.train_step(batch)

    def run(batch: Nest) -> None:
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
            f"The train_step of {model.name!r} fails on the first batch of train: "
            f"{tf_errors.reason(error)}"
        ) from error
    found.optimizers = [optimizer for optimizer, _ in updates.values()]
    return found
