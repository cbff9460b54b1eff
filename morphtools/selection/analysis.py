"""One model seen through one score and one cost. Regularizing and pruning both start here."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any, Generic

import numpy as np
import tensorflow as tf

from morphtools._util import variable_handles
from morphtools.channels.channel_map import Axis, full_size
from morphtools.channels.propagation import map_channels
from morphtools.channels.structure import Structure
from morphtools.costs.cost import Cost
from morphtools.costs.product_search import find_products
from morphtools.costs.products import made_groups, output_axes
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError, abridge, check_amount, look_up
from morphtools.graph import user_constraints
from morphtools.graph.user_constraints import Graph
from morphtools.options import Options
from morphtools.selection.scores import SCORES, ScoreKind


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Channels that cannot be removed, for one reason.

    Attributes:
        layers: The layers that produce them.
        reason: What holds them.
        cost_share: The share of the model's cost that is spent on producing or reading them.
    """

    layers: tuple[str, ...]
    reason: str
    cost_share: float

    def __str__(self) -> str:
        return f"{abridge(self.layers)}: {self.reason} ({self.cost_share:.1%} of the cost)"


class Analysis(Generic[Graph]):
    """The channel map of a graph, with its cost and the groups that the score can prune.

    Raises:
        MorphtoolsError: No channel of the model can be pruned, and `may_be_empty` is false.
    """

    def __init__(
        self,
        graph: Graph,
        score: str | ScoreKind,
        cost: str,
        threshold: float | None = None,
        options: Options | None = None,
        may_be_empty: bool = False,
    ) -> None:
        score_kind = score if isinstance(score, ScoreKind) else look_up("score", score, SCORES)
        if threshold is not None:
            check_amount("threshold", threshold)
        self.threshold = score_kind.threshold if threshold is None else float(threshold)
        self.unit = look_up("cost", cost, COSTS).unit
        self.score_name = score if isinstance(score, str) else ""
        self.cost_name = cost
        self._options = options = options or Options()
        self.graph = graph = user_constraints.mark(
            graph, options.keep, options.tie, options.input_boundary, options.output_boundary
        )
        self.channels = channels = map_channels(graph)
        self.products, self.uncounted = find_products(graph, channels)
        self.scoring = score_kind.find(graph, channels, self.products, options)
        self._costs: dict[str, Cost] = {}
        self.cost = self.cost_named(cost)
        self.full_cost = self.cost(channels.sizes)
        self.layers = output_axes(self.products) | {
            f"{name}/heads": channels.weights[weight][axis]
            for name, (weight, axis) in graph.heads.items()
        }

        self._readings: list[tf.Tensor] = []
        self._scored = {group for source in self.scoring.sources for group in source.axis.groups}
        made = made_groups(self.products)
        free = (self._scored & made) - channels.frozen.keys() - self.scoring.unreliable.keys()
        # A family shrinks as a whole or not at all.
        families = channels.families.tolist()
        self._holders = {f: g for g, f in enumerate(families) if g not in free}
        self.prunable = [
            g for g in sorted(free) if self.full_cost and families[g] not in self._holders
        ]
        if self.uncounted:
            warnings.warn(
                f"The cost of {abridge(self.uncounted)} is not counted, because it is known only "
                "at run time, or hidden in an op. Costs and budgets cover the rest.",
                stacklevel=3,
            )
        if not self.prunable and not may_be_empty:
            raise MorphtoolsError(self.why_nothing_is_prunable())

    @functools.cached_property
    def v1_graph(self) -> tf.Graph | None:
        """The graph whose sessions hold the weights, or None if they are eager."""
        weights = self.graph.weights
        return variable_handles.v1_graph_of(weights[0].variable) if weights else None

    def identity(self) -> dict[str, Any]:
        """Returns what tells this analysis from that of another model, whatever the names."""
        widths = enumerate(map(full_size, self.layers.values()), 1)
        return {
            "score": self.score_name,
            "cost": self.cost_name,
            "full cost": float(f"{self.full_cost:.9g}"),
            **{f"width of layer {position}": width for position, width in widths},
        }

    def cost_named(self, name: str) -> Cost:
        """Returns any cost of this model."""
        if name not in self._costs:
            kind = look_up("cost", name, COSTS)
            self._costs[name] = kind.make(self.graph, self.channels, self.products, self._options)
        return self._costs[name]

    def cost_of(self, keep: np.ndarray) -> float:
        """Returns the cost with only the channels of the mask `keep`."""
        return self.cost(self.channels.counts(keep))

    def scores(self, session: Any = None) -> np.ndarray:
        """Returns each channel's largest score now. One that cannot be pruned scores infinity."""
        measured = np.zeros(self.channels.count, np.float32)
        for source, values in zip(self.scoring.sources, self._read_sources(session), strict=True):
            if not np.isfinite(values).all():
                raise MorphtoolsError(
                    f"The weight {source.weight.variable.name} holds NaN or infinity, so its "
                    "channels cannot be ranked. Go back to weights from before training diverged."
                )
            np.maximum.at(measured, source.axis.ids, np.abs(values))
        scores = np.full(self.channels.count, np.inf, np.float32)
        for group in self.prunable:
            scores[self.channels.span(group)] = measured[self.channels.span(group)]
        return scores

    def best(self, scores: np.ndarray, keep: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Narrows `keep` to the highest-scoring `counts[group]` channels of each group."""
        best = keep.copy()
        for group in self.prunable:
            span = self.channels.span(group)
            order = np.argsort(-np.where(keep[span], scores[span], -1), kind="stable")
            best[span.start + order[counts[group] :]] = False
        return best

    def alive_counts(self, scores: np.ndarray) -> np.ndarray:
        """Returns how many channels each group needs, for all alive ones of its family to stay."""
        return self.channels.balanced(self.channels.counts(scores > self.threshold))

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
        report = [
            Frozen(tuple(layers), reason, self.share_of(groups))
            for reason, (layers, groups) in found.items()
        ]
        return tuple(sorted(report, key=lambda each: -each.cost_share))

    def describe_frozen(self) -> str:
        """Returns the costliest frozen channels as lines to end a message with."""
        return "".join(f"\n  {each}" for each in self.frozen[:5])

    def why_nothing_is_prunable(self) -> str:
        """Explains an empty `prunable`."""
        start = f"Model {self.graph.name!r} has nothing to regularize or prune:"
        if not self.full_cost or not self.products:
            return f"{start} it has no convolution or dense layer whose cost can be counted."
        if not self.scoring.sources:
            return f"{start} it has no {self.scoring.needs}. {self.scoring.remedy}"
        return f"{start} the channels of every layer are frozen.{self.describe_frozen()}"

    def why_frozen(self, group: int) -> str:
        """Returns the reason for a group that is not prunable."""
        if group in self.channels.frozen:
            return self.channels.frozen[group]
        if group not in self._scored:
            return f"without a {self.scoring.needs} to score them by"
        if group in self.scoring.unreliable:
            return self.scoring.unreliable[group]
        holder = self._holders.get(self.channels.families[group], group)
        if holder == group:
            return "not made by any layer whose cost is counted"
        return f"held to the same count as channels that are {self.why_frozen(holder)}"

    def _read_sources(self, session: Any) -> list[np.ndarray]:
        sources, graph = self.scoring.sources, self.v1_graph
        if graph is None:
            with tf.init_scope():
                return [source.read()[0].numpy() for source in sources]
        session = session or tf.compat.v1.get_default_session()
        if session is None:
            raise MorphtoolsError("The weights of a v1 graph live in a session. Pass session=.")
        if not self._readings:  # Once, so that the graph does not grow with each look.
            with graph.as_default(), tf.init_scope():
                self._readings = [source.read()[0] for source in sources]
        return session.run(self._readings)
