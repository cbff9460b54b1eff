"""What `prune` and `shrink` return."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from morphtools.channels.structure import Structure
from morphtools.regularizers.analysis import Frozen


class Spending(NamedTuple):
    """One cost before and after a cut, and its budget as an absolute number, if it had one."""

    before: float
    after: float
    budget: float | None


@dataclasses.dataclass(frozen=True)
class Result:
    """A smaller model, and what making it changed.

    Attributes:
        model: An ordinary Keras model that needs nothing from morphtools.
        structure: The channels that each layer kept.
        cost_before: The cost of the model that was given.
        cost_after: The cost of `model`.
        budget: The upper bound on the cost, as an absolute number, if there was one.
        frozen: The channels that could not be pruned: their `layers`, `reason` and `cost_share`.
        output_shift: How far the cut moved the outputs: the largest change of an output, over
            that output's largest magnitude. Around 1e-6 or less means that it changed nothing.
        metrics_before: From `shrink`, the given model's loss and metrics on the validation data.
        metrics_after: The same for `model`.
        history: From `shrink`, the loss, metrics, cost and strength of each epoch.
        costs: By name, the `before`, `after` and `budget` of each cost that had a budget.
    """

    model: Any
    structure: Structure
    cost_before: float
    cost_after: float
    budget: float | None
    frozen: Sequence[Frozen]
    output_shift: float
    metrics_before: Mapping[str, float] = dataclasses.field(default_factory=dict)
    metrics_after: Mapping[str, float] = dataclasses.field(default_factory=dict)
    history: Sequence[Mapping[str, float]] = ()
    costs: Mapping[str, Spending] = dataclasses.field(default_factory=dict)
