"""What a cut does to shapes."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from morphtools.graph.flat import Shape

# A shape before the cut, and after it.
Change = tuple[Shape, Shape]


class Resizing(Protocol):
    """The changes of one layer. Weights go by their positions among its own."""

    @property
    def weights(self) -> Mapping[int, Change]: ...

    @property
    def inputs(self) -> Sequence[Change]: ...

    @property
    def outputs(self) -> Sequence[Change]: ...


def resized(shape: Sequence[int | None], change: Change) -> Shape:
    """Applies a change to a shape that may lack the batch axis, or leave sizes open."""
    sizes, (old, new) = list(shape), change
    for index in range(-min(len(sizes), len(old)), 0):
        if sizes[index] is not None and old[index] != new[index] and sizes[index] == old[index]:
            sizes[index] = new[index]
    return tuple(sizes)
