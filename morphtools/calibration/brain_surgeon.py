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

from morphtools.calibration import damping

# Shares of the mean diagonal: for H, and against rounding in G.
DAMPING, _JITTER = 0.01, 1e-3
# Each round removes this share of the channels, chosen one by one among twice as many.
_ROUND_SHARE, _SMALLEST_ROUND = 1 / 24, 8
_STRIP = 128
# A block with more rows is updated in single precision, which the damping leaves enough.
_LARGE = 512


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
        """Takes H, W and G. The channel of a row that must stay is -1.

        W may be several kernels side by side, which have the same H and G.
        """
        gradients = damped_gradients(gradients, _JITTER, kernel.reshape(-1, len(gradients)))
        root = scipy.linalg.cholesky(gradients, lower=True, check_finite=False)
        inputs = damped(inputs, DAMPING, damping.row_sizes(kernel.reshape(len(kernel), -1)))
        # The transpose is the same matrix, in the order in which LAPACK needs no copy.
        factor = scipy.linalg.cholesky(inputs.T, False, True, False)
        upper = scipy.linalg.lapack.dpotri(factor, overwrite_c=True)[0]
        weights = (kernel.reshape(-1, len(root)) @ root).reshape(len(kernel), -1)
        inverse = _mirrored(upper)
        if len(inverse) > _LARGE:  # Scaled, with the same harms, to stay within that range.
            scale = inverse.diagonal().mean()
            inverse, weights = (inverse / scale).astype("f4"), (weights / scale**0.5).astype("f4")
        return cls(inverse, weights, channels.copy()).compact()

    def only(self, rows: np.ndarray) -> "Block":
        """Returns a copy in which the rows outside a mask stay for good."""
        kept = np.flatnonzero(rows & (self.channels >= 0))
        weights = self.weights[kept]
        if weights.shape[1] > 2 * len(kept) > 0:
            # Only W G W' counts, of which this is a thinner root.
            weights = scipy.linalg.qr(weights.T, mode="r", check_finite=False)[0][
                : len(kept)
            ].T.copy()
        return Block(self.inverse.take(kept, 0).take(kept, 1), weights, self.channels[kept])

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
            gemm = blas.get_blas_funcs("gemm", [gone])
            for matrix in (self.weights, self.inverse):
                gemm(-1, matrix[rows].T, shares.T, 1, matrix.T, trans_b=1, overwrite_c=1)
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


def damped(moment: np.ndarray, share: float, sizes: np.ndarray | float = 1.0) -> np.ndarray:
    """Adds to a moment's diagonal, in place. `sizes` are those of `damping.row_sizes`."""
    units = np.maximum(damping.units(moment.diagonal(), sizes), np.finfo(np.float32).tiny)
    moment[np.diag_indices_from(moment)] += share * units
    return moment


def damped_gradients(moment: np.ndarray, share: float, kernel: np.ndarray) -> np.ndarray:
    """The same for G, in units in which all columns of the kernel are equally large."""
    sizes = np.square(kernel).sum(0, dtype=float)
    sizes = np.where(sizes > 0, sizes, sizes.max() or 1)
    own = moment.diagonal()
    units = np.maximum(own, np.mean(own * sizes) / np.maximum(sizes, 1e-12 * sizes.max()))
    moment[np.diag_indices_from(moment)] += share * np.maximum(units, np.finfo(np.float32).tiny)
    return moment


def _mirrored(upper: np.ndarray) -> np.ndarray:
    """Completes a symmetric matrix in Fortran's order in place, and returns it in C's order."""
    for start in range(0, len(upper), _STRIP):
        strip = slice(start, start + _STRIP)
        upper[strip, strip] = np.triu(upper[strip, strip]) + np.triu(upper[strip, strip], 1).T
        upper[strip.stop :, strip] = upper[strip, strip.stop :].T
    return upper.T


def greedy_obs_scores(blocks: Sequence[Block], extra: np.ndarray) -> np.ndarray:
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
