"""What `shrink` adds to a model's own training step: teaching, a penalty, saliency and the fade."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from morphtools import tpu_util
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest, Optimizer, Variable
from morphtools.shrinking.cost_ramp import CostRamp
from morphtools.teaching.teacher import Teacher
from morphtools.trainer import step_hooks
from morphtools.trainer.loop import Extension, Logs


class _Replica(threading.local):
    """What the hooks share within one step. Each replica has a thread of its own.

    Attributes:
        tape: Watches the frozen weights, whose channels can be removed too.
        penalty_gradients: By the id of each variable.
        gradients: Those of the loss, likewise.
    """

    inputs: Nest
    loss: tf.Tensor | None
    loss_gap: tf.Tensor
    tape: tf.GradientTape | None
    penalty_gradients: dict[int, tf.Tensor]
    gradients: dict[int, tf.Tensor]


class Guidance(Extension):
    """Adds to what is minimized, and not to the loss in the logs. `ramp` acts until the cut."""

    def __init__(
        self, model: Model, ramp: CostRamp | None = None, teacher: Teacher | None = None
    ) -> None:
        self._model, self._ramp, self._teacher = model, ramp, teacher
        self._saliency = ramp.meter if ramp else None
        self._watched = {id(v): v for v in self._saliency.watched} if self._saliency else {}
        trainable = {id(libraries.unwrapped(each)) for each in model.trainable_weights}
        self._frozen = [v for key, v in self._watched.items() if key not in trainable]
        self._now = _Replica()
        self._penalty: tf.Variable | tf.Tensor | None = None

    def logs(self) -> Logs:
        return {"penalty": 0.0 if self._penalty is None else float(self._penalty.numpy())}

    def variables(self) -> dict[str, list[tf.Variable]]:
        parts = self._ramp.variables() if self._ramp else {}
        return parts | ({"teacher": [self._teacher.loss_gap_ema]} if self._teacher else {})

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._teacher and libraries.is_own(self._model, "train_step"):
                stack.enter_context(step_hooks.on_call(self._model, self._note_inputs))
            if self._teacher or self._frozen:
                stack.enter_context(step_hooks.on_loss(self._model, self._change_loss))
            if self._ramp:
                stack.enter_context(step_hooks.on_gradients(self._model, self._change_gradients))
            yield

    @tf.autograph.experimental.do_not_convert
    def _begin(self) -> list[tf.Tensor]:
        now = self._now
        now.inputs, now.loss, now.gradients, now.penalty_gradients = (
            None,
            None,
            {},
            self._penalty_gradients(),
        )
        now.tape = tf.GradientTape(watch_accessed_variables=False) if self._frozen else None
        return list(map(tf.convert_to_tensor, self._saliency.watched)) if self._saliency else []

    def step(self, model: Model, batch: Nest) -> Nest:
        values, tape = self._begin(), self._now.tape
        with tape or contextlib.nullcontext():
            if tape:
                tape.watch(self._frozen)
            logs = model.train_step(batch)
        self._end(values)
        return logs

    @tf.autograph.experimental.do_not_convert
    def _end(self, values: list[tf.Tensor]) -> None:
        # This replica's values, keyed by the object that receives their sum.
        parts: dict[Any, tf.Tensor] = {self._teacher: self._now.loss_gap} if self._teacher else {}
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

    def _note_inputs(self, x: Nest) -> None:
        self._now.inputs = x

    def _change_loss(
        self, loss: tf.Tensor, x: Nest, y: Nest, outputs: Nest, weight: Nest
    ) -> tf.Tensor:
        if self._teacher:
            x = x if self._now.inputs is None else self._now.inputs
            taught, teachers_loss = self._teacher.answer(x, y, weight)
            self._now.loss_gap = tf.cast(loss, tf.float32) - teachers_loss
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

        def penalized(key: int, gradient: Any) -> Any:
            if (extra := now.penalty_gradients.get(key)) is None:
                return gradient
            extra *= tf.cast(factor, extra.dtype)
            return extra if gradient is None else tf.convert_to_tensor(gradient) + extra

        return list(map(penalized, keys, gradients))

    def _penalty_gradients(self) -> dict[int, tf.Tensor]:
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
