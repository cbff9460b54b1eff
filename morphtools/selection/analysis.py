"""Which channels of a model can be pruned, and why the others cannot."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Mapping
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
from morphtools.selection.shares import Shares
from morphtools.selection.weight_ranking import WeightRanking

AnyRanking = TypeVar("AnyRanking", bound=Ranking, covariant=True)
_AT_WORST = "worst-case "
_WORST_CASE = "held by a branch or a loop, which counts at its worst case"
_MOST_LINES = 5


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Channels that cannot be removed, for one reason.

    Attributes:
        layers: The layers that produce them.
        reason: What holds them.
        cost_share: The share of the model's cost that is spent on producing or reading them.
            A layer between two frozen widths counts for both, so shares can add up to over 1.
    """

    layers: tuple[str, ...]
    reason: str
    cost_share: float

    def __str__(self) -> str:
        return f"{abridge(self.layers)}: {self.reason} ({self.cost_share:.1%} of the cost)"


@dataclasses.dataclass
class _Hold:
    """What one reason holds: groups, the layers that make them, and layers that stay whole."""

    groups: set[int] = dataclasses.field(default_factory=set)
    layers: dict[str, None] = dataclasses.field(default_factory=dict)
    whole: set[str] = dataclasses.field(default_factory=set)

    def spent(self, shares: Shares) -> np.ndarray:
        return shares.spent_on(self.groups, self.whole)


@dataclasses.dataclass(frozen=True)
class Costs:
    """The costs that can be asked for by name, and those that have been made for one network."""

    kinds: Mapping[str, CostKind]
    made: dict[str, Cost] = dataclasses.field(default_factory=dict)
    # What each of those counts.
    networks: dict[str, Network] = dataclasses.field(default_factory=dict)


