"""Adds to a flat graph what its ops do not show, and only its layers know."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from morphtools.frontend import weight_roles
from morphtools.frontend.calls import Call
from morphtools.graph.flat import Node, Pin, Value, Weight, all_nodes
from morphtools.keras_compat import (
    class_attributes,
    keras_hub_layers,
    layer_kinds,
    libraries,
    operations,
)
from morphtools.keras_compat.protocols import Layer, Variable

# Ops whose sizes Python code mostly takes from its inputs. A second trace shows whether it does.
_SIZED_BY_CODE = ("BroadcastTo", "Const", "Reshape", "Slice", "Tile")
# One config sizes all calls of these.
_SIZED_BY_CONFIG = ("GroupNormalization", "Lambda", "Reshape")
_DEAD_HEAD = 1e-3


class LayerFacts:
    """Marks the nodes of a trace, and collects the fields of `FlatGraph` that layers settle.

    Attributes:
        code: The names of the layers whose ops come from code that morphtools does not know.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        nodes: Sequence[Node],
        weights: dict[int, Weight],
        model: Layer,
    ) -> None:
        # A whole model that was loaded without its class is never cut, so its ops alone count.
        self._revived = model if libraries.is_model(model) and libraries.is_revived(model) else None
        self.pins: list[Pin] = []
        self.named_axes: dict[str, tuple[Weight, int]] = {}
        self.balanced: list[list[tuple[Weight, int]]] = []
        self.held_layers: dict[str, str] = {}
        self.companions: dict[Weight, tuple[Value | Weight, int]] = {}
        self.code: set[str] = set()
        self.sized_calls: dict[int, list[list[Value]]] = collections.defaultdict(list)
        self._weights = weights
        self._nodes: dict[str, list[Node]] = collections.defaultdict(list)
        for node in all_nodes(nodes):
            self._nodes[node.layer].append(node)
        for call in calls:
            self._add(call)

    def _add(self, call: Call) -> None:
        layer = call.layer
        weights = weight_roles.label(layer, self._weights)
        held = f"held by {call.name!r} ({type(call.parent if call.is_part else layer).__name__})"
        if layer is not self._revived and (obstacle := layer_kinds.obstacle(layer)) is not None:
            self.held_layers.setdefault(call.name, f"{held}, {obstacle}")
            self.pins.append(Pin(f"{held}, {obstacle}", call.inputs + call.outputs, weights))
            return
        if layer_kinds.runs_code(layer):
            self._add_code(call)
        if layer_kinds.is_a(layer, *_SIZED_BY_CONFIG) or operations.name(layer) in operations.SIZED:
            self.sized_calls[id(layer)].append(call.inputs[:1] + call.outputs)
        if operations.name(layer) in ("getitem", "split") and len(call.inputs) == 1:
            for value in call.outputs:
                value.node.is_adjustable = value.node.type in ("SplitV", "StridedSlice")
        elif layer_kinds.is_a(layer, *layer_kinds.NORMALIZING):
            axes = [
                (value, int(axis) % len(value.shape))
                for value in call.inputs + call.outputs
                for axis in np.ravel(layer.axis)
                if value.shape
            ]
            reason = f"{held}, which normalizes across them"
            self.pins.append(Pin(reason, (), weights, axes, is_inexact=True))
        elif layer_kinds.is_a(layer, "SpectralNormalization"):
            for place in self._known([(layer.kernel, len(layer.kernel.shape) - 1)]):
                self._add_companions(call, [libraries.attribute(layer, "vector_u")], place)
        elif layer_kinds.is_a(layer, *layer_kinds.BATCH_NORMS):
            # One that is called in training mode reads neither of its statistics.
            for value in (each for each in call.outputs if each.shape):
                if (axis := layer_kinds.channel_axis(layer, len(value.shape or ()))) is not None:
                    statistics = [layer.moving_mean, layer.moving_variance]
                    self._add_companions(call, statistics, (value, axis))
        elif layer_kinds.is_a(layer, "GroupNormalization"):
            for node in self._nodes[call.name]:
                node.cuts_whole_groups = True
        elif layer_kinds.is_a(layer, "Embedding"):
            self._name_axis(call.name, layer.embeddings, 1)
        elif layer_kinds.is_a(layer, *layer_kinds.ATTENTION):
            self._add_attention(call)
        elif layer_kinds.is_a(layer, *layer_kinds.RECURRENT):
            self._add_recurrent(call)
        elif layer_kinds.is_a(layer, "Bidirectional"):
            ends = (_cells(each)[-1:] for each in (layer.forward_layer, layer.backward_layer))
            self._balance([_units(cell) for cells in ends for cell in cells])
        elif keras_hub_layers.takes_cache(layer):
            reason = f"{held}, whose cache has a fixed size"
            parts = [keras_hub_layers.projection(layer, role) for role in ("key", "value")]
            depths = self._known([(each.kernel, 2) for each in parts if each])
            self.pins.append(Pin(reason, weights=() if parts[0] else weights, axes=depths))

    def _add_companions(
        self, call: Call, variables: list[Variable], place: tuple[Value | Weight, int]
    ) -> None:
        for variable in map(libraries.unwrapped, variables):
            if id(variable) not in self._weights:
                self._weights[id(variable)] = Weight(variable, tuple(variable.shape), call.name)
                self.companions[self._weights[id(variable)]] = place

    def _add_code(self, call: Call) -> None:
        self.code.add(call.name)
        nodes = self._nodes[call.name]
        follows = class_attributes.find(call.layer) is not None
        for node in nodes:
            node.is_adjustable = node.is_adjustable or node.type in _SIZED_BY_CODE
            node.cuts_whole_groups = follows
        weight_roles.find_gammas(nodes)
        query, key = (keras_hub_layers.projection(call.layer, role) for role in ("query", "key"))
        if (
            follows
            and query is not None
            and key is not None
            and "num_key_value_groups" in vars(call.layer)
        ):
            self._choose_within_groups(call, query, key)

    def _add_attention(self, call: Call) -> None:
        layer = call.layer
        query, key, value, output = (
            layer_kinds.projection(layer, role) for role in ("query", "key", "value", "output")
        )
        self._name_axis(f"{call.name}/heads", output.kernel, 0)
        depths = self._known([(output.kernel, 1), *((e.kernel, 2) for e in (query, key, value))])
        self.pins.append(Pin(f"the depth of the heads of {call.name!r}", axes=depths))
        for node in self._nodes[call.name]:
            node.is_adjustable = node.is_adjustable or node.type == "Const"
        if layer_kinds.is_a(layer, "GroupedQueryAttention"):
            # It has no setting for the width of its output.
            *read, made = (
                layer_kinds.projection(layer, role, False).kernel
                for role in ("query", "value", "output")
            )
            self._balance([*((each, 0) for each in read), (made, len(made.shape) - 1)])
            self._choose_within_groups(call, query, key)

    def _choose_within_groups(self, call: Call, query: Layer, key: Layer) -> None:
        """Lets query heads go from each group, where that is finer than whole groups going."""
        heads, groups = query.partial_output_shape[-2], key.partial_output_shape[-2]
        if (
            heads == groups
            or query.kernel.shape[1] != heads
            or not self._known([(query.kernel, 1)])
        ):
            return
        sizes = np.abs(query.kernel.numpy()).max((0, 2)).reshape(groups, -1)
        is_dead = sizes <= _DEAD_HEAD
        if is_dead.all(1).any() or not (heads // groups > groups or is_dead.any(1).all()):
            return
        for node in self._nodes[call.name]:
            is_repeat = node.type == "Reshape" and node.inputs[0].node.type == "Tile"
            if is_repeat and (node.inputs[0].shape or ())[2:4] == (groups, heads // groups):
                node.repeated_axis = 2

    def _add_recurrent(self, call: Call) -> None:
        cells = _cells(call.layer)
        if not cells:
            return  # A cell of the user's own, whose state has a size that its code fixes.
        for node in self._nodes[call.name]:
            node.is_adjustable = node.type != "Reshape"
            node.state_axis = layer_kinds.state_axis(cells[0])
        for cell in cells:
            name = call.name if len(cells) == 1 else f"{call.name}/{cell.name}"
            self._name_axis(name, *_units(cell))

    def _name_axis(self, name: str, variable: Variable, axis: int) -> None:
        self.named_axes.update((name, place) for place in self._known([(variable, axis)]))

    def _balance(self, places: list[tuple[Variable, int]]) -> None:
        known = self._known(places)
        if len({weight.shape[axis] for weight, axis in known}) == 1:
            self.balanced.append(known)

    def _known(self, places: list[tuple[Variable, int]]) -> list[tuple[Weight, int]]:
        found = [(self._weights.get(id(libraries.unwrapped(v))), axis) for v, axis in places]
        return [(weight, axis) for weight, axis in found if weight is not None]


def _units(cell: Layer) -> tuple[Variable, int]:
    """Returns the axis of a cell's weight that has each of its units once."""
    return cell.recurrent_kernel, len(cell.recurrent_kernel.shape) - 2


def _cells(layer: Layer) -> list[Layer]:
    """Returns the cells of a recurrent layer, if all are stock ones."""
    cell = getattr(layer, "cell", None)
    cells: list[Any] = list(getattr(cell, "cells", [cell]))
    return cells if all(layer_kinds.kind(each) in layer_kinds.CELLS for each in cells) else []
