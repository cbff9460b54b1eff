"""Finds the weight that can take a constant which is to be added to a product's output."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from morphtools.channels import layouts
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Node, Value, weight_behind
from morphtools.keras_compat import layer_kinds, libraries

_SHAPING = ("BatchToSpaceND", "Cast", "ExpandDims", "Reshape", "Squeeze", "Transpose")


class Offset(NamedTuple):
    """A bias after a product, or the moving mean of a batch norm after it.

    Attributes:
        path: The ops between the product and the value that the weight is applied to.
        axes: The axes of that value along which the weight varies.
        sign: 1 for a bias, and -1 for a mean.
        uses: How often the model applies the weight.
    """

    variable: Any
    path: Sequence[Node]
    axes: list[int]
    sign: int
    uses: int


class Offsets:
    """Looks after the products of one graph.

    Attributes:
        readers: The nodes that compute with each value.
    """

    def __init__(self, graph: KerasGraph) -> None:
        self.readers: dict[Value, list[Node]] = collections.defaultdict(list)
        self._uses: collections.Counter[Any] = collections.Counter()
        for node in graph.nodes:
            for value in node.inputs if node.is_activation else ():
                self.readers[value].append(node)
                self._uses[weight_behind(value)] += 1
        self._calls, self._layers = graph.uses(), graph.readers()

    def after(self, product: Node) -> list[Offset]:
        """Returns a product's bias, or else the means of the batch norms that read it as it is."""
        value, path = product.outputs[0], list[Node]()
        while True:
            readers = self.readers[value]
            if norms := self._norms(value, path):
                return norms
            if len(readers) != 1:
                return []
            if readers[0].type not in _SHAPING:
                return self._bias(value, readers[0], path)
            path.append(readers[0])
            value = readers[0].outputs[0]

    def _norms(self, value: Value, path: Sequence[Node]) -> list[Offset]:
        norms = (e for e in self._layers.get(value, ()) if e and layer_kinds.is_batch_norm(e))
        axes = [(each, layer_kinds.channel_axis(each, len(value.shape or ()))) for each in norms]
        return [
            Offset(libraries.unwrapped(norm.moving_mean), path, [axis], -1, self._calls[id(norm)])
            for norm, axis in axes
            if axis is not None
        ]

    def _bias(self, value: Value, adder: Node, path: Sequence[Node]) -> list[Offset]:
        others = [each for each in adder.inputs if each is not value]
        weight = weight_behind(others[0]) if len(others) == 1 else None
        if adder.type not in ("AddV2", "BiasAdd") or weight is None or weight.role:
            return []
        rank, sizes = len(value.shape or ()), others[0].shape or ()
        if adder.type == "BiasAdd":
            axes = [layouts.channel_axis(adder, rank)]
        else:
            axes = [rank - len(sizes) + axis for axis, size in enumerate(sizes) if size != 1]
        return [Offset(weight.variable, path, axes, 1, self._uses[weight])]
