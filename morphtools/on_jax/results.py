"""Makes what the child has made again, from the user's own model."""

import dataclasses
import os
import pathlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from morphtools.errors import MorphtoolsError
from morphtools.io.load import load
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.on_jax import child, tasks
from morphtools.on_jax.twin import synchronize
from morphtools.report.result import Result
from morphtools.surgery import optimizer_state, surgery


class Kept:
    """A result in the child, with the examples that it was judged on."""

    def __init__(self) -> None:
        self.key, self.child = child.new_key(), child.current()
        self.child.keep_for(self, self.key)

    def call(self, model: Model | None, task: Callable[..., Any], *args: object) -> Any:
        """Does a task on it, with the weights that `model` has now, if one is given."""
        if not self.child.is_alive:
            raise MorphtoolsError(
                "The process that analysed the model was interrupted, and with it went what it had "
                "measured. Make the call again. A result's model can still be saved by its `save`."
            )
        if model is not None:
            synchronize(model)
            self.child.call(tasks.at, self.key, tasks.set_weights, model.get_weights())
        return self.child.call(tasks.at, self.key, task, *args)


@dataclasses.dataclass(frozen=True)
class JaxResult(Result):
    """A `Result` whose model runs on JAX."""

    kept: Any = dataclasses.field(default=None, repr=False, compare=False)
    shown: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, model: Model, summary: tasks.Summary, kept: Kept) -> "JaxResult":
        """Joins a model with the child's figures."""
        return cls(model, **summary.fields, kept=kept, shown=summary.shown)

    @property
    def quantization(self) -> Any:
        return self.shown["quantization"]

    def export(self, path: str | os.PathLike[str]) -> Any:
        return self.kept.call(self.model, tasks.export, os.fspath(path))

    def __str__(self) -> str:
        return self.shown["text"]

    def _repr_html_(self) -> str:
        return self.shown["html"]


def unpacked(found: Any, given: Model, kept: Kept) -> Any:
    """Returns what a public function would have."""
    if isinstance(found, tuple) and found and isinstance(found[0], tasks.Made):
        return JaxResult.of(_rebuilt(found[0], given), found[1], kept)
    return _rebuilt(found, given) if isinstance(found, tasks.Made) else found


def applied(made: tasks.Made, given: Model) -> surgery.Surgery:
    """Returns a model that one plan leads to."""
    (plan,) = made.plans
    (done := surgery.apply(plan, given)).model.set_weights(made.weights)
    return done


def _rebuilt(made: tasks.Made, given: Model) -> Model:
    if made.file:
        with tempfile.TemporaryDirectory() as folder:
            (path := pathlib.Path(folder, "model.keras")).write_bytes(made.file)
            model = load(path, trust=True)
        if (arguments := libraries.of(given).compile_arguments(given)) is not None:
            model.compile(**arguments | {"optimizer": None})
            optimizer_state.compile_afresh(model, given, ())
        return model
    model = given
    for left, plan in zip(range(len(made.plans), 0, -1), made.plans, strict=True):
        done = surgery.apply(plan, model)
        if left == 1:
            done.model.set_weights(made.weights)
        if libraries.is_compiled(model):
            optimizer_state.carry_optimizer(model, done)
        model = done.model
    return model
