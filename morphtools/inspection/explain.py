"""Says why layers shrink together, and why a layer does not shrink."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from morphtools.channels.channel_map import Axis
from morphtools.channels.tracker import Tie
from morphtools.costs.products import makers
from morphtools.errors import abridge, look_up, printable
from morphtools.frontend import dispatch
from morphtools.graph.flat import Node
from morphtools.options import parse_options
from morphtools.selection.analysis import Analysis, by_weights
from morphtools.surgery import holds


class Op(NamedTuple):
    """A TensorFlow op, and the layer that it belongs to."""

    type: str
    layer: str

    def __str__(self) -> str:
        return f"{self.type} in {self.layer!r}"


@dataclasses.dataclass(frozen=True)
class Explanation:
    """An answer of `explain`. Its `str` is the answer in words.

    Attributes:
        holds: Whether the layer has frozen channels, or whether the two layers shrink together.
        ops: The ops responsible, in order from the layer outward, each with `type` and `layer`.
        cost_share: The share of the model's cost that is spent on the channels in question.
    """

    holds: bool
    ops: tuple[Op, ...]
    cost_share: float
    text: str

    def __str__(self) -> str:
        return printable(self.text)


def explain(
    model: Any,
    layer: str,
    other: str | None = None,
    *,
    score: str | None = None,
    cost: str = "flops",
    input_shape: Any = None,
    **options: Any,
) -> Explanation:
    """Says why `layer` is frozen, or with `other`, why the two shrink together.

    Args:
        model: Any model that `Regularizer` takes.
        layer: A convolution or dense layer, named as in a structure.
        other: A second one.
        score: As for `prune`, like the arguments that follow.
    """
    parsed = parse_options(options, score, cost)
    graph = holds.pinned(dispatch.flatten(model, input_shape))
    explainer = _Explainer(by_weights(graph, score, cost, options=parsed, may_be_empty=True))
    return explainer.frozen(layer) if other is None else explainer.tied(layer, other)


class _Explainer:
    """Searches the ties that the rules recorded, in the rules' own ids."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._channels = analysis, analysis.channels
        tracker = self._channels.tracker
        self._group_of = np.searchsorted(self._channels.bounds, self._channels.labels, "right") - 1
        none = np.zeros(0, int)
        self._ids = {
            each.node.layer: tracker.of(each.layout.output).get(each.layout.output_axis, none)
            for each in makers(analysis.products)
            if each.layout is not None
        }
        for name, (weight, axis) in analysis.graph.named_axes.items():
            self._ids[name] = tracker.weights[weight][axis]

    def tied(self, first: str, second: str) -> Explanation:
        tracker, families = self._channels.tracker, self._channels.families
        starts, ends = (look_up("layer", name, self._ids) for name in (first, second))
        groups, others = (set(self._group_of[ids].tolist()) for ids in (starts, ends))
        shared, ties, verb = groups & others, tracker.ties, "keep the same channels"
        if not shared:
            common = set(families[[*groups]]) & set(families[[*others]])
            shared = {group for group in groups | others if families[group] in common}
            ties, verb = [*ties, *tracker.balances], "keep equally many channels"
        if not shared:
            return Explanation(False, (), 0.0, f"{first!r} and {second!r} are not tied.")
        path = self._path(starts, ends, ties)
        ops, share = _ops(path), self._analysis.share_of(shared)
        causes = [*map(str, ops), *(["the tie option"] if None in path else [])]
        cause = ", then ".join(causes) or "one of them handing on the other's channels"
        text = f"{first!r} and {second!r} {verb}, because of {cause}. {_at_stake(share)}"
        return Explanation(True, ops, share, text)

    def frozen(self, name: str) -> Explanation:
        analysis, tracker = self._analysis, self._channels.tracker
        ids = look_up("layer", name, self._ids)
        if not len(ids):
            return Explanation(True, (), 0.0, f"{name!r} is frozen: its kernel is no variable.")
        groups = set(self._group_of[ids].tolist())
        by_reason: dict[str, list[int]] = {}
        for group in sorted(groups - set(analysis.prunable)):
            by_reason.setdefault(analysis.why_frozen(group), []).append(group)
        if not by_reason:
            share = analysis.share_of(groups)
            partners = [
                repr(each)
                for each, width in analysis.layers.items()
                if each != name and isinstance(width, Axis) and width.groups & groups
            ]
            together = f", together with {abridge(partners, 8)}" if partners else ""
            text = f"{name!r} can shrink{together}. {_at_stake(share)}"
            return Explanation(False, (), share, text)

        lines, nodes = [], []
        for reason, held in by_reason.items():
            own = ids[np.isin(self._group_of[ids], held)]
            kin = np.isin(self._channels.families, self._channels.families[held])
            freezes = [
                each
                for each in tracker.freezes
                if reason.startswith(each.reason) and kin[self._group_of[each.ids]].any()
            ]
            path: list[Node | None] = []
            if freezes:
                sources = np.concatenate([each.ids for each in freezes])
                path = self._path(own, sources, [*tracker.ties, *tracker.balances])
            route = f" They are tied to that by {', then '.join(map(str, _ops(path)))}."
            nodes += [*path, *(each.node for each in freezes[:1])]
            lines.append(
                f"{len(own)} of the {len(ids)} channels of {name!r} are {reason}."
                f"{route if _ops(path) else ''}"
            )
        share = analysis.share_of(group for held in by_reason.values() for group in held)
        return Explanation(True, _ops(nodes), share, " ".join([*lines, _at_stake(share)]))

    def _path(self, starts: np.ndarray, ends: np.ndarray, ties: Sequence[Tie]) -> list[Node | None]:
        """Returns the op behind each tie on a shortest way from any start to any end."""
        if not ties:
            return []
        firsts = np.concatenate([tie.first for tie in ties])
        seconds = np.concatenate([tie.second for tie in ties])
        owners = np.repeat(np.arange(len(ties)), [len(tie.first) for tie in ties])
        shape = (self._channels.tracker.count,) * 2
        edges = sparse.csr_matrix((np.ones(len(firsts)), (firsts, seconds)), shape)
        distances, previous, _ = csgraph.dijkstra(
            edges, False, starts, return_predecessors=True, unweighted=True, min_only=True
        )
        path, at = [], ends[distances[ends].argmin()]
        while (before := previous[at]) >= 0:
            joins = ((firsts == at) & (seconds == before)) | ((firsts == before) & (seconds == at))
            path.append(ties[owners[joins.argmax()]].node)
            at = before
        return path[::-1]


def _ops(nodes: Iterable[Node | None]) -> tuple[Op, ...]:
    return tuple(dict.fromkeys(Op(node.type, node.layer) for node in nodes if node is not None))


def _at_stake(share: float) -> str:
    return f"These channels account for {share:.1%} of the cost."
