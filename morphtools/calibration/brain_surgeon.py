"""Optimal Brain Surgeon (Hassibi and Stork, 1993), for channels that span several rows.

With H the second moment of a product's inputs, P its inverse and G the second moment of the
gradients at its outputs, removing the rows S of the kernel W and refitting the others raises the
loss in proportion to trace(inv(P[S, S]) W[S] G W[S]').
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

_DAMPING = 0.01
# Each round removes this share of the channels, chosen one by one among twice as many.
_ROUND_SHARE, _SMALLEST_ROUND = 1 / 24, 8


@dataclasses.dataclass(frozen=True)
class Block:
    """The rows of one kernel that may still go.

    Attributes:
        inverse: P.
        weights: W times a square root of G.
        channels: The channel of each row.
    """

    inverse: np.ndarray
    weights: np.ndarray
    channels: np.ndarray

    @classmethod
    def of(
        cls, inputs: np.ndarray, kernel: np.ndarray, gradients: np.ndarray, channels: np.ndarray
    ) -> "Block":
        """Takes H, W and G. The channel of a row that must stay is -1."""
        damping = _DAMPING * (np.trace(inputs) / len(inputs) or np.finfo(np.float32).tiny)
        inputs[np.diag_indices_from(inputs)] += damping
        values, vectors = np.linalg.eigh(gradients)
        root = vectors * np.sqrt(np.maximum(values, 0))
        return cls(np.linalg.inv(inputs), kernel @ root, channels).only(channels >= 0)

    def only(self, rows: np.ndarray) -> "Block":
        """Returns the block in which the rows outside a mask stay for good."""
        if rows.all():
            return self
        return Block(self.inverse[rows][:, rows], self.weights[rows], self.channels[rows])

    def without(self, rows: np.ndarray) -> "Block":
        """Returns the block after the rows of a mask have gone, and the others were refitted."""
        if not rows.any():
            return self
        gone, rest = self.inverse[rows], self.only(~rows)
        shares = np.linalg.solve(gone[:, rows], gone[:, ~rows]).T
        np.subtract(rest.inverse, shares @ gone[:, ~rows], out=rest.inverse)
        np.subtract(rest.weights, shares @ self.weights[rows], out=rest.weights)
        return rest

    def add_harms(self, harms: np.ndarray) -> None:
        """Adds what removing each channel alone would do."""
        order = np.argsort(self.channels, kind="stable")
        found, starts, counts = np.unique(self.channels[order], True, return_counts=True)
        for count in set(counts.tolist()):
            rows = order[starts[counts == count, None] + np.arange(count)]
            weights = self.weights[rows]
            squares = weights @ weights.swapaxes(1, 2)
            inverses = self.inverse[rows[:, :, None], rows[:, None]]
            harms[found[counts == count]] += np.linalg.solve(inverses, squares).trace(0, 1, 2)


def harms_in_turn(blocks: Sequence[Block], extra: np.ndarray) -> np.ndarray:
    """Removes all channels, the least harmful first, and returns the harm of each at its turn.

    Args:
        blocks: Their channels count from 0.
        extra: Each channel's harm elsewhere.

    Returns:
        Harms that rise with the turns, so that sorting them gives the order.
    """
    is_left, turns, harms = np.ones(len(extra), bool), [], []
    size = max(_SMALLEST_ROUND, math.ceil(len(extra) * _ROUND_SHARE))
    while is_left.any():
        is_tried = np.zeros_like(is_left)
        is_tried[np.argsort(_harms(blocks, extra, is_left), kind="stable")[: 2 * size]] = True
        is_tried &= is_left
        tried = [block.only(is_tried[block.channels]) for block in blocks]
        for _ in range(min(size, is_left.sum())):
            now = _harms(tried, extra, is_tried)
            turns.append(channel := int(now.argmin()))
            harms.append(now[channel])
            is_tried[channel] = is_left[channel] = False
            tried = [block.without(block.channels == channel) for block in tried]
        blocks = [block.without(~is_left[block.channels]) for block in blocks]
    rising = np.maximum.accumulate(np.maximum(harms, np.finfo(np.float32).tiny))
    return (rising * (1 + 1e-9 * np.arange(len(rising))))[np.argsort(turns)]


def _harms(blocks: Sequence[Block], extra: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    harms = np.where(is_candidate, extra, np.inf)
    for block in blocks:
        block.add_harms(harms)
    return harms
