"""What the child does. Each task calls the very code that serves the TensorFlow backend."""

import dataclasses
import os
import pathlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from morphtools._util import lineage
from morphtools.errors import first_line
from morphtools.keras_compat import attribute_guard
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.on_jax import program
from morphtools.on_jax.parcel import Parcel
from morphtools.on_jax.server import KEPT
from morphtools.regularizer.dense_term import DenseTerm
from morphtools.regularizer.regularizer import Regularizer, parts_of
from morphtools.report.result import Result
from morphtools.surgery.plan import Plan


@dataclasses.dataclass
class Home:
    """A model in the child, and the `Pruner`, `Regularizer` or `Result` that goes with it."""

    model: Model
    owner: Any = None
    cut: Any = None


@dataclasses.dataclass(frozen=True)
class Made:
    """A model that the child made: the plans that lead to it with its weights, or else a file."""

    plans: Sequence[Plan]
    weights: Sequence[np.ndarray]
    file: bytes = b""


@dataclasses.dataclass(frozen=True)
class Summary:
    """A result without its model, and without the examples that it holds."""

    fields: Mapping[str, Any]
    shown: Mapping[str, Any]


def at(key: int, task: Callable[..., Any], *args: object) -> Any:
    """Does a task at the home of this key."""
    return task(KEPT[key], *args)


def settle(key: int, parcel: Parcel, x: Nest) -> list[list[np.ndarray]] | str:
    """Builds a twin. Returns its outputs in two runs, or why there are none."""
    try:
        model = parcel.opened()
        with keras.StatelessScope(), attribute_guard.restored(model):
            runs = [keras.tree.flatten(model(x)) for _ in range(2)]
    except Exception as error:  # The user's code may fail in any way.
        return _cause(error)
    lineage.forget(model)
    KEPT[key] = Home(model)
    return [[np.asarray(each) for each in run if each is not None] for run in runs]


def _cause(error: Exception) -> str:
    # Keras puts the cause of a failed call in the second paragraph.
    is_call = str(error).startswith("Exception encountered when calling")
    return " ".join(map(first_line, str(error).split("\n\n")[:2])) if is_call else first_line(error)


def set_weights(home: Home, weights: Sequence[np.ndarray]) -> None:
    """Makes the model follow the parent's."""
    home.model.set_weights(weights)


def apply(home: Home, function: Callable[..., Any], arguments: Mapping[str, Any], key: int) -> Any:
    """Calls a public function on the model. A `Result` is kept under `key`."""
    return _packed(function(home.model, **arguments), home, key)


def use(
    home: Home,
    kind: type,
    arguments: Mapping[str, Any],
    method: Callable[..., Any],
    options: Mapping[str, Any],
    key: int,
) -> Any:
    """Calls `method` on the model's `Pruner` or `Regularizer`, which is made once."""
    home.owner = home.owner or kind(home.model, **arguments)
    return _packed(method(home.owner, **options), home, key)


def _packed(found: Any, home: Home, key: int) -> Any:
    if isinstance(found, Result):
        KEPT[key] = Home(found.model, found)
        return _made(found.model, home.model), summary(found)
    return _made(found, home.model) if isinstance(found, keras.Model) else found


def _made(model: Model, given: Model) -> Made:
    if (plans := lineage.plans(model, given)) is not None:
        return Made(plans, model.get_weights())
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := pathlib.Path(folder, "model.keras"))
        return Made((), (), path.read_bytes())


def summary(result: Result) -> Summary:
    """Returns what the parent shows of a result."""
    names = [each.name for each in dataclasses.fields(result) if each.compare]
    shown: dict[str, Any] = {"text": str(result), "html": result._repr_html_()}
    shown["quantization"] = result.quantization
    return Summary({name: getattr(result, name) for name in names if name != "model"}, shown)


def export(home: Home, path: str | os.PathLike[str]) -> Any:
    """Does `Result.export`."""
    return home.owner.export(path)


def describe(regularizer: Regularizer) -> dict[str, Any]:
    """Returns all that a regularizer needs in training."""
    model, analysis = parts_of(regularizer)
    dense = DenseTerm(analysis)
    return {
        "term": program.record(dense.term, model.weights),
        "cost": program.record(dense.cost, model.weights),
        "frozen": regularizer.frozen,
        "score": regularizer.score,
        "needs": analysis.ranking.scoring.needs,
        "full_cost": analysis.full_cost,
        "unit": analysis.unit,
    }
