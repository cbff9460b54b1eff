"""A cost as a function of the number of channels that each group keeps."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from morphtools.channels.channel_map import Axis
from morphtools.costs.products import Width
from morphtools.graph.flat import Node

# The coefficients of x * y, x, y and 1.
Bilinear = tuple[float, float, float, float]


class Charge(NamedTuple):
    """What one op costs: the largest of some bilinear functions of two widths, x and y."""

    node: Node
    x: Width
    y: Width
    sides: tuple[Bilinear, ...]


class Cost:
    """The sum of charges. Between equal sides the first one gives the gradient.

    Attributes:
        x: The matrix that turns the counts by group, followed by a 1, into each charge's x.
        y: The same for y.
        coefficients: By side, then by coefficient, then by charge.
    """

    def __init__(self, charges: Sequence[Charge], groups: int) -> None:
        self.charges, self._groups = charges, groups
        self.x = _multiplicities([charge.x for charge in charges], groups)
        self.y = _multiplicities([charge.y for charge in charges], groups)
        sides = np.array([charge.sides for charge in charges], float)
        self.coefficients = sides.transpose(1, 2, 0) if charges else np.zeros((1, 4, 0))

    def __call__(self, counts: np.ndarray) -> float:
        return float(self.each(counts).sum())

    def each(self, counts: np.ndarray) -> np.ndarray:
        """Returns what each charge comes to."""
        return self._sides(counts)[2].max(0)

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        """Returns, to first order, what one more channel costs in each group."""
        x, y, sides = self._sides(counts)
        xy, by_x, by_y, _ = self.coefficients[sides.argmax(0), :, np.arange(len(x))].T
        return ((xy * y + by_x) @ self.x + (xy * x + by_y) @ self.y)[:-1]

    def hessian(self) -> sparse.csr_array:
        """Returns the second derivatives of a cost with one side, which is a quadratic."""
        half = self.x.T @ self.y.multiply(self.coefficients[0, 0][:, None])
        return sparse.csr_array(half + half.T)

    def only(self, nodes: Container[Node]) -> "Cost":
        """Returns the part of the cost that these nodes cause."""
        return Cost([charge for charge in self.charges if charge.node in nodes], self._groups)

    def _sides(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        extended = np.append(counts, 1.0)
        x, y = self.x @ extended, self.y @ extended
        xy, by_x, by_y, constant = self.coefficients.transpose(1, 0, 2)
        return x, y, xy * x * y + by_x * x + by_y * y + constant


def _multiplicities(widths: Sequence[Width], groups: int) -> sparse.csr_array:
    entries = [
        (row, group, repeat)
        for row, width in enumerate(widths)
        for group, repeat in (width.runs if isinstance(width, Axis) else [(groups, width)])
    ]
    rows, columns, values = np.array(entries, np.int64).reshape(-1, 3).T
    return sparse.csr_array((values.astype(float), (rows, columns)), (len(widths), groups + 1))
