"""Finds the weight that can take a constant which is to be added to a product's output."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from morphtools.channels import layouts
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FlatGraph, Node, Value, Weight, weight_behind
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

    variable: tf.Variable
    path: Sequence[Node]
    axes: list[int]
    sign: int
    uses: int


class Offsets:
    """Looks after the products of one graph.

    Args:
        means: Those of the batch norms that read each value. A Keras model's are found.

    Attributes:
        readers: The nodes that compute with each value.
        uses: How many of them read each weight.
    """

    def __init__(self, graph: FlatGraph, means: Mapping[Value, list[Offset]] | None = None) -> None:
        self.readers: dict[Value, list[Node]] = collections.defaultdict(list)
        self.uses: collections.Counter[Weight | None] = collections.Counter()
        for node in graph.nodes:
            for value in node.inputs if node.is_activation else ():
                self.readers[value].append(node)
                self.uses[weight_behind(value)] += 1
        self._means = _layers_means(graph) if isinstance(graph, KerasGraph) else means or {}

    def after(self, product: Node) -> list[Offset]:
        """Returns a product's bias, or else the means of the batch norms that read it as it is."""
        value, path = product.outputs[0], list[Node]()
        while True:
            readers = self.readers[value]
            if means := self._means.get(value):
                return [each._replace(path=path) for each in means]
            if len(readers) != 1:
                return []
            if readers[0].type not in _SHAPING:
                return self._bias(value, readers[0], path)
            path.append(readers[0])
            value = readers[0].outputs[0]

    def _bias(self, value: Value, adder: Node, path: Sequence[Node]) -> list[Offset]:
        others = [each for each in adder.inputs if each is not value]
        weight = weight_behind(others[0]) if len(others) == 1 else None
        if adder.type not in ("Add", "AddV2", "BiasAdd") or weight is None or weight.role:
            return []
        rank, sizes = len(value.shape or ()), others[0].shape or ()
        if adder.type == "BiasAdd":
            axes = [layouts.channel_axis(adder, rank)]
        else:
            axes = [rank - len(sizes) + axis for axis, size in enumerate(sizes) if size != 1]
        return [Offset(weight.variable, path, axes, 1, self.uses[weight])]


def _layers_means(graph: KerasGraph) -> dict[Value, list[Offset]]:
    means, uses = collections.defaultdict(list), graph.uses()
    for value, layers in graph.readers().items():
        for norm in (each for each in layers if each and layer_kinds.is_batch_norm(each)):
            if (axis := layer_kinds.channel_axis(norm, len(value.shape or ()))) is not None:
                mean = libraries.unwrapped(norm.moving_mean)
                means[value].append(Offset(mean, (), [axis], -1, uses[id(norm)]))
    return means
