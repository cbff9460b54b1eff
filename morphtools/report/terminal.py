"""The tables that the command prints."""

from rich.console import Console

from morphtools.channels.structure import widths_table
from morphtools.costs.registry import COSTS
from morphtools.pruning.result import Result, curve_table, remarks, summary_table


def print_result(result: Result, cost: str, params_before: int, data: str = "validation") -> None:
    """Prints a cut. `cost` names the cost to show if there was no budget."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(widths_table(result.structure))
    if result.curve:
        console.print(curve_table(result))
    console.print(summary_table(result, COSTS[cost].unit, params_before, data))
    for line in remarks(result):
        console.print(line, soft_wrap=True)
