"""The working state that op rules write to while the channel map is built."""

from collections.abc import Iterable

import numpy as np

from morphtools.graph.flat import Node, Value

# For each axis of a tensor that could shrink, the channel id of each position along it.
Axes = dict[int, np.ndarray]


class Tracker:
    """Hands out channel ids, and records which are tied together and which are frozen."""

    def __init__(self) -> None:
        self.count = 0
        self.axes: dict[Value, Axes] = {}
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        self.freezes: list[tuple[np.ndarray, str]] = []
        # Why a value's other axes have no ids, for the report when something is tied to one.
        self.fixed_by: dict[Value, str] = {}
        # Values such as dropout noise, which take whatever shape they are asked for.
        self.elastic: set[Value] = set()

    def of(self, value: Value) -> Axes:
        """Returns the ids on each tracked axis of `value`."""
        return self.axes.get(value, {})

    def new_ids(self, size: int) -> np.ndarray:
        """Returns ids for `size` new channels."""
        self.count += size
        return np.arange(self.count - size, self.count)

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        """Records that each channel of `first` stays or goes with its partner in `second`."""
        if first is not second:
            self.ties.append((first, second))

    def freeze(self, ids: np.ndarray, reason: str) -> None:
        """Records that these channels must all stay."""
        self.freezes.append((ids, reason))

    def freeze_axes(self, node: Node, value: Value, action: str, spare: Iterable[int] = ()) -> None:
        """Freezes all but the `spare` axes of one of a node's inputs, because of `action`."""
        for axis, ids in self.of(value).items():
            if axis not in spare:
                self.freeze(ids, blame(node, action))

    def unify(self, node: Node, places: Iterable[tuple[Value, int]]) -> np.ndarray | None:
        """Ties axes that must stay equally long, and returns their ids, if any has ids."""
        shared = fixed = None
        for value, axis in places:
            ids = self.of(value).get(axis)
            if ids is None:
                fixed = fixed if value in self.elastic else value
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
