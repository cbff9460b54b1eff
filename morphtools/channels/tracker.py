"""The working state that op rules write to while the channel map is built."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from morphtools.graph.flat import Node, Shape, Value, Weight

# For each axis of a tensor that could shrink, the channel id of each position along it.
Axes = dict[int, np.ndarray]


class Tie(NamedTuple):
    """Ids that go with their partners, and the op that demands it, unless the user does."""

    first: np.ndarray
    second: np.ndarray
    node: Node | None


class Freeze(NamedTuple):
    """Ids that must all stay, and the op that demands it, if one does.

    Attributes:
        is_inexact: Whether they may go after all, where a refit makes up for it.
    """

    ids: np.ndarray
    reason: str
    node: Node | None = None
    is_inexact: bool = False


class Tracker:
    """Hands out channel ids, and records which are tied together and which are frozen.

    Args:
        is_rebuildable: As in `FlatGraph`.
        picks: For an op that can let only one of several axes shrink, which: 0 is the likeliest.
        default_pick: That of the other ops.
    """

    def __init__(
        self, is_rebuildable: bool, picks: Mapping[Node, int], default_pick: int = 0
    ) -> None:
        self.is_rebuildable, self._picks, self._default_pick = is_rebuildable, picks, default_pick
        # For each op that had such a choice, the ids that its pick lets shrink.
        self.chosen: dict[Node, np.ndarray] = {}
        # The values that are zero on each channel whose weights are all zero.
        self.vanishing: set[Value] = set()
        self.count = 0
        self.axes: dict[Value, Axes] = {}
        self.node: Node | None = None  # The op whose rule is running.
        self.ties: list[Tie] = []
        # Ties between ids of which equally many must stay, though not the same ones.
        self.balances: list[Tie] = []
        self.freezes: list[Freeze] = []
        # For each kernel of a grouped convolution, the ids that all its groups read.
        self.grouped: dict[Weight, np.ndarray] = {}
        # Why a value's other axes have no ids, for the report when something is tied to one.
        self.fixed_by: dict[Value, str] = {}
        # The axes along which a value, such as dropout noise, takes any size that it is asked for.
        self.elastic: dict[Value, set[int]] = {}
        self.weights: dict[Weight, Axes] = {}
        # The axes of the elements of each list that a recurrent layer reads or fills.
        self.lists: dict[Value, Axes] = {}

    def of(self, owner: Value | Weight) -> Axes:
        """Returns the ids on each tracked axis of a tensor or a weight."""
        return self.weights[owner] if isinstance(owner, Weight) else self.axes.get(owner, {})

    def pick(self, node: Node) -> int:
        """Returns which of its axes an op is to let shrink."""
        return self._picks.get(node, self._default_pick)

    def new_ids(self, size: int) -> np.ndarray:
        """Returns ids for `size` new channels."""
        self.count += size
        return np.arange(self.count - size, self.count)

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        """Records that each channel of `first` stays or goes with its partner in `second`."""
        if first is not second:
            self.ties.append(Tie(first, second, self.node))

    def balance(self, parts: Sequence[np.ndarray]) -> None:
        """Records that these equally long parts must stay equally long."""
        self.balances += [Tie(parts[0], part, self.node) for part in parts[1:]]

    def freeze(self, ids: np.ndarray, reason: str, is_inexact: bool = False) -> None:
        """Records that these channels must all stay, or with `is_inexact` need a refit to go."""
        self.freezes.append(Freeze(ids, reason, self.node, is_inexact and self.is_rebuildable))

    def freeze_axes(self, node: Node, value: Value, action: str, spare: Iterable[int] = ()) -> None:
        """Freezes all but the `spare` axes of one of a node's inputs, because of `action`."""
        for axis, ids in self.of(value).items():
            if axis not in spare:
                self.freeze(ids, blame(node, action))

    def pass_all_but(self, node: Node, changed: set[int], action: str) -> Axes:
        """Passes the first input's axes on in place, but freezes those that the op changes."""
        passed = {a: ids for a, ids in self.of(node.inputs[0]).items() if a not in changed}
        self.freeze_axes(node, node.inputs[0], action, spare=passed)
        return passed

    def freeze_inputs(self, node: Node) -> Axes:
        """Freezes all inputs of an op whose arguments are not constants."""
        for value in node.inputs:
            self.freeze_axes(node, value, "takes arguments that are known only at run time")
        return {}

    def unify(self, node: Node, places: Iterable[tuple[Value, int]]) -> np.ndarray | None:
        """Ties axes that must stay equally long, and returns their ids, if any has ids."""
        shared = fixed = None
        for value, axis in places:
            ids = self.of(value).get(axis)
            if ids is None:
                fixed = fixed if axis in self.elastic.get(value, ()) else value
            elif shared is None:
                shared = ids
            else:
                self.tie(shared, ids)
        if shared is not None and fixed is not None:
            self.freeze(shared, self.why_fixed(node, fixed))
        return shared

    def why_fixed(self, node: Node, value: Value) -> str:
        """Says why `value`, which `node` reads, cannot shrink along its untracked axes."""
        return self.fixed_by.get(value) or blame(node, "combines them with a fixed-size tensor")


def blame(node: Node, action: str) -> str:
    """Words the reason for a freeze that `node` causes."""
    return f"held by the {node.type} op in {node.layer!r}, which {action}"


def known_shape(value: Value) -> Shape:
    """Returns the shape of a value that a rule was given, whose rank is always known."""
    assert value.shape is not None
    return value.shape


def on(axis: int, ids: np.ndarray | None) -> Axes:
    """Returns the axes of a value that has these ids, if any, on one axis."""
    return {} if ids is None else {axis: ids}
