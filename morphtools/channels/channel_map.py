"""The channel map: which channel each position of each tensor and weight belongs to.

A *channel* is a set of positions, across all tensors, that stay or go together. A *group* is a run
of channels that appear side by side wherever they appear at all. Channels of one group are
interchangeable as far as cost goes, so a cost needs only the number kept in each group. Groups
of one *family* are equally large, and must keep equally many channels, though not the same ones.

A group is free, *frozen*, or *inexact*: it can be cut, but even the loss of a dead channel changes
the others, as under a layer norm, so that only a refit on data makes the cut a good one.
"""

import dataclasses

import numpy as np

from morphtools.channels.tracker import Tracker
from morphtools.graph.flat import Value, Weight


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """The channels along one axis. Axes with the same channels are the same object.

    Attributes:
        ids: The channel at each position.
        runs: The axis as a sequence of (group, repeat): all of that group's channels in order,
            each `repeat` times over.
    """

    ids: np.ndarray
    runs: tuple[tuple[int, int], ...]

    @property
    def groups(self) -> frozenset[int]:
        return frozenset(group for group, _ in self.runs)


def full_size(width: Axis | int) -> int:
    """Returns a width before any pruning."""
    return len(width.ids) if isinstance(width, Axis) else width


def size_at(width: Axis | int, counts: np.ndarray) -> int:
    """Returns a width when each group keeps so many channels."""
    return int(sum(counts[g] * n for g, n in width.runs)) if isinstance(width, Axis) else width


@dataclasses.dataclass(frozen=True)
class ChannelMap:
    """The result of the analysis.

    Attributes:
        bounds: Group g holds the channels from `bounds[g]` up to `bounds[g + 1]`.
        values: The axes of each tensor that carry channels.
        weights: The same for every axis of each weight.
        frozen: The groups that must stay whole, each with the first reason found.
        inexact: Likewise those that need a refit.
        families: For each group, the first group of its family.
        grouped: For each kernel of a grouped convolution, the channels that each group reads.
        tracker: What the rules recorded, in their own ids, from which explanations are made.
        labels: The channel of each of those ids.
    """

    bounds: np.ndarray
    values: dict[Value, dict[int, Axis]]
    weights: dict[Weight, dict[int, Axis]]
    frozen: dict[int, str]
    inexact: dict[int, str]
    families: np.ndarray
    grouped: dict[Weight, list[Axis]]
    tracker: Tracker
    labels: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The number of channels in each group."""
        return np.diff(self.bounds)

    @property
    def count(self) -> int:
        """The number of channels."""
        return int(self.bounds[-1])

    def span(self, group: int) -> slice:
        """Returns the channels of a group, as an index."""
        return slice(self.bounds[group], self.bounds[group + 1])

    def axis(self, value: Value, axis: int) -> Axis | None:
        """Returns the channels along an axis of a tensor, or None if it carries none."""
        return self.values.get(value, {}).get(axis)

    def counts(self, keep: np.ndarray) -> np.ndarray:
        """Turns a mask over channels into the number kept in each group."""
        return np.diff(np.concatenate([[0], np.cumsum(keep)])[self.bounds])

    def balanced(self, counts: np.ndarray) -> np.ndarray:
        """Raises the count of each group to the largest in its family."""
        largest = np.zeros_like(counts)
        np.maximum.at(largest, self.families, counts)
        return largest[self.families]
