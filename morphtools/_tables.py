"""Tables for a terminal."""

import io

from rich import box
from rich.console import Console
from rich.table import Table


def table(first: str, *numbers: str) -> Table:
    """Returns a table with a column of names and columns of numbers."""
    empty = Table(box=box.SIMPLE_HEAD)
    empty.add_column(first, overflow="fold")
    for heading in numbers:
        empty.add_column(heading, justify="right", no_wrap=True)
    return empty


def text(filled: Table) -> str:
    """Renders a table as plain text, as wide as it needs to be."""
    out = io.StringIO()
    Console(
        file=out, width=400, markup=False, emoji=False, force_jupyter=False, color_system=None
    ).print(filled)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines() if line.strip())
