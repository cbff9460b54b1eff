"""What `prune` and `shrink` return."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.table import Table

from morphtools._util import amounts, tables
from morphtools.channels.structure import Structure
from morphtools.costs.measured_time import NANOSECONDS, Timing
from morphtools.costs.registry import COSTS, is_measured
from morphtools.errors import amount
from morphtools.keras_compat.protocols import Model
from morphtools.selection.analysis import Frozen


class Spending(NamedTuple):
    """One cost before and after a cut, and its budget as an absolute number, if it had one."""

    before: float
    after: float
    budget: float | None


class Point(NamedTuple):
    """One model that `max_drop` tried: its cost as a share and as a number, and its metrics."""

    share: float
    cost: float
    metrics: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Result:
    """A smaller model, and what making it changed.

    Attributes:
        model: The model that was given, smaller: of its class, with its methods and preprocessor.
        structure: The channels that each layer kept.
        cost_before: The cost of the model that was given.
        cost_after: The cost of `model`.
        budget: The upper bound on the cost, as an absolute number, if there was one.
        frozen: The channels that could not be pruned: their `layers`, `reason` and `cost_share`.
        output_shift: How far the cut moved the outputs: the largest change of an output, over
            that output's largest magnitude. Around 1e-6 or less means that it changed nothing.
        metrics_before: The given model's loss and metrics on the validation data.
        metrics_after: The same for `model`.
        history: From `shrink`, the loss, metrics, cost and strength of each epoch.
        costs: By name, the `before`, `after` and `budget` of each cost that had a budget.
        score: What ranked the channels.
        timing: Under the cost "time", the `runtime`, the seconds `before` and `after`, and the
            `spread` of their ratio.
        held_out: From `prune` with data, on how many examples that were not fitted the shift was
            measured.
        metric: With `max_drop`, the name of the metric that it bounds.
        curve: With `max_drop`, the `share`, `cost` and `metrics` of each model tried, by cost.
    """

    model: Model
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
    score: str = ""
    timing: Timing | None = None
    held_out: int = 0
    metric: str = ""
    curve: Sequence[Point] = ()

    def _repr_html_(self) -> str:
        summary = tables.html(summary_table(self))
        summary += tables.html(curve_table(self)) if self.curve else ""
        return summary + self.structure._repr_html_() + tables.paragraphs(remarks(self))


def remarks(result: Result) -> list[str]:
    """Returns the lines that go under a result's tables."""
    where = f", on {result.held_out} examples that were not fitted" if result.held_out else ""
    shift = f"The cut moved the outputs by {result.output_shift:.1e}, relative{where}."
    ranked = [f"The channels were ranked by {result.score}."] if result.score else []
    return [shift, *ranked, *(f"Kept whole: {each}." for each in result.frozen)]


def summary_table(
    result: Result, unit: str = "", params_before: int | None = None, data: str = "validation"
) -> Table:
    """Returns the costs and metrics before and after. `unit` is for a result with no budget."""
    summary = tables.table("", "Before", "After", "Change", "Budget")
    costs = [
        (COSTS[name].unit, each) for name, each in result.costs.items() if not is_measured(name)
    ]
    if result.timing is not None:
        summary.add_row(*_time_row(result.timing, result.costs.get("time")))
    only = unit, Spending(result.cost_before, result.cost_after, result.budget)
    for name, (before, after, budget) in costs or ([] if result.timing else [only]):
        label = name if name == "FLOPs" else f"Cost ({name})" if name else "Cost"
        summary.add_row(label, *_change(before, after), "" if budget is None else amount(budget))
    if params_before is not None:
        summary.add_row("Parameters", *_change(params_before, result.model.count_params()))
    for name, old in result.metrics_before.items():
        new, label = result.metrics_after[name], f"{data.capitalize()} {name}"
        if name.endswith("accuracy"):
            summary.add_row(label, f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.2f} points")
        else:
            summary.add_row(label, f"{old:.4g}", f"{new:.4g}", f"{new - old:+.2g}")
    return summary


def curve_table(result: Result) -> Table:
    """Returns the models that `max_drop` tried."""
    curve = tables.table("Budget", "Cost", result.metric, "")
    for share, cost, metrics in result.curve:
        chosen = "chosen" if cost == result.cost_after else ""
        curve.add_row(f"{share:.3f}", amount(cost), f"{metrics[result.metric]:.4g}", chosen)
    return curve


def _time_row(timing: Timing, spending: Spending | None) -> list[str]:
    times = (amounts.duration(each * NANOSECONDS) for each in (timing.before, timing.after))
    change = f"{timing.after / timing.before:.1%} ± {timing.spread:.1%} left"
    budget = amounts.duration(spending.budget) if spending and spending.budget else ""
    return [f"Time on {timing.runtime}", *times, change, budget]


def _change(before: float, after: float) -> tuple[str, str, str]:
    return amount(before), amount(after), f"{after / (before or 1):.1%} left"
