"""Shows the phases of a long call on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


class ProgressBar:
    """A bar for each phase on a terminal or in a notebook, and elsewhere a line."""

    def __init__(self, verbose: bool) -> None:
        self._console = Console(stderr=True, highlight=False, quiet=not verbose)

    def say(self, text: str) -> None:
        """Shows a line of text."""
        self._console.print(text, markup=False, soft_wrap=True)

    @contextlib.contextmanager
    def phase(self, title: str) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes each share of the phase's work that is done."""
        if self._console.quiet or not (self._console.is_terminal or self._console.is_jupyter):
            self.say(f"{title}.")
            yield lambda share: None
            return
        columns = (
            progress.TextColumn("{task.description:<32}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=self._console) as bar:
            task = bar.add_task(title, total=1)
            yield lambda share: bar.advance(task, share)
            bar.update(task, completed=1)
