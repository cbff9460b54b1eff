"""Runs a model's own stateless steps, on the devices of Keras's distribution."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np

from morphtools._util import devices, tf_errors
from morphtools.data.datasets import unpacked
from morphtools.errors import MorphtoolsError, OutOfMemoryError, first_line
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.teaching.imitation import Imitation
from morphtools.trainer import step_hooks
from morphtools.trainer.loop import Extension, Loop, flat_logs

_MISTAKES = (AttributeError, LookupError, TypeError, ValueError)


def has_own_step(model: Model) -> bool:
    """Returns whether a step may do other things with a batch than Keras's."""
    return any(libraries.is_own(model, e) for e in ("train_step", "compute_loss_and_updates"))


def on_devices(batch: Nest) -> Nest:
    """Splits a batch over the replicas. The last one of a validation may not split evenly."""
    distribution = keras.distribution.distribution()

    def placed(tensor: Any) -> jax.Array | None:
        if tensor is None:
            return None
        array = np.asarray(tensor)
        if distribution is None or not array.ndim or len(array) % devices.replicas_of(None):
            return jax.numpy.asarray(array)
        return keras.distribution.distribute_tensor(
            array, distribution.get_data_layout(array.shape)
        )

    return keras.tree.map_structure(placed, batch)


def values_of(parts: Sequence[Sequence[Any]]) -> tuple[list[jax.Array], ...]:
    """Returns lists of variables as a stateless step takes them."""
    return tuple([each.value for each in part] for part in parts)


def assign(parts: Sequence[Sequence[Any]], state: Sequence[Sequence[jax.Array]]) -> None:
    """Takes what such a step gives back."""
    for part, values in zip(parts, state, strict=True):
        for variable, value in zip(part, values, strict=True):
            variable.assign(value)


def training_state(model: Any) -> list[list[Any]]:
    """Returns the variables of `train_step`, in its order."""
    own = model.trainable_variables, model.non_trainable_variables
    return [*own, model.optimizer.variables, model.metrics_variables]


def train_step(model: Any, batch: Nest) -> Nest:
    """Takes the model's step in a `keras.StatelessScope`, and returns its logs."""
    parts = training_state(model)
    logs, state = model.train_step(values_of(parts), batch)
    assign(parts, state)
    return logs


class _Compiled:
    """A step that reads and assigns variables, as a compiled function of their values."""

    def __init__(self, loop: "JaxLoop", step: Callable[[Nest], Nest], hooks: Any) -> None:
        self._loop, self._step, self._hooks = loop, step, hooks
        model = loop.model
        self._function = self._pure
        if model.jit_compile and not model.run_eagerly:
            self._function = jax.jit(self._pure)

    def __call__(self, batch: Nest) -> Mapping[str, Any]:
        return self.over(iter([batch]), 1)

    def over(self, batches: Iterator[Nest], count: int) -> Mapping[str, Any]:
        """Takes several steps, between which the values stay out of their variables."""
        variables, changed, logs = self._loop.all_variables, set[int](), dict[str, Any]()
        values = [each.value for each in variables]
        with _device_errors():
            for _ in range(count):
                logs, new = self._function(values, on_devices(next(batches)))
                values = [new.get(place, each) for place, each in enumerate(values)]
                changed.update(new)
            for place in changed:
                variables[place].assign(values[place])
        return logs

    def _pure(self, values: list[jax.Array], batch: Nest) -> tuple[Any, dict[int, jax.Array]]:
        variables = self._loop.all_variables
        with (
            self._hooks(),
            keras.StatelessScope(list(zip(variables, values, strict=True))) as scope,
        ):
            before = list(map(scope.get_current_value, variables))
            logs = self._step(batch)
        after = enumerate(map(scope.get_current_value, variables))
        changed = {place: each for place, each in after if each is not before[place]}
        return flat_logs(logs) if isinstance(logs, Mapping) else {}, changed


@contextlib.contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        raise OutOfMemoryError(
            f"The device ran out of memory. Use smaller batches. JAX says: {first_line(error)}"
        ) from error


class JaxLoop(Loop):
    """JAX computes each statistic over the whole batch, so there are no replicas to average."""

    train_step: _Compiled

    def take_steps(self, batches: Iterator[Nest], count: int, one_by_one: bool = False) -> None:
        self._last = self.train_step.over(batches, count)

    @functools.cached_property
    def all_variables(self) -> list[Any]:
        """All that a step reads or changes, each once."""
        parts = *self.variables().values(), *training_state(self.model), self.extension.constants()
        return list({id(each): each for part in parts for each in part}.values())

    def _build(self, element: Nest) -> None:
        self._has_own_step = has_own_step(self.model)
        # A step of the user's may need none of what Keras cannot build.
        tolerated = (*_MISTAKES, RuntimeError) if self._has_own_step else ()
        with contextlib.suppress(*tolerated):
            self._internals.build_training_state(self.model, unpacked(element))

    def _train(self, batch: Nest) -> Nest:
        step = train_step if type(self.extension) is Extension else self.extension.step
        try:
            logs = step(self.model, batch)
        except _MISTAKES as error:
            if not self._has_own_step or isinstance(error, MorphtoolsError):
                raise
            raise MorphtoolsError(
                f"The train_step of {self.model.name!r} fails on a batch of train: "
                f"{tf_errors.reason(error)}"
            ) from error
        return logs if self._has_own_step else {}

    def _test(self, batch: Nest) -> Nest:
        model: Any = self.model
        parts = model.trainable_variables, model.non_trainable_variables, model.metrics_variables
        logs, state = model.test_step(values_of(parts), batch)
        assign(parts, state)
        return logs if libraries.is_own(model, "test_step") else {}

    def _forward(self, batch: Nest) -> None:
        model: Any = self.model
        if self._has_own_step:
            parts = training_state(model)
            assign(parts[1:2], model.train_step(values_of(parts), batch)[1][1:2])
        else:
            model(unpacked(batch)[0], training=True)

    def _without_updates(self) -> step_hooks.Hook:
        return contextlib.nullcontext()

    def _distributed(
        self, step: Callable[[Nest], Nest], hooks: Any = contextlib.nullcontext
    ) -> Any:
        return _Compiled(self, step, hooks)


class JaxImitation(Imitation, JaxLoop):
    """Only the gradient is taken in another way."""

    def _variable(self, value: Any) -> Any:
        return keras.Variable(value, dtype=value.dtype.name, trainable=False)

    def _uniform(self, shape: list[int]) -> jax.Array:
        step = keras.ops.convert_to_tensor(self.model.optimizer.iterations)
        return jax.random.uniform(jax.random.key(step), shape)

    def _minimize(self, loss_of: Callable[[], jax.Array]) -> jax.Array:
        optimizer: Any = self.model.optimizer
        parts = weights, _ = self.model.trainable_weights, optimizer.variables
        others = [(each, each.value) for each in self.all_variables]

        def scaled_loss(values: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            with keras.StatelessScope([*others, *zip(weights, values, strict=True)]):
                return optimizer.scale_loss(loss := loss_of()), loss

        values, slots = values_of(parts)
        gradients, loss = jax.grad(scaled_loss, has_aux=True)(values)
        assign(parts, optimizer.stateless_apply(slots, gradients, values))
        return loss
