"""Which numbers of channels the groups may keep."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.sparse import csgraph

from morphtools.channels.channel_map import Axis
from morphtools.costs.cost import Cost
from morphtools.costs.products import makers
from morphtools.selection.analysis import Analysis
from morphtools.selection.target import Target

_SOLVER_NODES = 2000


class _Width(NamedTuple):
    """An axis's length: `fixed`, plus each family's count times its multiplicity."""

    multiplicities: dict[int, int]
    fixed: int
    full: int


class Widths:
    """Rounds counts up to ones that can be built.

    In these, the groups of a family are equally large, no axis is empty, and each layer that
    shrinks has a multiple of `round_to` channels, and at least `min_width`. Under a cost that
    rises in steps, a family that shrinks stops at the good edge of one.

    Attributes:
        families: The first group of each family that can shrink.
        floors: The fewest channels that each group may keep.
    """

    def __init__(self, analysis: Analysis, target: Target, costs: Sequence[Cost]) -> None:
        # A budget out of reach is refused before any data is run.
        known = np.zeros(analysis.channels.count) if analysis.ranking.needs_data else None
        round_to, scores = int(target.round_to), analysis.scores(known)
        self._channels = channels = analysis.channels
        self._round_to, self._sizes = round_to, channels.sizes
        self._prunable = set(analysis.prunable)
        self.families = sorted(set(channels.families[analysis.prunable].tolist()))

        # A depthwise layer is as wide as what it is given, and heads are not a layer's width.
        last = {each.node.layer: each for each in makers(analysis.products)}.values()
        outputs = {
            p.outputs: None
            for p in last
            if isinstance(p.outputs, Axis) and not p.is_channelwise and not p.makes_heads
            if p.node.layer in analysis.layers and analysis.layers[p.node.layer] is p.outputs
        }
        for weight, axis in analysis.graph.named_axes.values():
            outputs |= {channels.weights[weight][axis]: None} if weight.role else {}
        layers = [width for width in map(self._width, outputs) if width.multiplicities]
        steps = np.ones_like(self._sizes)
        pieced = []
        for layer in layers if round_to > 1 else ():
            if layer.fixed or len(layer.multiplicities) > 1:
                pieced.append(layer)
                continue
            ((family, times),) = layer.multiplicities.items()
            steps[family] = math.lcm(steps[family], round_to // math.gcd(round_to, times))
        # `_next[group_start + n - 1]` is n, rounded up to an allowed count.
        self._next = np.concatenate([np.arange(1, size + 1) for size in self._sizes])
        for family in self.families:
            size, members = self._sizes[family], channels.families == family
            allowed = np.union1d(np.arange(steps[family], size, steps[family]), [size])
            for cost in (each for each in costs if each.has_steps):
                edges = cost.good_counts(self._sizes, members)
                allowed = np.union1d(allowed[np.searchsorted(allowed, edges, "right") - 1], [size])
            wanted = np.arange(1, size + 1)
            self._next[channels.span(family)] = allowed[np.searchsorted(allowed, wanted)]
        self._joint_roundings = self._find_joint_roundings(pieced, layers)

        self.floors = np.zeros_like(self._sizes)
        owners = (*channels.weights.values(), *channels.values.values())
        axes = map(self._width, {axis: None for each in owners for axis in each.values()})
        needs = [(layer, target.min_width) for layer in layers] + [(width, 1) for width in axes]
        for width, least in sorted(needs, key=lambda need: len(need[0].multiplicities)):
            self._raise_floors(width, min(least, width.full), scores)
        floors = self._sizes.copy()
        floors[analysis.prunable] = self.floors[channels.families[analysis.prunable]]
        self.floors = floors
        self.floors = self.round_up(floors, self._sizes)

    def round_up(self, counts: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
        """Returns the lowest allowed counts from `counts` up to `ceiling`, which is allowed."""
        counts = np.maximum(counts, self.floors)
        rounded = self._next[self._channels.bounds[:-1] + counts - 1]
        counts = np.minimum(np.where(counts > 0, rounded, 0), ceiling)
        for joint in self._joint_roundings:
            counts[joint.families] = joint.solve(counts, ceiling)
        return counts[self._channels.families]

    def _width(self, axis: Axis) -> _Width:
        multiplicities: dict[int, int] = collections.defaultdict(int)
        fixed = 0
        for group, repeat in axis.runs:
            if group in self._prunable:
                multiplicities[int(self._channels.families[group])] += repeat
            else:
                fixed += repeat * int(self._sizes[group])
        return _Width(dict(multiplicities), fixed, len(axis.ids))

    def _raise_floors(self, width: _Width, least: int, scores: np.ndarray) -> None:
        """Gives an axis its least length out of its best channels."""
        times = width.multiplicities
        missing = least - width.fixed - sum(self.floors[f] * n for f, n in times.items())
        if missing <= 0:
            return
        spare = [
            (-score, family)
            for family in times
            for score in np.sort(scores[self._channels.span(family)])[::-1][self.floors[family] :]
        ]
        for _, family in sorted(spare):
            if missing > 0:
                self.floors[family] += 1
                missing -= times[family]

    def _find_joint_roundings(
        self, pieced: list[_Width], layers: list[_Width]
    ) -> list["_JointRounding"]:
        links = [(min(each.multiplicities), f) for each in pieced for f in each.multiplicities]
        if not links:
            return []
        shape = (len(self._sizes),) * 2
        graph = sparse.coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape)
        labels = csgraph.connected_components(graph, directed=False)[1]
        return [
            _JointRounding(
                [each for each in layers if labels[min(each.multiplicities)] == label],
                self._round_to,
            )
            for label in sorted({labels[first] for first, _ in links})
        ]


class _JointRounding:
    """Layers whose widths are sums over several families, and so have to be rounded together."""

    def __init__(self, layers: list[_Width], round_to: int) -> None:
        self.families = sorted({family for layer in layers for family in layer.multiplicities})
        self._matrix = np.array(
            [[w.multiplicities.get(f, 0) for f in self.families] for w in layers]
        )
        self._fixed, self._full = np.array([(w.fixed, w.full) for w in layers]).T
        self._round_to = round_to
        self._solved: dict[bytes, np.ndarray] = {}

    def solve(self, counts: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
        """Returns the families' lowest counts at which each layer is rounded, or whole."""
        low, high = counts[self.families], ceiling[self.families]
        key = low.tobytes() + high.tobytes()
        if key not in self._solved:
            self._solved[key] = low if self._is_round(low) else self._search(low, high)
        return self._solved[key]

    def _is_round(self, counts: np.ndarray) -> bool:
        widths = self._matrix @ counts + self._fixed
        return bool(((widths % self._round_to == 0) | (widths == self._full)).all())

    def _search(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        # The unknowns are the counts, then each layer's number of blocks, then whether it is whole.
        layers, rests = len(self._full), self._full % self._round_to
        zeros, blocks = np.zeros(layers), np.eye(layers) * self._round_to
        is_sum = np.hstack([self._matrix, -blocks, -np.diag(rests)])
        is_whole = np.hstack([self._matrix, 0 * blocks, -np.diag(self._full)])
        found = optimize.milp(
            np.concatenate([self._matrix.sum(0), zeros, zeros]),
            integrality=1,
            bounds=optimize.Bounds([*low, *zeros, *zeros], [*high, *self._full, *(rests > 0)]),
            constraints=[(is_sum, -self._fixed, -self._fixed), (is_whole, -self._fixed, np.inf)],
            options={"node_limit": _SOLVER_NODES},
        )
        counts = high if found.x is None else np.rint(found.x[: len(low)]).astype(low.dtype)
        return counts if self._is_round(counts) else high
