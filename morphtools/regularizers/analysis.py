"""One model seen through one score and one cost. Regularizing and pruning both start here."""

import dataclasses
import functools
import warnings
from typing import Generic, TypeVar

import numpy as np

from morphtools.channels.channel_map import Axis, map_channels
from morphtools.channels.structure import Structure
from morphtools.costs.polynomial import COSTS, Polynomial
from morphtools.costs.products import find_products, output_axes
from morphtools.errors import MorphtoolsError, abridge, look_up
from morphtools.graph.flat import FlatGraph
from morphtools.regularizers.scores import SCORES

Graph = TypeVar("Graph", bound=FlatGraph)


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
        MorphtoolsError: No channel of the model can be pruned.
    """

    def __init__(self, graph: Graph, score: str, cost: str) -> None:
        find_scoring = look_up("score", score, SCORES)
        self.unit, find_terms = look_up("cost", cost, COSTS)
        self.graph = graph
        self.channels = map_channels(graph)
        self.products, uncounted = find_products(graph, self.channels)
        self.scoring = find_scoring(graph, self.channels, self.products)
        self.cost = Polynomial(find_terms(self.products), len(self.channels.sizes))
        self.full_cost = self.cost(self.channels.sizes)
        self.layers = output_axes(self.products)

        scored = {group for source in self.scoring.sources for group in source.axis.groups}
        free = scored - self.channels.frozen.keys() - self.scoring.unreliable.keys()
        slopes = self.cost.gradient(self.channels.sizes)
        self.prunable = [group for group in sorted(free) if slopes[group] > 0]
        if not self.prunable:
            raise MorphtoolsError(self._why_nothing_is_prunable())
        if uncounted:
            warnings.warn(
                f"The {self.unit} of {abridge(uncounted)} are not counted, because they depend "
                "on a loop or on sizes known only at run time. Costs and budgets cover the rest.",
                stacklevel=3,
            )

    def cost_of(self, keep: np.ndarray) -> float:
        """Returns the cost with only the channels of the mask `keep`."""
        return self.cost(self.channels.counts(keep))

    def scores(self) -> np.ndarray:
        """Returns each channel's score now. One that cannot be pruned scores infinity."""
        measured = np.zeros(self.channels.count, np.float32)
        for source in self.scoring.sources:
            values = np.abs(source.variable.numpy().astype(np.float32))
            if not np.isfinite(values).all():
                raise MorphtoolsError(
                    f"The weight {source.variable.name} holds NaN or infinity, so its channels "
                    "cannot be ranked. Go back to weights from before training diverged."
                )
            np.maximum.at(measured, source.axis.ids, values)
        scores = np.full(self.channels.count, np.inf, np.float32)
        for group in self.prunable:
            scores[self.channels.span(group)] = measured[self.channels.span(group)]
        return scores

    def structure(self, keep: np.ndarray) -> Structure:
        """Returns what each layer keeps of the mask `keep`."""
        masks = {
            name: keep[width.ids] if isinstance(width, Axis) else np.ones(width, bool)
            for name, width in self.layers.items()
        }
        return Structure(
            kept={name: np.flatnonzero(mask).tolist() for name, mask in masks.items()},
            original={name: len(mask) for name, mask in masks.items()},
        )

    @functools.cached_property
    def frozen(self) -> tuple[Frozen, ...]:
        """The output channels of layers that cannot be pruned, by reason, the costliest first."""
        prunable = set(self.prunable)
        scored = {group for source in self.scoring.sources for group in source.axis.groups}
        found: dict[str, tuple[dict[str, None], set[int]]] = {}
        for name, width in self.layers.items():
            for group in sorted(width.groups - prunable) if isinstance(width, Axis) else ():
                other = self.scoring.unreliable.get(group) if group in scored else None
                reason = self.channels.frozen.get(group) or other or self.scoring.unscored
                layers, groups = found.setdefault(reason, ({}, set()))
                layers[name] = None
                groups.add(group)
        report = []
        for reason, (layers, groups) in found.items():
            counts = self.channels.sizes
            counts[list(groups)] = 0
            report.append(Frozen(tuple(layers), reason, 1 - self.cost(counts) / self.full_cost))
        return tuple(sorted(report, key=lambda each: -each.cost_share))

    def describe_frozen(self) -> str:
        """Returns the costliest frozen channels as lines to end a message with."""
        return "".join(f"\n  {each}" for each in self.frozen[:5])

    def _why_nothing_is_prunable(self) -> str:
        start = f"Model {self.graph.name!r} has nothing to regularize or prune:"
        if not self.full_cost:
            return f"{start} it has no convolution or dense layer whose {self.unit} can be counted."
        if not self.scoring.sources:
            return (
                f"{start} the gamma score needs batch norms with a gamma, and it has none. Put "
                "keras.layers.BatchNormalization(scale=True) after the layers that should shrink."
            )
        return f"{start} the channels of every layer are frozen.{self.describe_frozen()}"
