"""Tells from the values of a stream's batches whether its examples come sorted."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from morphtools.keras_compat.protocols import Nest

_ROWS, _COLUMNS, _BINS, _WORDS = 32, 64, 16, 64
# By chance the ratio of the variance between batches to that within them is 1.
_LEAST_RATIO, _CHANCE = 1.5, 1e-4
# Neighbours are this much closer than any two batches. Among a few batches that cannot be seen.
_CLOSER, _FEW_BATCHES = 0.75, 16


class Order(NamedTuple):
    """What a pass shows.

    Attributes:
        is_grouped: Whether the examples of a batch are more alike than any two.
        is_sorted: Whether that goes for neighbouring batches too. Batches that are put together on
            purpose, as for a triplet loss, are grouped and not sorted.
    """

    is_grouped: bool = False
    is_sorted: bool = False


def summary(batch: Nest) -> list[np.ndarray]:
    """Returns for each dense tensor a matrix of a few figures on each of some examples."""
    dense = [a for a in tf.nest.flatten(batch) if isinstance(a, np.ndarray) and a.ndim and a.size]
    return [_figures(a[:: -(-len(a) // _ROWS)]) for a in dense]


def of(summaries: Sequence[list[np.ndarray]]) -> Order:
    """Judges the summaries of batches, which are in the order of the pass."""
    orders = [_judge(each) for each in zip(*summaries, strict=False)]
    return Order(*map(any, zip(*orders, strict=True)))


def _figures(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(len(values), -1)
    if rows.dtype.kind in "OSU":
        words = (tf.compat.as_bytes(each).split()[:_WORDS] for each in rows[:, 0])
        hashes = ([zlib.crc32(word) for word in each] or [0] for each in words)
        return np.concatenate([_shares(np.array([each])) for each in hashes])
    # As many for any length, since batches may be padded to different ones.
    columns = rows[:, np.arange(_COLUMNS) * rows.shape[1] // _COLUMNS].real
    # Ids have no meaningful size, and a few columns of one-hot labels would miss most classes.
    ids = columns if rows.dtype.kind in "iu" else rows.argmax(1)[:, None]
    return np.hstack([columns.astype(float), _shares(ids)])


def _shares(ids: np.ndarray) -> np.ndarray:
    return (ids[..., None] % _BINS == np.arange(_BINS)).mean(1)


@np.errstate(all="ignore")
def _judge(batches: Sequence[np.ndarray]) -> Order:
    """An analysis of variance, and then von Neumann's ratio of successive differences."""
    count, sizes = len(batches), np.array([len(each) for each in batches])
    if count < 2:
        return Order()
    whole, means = np.concatenate(batches), np.array([each.mean(0) for each in batches])
    spread = whole.std(0)
    varies = np.isfinite(spread) & (spread > 1e-6 * np.abs(whole.mean(0)))
    if not varies.any():
        return Order()
    means = ((means - whole.mean(0)) / spread)[:, varies]
    between, free = float(np.mean(sizes @ means**2)), len(whole) - count
    closeness = np.mean(np.diff(means, axis=0) ** 2) / (2 * means.var(0, ddof=1).mean())
    if not free:  # Batches of one example.
        return Order(*[bool(closeness < min(_CLOSER, 1 - 4 / count**0.5))] * 2)
    ratio = between / (count - 1) / (max(len(whole) - between, 1e-9) / free)
    # As for one column, since all of them may say the same.
    is_grouped = bool(ratio > _LEAST_RATIO and special.fdtrc(count - 1, free, ratio) < _CHANCE)
    return Order(is_grouped, is_grouped and bool(count <= _FEW_BATCHES or closeness < _CLOSER))
