"""What `prune` and `shrink` return."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from morphtools._util import amounts, tables
from morphtools._util.figures import Figure
from morphtools.channels.structure import Structure, widths_table
from morphtools.costs.measured_time import NANOSECONDS, Timing
from morphtools.costs.registry import COSTS
from morphtools.errors import abridge, amount, printable
from morphtools.keras_compat.protocols import Model
from morphtools.outputs.fidelity import Fidelity, Judge
from morphtools.selection.analysis import Frozen
from morphtools.shipping import export
from morphtools.shipping.export import Exported, Shipment
from morphtools.shipping.file_kind import Recipe

_MOST_FROZEN = 3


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
        fidelity: How well `model` agrees with the given one, by keys such as "agreement". Each
            figure is a float with the attributes `examples` and `interval`.
        metrics_before: The given model's loss and metrics on the validation data, as such figures.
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
        evaluated_on: "validation", or "training" if the metrics are of examples that were fitted.
        caveat: Why the figures may flatter the model, if they may.
        warnings: What was warned of, about the data or the cut.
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
    evaluated_on: str = "validation"
    fidelity: Fidelity = dataclasses.field(default_factory=Fidelity)
    caveat: str = ""
    warnings: Sequence[str] = ()
    unit: str = ""
    params_before: int | None = None
    # Holds the examples that `fidelity` is of.
    judge: Judge | None = dataclasses.field(default=None, repr=False, compare=False)
    shipment: Shipment | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def quantization(self) -> Recipe | None:
        """With `quantize`, whether the `activations` are int8 too, and the `float_layers`."""
        return self.shipment.measured.recipe if self.shipment and self.shipment.measured else None

    def export(self, path: str | os.PathLike[str]) -> Exported:
        """Writes `model` as a .tflite, .onnx or .keras file, once that has run in its runtime.

        The file is quantized if the cut was. It holds no preprocessor, unless it is a .keras file,
        and no optimizer.

        Returns:
            Its `bytes`, its `seconds` for one batch, its `fidelity` to the given model, and the
            names of its `inputs` and `outputs`.

        Raises:
            MorphtoolsError: The runtime lacks an op, the file does not compute what the model
                does, or it is above a budget of bytes. Nothing is written then.
        """
        assert self.shipment is not None
        return export.export(self.model, self.shipment, self.judge, path)

    def __str__(self) -> str:
        return "\n".join([tables.text(summary_table(self)), *map(printable, remarks(self))])

    def _repr_html_(self) -> str:
        summary = tables.html(summary_table(self)) + tables.paragraphs(remarks(self))
        summary += tables.html(curve_table(self)) if self.curve else ""
        return summary + self.structure._repr_html_()


def print_result(result: Result) -> None:
    """Prints a cut, as the command does: its widths and its curve, and then what `print` shows."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(widths_table(result.structure))
    if result.curve:
        console.print(curve_table(result))
    console.print(str(result), soft_wrap=True)


def remarks(result: Result) -> list[str]:
    """Returns the lines that go under a result's table."""
    lines, found = result.shipment.remarks() if result.shipment else [], result.fidelity
    if found:
        length = f", of up to {found.length} positions" if found.length else ""
        padded = f" padded to {found.padded_length}" if found.padded_length != found.length else ""
        lines.append(
            f"Fidelity is to the given model, on {found.examples:,} examples{length}{padded}."
            + " Longer ones may lose more." * bool(length)
        )
    figures = [*found.values(), *result.metrics_after.values()]
    if counts := {e.examples for e in result.metrics_after.values() if isinstance(e, Figure)}:
        lines.append(f"The metrics are of {max(counts):,} examples.")
    if any(isinstance(each, Figure) for each in figures):
        lines[-1] += " Brackets hold 95% intervals."
    lines += filter(None, [result.caveat])
    where = f", on {result.held_out} examples that were not fitted" if result.held_out else ""
    if math.isfinite(result.output_shift):
        start = "Before quantizing, the cut" if result.quantization else "The cut"
        lines.append(f"{start} moved the outputs by {result.output_shift:.1e}, relative{where}.")
    else:
        lines.append("How far the cut moved the outputs is unknown.")
    lines += [f"The channels were ranked by {result.score}."] if result.score else []
    if splits := [f"{n} to {result.structure.describe_split(n)}" for n in result.structure.ranks]:
        lines.append(f"Factored into two thin layers: {abridge(splits)}.")
    frozen = sorted(result.frozen, key=lambda each: -each.cost_share)
    lines += [f"Kept whole: {each}." for each in frozen[:_MOST_FROZEN]]
    if len(frozen) > _MOST_FROZEN:
        lines.append(
            f"Other widths were kept whole, for {len(frozen) - _MOST_FROZEN} more reasons."
        )
    return [*lines, *(f"Warning: {each}" for each in result.warnings)]


def summary_table(result: Result, unit: str = "") -> Table:
    """Returns the costs and figures before and after. `unit` is for a result with no budget."""
    summary = tables.table("", "Before", "After", "Change", "Budget")
    timed = "time" if result.timing else None
    units = {name: kind.unit for name, kind in COSTS.items()}
    costs = [(units.get(name, name), each) for name, each in result.costs.items() if name != timed]
    if result.timing is not None:
        summary.add_row(*_time_row(result.timing, result.costs.get("time")))
    only = unit or result.unit, Spending(result.cost_before, result.cost_after, result.budget)
    for name, (before, after, budget) in costs or ([] if result.timing else [only]):
        label = name if name == "FLOPs" else f"Cost ({name})" if name else "Cost"
        summary.add_row(label, *_change(before, after), "" if budget is None else amount(budget))
    if result.params_before is not None:
        summary.add_row(
            "Parameters", *_change(result.params_before, result.model.count_params()), ""
        )
    for key, figure in result.fidelity.items():
        summary.add_row(f"Fidelity: {key}", "", _shown(figure, figure.is_share), "", "")
    for name, old in result.metrics_before.items():
        new, label = result.metrics_after[name], f"{result.evaluated_on.capitalize()} {name}"
        is_share = isinstance(new, Figure) and new.is_share and getattr(old, "is_share", True)
        change = f"{100 * (new - old):+.2f} points" if is_share else f"{new - old:+.2g}"
        change = "" if math.isnan(new - old) else change
        summary.add_row(label, _shown(old, is_share), _shown(new, is_share), change, "")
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


def _shown(figure: float, is_share: bool) -> str:
    if math.isnan(figure):
        return "undefined (NaN)"
    text = f"{figure:.2%}" if is_share else f"{figure:.4g}"
    if not isinstance(figure, Figure):
        return text
    low, high = (f"{100 * each:.1f}" if is_share else f"{each:.3g}" for each in figure.interval)
    return f"{text} [{low}, {high}]"


def _change(before: float, after: float) -> tuple[str, str, str]:
    return amount(before), amount(after), f"{after / (before or 1):.1%} left"
