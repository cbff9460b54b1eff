"""Evaluates models on labelled data, as `evaluate` does."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError, cause_of, look_up
from morphtools.keras_compat.protocols import Model
from morphtools.surgery import optimizer_state

_LOWER = r"loss|error|entropy|perplexity|hinge|divergence|poisson|cosh|false_|(^|_)r?m[as][pl]?e\b"
_HIGHER = r"acc|auc|precision|recall|f1|fbeta|iou|io_u|r2|true_|cosine|sensitivity|specificity"


class Validation:
    """The data, and the given model's metrics on it.

    Attributes:
        before: The given model's loss and metrics.
    """

    def __init__(self, model: Model, data: Any) -> None:
        self.check_compiled(model)
        is_endless = isinstance(data, tf.data.Dataset) and (
            data.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        if is_endless or isinstance(data, Iterator):
            raise MorphtoolsError(
                "validation_data is read several times, to its end. Pass arrays, a PyDataset or "
                "a dataset that does not repeat."
            )
        is_split = isinstance(data, tuple | list) and 1 <= len(data) <= 3
        self._parts = keras.utils.unpack_x_y_sample_weight(tuple(data) if is_split else (data,))
        arrays = (each for each in keras.tree.flatten(self._parts) if isinstance(each, np.ndarray))
        for array in arrays:
            if not array.size:
                raise MorphtoolsError("validation_data is empty.")
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise MorphtoolsError("validation_data holds NaN or infinity.")
        self.before: dict[str, float] = {}
        self._compiled: list[str] = []

    @staticmethod
    def check_compiled(model: Model) -> None:
        """Raises unless a model can be evaluated."""
        if not optimizer_state.is_compiled(model):
            raise MorphtoolsError(
                f"validation_data is for the model's loss and metrics, and {model.name!r} is not "
                "compiled. Call model.compile(loss=..., metrics=...) first."
            )

    def start(self, copy: Model) -> None:
        """Evaluates a copy of the given model, whose own metrics must keep their state."""
        self.before = self.evaluate(copy)
        if not math.isfinite(self.before.get("loss", 0)):
            raise MorphtoolsError(
                f"The loss on validation_data is {self.before['loss']}. Check the data and its "
                "labels for NaN, and that the labels are those of the model's outputs."
            )
        results = ((each.name, each.result()) for each in copy.metrics)
        names = (n for name, got in results for n in (got if isinstance(got, Mapping) else [name]))
        self._compiled = [n for n in names if n in self.before and not n.endswith("loss")]

    def evaluate(self, model: Model) -> dict[str, float]:
        """Returns a model's loss and metrics. One with a value for each class is averaged."""
        x, y, weights = self._parts
        try:
            found = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
        except (TypeError, ValueError, tf.errors.OpError) as error:
            raise MorphtoolsError(
                f"Model {model.name!r} cannot be evaluated on validation_data, which must be "
                f"(x, y) or a batched dataset of such pairs: {cause_of(error)}"
            ) from error
        if not found:
            raise MorphtoolsError("validation_data is empty.")
        return {name: float(np.mean(value)) for name, value in found.items()}

    def metric(self, name: str | None) -> str:
        """Returns `name`, or by default the first compiled metric, or else the loss."""
        if name is None:
            return next(iter(self._compiled), "loss" if "loss" in self.before else min(self.before))
        look_up("metric", name, self.before)
        return name


def direction(metric: str) -> int:
    """Returns 1 if higher is better, -1 if lower is, and 0 if the name does not tell."""
    name = metric.lower()
    return -1 if re.search(_LOWER, name) else 1 if re.search(_HIGHER, name) else 0
