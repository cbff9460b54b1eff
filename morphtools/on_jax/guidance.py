"""What `shrink` adds to a stateless training step: teaching, a penalty, saliency and the fade."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import keras

from morphtools.data.datasets import unpacked
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.on_jax import loops
from morphtools.teaching.teacher import Teacher
from morphtools.trainer import step_hooks
from morphtools.trainer.loop import Extension, Logs

if TYPE_CHECKING:
    from morphtools.on_jax.engine import RemoteRamp

# By the id of each variable.
Gradients = dict[int, jax.Array]


class JaxGuidance(Extension):
    """Adds to what is minimized, and not to the loss in the logs. `ramp` acts until the cut."""

    def __init__(self, model: Model, ramp: "RemoteRamp | None", teacher: Teacher | None) -> None:
        self._model: Any = model
        self._ramp, self._teacher = ramp, teacher
        self._penalty = keras.Variable(0.0, dtype="float32", trainable=False)

    def logs(self) -> Logs:
        return {"penalty": float(self._penalty.numpy())}

    def variables(self) -> dict[str, list[Any]]:
        ramp, teacher = self._ramp, self._teacher
        parts = {"fading": [ramp.fader.steps_left]} if ramp else {}
        parts |= {"saliency": [ramp.meter.mean]} if ramp and ramp.meter else {}
        return parts | ({"teacher": [teacher.loss_gap_ema]} if teacher else {})

    def constants(self) -> list[Any]:
        found = [self._penalty, *(self._teacher.model.variables if self._teacher else ())]
        return [*found, self._ramp.strength] if self._ramp and self._ramp.term else found

    def step(self, model: Model, batch: Nest) -> Nest:
        factor = self._model.optimizer.scale_loss(1.0)
        with self._teaching(batch, factor), self._shrinking(batch, factor):
            return loops.train_step(model, batch)

    @contextlib.contextmanager
    def _teaching(self, batch: Nest, factor: Any) -> Iterator[None]:
        if (teacher := self._teacher) is None:
            yield
            return
        x, y, weight = unpacked(batch)
        taught, teachers_loss = teacher.answer(x, y, weight)

        def mixed(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            rest = method(*args, **kwargs)[1]
            return teacher.mix(rest[0], rest[1], taught, weight) * factor, rest

        def noting_gap(method: Callable[..., Any], x: Nest, y: Nest, own: Nest, *rest: Any) -> Any:
            # The student's loss cannot leave the function whose gradient is taken.
            outputs.append(own)
            return method(x, y, own, *rest)

        outputs: list[Nest] = []
        with (
            step_hooks.replaced(self._model, "compute_loss_and_updates", mixed),
            step_hooks.replaced(self._model, "compute_metrics", noting_gap),
        ):
            yield
        teacher.update(teacher.loss(x, y, outputs[0], weight) - teachers_loss)

    @contextlib.contextmanager
    def _shrinking(self, batch: Nest, factor: Any) -> Iterator[None]:
        if (ramp := self._ramp) is None:
            yield
            return
        model, watched = self._model, ramp.meter.watched if ramp.meter else []
        values, added = [each.value for each in watched], self._penalty_gradients(ramp)
        seen = self._gradients_of_frozen([each for each in watched if not each.trainable], batch)
        keys = list(map(id, libraries.of(model).optimized_weights(model.optimizer, model)))

        def apply(
            method: Callable[..., Any],
            optimizer_variables: Any,
            grads: Any,
            trainable_variables: Any,
        ) -> Any:
            seen.update(given := dict(zip(keys, grads, strict=True)))
            given |= {key: given[key] + factor * added[key] for key in keys if key in added}
            return method(optimizer_variables, list(given.values()), trainable_variables)

        with step_hooks.replaced(model.optimizer, "stateless_apply", apply):
            yield
        if not seen.keys() >= set(keys):
            raise MorphtoolsError(
                f"The train_step of {model.name!r} does not call self.optimizer.stateless_apply, "
                "where shrink reads the gradients. Train with an attached morphtools.Regularizer, "
                "and then call morphtools.prune."
            )
        if ramp.meter:
            ramp.meter.update(ramp.meter.slopes(values, [seen[id(e)] / factor for e in watched]))
        ramp.fader.step()

    def _penalty_gradients(self, ramp: "RemoteRamp") -> Gradients:
        if (term := ramp.term) is None:
            return {}
        read = [self._model.weights[place] for place in term.weights.values()]
        penalty, gradients = jax.value_and_grad(lambda at: ramp.strength.value * term(at))(
            [each.value for each in read]
        )
        self._penalty.assign(penalty)
        return dict(zip(map(id, read), gradients, strict=True))

    def _gradients_of_frozen(self, frozen: Sequence[Any], batch: Nest) -> Gradients:
        """Their channels can be removed too. The compiler shares the passes with the step's."""
        trainable, fixed, slots, metrics = loops.values_of(loops.training_state(self._model))
        keys = list(map(id, self._model.non_trainable_variables))

        def loss(own: Gradients) -> jax.Array:
            values = [own.get(key, each) for key, each in zip(keys, fixed, strict=True)]
            return self._model.compute_loss_and_updates(
                trainable,
                values,
                metrics,
                *unpacked(batch),
                training=True,
                optimizer_variables=slots,
            )[0]

        return jax.grad(loss)({id(each): each.value for each in frozen}) if frozen else {}
