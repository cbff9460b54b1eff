"""Costs in which each op pays a bilinear function of its two widths, or the larger of two."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse

from morphtools.channels import layouts
from morphtools.costs.cost import CostKind, DenseForm
from morphtools.costs.network import Network
from morphtools.costs.op_widths import DenseWidths, OpWidths, TiledMatrix
from morphtools.costs.products import Product, Width
from morphtools.graph.flat import Node
from morphtools.graph.open_sizes import OpenSizes
from morphtools.options import Options

# The coefficients of x * y, x, y and 1.
Bilinear = tuple[float, float, float, float]


class Charge(NamedTuple):
    """What one op costs: the largest of some bilinear functions of two widths, x and y."""

    node: Node
    x: Width
    y: Width
    sides: tuple[Bilinear, ...]


class BilinearCost:
    """A `Cost` that is a sum of charges. Between equal sides the first one gives the gradient.

    Attributes:
        coefficients: By side, then by coefficient, then by charge.
    """

    has_steps = False

    def __init__(self, charges: Sequence[Charge], groups: int) -> None:
        self._charges, self._groups = charges, groups
        self.nodes: Sequence[Node] = [charge.node for charge in charges]
        self.widths = OpWidths([(charge.x, charge.y) for charge in charges], groups)
        sides = np.array([charge.sides for charge in charges], float)
        self.coefficients = sides.transpose(1, 2, 0) if charges else np.zeros((1, 4, 0))

    def __call__(self, counts: np.ndarray) -> float:
        return float(self.each(counts).sum())

    def each(self, counts: np.ndarray) -> np.ndarray:
        return self.sides(*self.widths(counts)).max(0)

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        x, y = self.widths(counts)
        xy, by_x, by_y, _ = self.coefficients[self.sides(x, y).argmax(0), :, np.arange(len(x))].T
        return self.widths.by_group(xy * y + by_x, xy * x + by_y)

    def good_counts(self, sizes: np.ndarray, family: np.ndarray) -> np.ndarray:
        return np.arange(sizes[family][0], 0, -1)

    def dense_form(self, order: Sequence[int], fixed: np.ndarray) -> DenseForm:
        if len(self.coefficients) == 1:
            return _Quadratic(self, order, fixed)
        coefficients = self.coefficients.transpose(1, 0, 2).astype(np.float32)
        return _ByOp(DenseWidths(self.widths, order, fixed), coefficients)

    def only(self, nodes: Container[Node]) -> "BilinearCost":
        """Returns the part of the cost that these nodes cause."""
        return BilinearCost([each for each in self._charges if each.node in nodes], self._groups)

    def sides(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Returns each side of each charge at these widths."""
        xy, by_x, by_y, constant = self.coefficients.transpose(1, 0, 2)
        return xy * x * y + by_x * x + by_y * y + constant


def summed(unit: str, charges: Callable[[Network, Options], list[Charge]]) -> CostKind:
    """Makes a cost that is a sum of charges."""

    def make(network: Network, options: Options) -> BilinearCost:
        return BilinearCost(charges(network, options), len(network.channels.sizes))

    return CostKind(unit, make, sums_products=True)


def by_product(unit: str, price: Callable[[Product], Bilinear]) -> CostKind:
    """Makes a cost that charges each convolution and matrix product."""

    def charges(network: Network, options: Options) -> list[Charge]:
        return [Charge(p.node, p.inputs, p.outputs, (price(p),)) for p in network.products]

    return summed(unit, charges)


def fed_form(charges: Sequence[Charge], order: Sequence[int], fixed: np.ndarray) -> DenseForm:
    """Returns the dense form of charges that have float64 tensors among their coefficients."""

    def stacked(side: int, place: int) -> tf.Tensor:
        column = [charge.sides[side][place] for charge in charges]
        return tf.cast(tf.convert_to_tensor(column, tf.float64), tf.float32)

    sides = range(len(charges[0].sides))
    coefficients = [tf.stack([stacked(side, place) for side in sides]) for place in range(4)]
    widths = OpWidths([(charge.x, charge.y) for charge in charges], len(fixed))
    return _ByOp(DenseWidths(widths, order, fixed), coefficients)


def fed_repeats(product: Product, sizes: OpenSizes) -> tf.Tensor | float:
    """Returns a product's `repeats` at the sizes that are fed."""
    node, at = product.node, product.layout
    if not sizes.values:
        return product.repeats
    if at is not None:
        return product.repeats * sizes.scale(product.activations[0 if at.is_transposed else 1])
    first, *_, result = layouts.labels_of(node)
    inner = [axis for axis, label in enumerate(first) if label not in result]
    return product.repeats * sizes.scale(node.outputs[0]) * sizes.scale(node.inputs[0], inner)


class _Quadratic:
    """cost(n) = n . (hessian @ n / 2 + linear) + constant."""

    def __init__(self, cost: BilinearCost, order: Sequence[int], fixed: np.ndarray) -> None:
        half = cost.widths.x.T @ cost.widths.y.multiply(cost.coefficients[0, 0][:, None])
        self._hessian = TiledMatrix(sparse.csr_array(half + half.T)[order][:, order])
        self._linear = cost.gradient(fixed)[order].astype(np.float32)
        self._constant = cost(fixed)

    def cost(self, counts: tf.Tensor) -> tf.Tensor:
        slopes = 0.5 * self._hessian.times(counts) + self._linear
        return tf.reduce_sum(counts * slopes) + self._constant

    def term(self, counts: tf.Tensor, score_sums: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(score_sums * (self._hessian.times(counts) + self._linear))


class _ByOp:
    """A cost in which each op pays its one side, or the larger of two, as under a roofline.

    Args:
        coefficients: By coefficient, then by side, then by op.
    """

    def __init__(self, widths: DenseWidths, coefficients: np.ndarray | list[tf.Tensor]) -> None:
        self._widths, self._coefficients = widths, coefficients

    def cost(self, counts: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.reduce_max(self._sides(*self._widths.at(counts)), 0))

    def term(self, counts: tf.Tensor, score_sums: tf.Tensor) -> tf.Tensor:
        (x, y), (dx, dy) = self._widths.at(counts), self._widths.changes(score_sums)
        xy, by_x, by_y, _ = self._coefficients
        changes = (x * dy + y * dx) * xy + dx * by_x + dy * by_y
        if changes.shape[0] == 1:
            return tf.reduce_sum(changes)
        is_first = tf.greater_equal(*tf.unstack(self._sides(x, y)))
        return tf.reduce_sum(tf.where(is_first, *tf.unstack(changes)))

    def _sides(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        xy, by_x, by_y, constant = self._coefficients
        return x * y * xy + x * by_x + y * by_y + constant
