"""One model seen through one score and one cost. Regularizing and pruning both start here."""

import dataclasses
import functools
import warnings
from typing import Any, Generic

import numpy as np
import tensorflow as tf

from morphtools import _handles
from morphtools.channels.channel_map import Axis, map_channels
from morphtools.channels.structure import Structure
from morphtools.costs.cost import Cost
from morphtools.costs.kinds import COSTS
from morphtools.costs.products import find_products, made_groups, output_axes
from morphtools.errors import MorphtoolsError, abridge, check_amount, look_up
from morphtools.graph import marking
from morphtools.graph.marking import Graph
from morphtools.options import Options
from morphtools.regularizers.scores import SCORES, ScoreKind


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
        cost_kind = look_up("cost", cost, COSTS)
        if threshold is not None:
            check_amount("threshold", threshold)
        self.threshold = score_kind.threshold if threshold is None else float(threshold)
        self.unit = cost_kind.unit
        options = options or Options()
        self.graph = graph = marking.mark(
            graph, options.keep, options.tie, options.input_boundary, options.output_boundary
        )
        self.channels = channels = map_channels(graph)
        self.products, uncounted = find_products(graph, channels)
        self.scoring = score_kind.find(graph, channels, self.products, options)
        charges = cost_kind.charges(graph, channels, self.products, options)
        self.cost = Cost(charges, len(channels.sizes))
        self.full_cost = self.cost(channels.sizes)
        self.layers = output_axes(self.products)

        self._readings: list[tf.Tensor] = []
        self._scored = {group for source in self.scoring.sources for group in source.axis.groups}
        made = made_groups(self.products)
        free = (self._scored & made) - channels.frozen.keys() - self.scoring.unreliable.keys()
        self.prunable = sorted(free) if self.full_cost else []
        if uncounted:
            warnings.warn(
                f"The cost of {abridge(uncounted)} is not counted, because it depends on a loop "
                "or on sizes known only at run time. Costs and budgets cover the rest.",
                stacklevel=3,
            )
        if not self.prunable and not may_be_empty:
            raise MorphtoolsError(self.why_nothing_is_prunable())

    @functools.cached_property
    def v1_graph(self) -> tf.Graph | None:
        """The graph whose sessions hold the weights, or None if they are eager."""
        weights = self.graph.weights
        return _handles.v1_graph_of(weights[0].variable) if weights else None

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
                layers, groups = found.setdefault(self._why_frozen(group), ({}, set()))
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

    def why_nothing_is_prunable(self) -> str:
        """Explains an empty `prunable`."""
        start = f"Model {self.graph.name!r} has nothing to regularize or prune:"
        if not self.full_cost or not self.products:
            return f"{start} it has no convolution or dense layer whose cost can be counted."
        if not self.scoring.sources:
            return f"{start} it has no {self.scoring.needs}. {self.scoring.remedy}"
        return f"{start} the channels of every layer are frozen.{self.describe_frozen()}"

    def _why_frozen(self, group: int) -> str:
        if group in self.channels.frozen:
            return self.channels.frozen[group]
        if group in self._scored:
            return self.scoring.unreliable[group]
        return f"without a {self.scoring.needs} to score them by"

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
