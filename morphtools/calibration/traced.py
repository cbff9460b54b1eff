"""A trace of a model, with the kernels that can be refitted and what follows each."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from morphtools.calibration import linear_maps
from morphtools.calibration.linear_maps import LinearMap
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FUSED_NORM_OPS, Node
from morphtools.graph.runner import Runner
from morphtools.surgery.offsets import Offset, Offsets

_KEEP_ORDER = ("BiasAdd", "Cast", "ExpandDims", "Reshape", "Squeeze")
_RECTIFIERS = ("Relu", "Relu6")


class Traced:
    """A trace at the size of a batch.

    Attributes:
        maps: The uses of each kernel, by the id of its variable.
    """

    def __init__(self, graph: KerasGraph) -> None:
        self.graph, self.runner, self._offsets = graph, Runner(graph), Offsets(graph)
        self.maps = linear_maps.find(graph)

    def offsets(self, uses: Sequence[LinearMap]) -> list[Offset]:
        """Returns the weights that can take a constant for each output channel of a kernel."""
        first, *others = (self._offsets.after(use.node) for use in uses)
        ids = [id(each.variable) for each in first]
        is_shared = all([id(each.variable) for each in found] == ids for found in others)
        size = uses[0].shape[0] * uses[0].shape[2]
        fits = all(e.uses == len(uses) and e.variable.shape.num_elements() == size for e in first)
        return first if is_shared and fits else []

    def is_rectified(self, node: Node) -> bool:
        """Returns whether the model uses only the positive part of a node's output."""
        readers = self._offsets.readers[value := node.outputs[0]]
        is_output = value in self.graph.ends[1]
        return bool(readers) and not is_output and all(n.type in _RECTIFIERS for n in readers)

    def chain(self, use: LinearMap, level_of: Mapping[tf.Operation, int]) -> list[Node]:
        """Returns a product, and the ops after it that only scale it and add to it."""
        chain = [use.node]
        while len(readers := self._offsets.readers[value := chain[-1].outputs[0]]) == 1:
            node = readers[0]
            if node.op.graph is not self.runner.graph or value in self.graph.ends[1]:
                break
            others = [each for each in node.inputs if each is not value]
            earlier = [level_of[each.op] < level_of[use.output.op] for each in node.op.inputs]
            is_affine = (
                node.type in _KEEP_ORDER
                or (node.type in FUSED_NORM_OPS and not node.attr("is_training"))
                or node.type in ("AddN", "AddV2", "Sub")
                or (node.type == "Mul" and not any(each.node.is_activation for each in others))
            )
            is_broadcast = others and node.type not in _KEEP_ORDER
            if not is_affine or earlier.count(False) > 1:
                break
            if is_broadcast and node.outputs[0].shape != value.shape:
                break
            chain.append(node)
        return chain
