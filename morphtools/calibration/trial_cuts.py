"""Measures the harm of one cut, to check the estimates of a ranking against.

Those estimates take each position's error to be independent of its neighbours', and are made on
the rows that were fitted. Both understate the harm, and by far more in some layers than in others.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from morphtools.calibration import damping, regression
from morphtools.calibration.brain_surgeon import DAMPING
from morphtools.calibration.linear_maps import LinearMap
from morphtools.calibration.measurement import KernelMoments
from morphtools.calibration.traced import Levels, Traced
from morphtools.outputs import traced
from morphtools.outputs.comparison import Comparison

# Each trial runs the rest of the model, so a deep one gets only about so many.
_MOST_TRIALS = 16
# Of an error that n refitted convolutions follow, about 2 / (2 + n) is left. n is scaled to this.
_HALVING_DEPTH, _DEEPEST = 2, 16

Changes = Iterable[tuple[tf.Variable, np.ndarray]]


def spread(kinds: Collection[list[int]], total: int) -> list[int]:
    """Returns which get a trial, given the places of each kind of layer among `total`."""
    counts = (min(len(each), math.ceil(len(each) * _MOST_TRIALS / total)) for each in kinds)
    return sorted(
        alike[round(at)]
        for alike, count in zip(kinds, counts, strict=True)
        for at in np.linspace(0, len(alike) - 1, count)
    )


def borrowed(kinds: Iterable[list[int]], factors: Mapping[int, float]) -> dict[int, float]:
    """Gives the layers that had no trial the factors of their nearest like ones."""
    found: dict[int, float] = {}
    for alike in kinds:
        if known := [index for index in alike if index in factors]:
            logs = np.interp(alike, known, np.log([factors[index] for index in known]))
            found.update(zip(alike, np.exp(logs).tolist(), strict=True))
    return found


def unrepaired(starts: Sequence[LinearMap], given: Traced, levels: Levels) -> list[float]:
    """Returns for each the share of a trial's loss that should outlast the later layers' refit.

    In transformers that was seen to be about the same at every depth.
    """
    uses = (each for own in given.maps.values() for each in own)
    depths = np.unique([levels[each.output.op] for each in uses if each.has_window])
    later = np.array([np.sum(depths > levels[e.output.op]) * e.has_window for e in starts])
    scaled = later * min(1, _DEEPEST / max(len(depths), 1))
    return (_HALVING_DEPTH / (_HALVING_DEPTH + scaled)).tolist()


class TrialCuts:
    """Runs the given model with other values for some kernels, which leaves it unchanged.

    Args:
        starts: For each trial the first product that it changes, in the order of their levels.
            What comes before one is run once for all.
        share: Of the batches of `held_out`, for each trial.
    """

    def __init__(
        self, given: Traced, held_out: Comparison, starts: Sequence[LinearMap], share: float
    ) -> None:
        self._given, self._held_out, self._next = given, held_out, 0
        fetches = [*([use.data] for use in starts), traced.flat(given.outputs)]
        self._stages = [(each, each.bind()) for each in given.interpreter.stages(fetches)]
        self._batches = held_out.batches[: math.ceil(share * len(held_out.batches))]
        self._states: list[dict[int, tf.Tensor]] = []

    def advance(self) -> None:
        """Goes on to the next of `starts`."""
        start = self._given.interpreter.start
        self._states = self._states or [start(batch.tensors()) for batch in self._batches]
        for state in self._states:
            self._stages[self._next][1](state)
        self._next += 1

    def loss(self, changes: Changes) -> float:
        """Returns the loss for one example, with these added to some weights from here on."""
        replaced = replacements(self._given, changes)
        rest = [
            run if stage.constants.isdisjoint(replaced) else stage.bind(replaced)
            for stage, run in self._stages[self._next :]
        ]
        outputs = ([run(state) for run in rest][-1] for state in map(dict, self._states))
        return self._held_out.shift(outputs).loss

    def without_rows(
        self, uses: Sequence[LinearMap], moments: KernelMoments, goes: np.ndarray
    ) -> Iterator[tuple[tf.Variable, np.ndarray]]:
        """Yields the changes that remove the rows of the mask `goes`, and make up for them."""
        use, offsets = uses[0], self._given.offsets(uses)
        kernel = use.matrices(np.asarray(use.variable.numpy(), np.float32))
        change, kernel = -kernel * goes[..., None], kernel[:, : kernel.shape[1] // moments.taps]
        by_tap = change.reshape(len(change), moments.taps, -1, change.shape[2])
        seconds = moments.inputs.second(bool(offsets), np.float32)
        groups = zip(seconds, goes[:, : by_tap.shape[2]], by_tap, kernel, strict=True)
        for second, gone, parts, rows in groups:
            kept = second[~gone]
            solve = regression.ridge(kept[:, ~gone], DAMPING, damping.row_sizes(rows)[~gone])
            for part in parts if len(kept) else ():
                part[~gone] = solve(kept[:, gone] @ -part[gone])
        yield use.variable, use.kernel(by_tap.reshape(change.shape))
        for offset in offsets:
            moved = moments.inputs.means()[0] @ by_tap.sum(1)
            yield offset.variable, -offset.sign * moved.reshape(offset.variable.shape)


def replacements(given: Traced, changes: Changes) -> dict[int, tf.Tensor]:
    """Returns new values for the tensors in which a trace reads some weights."""
    values: dict[int, np.ndarray] = {}
    for variable, change in changes:
        before = values[id(variable)] if id(variable) in values else variable.numpy()
        values[id(variable)] = (before + change).astype(before.dtype)
    tensors = {key: tf.constant(each) for key, each in values.items()}
    return {
        id(node.op.outputs[0]): tensors[id(node.weight.variable)]
        for node in given.graph.nodes
        if node.weight and id(node.weight.variable) in tensors
        if node.op.graph is given.interpreter.graph
    }
