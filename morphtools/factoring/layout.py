"""Sees a kernel as the matrix whose low rank gives one form of split.

By channels that is the kernel itself (Zhang et al., arXiv 1505.06798). By axes, its rows are one
column of the window, and its columns are the outputs at each such column (Jaderberg et al., 2014).
"""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    """The taps of the first factor and of the second. By channels both count as 1."""

    lead: int
    trail: int

    def shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        """Returns that of `folded`."""
        return inputs // self.trail, outputs * self.trail

    def folded(self, kernel: np.ndarray) -> np.ndarray:
        """Takes (input, output)."""
        taps = kernel.reshape(self.lead, self.trail, -1, kernel.shape[1])
        return taps.swapaxes(1, 2).reshape(self.shape(*kernel.shape))

    def unfolded(self, matrix: np.ndarray) -> np.ndarray:
        """Undoes `folded`."""
        outputs = matrix.shape[1] // self.trail
        return (
            matrix.reshape(self.lead, -1, self.trail, outputs).swapaxes(1, 2).reshape(-1, outputs)
        )

    def columns(self, patches: np.ndarray) -> np.ndarray:
        """Turns (row, input) into (row, column of the window, what the first factor reads)."""
        taps = patches.reshape(len(patches), self.lead, self.trail, -1)
        return taps.swapaxes(1, 2).reshape(len(patches), self.trail, -1)

    def through(self, patches: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Returns what the second factor reads, as (row, input)."""
        return (self.columns(patches).reshape(-1, len(first)) @ first).reshape(len(patches), -1)

    def joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the kernel that two factors amount to. Each is (input, output)."""
        return self.unfolded(first @ Layout(1, self.trail).folded(second))

    def by_column(self, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divides the moment of patches into that of one column, and that between the columns."""
        size = len(second) // self.trail
        blocks = second.reshape(2 * (self.lead, self.trail, size // self.lead))
        between = np.einsum("aicajc->ij", blocks, dtype=np.float64)
        within = np.einsum("aicbid->acbd", blocks).reshape(size, size)
        return within / self.trail, between
