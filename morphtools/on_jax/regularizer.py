"""`morphtools.Regularizer` and its callback, with a term that is part of JAX's own step."""

import functools
import os
from typing import Any

import jax
import keras

from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, check_amount
from morphtools.keras_compat import keras_internals, sending
from morphtools.on_jax import tasks
from morphtools.on_jax.forwarded import Proxy
from morphtools.on_jax.twin import synchronize
from morphtools.pruning import callback as reporting
from morphtools.regularizer import regularizer
from morphtools.selection.analysis import Frozen


class Regularizer(Proxy):
    """Takes the same arguments as under TensorFlow. Only `structure` and `expand` ask the child."""

    REAL = regularizer.Regularizer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._facts, weights = self.in_child(tasks.describe), self._model.weights
        programs = {name: self._facts[name] for name in ("term", "cost")}
        self._read = {k: [weights[i] for i in p.weights.values()] for k, p in programs.items()}
        self._compiled = {name: jax.jit(each.__call__) for name, each in programs.items()}
        self._strength: Any = None
        self._own = keras.Variable(0.0, dtype="float32", trainable=False, name="strength")
        self._attached: keras.Variable | None = None

    @property
    def frozen(self) -> tuple[Frozen, ...]:
        """The channels that are never penalized: their `layers`, `reason` and `cost_share`."""
        return self._facts["frozen"]

    @property
    def score(self) -> str:
        """The name of the score."""
        return self._facts["score"]

    @property
    def strength(self) -> Any:
        """What `attach` was last given, or None."""
        return self._strength

    def term(self) -> jax.Array:
        """Returns the term. In a step of your own, call it inside a `keras.StatelessScope`."""
        return self._checked("term")

    def cost(self) -> jax.Array:
        """Returns the cost of the alive channels, as a float32 scalar."""
        return self._checked("cost")

    def structure(self) -> Structure:
        """Returns the alive output channels by layer."""
        return self.in_child(self.REAL.structure)

    def expand(self, structure: Structure, budget: float) -> dict[str, int]:
        """Returns the widths of a structure, scaled up by the largest factor within a budget."""
        return self.in_child(self.REAL.expand, structure, budget)

    def attach(self, strength: float | keras.Variable | None = None) -> None:
        """Adds `strength * term()` to the model's losses. A second call replaces the strength.

        The strength is among the model's `non_trainable_variables`, which are what a step is given.
        So another number takes effect without compiling, also from a callback. It is not saved.
        """
        model, strength = self._model, self._strength if strength is None else strength
        if not isinstance(strength, keras.Variable):
            check_amount("strength", strength)
        elif strength.trainable:
            raise MorphtoolsError("The strength would be trained. Make it with trainable=False.")
        if set(map(id, model.trainable_weights)).isdisjoint(map(id, self._read["term"])):
            raise regularizer.untrainable(self._facts["needs"], model.name)
        synchronize(model)
        variable = strength if isinstance(strength, keras.Variable) else self._own
        if variable is self._own:
            variable.assign(strength)
        if variable is not self._attached:
            self._set(variable)
        self._strength = strength

    def detach(self) -> None:
        """Takes the term out of the model's losses, if it is there."""
        self._set(None)

    def _set(self, strength: keras.Variable | None) -> None:
        def loss() -> jax.Array:
            return self._value("term") * keras.ops.cast(strength, "float32")

        keras_internals.KERAS.set_extra_loss(self._model, self, None if strength is None else loss)
        sending.set_extra_state(self._model, self, strength)
        self._attached = strength

    def _value(self, name: str) -> jax.Array:
        return self._compiled[name]([each.value for each in self._read[name]])

    def _checked(self, name: str) -> jax.Array:
        if sending.is_stateless():
            return self._value(name)
        synchronize(self._model)
        if isinstance(found := self._value(name), jax.core.Tracer):
            raise MorphtoolsError(
                f"In a compiled function {name}() would take the weights for constants. Call it "
                "inside keras.StatelessScope(zip(model.trainable_variables, values)), or use "
                "attach and the losses of model.stateless_call."
            )
        return found

    def _callback(self, log_dir: Any, budget: float | None) -> keras.callbacks.Callback:
        cost, writes = (self._facts["full_cost"], self._facts["unit"]), jax.process_index() == 0
        course = reporting.Course.of(log_dir, budget, *cost, writes)
        report = functools.partial(self.in_child, reporting.write_report)
        return reporting.recorder(self, self._model, course, report)


@functools.wraps(reporting.callback)
def callback(regularizer: Any, log_dir: str | os.PathLike[str], budget: float | None = None) -> Any:
    if not isinstance(regularizer, Regularizer):
        raise MorphtoolsError(f"Expected a morphtools.Regularizer, found {regularizer!r}.")
    return regularizer._callback(log_dir, budget)
