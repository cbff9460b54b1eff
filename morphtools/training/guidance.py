"""What `shrink` adds to a model's own training step: teaching, a penalty, saliency and the fade."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from morphtools import tpu_util
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Optimizer, Variable
from morphtools.training import step_hooks
from morphtools.training.cost_ramp import CostRamp
from morphtools.training.teacher import Teacher


class _Replica(threading.local):
    """What the hooks share within one step. Each replica has a thread of its own.

    Attributes:
        tape: Watches the frozen weights, whose channels can be removed too.
        pulls: The penalty's gradients, by the id of each variable.
        gradients: Those of the loss, likewise.
    """

    inputs: Any
    loss: tf.Tensor | None
    lead: tf.Tensor
    tape: tf.GradientTape | None
    pulls: dict[int, tf.Tensor]
    gradients: dict[int, tf.Tensor]


class Guidance:
    """Run `step` on each replica, inside `hooks`."""

    def __init__(self, model: Model, ramp: CostRamp | None, teacher: Teacher | None) -> None:
        self._model, self._ramp, self._teacher = model, ramp, teacher
        self._saliency = ramp.saliency if ramp else None
        self._watched = {id(v): v for v in self._saliency.watched} if self._saliency else {}
        trainable = {id(libraries.unwrapped(each)) for each in model.trainable_weights}
        self._frozen = [v for key, v in self._watched.items() if key not in trainable]
        self._now = _Replica()
        self._penalty: tf.Variable | tf.Tensor | None = None

    def penalty(self) -> float:
        """Returns the penalty as it was in the last step."""
        return 0.0 if self._penalty is None else float(self._penalty.numpy())

    def variables(self) -> dict[str, list[tf.Variable]]:
        """Returns what a step changes."""
        parts = self._ramp.variables() if self._ramp else {}
        return parts | ({"teacher": [self._teacher.lead]} if self._teacher else {})

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        """Lets this object see and change what the step does."""
        with contextlib.ExitStack() as stack:
            if self._teacher and step_hooks.is_own(self._model, "train_step"):
                stack.enter_context(step_hooks.on_call(self._model, self._note_inputs))
            if self._teacher or self._frozen:
                stack.enter_context(step_hooks.on_loss(self._model, self._change_loss))
            if self._ramp:
                stack.enter_context(step_hooks.on_gradients(self._model, self._change_gradients))
            yield

    @tf.autograph.experimental.do_not_convert
    def _begin(self) -> list[tf.Tensor]:
        now = self._now
        now.inputs, now.loss, now.gradients, now.pulls = None, None, {}, self._pulls()
        now.tape = tf.GradientTape(watch_accessed_variables=False) if self._frozen else None
        return self._saliency.values() if self._saliency else []

    def step(self, batch: Any) -> Any:
        """Takes the model's step on one replica, and returns its logs."""
        values, tape = self._begin(), self._now.tape
        with tape or contextlib.nullcontext():
            if tape:
                tape.watch(self._frozen)
            logs = self._model.train_step(batch)
        self._end(values)
        return logs

    @tf.autograph.experimental.do_not_convert
    def _end(self, values: list[tf.Tensor]) -> None:
        # This replica's values, keyed by the object that receives their sum.
        parts: dict[Any, tf.Tensor] = {self._teacher: self._now.lead} if self._teacher else {}
        if self._saliency:
            gradients = [self._now.gradients.get(id(each)) for each in self._saliency.watched]
            parts[self._saliency] = self._saliency.slopes(values, gradients)

        def finish(strategy: tf.distribute.Strategy, *all_parts: Any) -> None:
            for receiver, each in zip(parts, all_parts, strict=True):
                receiver.update(strategy.reduce("SUM", each, axis=None))
            if self._ramp:
                self._ramp.fader.step()

        if self._ramp or self._teacher:
            tf.distribute.get_replica_context().merge_call(finish, tuple(parts.values()))

    def _note_inputs(self, x: Any) -> None:
        self._now.inputs = x

    def _change_loss(self, loss: tf.Tensor, x: Any, y: Any, outputs: Any, weight: Any) -> tf.Tensor:
        if self._teacher:
            x = x if self._now.inputs is None else self._now.inputs
            taught, teachers_loss = self._teacher.answer(x, y, weight)
            self._now.lead = tf.cast(loss, tf.float32) - teachers_loss
            mixed = self._teacher.mix(loss, outputs, taught, weight)
            # The value that the step logs, with the gradient of the mix.
            loss = tf.stop_gradient(loss) + (mixed - tf.stop_gradient(mixed))
        self._now.loss = loss
        return loss

    @tf.autograph.experimental.do_not_convert
    def _change_gradients(
        self, optimizer: Optimizer, gradients: list[Any], weights: Sequence[Variable]
    ) -> list[Any]:
        now, factor = self._now, step_hooks.loss_factor(optimizer)
        keys = [id(libraries.unwrapped(each)) for each in weights]
        seen = list(zip(keys, gradients, strict=True))
        if now.tape and now.loss is not None:
            scale = tf.cast(factor, now.loss.dtype)
            seen += zip(
                map(id, self._frozen), now.tape.gradient(now.loss, self._frozen, scale), strict=True
            )
            now.tape = None
        for key, gradient in seen:
            if key in self._watched and gradient is not None:
                plain = tf.cast(tf.convert_to_tensor(gradient), tf.float32) / factor
                now.gradients[key] = plain + now.gradients.get(key, 0.0)

        def pulled(key: int, gradient: Any) -> Any:
            if (pull := now.pulls.get(key)) is None:
                return gradient
            pull *= tf.cast(factor, pull.dtype)
            return pull if gradient is None else tf.convert_to_tensor(gradient) + pull

        return list(map(pulled, keys, gradients))

    def _pulls(self) -> dict[int, tf.Tensor]:
        if not self._ramp or not self._ramp.strength:
            return {}
        with tf.GradientTape() as tape:
            penalty = self._ramp.strength.penalty()
            # Gradients are summed over replicas, and each replica computes the whole penalty.
            own_part = tf.nn.scale_regularization_loss(penalty)
        if not tf.executing_eagerly():
            # The host reads it from there, since nothing else comes out of the loop.
            penalty = tpu_util.write_to_variable(penalty)
        self._penalty = tpu_util.var_store.get(penalty, penalty)
        variables = [libraries.unwrapped(each) for each in self._model.trainable_weights]
        return dict(zip(map(id, variables), tape.gradient(own_part, variables), strict=True))
