"""Ranks channels by the harm that removing them does to the outputs, on one scale for all."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph

from morphtools.calibration import brain_surgeon
from morphtools.calibration.examples import Examples
from morphtools.calibration.linear_maps import LinearMap
from morphtools.calibration.measurement import Measurement, Reader
from morphtools.calibration.trial_cuts import TrialCuts
from morphtools.costs.network import Network
from morphtools.graph.flat import Weight
from morphtools.selection.ranking import Coverage

# The second moment of more inputs than this would take too much memory and time.
MOST_INPUTS = 6144
# A trial takes channels out until it should do this harm, and between these shares of them.
_TRIAL_LOSS, _TRIAL_SHARES = 0.02, (0.2, 0.7)
# All trials together take at most this many passes over the examples.
_TRIAL_PASSES = 2
# Bounds on a trial's ratio to the estimate.
_RATIOS = 0.3, 1000
# Later layers can make up for a cut in a branch through the residual sum, but not in the trunk.
_TRUNK_FACTOR = 2


class DataRanking:
    """A `Ranking`, which has its scores once `rank` has been called."""

    name, threshold, compares_across_layers = "data", 0.0, True

    def __init__(self, network: Network) -> None:
        self.coverage = Coverage(network.made_groups, "convolution or dense layer")
        self._scores = np.zeros(network.channels.count)

    def scores(self) -> np.ndarray:
        """Returns each channel's harm, in the loss for one example."""
        return self._scores

    def rank(self, scores: np.ndarray) -> None:
        """Sets the scores."""
        self._scores = scores


class Readers:
    """Finds the kernels that read the channels of the mask `is_prunable`.

    Attributes:
        channels: By the id of each kernel that can be refitted, the channel that each of its rows
            reads, or -1, as (group, input).
        others: The weights by which those channels are scored that anything else reads.
    """

    def __init__(
        self, network: Network, is_prunable: np.ndarray, maps: Mapping[int, Sequence[LinearMap]]
    ) -> None:
        self._network, self._is_prunable, self._maps = network, is_prunable, maps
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
        measured: Measurement,
        trials: TrialCuts,
        examples: Examples,
        step: Callable[[float], None],
    ) -> np.ndarray:
        """Returns the scores. `step` is told each share of the work that is done."""
        harms = self._harms_by_weights(measured.harms)
        factors, components = np.full(len(harms), np.nan), list(self._components())
        share = _TRIAL_PASSES * examples.count / examples.held_out / max(len(components), 1)
        for channels, keys in components:
            readers = {key: measured.readers.pop(key) for key in keys}
            readers = {key: reader for key, reader in readers.items() if reader.inputs.count}
            blocks = [
                block
                for key, reader in readers.items()
                for block in self._blocks(key, reader, trials, channels, examples.count)
            ]
            harms[channels] = brain_surgeon.harms_in_turn(blocks, harms[channels])
            del blocks
            if readers and not self._has_others[channels].any():
                gone, expected = _trial(channels, harms[channels])
                cuts = {k: (r.inputs, np.isin(self.channels[k], gone)) for k, r in readers.items()}
                if (ratio := trials.loss(cuts, share) / expected) > 0:
                    factors[channels] = self._factor(np.clip(ratio, *_RATIOS), keys)
            step(len(keys) / len(self.channels))
        is_known = factors > 0
        usual = np.median(factors[is_known]) if is_known.any() else 1
        return harms * np.where(is_known, factors, usual) / 2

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

    def _components(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Yields each set of channels that share readers, with those readers."""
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
        yield from ((np.flatnonzero(labels == label), each) for label, each in keys.items())

    def _blocks(
        self, key: int, reader: Reader, trials: TrialCuts, channels: np.ndarray, count: int
    ) -> Iterator[brain_surgeon.Block]:
        use = self._maps[key][0]
        kernel = use.matrices(np.asarray(use.variable.numpy(), np.float64))
        kernel = kernel if reader.basis is None else kernel @ reader.basis
        inputs = reader.inputs.second(centred=trials.has_offset(key))
        gradients = reader.gradients.second(centred=False) * reader.rows / count
        ids = self.channels[key]
        local = np.where(ids >= 0, np.searchsorted(channels, ids), -1)
        yield from map(brain_surgeon.Block.of, inputs, kernel, gradients, local)


def _trial(channels: np.ndarray, harms: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the channels to try a cut without, and the loss that their harms add up to."""
    order = np.argsort(harms)
    losses = np.cumsum(harms[order]) / 2
    least, most = (max(1, round(share * len(order))) for share in _TRIAL_SHARES)
    count = np.clip(np.searchsorted(losses, _TRIAL_LOSS), least, most)
    return channels[order[:count]], losses[count - 1]
