"""Tables for a terminal, a notebook or a page."""

import io
from collections.abc import Iterable
from html import escape
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from morphtools.errors import printable


class _TextTable(Table):
    def add_row(self, *cells: object, **options: Any) -> None:
        super().add_row(*(Text(printable(cell)) for cell in cells), **options)


def table(first: str, *numbers: str) -> Table:
    """Returns a table with a column of names and columns of numbers. Its cells stay text."""
    empty = _TextTable(box=box.SIMPLE_HEAD)
    empty.add_column(first, overflow="fold")
    for heading in numbers:
        empty.add_column(Text(printable(heading)), justify="right", no_wrap=True)
    return empty


def html(filled: Table) -> str:
    """Renders a table as HTML, in which every cell stays text."""
    right = ' class="number" style="text-align: right"'
    aligns = [
        right if c.justify == "right" else ' style="text-align: left"' for c in filled.columns
    ]

    def row(tag: str, cells: Iterable[object]) -> str:
        pairs = zip(aligns, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{a}>{escape(str(cell))}</{tag}>' for a, cell in pairs)}</tr>"

    head = row("th", (column.header for column in filled.columns))
    body = (row("td", cells) for cells in zip(*(c.cells for c in filled.columns), strict=True))
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def paragraphs(lines: Iterable[object]) -> str:
    """Renders lines of text as HTML."""
    return "".join(f"<p>{escape(str(line))}</p>" for line in lines)


def text(filled: Table) -> str:
    """Renders a table as plain text, as wide as it needs to be."""
    out = io.StringIO()
    Console(file=out, width=400, force_jupyter=False, color_system=None).print(filled)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines() if line.strip())
