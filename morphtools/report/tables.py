"""The tables that the command prints."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from morphtools.channels.structure import Structure
from morphtools.errors import amount


def print_run(metrics: Mapping[str, Any], structure: Structure) -> None:
    """Prints a run, from the content of its metrics file and its structure."""
    console = Console(highlight=False, markup=False)

    widths = _table("Layer", "Before", "After")
    for name, width in structure.items():
        widths.add_row(Text(name), str(structure.original[name]), str(width))
    console.print(widths)

    before, after = metrics["before"], metrics["after"]
    cost_label = "FLOPs" if metrics["cost"] == "flops" else f"Cost ({metrics['unit']})"
    summary = _table("", "Before", "After", "Change")
    for label, key in ((cost_label, "cost"), ("Parameters", "params")):
        share = f"{after[key] / before[key]:.1%} left"
        summary.add_row(label, amount(before[key]), amount(after[key]), share)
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


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(first, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table
