"""The given model's metrics on labelled data, and which way each is better."""

import functools
import math
from collections.abc import Mapping

from morphtools._util.figures import Figure
from morphtools.data import validation
from morphtools.data.sources import DataSource
from morphtools.data.validation import Validation
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model
from morphtools.surgery import surgery


class Baseline:
    """Evaluates a copy of a model, whose own metrics must keep their state."""

    def __init__(self, model: Model, data: Validation, whole: Validation | None = None) -> None:
        self._copy, self.data, self._whole = model, data, whole or data

    @classmethod
    def of(cls, model: Model, source: DataSource) -> "Baseline":
        """Takes the given model, and `validation_data`."""
        copy = surgery.copy(model).model
        return cls(copy, validation.read(copy, source))

    def half(self, which: int) -> "Baseline":
        """Returns that on one half of the examples."""
        return Baseline(self._copy, self.data.half(which), self.data)

    @functools.cached_property
    def metrics(self) -> Mapping[str, Figure]:
        """The loss and the metrics."""
        return self.data.evaluate(self._copy)

    def check(self) -> None:
        """Raises unless the loss is a number."""
        if not math.isfinite(loss := self.metrics.get("loss", 0)):
            raise MorphtoolsError(
                f"The loss on validation_data is {loss}. Check the data and its labels for NaN, "
                "and that the labels are those of the model's outputs."
            )

    def first_metric(self) -> str:
        """Returns the name of the first that was compiled, or else of the loss."""
        metrics = self.metrics
        results = ((each.name, each.result()) for each in self._copy.metrics)
        names = (n for name, got in results for n in (got if isinstance(got, Mapping) else [name]))
        others = (name for name in names if name in metrics and name not in self._losses())
        return next(others, "loss" if "loss" in metrics else min(metrics))

    def direction(self, name: str) -> int:
        """Returns 1 if a higher metric is better, -1 if a lower one is, and 0 if nothing tells.

        The model does worse where each example has another's label.
        """
        figure = self.metrics[name]
        if math.isnan(figure):
            raise MorphtoolsError(
                f"The given model's {name} on validation_data is NaN, so max_drop cannot bound it. "
                'Mend that metric, or name another, such as metric="loss".'
            )
        if name in self._losses():
            return -1
        if (mixed := self._whole.mislabelled()) is None:
            return 0
        chance = mixed.evaluate(self._copy)[name]
        return int(chance.interval[1] < figure) - int(chance.interval[0] > figure)

    def _losses(self) -> set[str]:
        """Returns the keys under which Keras itself reports what it minimizes."""
        outputs = getattr(self._copy, "output_names", None) or ()
        losses = getattr(self._copy, "loss", None)
        names = [*outputs, *(losses if isinstance(losses, Mapping) else ())]
        return {"loss", *(f"{name}_loss" for name in names)}
