"""Finds the feature maps that a cut model is to match.

With few examples, matching class scores overfits, and matching the last feature map does not.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from keras import ops

from morphtools.channels.channel_map import Axis
from morphtools.graph.flat import SHAPE_READERS, Node, all_nodes
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer
from morphtools.outputs.distances import Tensor
from morphtools.selection.analysis import Analysis
from morphtools.surgery.surgery import Surgery


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    """A tensor that has positions.

    Attributes:
        layers: What makes it, in the given model and in the cut one.
        kept: For each of its axes that is cut, the indices that stay.
    """

    layers: tuple[Layer, Layer]
    kept: dict[int, np.ndarray]

    def cut(self, given: Tensor) -> Tensor:
        """Returns what the cut model has of the given one's."""
        for axis, kept in self.kept.items():
            given = ops.take(given, kept, axis)
        return given


@dataclasses.dataclass(frozen=True)
class Features:
    """The last feature map on each path to a later product: one for each of a model's towers.

    Attributes:
        skip_output_loss: Whether every layer that can shrink leads to one, so that matching them
            is enough.
    """

    maps: Sequence[FeatureMap]
    skip_output_loss: bool

    @staticmethod
    def of(analysis: Analysis, keep: np.ndarray, surgery: Surgery) -> "Features | None":
        """Finds them in the model that `surgery` has cut to the mask `keep`."""
        graph, uses = analysis.graph, analysis.graph.uses()
        # A product in the body of a loop counts as that loop.
        outer = {inner: node for node in graph.nodes for inner in all_nodes([node])}
        products = [(outer.get(each.node), each.outputs) for each in analysis.products]
        nodes = {node for node, _ in products if node is not None}
        after, before = set(nodes), _upstream(nodes)
        for node in graph.nodes:
            if any(each.node in after for each in node.inputs):
                after.add(node)
        calls = {
            call.outputs[0].node: call
            for call in graph.leaves()
            if libraries.is_layer(call.layer) and uses[id(call.layer)] == 1 == len(call.outputs)
            if id(call.layer) not in surgery.editor.pairs
            if call.outputs[0].node in before and call.outputs[0].node in after
            if _has_positions(call.outputs[0].shape) and call.outputs[0].tensor.dtype.is_floating
        }
        covered = _upstream(calls)
        maps = []
        for call in (call for node, call in calls.items() if node not in covered):
            axes = analysis.channels.values.get(call.outputs[0], {})
            masks = {index: keep[axis.ids] for index, axis in axes.items()}
            kept = {index: np.flatnonzero(each) for index, each in masks.items() if not each.all()}
            maps.append(FeatureMap((call.layer, surgery.copy_of(call.layer)), kept))
        covered |= calls.keys()
        rest = [axis for node, axis in products if node not in covered and isinstance(axis, Axis)]
        is_enough = not any(analysis.is_prunable[axis.ids].any() for axis in rest)
        return Features(maps, is_enough) if maps else None


def _upstream(nodes: Iterable[Node]) -> set[Node]:
    """Returns the nodes whose values these are made from."""
    found: set[Node] = set()
    stack = list(nodes)
    while stack:
        if (node := stack.pop()).type not in SHAPE_READERS:
            fresh = {each.node for each in node.inputs} - found
            found |= fresh
            stack += fresh
    return found


def _has_positions(shape: Sequence[int] | None) -> bool:
    return shape is not None and sum((size or 2) > 1 for size in shape[1:]) > 1
