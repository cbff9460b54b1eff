"""Measures the harm of one cut, to check the estimates of a ranking against.

Those estimates take each position's error to be independent of its neighbours', and are made on
the rows that were fitted. Both understate the harm, and by far more in some layers than in others.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.calibration import comparison, regression
from morphtools.calibration.brain_surgeon import DAMPING
from morphtools.calibration.measurement import Measurement
from morphtools.calibration.moments import Moments
from morphtools.calibration.traced import Traced


class TrialCuts:
    """Runs the given model with other values fed in for some kernels, which leaves it unchanged."""

    def __init__(
        self, given: Traced, measured: Measurement, held_out: comparison.Comparison
    ) -> None:
        self._given, self._held_out = given, held_out
        self._offsets = {key: given.offsets(given.maps[key]) for key in measured.readers}
        ids = {id(each.variable) for found in self._offsets.values() for each in found}
        ids |= self._offsets.keys()
        self._reads = [
            node
            for node in given.graph.nodes
            if node.weight
            and id(node.weight.variable) in ids
            and node.op.graph is given.runner.graph
        ]
        fed = [node.op.outputs[0] for node in self._reads]
        self._forward = comparison.forward(given.runner, measured.outputs, fed)

    def has_offset(self, key: int) -> bool:
        """Returns whether a constant can be added to a kernel's output."""
        return bool(self._offsets[key])

    def loss(self, cuts: Mapping[int, tuple[Moments, np.ndarray]], share: float) -> float:
        """Returns the loss for one example, on a share of those that are held out.

        Args:
            cuts: By the id of a kernel, its inputs' moments and the mask of its rows that go.
        """
        changes: dict[int, Any] = collections.defaultdict(float)
        for key, (moments, goes) in cuts.items():
            for variable, change in self._changes(key, moments, goes):
                changes[id(variable)] += change
        variables = [node.weight.variable for node in self._reads if node.weight]
        values = [tf.convert_to_tensor(each) for each in variables]
        for index, variable in enumerate(variables):
            if id(variable) in changes:
                values[index] += tf.cast(changes[id(variable)], variable.dtype)
        return self._held_out.shift(self._forward, *values, share=share).loss

    def _changes(
        self, key: int, moments: Moments, goes: np.ndarray
    ) -> Iterator[tuple[Any, np.ndarray]]:
        use = self._given.maps[key][0]
        change = -use.matrices(np.asarray(use.variable.numpy(), np.float32)) * goes[..., None]
        seconds = moments.second(centred=self.has_offset(key))
        for second, gone, part in zip(seconds, goes, change, strict=True):
            lost = second[np.ix_(~gone, gone)] @ -part[gone]
            part[~gone] = regression.ridge(second[np.ix_(~gone, ~gone)], DAMPING)(lost)
        yield use.variable, use.kernel(change)
        for offset in self._offsets[key]:
            moved = moments.means()[0] @ change
            yield offset.variable, -offset.sign * moved.reshape(offset.variable.shape)
