"""The tables that the command prints."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from morphtools._tables import table
from morphtools.channels.structure import Structure
from morphtools.costs.kinds import COSTS
from morphtools.errors import amount
from morphtools.pruning.result import Result, Spending


def print_run(metrics: Mapping[str, Any], structure: Structure) -> None:
    """Prints a run, from the content of its metrics file and its structure."""
    console = Console(highlight=False, markup=False)

    console.print(_widths(structure))

    before, after = metrics["before"], metrics["after"]
    cost_label = "FLOPs" if metrics["cost"] == "flops" else f"Cost ({metrics['unit']})"
    summary = table("", "Before", "After", "Change")
    for label, key in ((cost_label, "cost"), ("Parameters", "params")):
        summary.add_row(label, *_change(before[key], after[key]))
    for name, old in before["metrics"].items():
        new, label = after["metrics"][name], f"{metrics['evaluated_on'].capitalize()} {name}"
        if old is None or new is None:
            continue
        if name.endswith("accuracy"):
            summary.add_row(label, f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.2f} points")
        else:
            summary.add_row(label, f"{old:.4g}", f"{new:.4g}", f"{new - old:+.2g}")
    console.print(summary)

    console.print(f"The budget was {amount(metrics['budget'])} {metrics['unit']}.")
    console.print(f"The cut moved the outputs by {metrics['output_shift']:.1e}, relative.")


def print_cut(result: Result, cost: str, params_before: int) -> None:
    """Prints what `prune` did. `cost` names the one that a result with no budget speaks of."""
    console = Console(highlight=False, markup=False)
    console.print(_widths(result.structure))
    summary = table("", "Before", "After", "Change", "Budget")
    costs = result.costs or {cost: Spending(result.cost_before, result.cost_after, None)}
    for name, (before, after, budget) in costs.items():
        label = "FLOPs" if name == "flops" else f"Cost ({COSTS[name].unit})"
        summary.add_row(label, *_change(before, after), "" if budget is None else amount(budget))
    summary.add_row("Parameters", *_change(params_before, result.model.count_params()))
    console.print(summary)
    console.print(f"The cut moved the outputs by {result.output_shift:.1e}, relative.")
    for frozen in result.frozen:
        console.print(f"Kept whole: {frozen}.", soft_wrap=True)


def _widths(structure: Structure) -> Table:
    widths = table("Layer", "Before", "After")
    for name, width in structure.items():
        widths.add_row(Text(name), str(structure.original[name]), str(width))
    return widths


def _change(before: float, after: float) -> tuple[str, str, str]:
    return amount(before), amount(after), f"{after / (before or 1):.1%} left"
