"""Optimal Brain Surgeon (Hassibi and Stork, 1993), for channels that span several rows.

With H the second moment of a product's inputs, P its inverse and G the second moment of the
gradients at its outputs, removing the rows S of the kernel W and refitting the others raises the
loss in proportion to trace(inv(P[S, S]) W[S] G W[S]').
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
from scipy.linalg import blas

from morphtools.calibration.moments import mirrored

# Shares of the mean diagonal: for H, and against rounding in G.
DAMPING, _JITTER = 0.01, 1e-3
# Each round removes this share of the channels, chosen one by one among twice as many.
_ROUND_SHARE, _SMALLEST_ROUND = 1 / 24, 8


@dataclasses.dataclass(frozen=True)
class Block:
    """The rows of one kernel that may still go.

    Attributes:
        inverse: P.
        weights: W times a square root of G.
        channels: The channel of each row, or -1 for one that has gone or must stay.
    """

    inverse: np.ndarray
    weights: np.ndarray
    channels: np.ndarray

    @classmethod
    def of(
        cls, inputs: np.ndarray, kernel: np.ndarray, gradients: np.ndarray, channels: np.ndarray
    ) -> "Block":
        """Takes H, W and G. The channel of a row that must stay is -1."""
        root = scipy.linalg.cholesky(_damped(gradients, _JITTER), lower=True, check_finite=False)
        # The transpose is the same matrix, in the order in which LAPACK needs no copy.
        factor = scipy.linalg.cholesky(_damped(inputs, DAMPING).T, False, True, False)
        upper = scipy.linalg.lapack.dpotri(factor, overwrite_c=True)[0]
        inverse = mirrored(upper)
        return cls(inverse, np.ascontiguousarray(kernel @ root), channels.copy()).compact()

    def only(self, rows: np.ndarray) -> "Block":
        """Returns a copy in which the rows outside a mask stay for good."""
        kept = np.flatnonzero(rows & (self.channels >= 0))
        return Block(self.inverse[np.ix_(kept, kept)], self.weights[kept], self.channels[kept])

    def compact(self) -> "Block":
        """Returns the block without the rows that have gone, once they are worth a copy."""
        is_left = self.channels >= 0
        return self.only(is_left) if is_left.sum() < 0.6 * len(is_left) else self

    def remove(self, rows: np.ndarray) -> None:
        """Takes the rows of a mask out in place, and refits the others."""
        rows = rows & (self.channels >= 0)
        if rows.any():
            gone = self.inverse[rows]
            shares = np.linalg.inv(gone[:, rows]) @ gone
            for matrix in (self.weights, self.inverse):
                blas.dgemm(-1, matrix[rows].T, shares.T, 1, matrix.T, trans_b=1, overwrite_c=1)
            self.channels[rows] = -1

    def add_harms(self, harms: np.ndarray) -> None:
        """Adds what removing each channel alone would do."""
        order = np.argsort(self.channels, kind="stable")[(self.channels < 0).sum() :]
        found, starts, counts = np.unique(self.channels[order], True, return_counts=True)
        for count in set(counts.tolist()):
            rows = order[starts[counts == count, None] + np.arange(count)]
            weights = self.weights[rows]
            squares = weights @ weights.swapaxes(1, 2)
            inverses = self.inverse[rows[:, :, None], rows[:, None]]
            harms[found[counts == count]] += np.linalg.solve(inverses, squares).trace(0, 1, 2)


def _damped(moment: np.ndarray, share: float) -> np.ndarray:
    mean = max(np.trace(moment) / len(moment), np.finfo(np.float32).tiny)
    moment[np.diag_indices_from(moment)] += share * mean
    return moment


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
            for block in tried:
                block.remove(block.channels == channel)
        for block in blocks:
            block.remove(~is_left[block.channels])
        blocks = [block.compact() for block in blocks]
    rising = np.maximum.accumulate(np.maximum(harms, np.finfo(np.float32).tiny))
    return (rising * (1 + 1e-9 * np.arange(len(rising))))[np.argsort(turns)]


def _harms(blocks: Sequence[Block], extra: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    harms = np.where(is_candidate, extra, np.inf)
    for block in blocks:
        block.add_harms(harms)
    return harms