class Analysis(Generic[Graph, AnyRanking]):
    """The groups of a network that one ranking can prune, with their shares of one cost.

    Attributes:
        prunable: The groups that may shrink.
        counted: The network as the cost counts it, with branches and loops at their worst case.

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
        costs: Costs | None = None,
    ) -> None:
        self.network, self.ranking, self.options = network, ranking, options
        self.graph, self.channels = network.graph, network.channels
        self.products, self.layers = network.products, network.layers
        self.costs = costs or Costs(COSTS if isinstance(cost, str) else COSTS | {"": cost})
        self.cost_name = cost if isinstance(cost, str) else ""
        self.cost = self.cost_named(self.cost_name)
        self.unit = self.costs.kinds[self.cost_name].unit
        self.counted = self.costs.networks[self.cost_name]
        self.full_cost = self.cost(self.channels.sizes)

        self._coverage = coverage = ranking.coverage
        held = self.channels.frozen.keys() | coverage.unreliable.keys()
        free = (network.made_groups & coverage.groups) - held
        # A family shrinks as a whole or not at all.
        families = self.channels.families.tolist()
        self._holders = {f: g for g, f in enumerate(families) if g not in free}
        self.prunable = [
            g for g in sorted(free) if self.full_cost and families[g] not in self._holders
        ]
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
            **self.figures({"full cost": float(f"{self.full_cost:.9g}")}),
            **{f"width of layer {position}": width for position, width in widths},
        }

    def figures(self, costs: dict[str, float]) -> dict[str, float | None]:
        """Keys costs for an identity. Stored ones may have left branches and loops out."""
        if not self.network.uncounted:
            return dict(costs)
        return dict.fromkeys(costs) | {f"{_AT_WORST}{key}": cost for key, cost in costs.items()}

    def cost_named(self, name: str) -> Cost:
        """Returns any cost of this model."""
        kinds, made = self.costs.kinds, self.costs.made
        kind = look_up("cost", name, kinds)
        if name not in made:
            counted = self.costs.networks[name] = kind.counted(self.network, self.options)
            made[name] = kind.make(counted, self.options)
            if counted.uncounted:
                warnings.warn(
                    f"{_not_counted(counted)} Costs, and a budget that is a share, are of the "
                    "rest, so the whole model may shrink by far less.",
                    stacklevel=5,
                )
        return made[name]

    def check_bounded(self, cost: str, budget: float) -> None:
        """Refuses an absolute budget of a cost that leaves some of the model's work out."""
        counted = self.costs.networks[cost]
        if counted.uncounted and 1 < budget < math.inf:
            raise MorphtoolsError(
                f"The budget {budget:g} is absolute, and cannot be held to. "
                f"{_not_counted(counted)} Give its loops maximum_iterations and its tensors fixed "
                "sizes, or leave it out with input_boundary or output_boundary. Or give a share "
                'of the rest, up to 1, or a budget of the cost "params" or "time".'
            )

    def variant(self, ranking: Ranking, cost: str, may_be_empty: bool = False) -> "Analysis":
        """Returns the analysis under another ranking and cost. No cost is measured twice."""
        return Analysis(self.network, ranking, cost, self.options, may_be_empty, self.costs)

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
        spent = Shares(self.cost, self.channels, self.channels.sizes).spent_on(groups)
        return float(spent.sum() / (self.full_cost or 1))

    def structure(self, keep: np.ndarray) -> Structure:
        """Returns what each layer keeps of the mask `keep`."""
        return Structure.from_mask(self.layers, keep)

    @functools.cached_property
    def frozen(self) -> tuple[Frozen, ...]:
        """The output channels of layers that cannot be pruned, by reason, the costliest first."""
        shares, full = Shares(self.cost, self.channels, self.channels.sizes), self.full_cost or 1
        report = (
            Frozen(tuple(hold.layers), reason, float(hold.spent(shares).sum() / full))
            for reason, hold in self._holds.items()
        )
        return tuple(sorted(report, key=lambda each: -each.cost_share))

    @functools.cached_property
    def _holds(self) -> dict[str, "_Hold"]:
        prunable, found = set(self.prunable), collections.defaultdict[str, _Hold](_Hold)
        for name, width in self.layers.items():
            for group in sorted(width.groups - prunable) if isinstance(width, Axis) else ():
                hold = found[self.why_frozen(group)]
                hold.layers[name] = None
                hold.groups.add(group)
        counted = {node.layer for node in self.cost.nodes} | set(self.network.uncounted)
        bounded = (p.node.layer for p in self.counted.products)
        held = {name: _WORST_CASE for name in bounded if name in self.network.uncounted}
        for name, reason in {**held, **self.graph.held_layers}.items():
            if name in counted:
                found[reason].layers[name] = None
                found[reason].whole.add(name)
        return dict(found)

    def describe_frozen(self) -> str:
        """Returns the costliest frozen channels as lines to end a message with."""
        return "".join(f"\n  {each}" for each in self.frozen[:_MOST_LINES])

    def describe_lowest(self, floors: np.ndarray) -> str:
        """Returns what holds most of the cost at the lowest counts, as such lines."""
        shares = Shares(self.cost, self.channels, floors)
        lines, rest = dict[str, float](), shares.whole
        for each in self.frozen:
            spent = self._holds[each.reason].spent(shares)
            lines[f"{each}, and"] = spent.sum()
            rest = np.minimum(rest, shares.whole - spent)
        by_layer = collections.Counter[str]()
        for node, cost in zip(self.cost.nodes, rest, strict=True):
            by_layer[node.layer] += cost
        if names := [name or "other weights" for name, cost in by_layer.most_common() if cost > 0]:
            lines[f"{abridge(names)}: can get no narrower, and cost"] = rest.sum()
        lowest = shares.whole.sum() or 1
        costliest = sorted(lines, key=lambda line: -lines[line])[:_MOST_LINES]
        return "".join(f"\n  {x} {lines[x] / lowest:.1%} of the lowest" for x in costliest)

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
        is_scored = group in self._coverage.groups
        if group in self._coverage.unreliable and (is_scored or group in self.channels.inexact):
            return self._coverage.unreliable[group]
        if not is_scored:
            return f"without a {self._coverage.needs} to score them by"
        holder = self._holders.get(self.channels.families[group], group)
        if holder == group:
            return "not made by any layer whose cost is counted"
        return f"held to the same count as channels that are {self.why_frozen(holder)}"


def keys_at_worst(identity: dict[str, Any]) -> list[str]:
    """Returns the keys from `Analysis.figures` that count only where both sides have a value."""
    found = [key for key in identity if key.startswith(_AT_WORST)]
    return [*found, *(key.removeprefix(_AT_WORST) for key in found)]


def _not_counted(network: Network) -> str:
    return (
        f"The cost of {abridge(network.uncounted)} is not counted, because it is known only at "
        "run time, or hidden in an op."
    )


WeightAnalysis = Analysis[Any, WeightRanking]


def by_weights(
    graph: Graph,
    score: str | ScoreKind | None,
    cost: str | CostKind,
    threshold: float | None = None,
    options: Options | None = None,
    may_be_empty: bool = False,
    mixes: bool = True,
    costs: Costs | None = None,
) -> Analysis[Graph, WeightRanking]:
    """Analyses a graph under a score of its weights. None has `scores.choose` pick one."""
    options = options or Options()
    network = Network.of(graph, options)
    score = choose(network, options, mixes) if score is None else score
    ranking = WeightRanking(network, score, threshold, options)
    return Analysis(network, ranking, cost, options, may_be_empty, costs)
