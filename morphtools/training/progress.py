"""Shows how a run is going: as a bar or a line for each epoch, and in TensorBoard."""

from collections.abc import Mapping
from types import TracebackType

from rich import progress
from rich.console import Console

from morphtools.report.tensorboard import Scalars


class Progress:
    """Writes to standard error, unless `verbose` is false. Use it as a context manager."""

    def __init__(
        self, epochs: int, steps_per_epoch: int, verbose: bool, log_dir: str | None, tag: str = ""
    ) -> None:
        self._scalars = None if log_dir is None else Scalars(log_dir, tag)
        self._epochs, self._steps_per_epoch, self.is_verbose = epochs, steps_per_epoch, verbose
        self._console = Console(stderr=True, highlight=False)
        self._has_bar = self._console.is_terminal or self._console.is_jupyter
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not (verbose and self._has_bar),
        )
        self._task = self._bar.add_task("", total=epochs * steps_per_epoch)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._scalars:
            self._scalars.close()

    def record(self, steps: int, values: Mapping[str, float]) -> None:
        """Writes scalars for TensorBoard, if there is a folder for them."""
        if self._scalars:
            self._scalars.write(steps, values)

    def say(self, text: str) -> None:
        """Shows a line of text."""
        if self.is_verbose:
            self._console.print(text, markup=False, soft_wrap=True)

    def update(self, steps: int, logs: Mapping[str, float], note: str = "") -> None:
        """Shows the logs as they are after `steps` steps, followed by `note`."""
        epoch, rest = divmod(steps, self._steps_per_epoch)
        figures = [f"{name} {value:.3f}" for name, value in logs.items()]
        text = "  ".join([f"epoch {epoch + bool(rest)}/{self._epochs}", *figures, note]).rstrip()
        self._bar.update(self._task, completed=steps, description=text)
        if not self._has_bar and not rest:
            self.say(text)
