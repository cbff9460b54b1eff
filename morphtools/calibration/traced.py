"""A trace of a model, with the kernels that can be refitted and what follows each."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from morphtools.calibration import linear_maps
from morphtools.calibration.linear_maps import LinearMap
from morphtools.data.examples import Minibatch
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FUSED_NORM_OPS, Node, Weight, all_nodes
from morphtools.outputs import traced
from morphtools.outputs.comparison import Forward
from morphtools.surgery.offsets import Offset, Offsets

# For each op, how many products lie on the longest path from the inputs up to and including it.
Levels = Mapping[tf.Operation, int]
CONSTANT = -1

_KEEP_ORDER = ("BiasAdd", "Cast", "ExpandDims", "Reshape", "Squeeze")
_RECTIFIERS = ("Relu", "Relu6")


class Traced:
    """A trace at the size of a batch.

    Args:
        batches: Examples that show where the padding is, which only the given model needs.

    Attributes:
        maps: The uses of each kernel, by the id of its variable.
    """

    def __init__(self, graph: KerasGraph, batches: Sequence[Minibatch] = ()) -> None:
        self.graph, self._offsets, self.maps = graph, Offsets(graph), linear_maps.find(graph)
        self.described = traced.Outputs(graph, batches)
        self.interpreter, self.outputs = self.described.interpreter, self.described.compared

    def forward(self) -> Forward:
        """Returns the function of the outputs."""
        return self.interpreter.function(traced.flat(self.outputs))

    def levels(self, marks: Mapping[tf.Operation, int | None]) -> Levels:
        """Counts the products in `marks`. Each has its level there, or None for the lowest."""
        found = {tensor.op: 0 for tensor in self.interpreter.inputs}
        for op in self.interpreter.graph.get_operations():
            if op not in found:
                needs = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
                level = max((found.get(each, CONSTANT) for each in needs), default=CONSTANT)
                found[op] = (marks[op] or max(level, 0) + 1) if op in marks else level
        return found

    def damaged(
        self, is_cut: Callable[[Weight], object], thinned: Collection[int]
    ) -> dict[int, list[LinearMap]]:
        """Returns those of `maps` whose inputs depend on a kernel or table that changes.

        Args:
            thinned: The ids of those that are factored, which are themselves damaged.
        """
        found = set[Node]()
        for node in self.graph.nodes:
            weights = filter(None, (each.weight or each.table for each in all_nodes([node])))
            changed = (w for w in weights if is_cut(w) or id(w.variable) in thinned)
            is_source = any(len(each.shape) > 1 for each in changed)
            if is_source or any(each.node in found for each in node.inputs):
                found.add(node)
        return {
            key: uses
            for key, uses in self.maps.items()
            if key in thinned or any(use.source in found for use in uses)
        }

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

    def chain(self, use: LinearMap, level_of: Levels) -> list[Node]:
        """Returns a product, and the ops after it that only scale it and add to it."""
        chain = [use.node]
        while len(readers := self._offsets.readers[value := chain[-1].outputs[0]]) == 1:
            node = readers[0]
            if node.op.graph is not self.interpreter.graph or value in self.graph.ends[1]:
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


def end_of(use: LinearMap, chain: Sequence[Node]) -> tf.Tensor:
    """Returns the tensor in which a product's chain ends."""
    return chain[-1].op.outputs[0] if len(chain) > 1 else use.output


def earlier_inputs(tensors: Iterable[tf.Tensor], level: int, level_of: Levels) -> list[tf.Tensor]:
    """Returns the tensors of lower levels that these are computed from."""
    found: dict[int, tf.Tensor] = {}
    pending, seen = list(tensors), set[tf.Operation]()
    while pending:
        tensor = pending.pop()
        own = level_of.get(tensor.op, level)  # An op that was added since is of this level.
        if CONSTANT < own < level:
            found[id(tensor)] = tensor
        elif own > CONSTANT and tensor.op not in seen:
            seen.add(tensor.op)
            pending += tensor.op.inputs
    return list(found.values())
