"""Shows how a run is going: as a bar or a line for each epoch, and in TensorBoard."""

import contextlib
from collections.abc import Mapping

from morphtools._util.progress_bar import ProgressBar
from morphtools._util.tensorboard import Scalars


class Progress(contextlib.ExitStack):
    """Writes to standard error, unless `verbose` is false. Use it as a context manager."""

    def __init__(
        self, epochs: int, steps_per_epoch: int, verbose: bool, log_dir: str | None, tag: str = ""
    ) -> None:
        super().__init__()
        self._epochs, self._steps_per_epoch, self.is_verbose = epochs, steps_per_epoch, verbose
        self._shown = ProgressBar(verbose)
        self._scalars = None if log_dir is None else Scalars(log_dir, tag)
        if self._scalars:
            self.callback(self._scalars.close)
        self._update = self.enter_context(self._shown.bar(""))

    def record(self, steps: int, values: Mapping[str, float]) -> None:
        """Writes scalars for TensorBoard, if there is a folder for them."""
        if self._scalars:
            self._scalars.write(steps, values)

    def say(self, text: str) -> None:
        """Shows a line of text."""
        self._shown.say(text)

    def update(self, steps: int, logs: Mapping[str, float], note: str = "") -> None:
        """Shows the logs as they are after `steps` steps, followed by `note`."""
        epoch, rest = divmod(steps, self._steps_per_epoch)
        figures = [f"{name} {value:.3f}" for name, value in logs.items()]
        text = "  ".join([f"epoch {epoch + bool(rest)}/{self._epochs}", *figures, note]).rstrip()
        self._update(completed=steps / (self._epochs * self._steps_per_epoch), description=text)
        if not self._shown.is_drawn and not rest:
            self.say(text)
