"""Which channels of a model can be pruned, and why the others cannot."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from morphtools.channels.channel_map import Axis, full_size
from morphtools.channels.structure import Structure
from morphtools.costs.cost import Cost, CostKind
from morphtools.costs.network import Network
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError, abridge, look_up
from morphtools.graph.user_constraints import Graph
from morphtools.options import Options
from morphtools.selection.ranking import Ranking
from morphtools.selection.scores import ScoreKind, choose
from morphtools.selection.weight_ranking import WeightRanking

AnyRanking = TypeVar("AnyRanking", bound=Ranking, covariant=True)


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Channels that cannot be removed, for one reason.

    Attributes:
        layers: The layers that produce them.
        reason: What holds them.
        cost_share: The share of the model's cost that is spent on producing or reading them,
            without what a costlier entry has counted. So a model's shares add up to at most 1.
    """

    layers: tuple[str, ...]
    reason: str
    cost_share: float

    def __str__(self) -> str:
        return f"{abridge(self.layers)}: {self.reason} ({self.cost_share:.1%} of the cost)"


class Analysis(Generic[Graph, AnyRanking]):
    """The groups of a network that one ranking can prune, with their shares of one cost.

    Attributes:
        prunable: The groups that may shrink.

    Raises:
        MorphtoolsError: No channel of the model can be pruned, and `may_be_empty` is false.
    """

    def __init__(
        self,
        network: Network[Graph],
        ranking: AnyRanking,
        cost: str | CostKind,
        options: Options,
        may_be_empty: bool = False,
    ) -> None:
        self.network, self.ranking, self.options = network, ranking, options
        self.graph, self.channels = network.graph, network.channels
        self.products, self.layers = network.products, network.layers
        kind = cost if isinstance(cost, CostKind) else look_up("cost", cost, COSTS)
        self.cost_name, self.unit = cost if isinstance(cost, str) else "", kind.unit
        self.cost = kind.make(network, options)
        self.full_cost = self.cost(self.channels.sizes)
        self._costs = {self.cost_name: self.cost}

        self._coverage = coverage = ranking.coverage
        held = self.channels.frozen.keys() | coverage.unreliable.keys()
        free = (network.made_groups & coverage.groups) - held
        # A family shrinks as a whole or not at all.
        families = self.channels.families.tolist()
        self._holders = {f: g for g, f in enumerate(families) if g not in free}
        self.prunable = [
            g for g in sorted(free) if self.full_cost and families[g] not in self._holders
        ]
        if network.uncounted:
            warnings.warn(
                f"The cost of {abridge(network.uncounted)} is not counted, because it is known "
                "only at run time, or hidden in an op. Costs and budgets cover the rest.",
                stacklevel=4,
            )
        if not self.prunable and not may_be_empty:
            raise MorphtoolsError(self.why_nothing_is_prunable())

    def identity(self) -> dict[str, Any]:
        """Returns what tells this analysis from that of another model, whatever the names."""
        # Version 1 lists no embeddings and no recurrent layers.
        unlisted = {name for name, (weight, _) in self.graph.named_axes.items() if weight.role}
        widths = enumerate((full_size(w) for n, w in self.layers.items() if n not in unlisted), 1)
        return {
            "score": self.ranking.name,
            "cost": self.cost_name,
            "full cost": float(f"{self.full_cost:.9g}"),
            **{f"width of layer {position}": width for position, width in widths},
        }

    def cost_named(self, name: str) -> Cost:
        """Returns any cost of this model."""
        if name not in self._costs:
            self._costs[name] = look_up("cost", name, COSTS).make(self.network, self.options)
        return self._costs[name]

    def cost_of(self, keep: np.ndarray) -> float:
        """Returns the cost with only the channels of the mask `keep`."""
        return self.cost(self.channels.counts(keep))

    @functools.cached_property
    def is_prunable(self) -> np.ndarray:
        """The mask of channels that may be removed."""
        sizes = self.channels.sizes
        return np.repeat(np.isin(np.arange(len(sizes)), self.prunable), sizes)

    def scores(self, ranked: np.ndarray | None = None) -> np.ndarray:
        """Returns the ranking's scores, or `ranked`, with infinity for channels that must stay."""
        return np.where(
            self.is_prunable, self.ranking.scores() if ranked is None else ranked, np.inf
        )

    def share_of(self, groups: Iterable[int]) -> float:
        """Returns the share of the cost that goes to producing or reading these groups."""
        counts = self.channels.sizes
        counts[list(groups)] = 0
        return 1 - self.cost(counts) / self.full_cost if self.full_cost else 0.0

    def structure(self, keep: np.ndarray) -> Structure:
        """Returns what each layer keeps of the mask `keep`."""
        return Structure.from_mask(self.layers, keep)

    @functools.cached_property
    def frozen(self) -> tuple[Frozen, ...]:
        """The output channels of layers that cannot be pruned, by reason, the costliest first."""
        prunable = set(self.prunable)
        found: dict[str, tuple[dict[str, None], set[int]]] = {}
        for name, width in self.layers.items():
            for group in sorted(width.groups - prunable) if isinstance(width, Axis) else ():
                layers, groups = found.setdefault(self.why_frozen(group), ({}, set()))
                layers[name] = None
                groups.add(group)
        counted = {node.layer for node in self.cost.nodes} | set(self.network.uncounted)
        for name, reason in self.graph.held_layers.items():
            if name in counted:
                found.setdefault(reason, ({}, set()))[0][name] = None
        owners = np.array(
            [self.graph.held_layers.get(n.layer, "") for n in self.cost.nodes], object
        )
        counts, report = self.channels.sizes, []
        left = self.cost.each(counts)

        def rest_without(reason: str, counts: np.ndarray) -> np.ndarray:
            counts[list(found[reason][1])] = 0
            return np.where(owners == reason, 0, np.minimum(left, self.cost.each(counts)))

        for reason in sorted(found, key=lambda each: rest_without(each, counts.copy()).sum()):
            before, left = left, rest_without(reason, counts)
            share = float((before - left).sum() / (self.full_cost or 1))
            report.append(Frozen(tuple(found[reason][0]), reason, share))
        return tuple(sorted(report, key=lambda each: -each.cost_share))

    def describe_frozen(self) -> str:
        """Returns the costliest frozen channels as lines to end a message with."""
        return "".join(f"\n  {each}" for each in self.frozen[:5])

    def why_nothing_is_prunable(self) -> str:
        """Explains an empty `prunable`."""
        start = f"Model {self.graph.name!r} has nothing to regularize or prune:"
        if not self.full_cost or not self.products:
            return f"{start} it has no convolution or dense layer whose cost can be counted."
        if not self._coverage.groups and not self.graph.held_layers:
            return f"{start} it has no {self._coverage.needs}. {self._coverage.remedy}"
        return f"{start} the channels of every layer are frozen.{self.describe_frozen()}"

    def why_frozen(self, group: int) -> str:
        """Returns the reason for a group that is not prunable."""
        if group in self.channels.frozen:
            return self.channels.frozen[group]
        if group not in self._coverage.groups:
            return f"without a {self._coverage.needs} to score them by"
        if group in self._coverage.unreliable:
            return self._coverage.unreliable[group]
        holder = self._holders.get(self.channels.families[group], group)
        if holder == group:
            return "not made by any layer whose cost is counted"
        return f"held to the same count as channels that are {self.why_frozen(holder)}"


WeightAnalysis = Analysis[Any, WeightRanking]


def by_weights(
    graph: Graph,
    score: str | ScoreKind | None,
    cost: str | CostKind,
    threshold: float | None = None,
    options: Options | None = None,
    may_be_empty: bool = False,
    mixes: bool = True,
) -> Analysis[Graph, WeightRanking]:
    """Analyses a graph under a score of its weights. None has `scores.choose` pick one."""
    options = options or Options()
    network = Network.of(graph, options)
    score = choose(network, options, mixes) if score is None else score
    ranking = WeightRanking(network, score, threshold, options)
    return Analysis(network, ranking, cost, options, may_be_empty)
