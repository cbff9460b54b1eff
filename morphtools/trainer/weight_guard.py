"""Keeps a step of the user's, which runs on a copy, from changing the model that was given."""

import contextlib
from collections.abc import Iterator

import numpy as np

from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Variable


@contextlib.contextmanager
def unchanged(model: Model | None) -> Iterator[None]:
    """Puts back the weights and the optimizers' state if the block changed them, and raises."""
    steps = ("train_step", "test_step")
    if not libraries.is_model(model) or not (
        own := [s for s in steps if libraries.is_own(model, s)]
    ):
        yield
        return
    before = {id(each): np.array(each.numpy()) for each in _variables(model)}
    try:
        yield
    finally:
        has_changed = False
        for variable in _variables(model):
            now = np.asarray(variable.numpy())
            if id(variable) not in before:  # A slot of an optimizer that the block has built.
                if has_changed:
                    variable.assign(np.zeros_like(now))
            elif not np.array_equal(now, old := before[id(variable)], now.dtype.kind == "f"):
                variable.assign(old)
                has_changed = True
        if has_changed:
            raise reached(model, " or ".join(own))


def reached(model: Model, step: str) -> MorphtoolsError:
    """Returns the error for a step that does not keep to its own model."""
    return MorphtoolsError(
        f"The {step} of {model.name!r} reaches weights of that model by another way than through "
        "`self`, so a copy's step would use the original's. Refer to its layers as attributes of "
        "`self`. The model is as it was."
    )


def _variables(model: Model) -> list[Variable]:
    states = map(libraries.of(model).optimizer_variables, libraries.optimizers_of(model))
    return [*libraries.weights_of(model), *(each for state in states for each in state)]
