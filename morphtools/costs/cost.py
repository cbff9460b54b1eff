"""What every cost offers. To add one, write a module with it, and list it in `registry.COSTS`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from morphtools.costs.network import Network
from morphtools.costs.products import Product
from morphtools.graph.flat import Node
from morphtools.options import Options


class DenseForm(Protocol):
    """A cost as TensorFlow ops, on vectors with an entry for each prunable group."""

    def cost(self, counts: tf.Tensor) -> tf.Tensor:
        """Returns the cost of these counts."""

    def term(self, counts: tf.Tensor, score_sums: tf.Tensor) -> tf.Tensor:
        """Returns the regularization term: gradient(counts) . score_sums."""


class Cost(Protocol):
    """A sum over ops, as a function of the number of channels that each group keeps.

    Attributes:
        nodes: The ops that are charged, in the order of `each`.
        has_steps: Whether it rises in steps, so that a narrower layer may save nothing.
    """

    nodes: Sequence[Node]
    has_steps: bool

    def __call__(self, counts: np.ndarray) -> float:
        """Returns the cost."""

    def each(self, counts: np.ndarray) -> np.ndarray:
        """Returns the cost of each op."""

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        """Returns what one more channel costs in each group."""

    def good_counts(self, sizes: np.ndarray, family: np.ndarray) -> np.ndarray:
        """Returns the counts worth cutting the groups of the mask `family` to."""

    def dense_form(self, order: Sequence[int], fixed: np.ndarray) -> DenseForm:
        """Returns it as TensorFlow ops over the groups of `order`. The rest count as `fixed`."""


@dataclasses.dataclass(frozen=True)
class CostKind:
    """A cost's unit, as messages name it, and how to make it for a model.

    Attributes:
        sums_products: Whether it misses the products that cannot be counted.
    """

    unit: str
    make: Callable[[Network, Options], Cost]
    sums_products: bool = False

    def counted(self, network: Network, options: Options) -> Network:
        """Returns the network to make it for: with branches and loops at their costliest."""

        def price(products: Sequence[Product]) -> float:
            alone = dataclasses.replace(network, products=products)
            return self.make(alone, options)(network.channels.sizes)

        if self.sums_products:
            return network.worst_case(price)
        return dataclasses.replace(network, uncounted=())
