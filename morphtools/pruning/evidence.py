"""Reads a pruner's data, and deals it out: some to fit on, and other examples to judge by."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

from morphtools.calibration import data_checks
from morphtools.data import contents, examples, validation
from morphtools.data.examples import Examples
from morphtools.data.feed import VALIDATION
from morphtools.data.sources import DataSource
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model

# The most examples of `data` that are set aside for a report, and for a search.
_MOST_TO_REPORT, _MOST_TO_SEARCH = 1024, 4096


class Parts(NamedTuple):
    """Examples to fit on, and those to measure fidelity on. Either may be missing."""

    fitted: Examples | None
    judged: Examples | None


class Evidence:
    """Reads nothing until it is asked."""

    def __init__(self, model: Model, data: object, validation_data: object) -> None:
        self._model, self._data, self._validation_data = model, data, validation_data
        self.has_data, self.has_validation = data is not None, validation_data is not None
        self._parts: dict[bool, Parts] = {}

    @functools.cached_property
    def examples(self) -> Examples | None:
        """All of `data` that was read."""
        data = self._data
        is_read = data is None or isinstance(data, Examples)
        return data if is_read else examples.read(self._model, data)  # type: ignore[return-value]

    def parts(self, searches: bool = False) -> Parts:
        """A search on fidelity alone needs far more examples than a report, and takes half."""
        searches = searches and self._independent is None
        if searches not in self._parts:
            self._parts[searches] = self._split(searches)
        return self._parts[searches]

    def problems(self) -> list[str]:
        """Returns warnings about the number of examples."""
        found = self.examples
        return list(data_checks.too_few(found.distinct().count, found.count)) if found else []

    @functools.cached_property
    def source(self) -> tuple[DataSource, bool]:
        """`validation_data`, and whether it has labels."""
        return validation.source_of(self._model, self._validation_data)

    @property
    def has_metrics(self) -> bool:
        """Whether `evaluate` takes `validation_data`, as a step of the user's may unlabelled."""
        if not self.has_validation or not libraries.is_compiled(self._model):
            return False
        has_own_loss = any(libraries.is_own(self._model, s) for s in ("test_step", "compute_loss"))
        return self.source[1] or (has_own_loss and not getattr(self._model, "loss", None))

    @functools.cached_property
    def is_fitted(self) -> bool:
        """Whether `validation_data` repeats examples of `data`."""
        if self.examples is None or not self.has_validation:
            return False
        return self._data is self._validation_data or contents.overlap(
            contents.inputs_of(self.source[0]) if self.validation is None else self.validation.keys,
            self.examples.keys,
        )

    @functools.cached_property
    def validation(self) -> Examples | None:
        """The inputs of `validation_data`."""
        if not self.has_validation:
            return None
        source, only_evaluate_takes = self.source[0], [MorphtoolsError] * self.has_metrics
        with contextlib.suppress(*only_evaluate_takes):
            return examples.read(self._model, source, argument=VALIDATION)
        return None

    @property
    def _independent(self) -> Examples | None:
        return None if self.is_fitted else self.validation

    def _split(self, searches: bool) -> Parts:
        judged = self._independent
        if self.examples is None or isinstance(self._data, Examples):
            return Parts(self.examples, judged)
        fitted = self.examples.distinct()
        if judged is not None:
            # A few duplicates are no reason to give the validation data up, nor to count them.
            is_new = ~np.isin(contents.joined(judged.keys), contents.joined(fitted.keys))
            return Parts(fitted, judged.only(is_new))
        if fitted.count < 3:
            return Parts(fitted, None)
        if searches:
            return Parts(*fitted.split(min(fitted.count // 2, _MOST_TO_SEARCH)))
        return Parts(*fitted.split(min(examples.a_tenth(fitted.count), _MOST_TO_REPORT)))
