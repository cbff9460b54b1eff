"""Ranks channels by the harm that removing them does to the outputs, on one scale for all."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from morphtools.calibration import brain_surgeon, trial_cuts
from morphtools.calibration.linear_maps import LinearMap
from morphtools.calibration.measurement import KernelMoments
from morphtools.calibration.traced import Levels, Traced
from morphtools.calibration.trial_cuts import TrialCuts
from morphtools.costs.network import Network
from morphtools.graph.flat import Weight
from morphtools.outputs.comparison import Comparison
from morphtools.selection.ranking import Coverage

# The second moment of more inputs than this would take too much memory and time.
MOST_INPUTS = 6144
# A trial takes channels out until it should do this harm, and between these shares of them.
_TRIAL_LOSS, _TRIAL_SHARES = 0.02, (0.2, 0.7)
# All trials together take at most this many passes over the examples.
_TRIAL_PASSES = 0.4
# Bounds on a trial's ratio to the estimate.
_RATIOS = 0.3, 1000
# Later layers can make up for a cut in a branch through the residual sum, but not in the trunk.
_TRUNK_FACTOR = 2


@dataclasses.dataclass(frozen=True)
class DataRanking:
    """A `Ranking` by each channel's harm, in the loss for one example.

    Attributes:
        measure: Returns the harms. It is called only once they are needed.
    """

    coverage: Coverage
    measure: Callable[[], np.ndarray]
    name, threshold, compares_across_layers, needs_data = "data", 0.0, True, True

    def scores(self) -> np.ndarray:
        return self.measure()


class _Component(NamedTuple):
    """Channels that share the kernels which read them, the ids of those, and their first use."""

    channels: np.ndarray
    keys: list[int]
    first: LinearMap


class Consumers:
    """Finds the kernels that read the channels of the mask `is_prunable`.

    Attributes:
        channels: By the id of each kernel that can be refitted, the channel that each of its rows
            reads, or -1, as (group, input).
        others: The weights by which those channels are scored that anything else reads.
    """

    def __init__(self, network: Network, is_prunable: np.ndarray, given: Traced) -> None:
        self._network, self._is_prunable, self._given = network, is_prunable, given
        self._maps = maps = given.maps
        self.channels: dict[int, np.ndarray] = {}
        is_read, self._has_others = np.zeros_like(is_prunable), np.zeros_like(is_prunable)
        for product in network.products:
            if (found := product.rows(network.channels)) is None:
                continue
            weight, ids = found
            uses = maps.get(id(weight.variable))
            if uses is None or uses[0].shape[1] > MOST_INPUTS:
                self._has_others[ids] = True
            elif is_prunable[ids].any():
                is_read[ids] = True
                marked = np.where(is_prunable[ids], ids, -1).astype(np.int32)
                spread = uses[0].matrices(np.broadcast_to(marked, weight.shape))
                self.channels[id(weight.variable)] = spread[:, :, 0].copy()
        self._has_others = (self._has_others | ~is_read) & is_prunable
        self.others: list[Weight] = [
            weight
            for weight, axes in network.channels.weights.items()
            if len(weight.shape) > 1 and any(self._has_others[a.ids].any() for a in axes.values())
        ]

    def harms(
        self,
        moments: dict[int, KernelMoments],
        by_weights: Mapping[int, np.ndarray],
        levels: Levels,
        held_out: Comparison,
        share: float,
        step: Callable[[float], None],
    ) -> np.ndarray:
        """Returns the scores, and empties `moments` as it goes.

        Args:
            by_weights: For each of `others`, the harm of zeroing each entry.
            share: Of all examples, that which is held out.
            step: Is told each share of the work that is done.
        """
        harms = self._harms_by_weights(by_weights)
        components = sorted(self._components(levels), key=lambda c: levels[c.first.output.op])
        kinds = collections.defaultdict(list)
        for index, (channels, keys, first) in enumerate(components):
            has_gradients = all(moments[key].gradients.count for key in keys)
            if has_gradients and not self._has_others[channels].any():
                rows = (self.channels[id(first.variable)] >= 0).sum() // len(channels)
                kinds[first.has_window, len(keys) > 1, rows].append(index)
        tried = trial_cuts.spread(kinds.values(), len(components))
        starts = [components[index].first for index in tried]
        trials = TrialCuts(
            self._given, held_out, starts, _TRIAL_PASSES / share / max(len(tried), 1)
        )
        factors: dict[int, float] = {}
        for index, (channels, keys, _) in enumerate(components):
            own = {key: each for key in keys if (each := moments.pop(key)).gradients.count}
            blocks = (block for key in own for block in self._blocks(key, own[key], channels))
            harms[channels] = brain_surgeon.greedy_obs_scores(list(blocks), harms[channels])
            if index in tried:
                gone, expected = _trial(channels, harms[channels])
                cuts = ((self._maps[k], own[k], np.isin(self.channels[k], gone)) for k in own)
                trials.advance()
                loss = trials.loss(each for cut in cuts for each in trials.without_rows(*cut))
                if (ratio := loss / expected) > 0:
                    factors[index] = self._factor(np.clip(ratio, *_RATIOS), keys)
            step(len(keys) / len(self.channels))
        scales = np.full(len(harms), np.nan)
        for index, factor in trial_cuts.borrowed(kinds.values(), factors).items():
            scales[components[index].channels] = factor
        scales = np.nan_to_num(scales, nan=np.nanmedian(scales) if factors else 1)
        left = trial_cuts.unrepaired([each.first for each in components], self._given, levels)
        for component, share in zip(components, left, strict=True):
            scales[component.channels] *= share
        return harms * scales / 2

    def _factor(self, ratio: float, keys: Sequence[int]) -> float:
        """Returns what to scale estimates by, given their readers and a trial's ratio to them."""
        if not any(self._maps[key][0].has_window for key in keys):
            # Such a trial overfits, which the refit's tuned penalty avoids in part.
            return float(np.sqrt(ratio))
        return ratio * (_TRUNK_FACTOR if len(keys) > 1 else 1)

    def _harms_by_weights(self, measured: Mapping[int, np.ndarray]) -> np.ndarray:
        """Optimal Brain Damage (LeCun et al., 1989), where no refit makes up for a channel."""
        harms = np.zeros(len(self._is_prunable))
        counts = np.zeros_like(harms)
        for weight in self.others:
            entries = np.nan_to_num(measured.get(id(weight.variable), np.zeros(weight.shape)))
            for index, axis in self._network.channels.weights[weight].items():
                np.add.at(
                    harms, axis.ids, entries.sum(tuple(np.delete(range(entries.ndim), index)))
                )
                counts[axis.ids] += 1
        return np.where(self._has_others, harms / np.maximum(counts, 1), 0)

    def _components(self, levels: Levels) -> Iterator[_Component]:
        count = len(self._is_prunable)
        read = {key: np.unique(ids[ids >= 0]) for key, ids in self.channels.items()}
        if not read:
            return
        links = np.hstack([[np.full(len(ids), ids[0]), ids] for ids in read.values()])
        matrix = coo_array((np.ones(links.shape[1]), tuple(links)), (count, count))
        labels = csgraph.connected_components(matrix, directed=False)[1]
        keys = collections.defaultdict(list)
        for key, ids in read.items():
            keys[labels[ids[0]]].append(key)
        for label, each in keys.items():
            uses = (use for key in each for use in self._maps[key])
            first = min(uses, key=lambda use: levels[use.output.op])
            yield _Component(np.flatnonzero(labels == label), each, first)

    def _blocks(
        self, key: int, moments: KernelMoments, channels: np.ndarray
    ) -> Iterator[brain_surgeon.Block]:
        use = self._maps[key][0]
        kernel = use.matrices(np.asarray(use.variable.numpy(), np.float64))
        kernel = kernel if moments.basis is None else kernel @ moments.basis.numpy()
        by_tap = kernel.reshape(len(kernel), moments.taps, -1, kernel.shape[2]).swapaxes(1, 2)
        inputs = moments.inputs.second(centred=bool(self._given.offsets(self._maps[key])))
        gradients = moments.gradients.second(centred=False) * moments.rows
        ids = self.channels[key][:, : by_tap.shape[1]]
        local = np.where(ids >= 0, np.searchsorted(channels, ids), -1)
        yield from map(brain_surgeon.Block.of, inputs, by_tap, gradients, local)


def _trial(channels: np.ndarray, harms: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the channels to try a cut without, and the loss that their harms add up to."""
    order = np.argsort(harms)
    losses = np.cumsum(harms[order]) / 2
    least, most = (max(1, round(share * len(order))) for share in _TRIAL_SHARES)
    count = np.clip(np.searchsorted(losses, _TRIAL_LOSS), least, most)
    return channels[order[:count]], losses[count - 1]
