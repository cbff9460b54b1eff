"""Shows the progress of a long call on standard error."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress
from rich.console import Console

from morphtools.errors import printable


class ProgressBar:
    """A bar for each phase on a terminal or in a notebook, and elsewhere a line."""

    def __init__(self, verbose: bool) -> None:
        self._console = Console(stderr=True, highlight=False, quiet=not verbose)
        self.is_drawn = verbose and (self._console.is_terminal or self._console.is_jupyter)

    def say(self, text: str) -> None:
        """Shows a line of text."""
        self._console.print(printable(text), markup=False, emoji=False, soft_wrap=True)

    @contextlib.contextmanager
    def phase(self, title: str) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes each share of the phase's work that is done."""
        if not self.is_drawn:
            self.say(f"{title}.")
        with self.bar(title) as update:
            yield lambda share: update(advance=share)
            update(completed=1)

    @contextlib.contextmanager
    def bar(self, title: str) -> Iterator[Callable[..., None]]:
        """Yields a function that takes `advance` or `completed`, up to 1, and a `description`."""
        columns = (
            progress.BarColumn(bar_width=None),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            progress.TextColumn("{task.description:<32}", markup=False),
        )
        bar = progress.Progress(*columns, console=self._console)
        task = bar.add_task(printable(title), total=1)

        def update(description: str = title, **amounts: Any) -> None:
            bar.update(task, description=printable(description), **amounts)

        with bar if self.is_drawn else contextlib.nullcontext():
            yield update
