"""Turns a mask over a model's channels into a `Plan`."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import ChannelMap
from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Shape, Value
from morphtools.keras_compat import layer_kinds, libraries, operations
from morphtools.keras_compat.protocols import Layer
from morphtools.keras_compat.shape_changes import Change
from morphtools.surgery.plan import TENSOR, Edit, Plan, addresses
from morphtools.surgery.weight_slices import kept_parts, kept_shape


class Shapes:
    """Knows the shape of each tensor after the cut to the mask `keep`."""

    def __init__(self, channels: ChannelMap, keep: np.ndarray) -> None:
        self.channels, self.keep = channels, keep

    @classmethod
    def whole(cls, channels: ChannelMap) -> "Shapes":
        """Returns those of a copy that keeps every channel."""
        return cls(channels, np.ones(channels.count, bool))

    def masks(self, value: Value) -> dict[int, np.ndarray]:
        """Returns the positions that stay on each axis that shrinks."""
        axes = self.channels.values.get(value, {})
        masks = {index: self.keep[axis.ids] for index, axis in axes.items()}
        return {index: mask for index, mask in masks.items() if not mask.all()}

    def of(self, value: Value) -> Shape:
        """Returns the new shape, which is () where the rank is unknown."""
        masks = self.masks(value)
        sizes = enumerate(value.shape or ())
        return tuple(int(masks[axis].sum()) if axis in masks else size for axis, size in sizes)

    def changes(self, values: Sequence[Value]) -> list[Change]:
        return [(value.shape or (), self.of(value)) for value in values]


def plan(graph: KerasGraph, shapes: Shapes, extra: Mapping[int, Edit]) -> Plan:
    """Plans a cut. `extra` has the followers, drops and policies, by the id of each layer."""
    fields: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    fields.update({key: dict(edit) for key, edit in extra.items()})
    first_calls = {id(call.layer): call for call in reversed([*graph.calls, *graph.nested])}
    for key, call in first_calls.items():
        inputs, outputs = shapes.changes(call.inputs), shapes.changes(call.outputs)
        if any(old != new for old, new in inputs + outputs):
            fields[key].update(inputs=inputs, outputs=outputs)
            if operations.name(call.layer) == "getitem":
                rank, masks = len(inputs[0][0]), shapes.masks(call.inputs[0])
                fields[key]["kept"] = {a - rank: m.nonzero()[0].tolist() for a, m in masks.items()}
    kept = {id(w.variable): part for w, part in kept_parts(shapes.channels, shapes.keep).items()}
    layers = addresses(graph.model)
    indices: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for address, layer in layers.items():
        changes = {}
        for index, weight in enumerate(libraries.own_weights(layer)):
            if part := kept.get(id(libraries.unwrapped(weight))):
                changes[index] = tuple(weight.shape), kept_shape(weight.shape, part)
                indices[address][index] = {axis: at.tolist() for axis, at in part.items()}
        if changes:
            fields[id(layer)]["weights"] = changes
    for layer in libraries.sublayers(graph.model):
        if len(libraries.sublayers(layer)) > 1 and any(
            id(member) in fields for member in libraries.members(layer)
        ):
            fields.setdefault(id(layer), {})
    for key in fields.keys() & first_calls.keys():
        if _may_be_saved_alone(call := first_calls[key]):
            fields[key]["call"] = tf.nest.map_structure(_as_json, call.arguments)
    edits = {name: Edit(**fields[id(each)]) for name, each in layers.items() if id(each) in fields}
    return Plan(edits=edits, indices=indices)


def _may_be_saved_alone(call: Call) -> bool:
    layer: Layer = call.layer
    is_code = layer_kinds.is_users(layer) and not libraries.is_layer_graph(layer)
    return is_code and (call.parent is None or libraries.is_model(layer))


def _as_json(argument: Any) -> Any:
    if isinstance(argument, Value):
        return {TENSOR: [argument.shape, argument.tensor.dtype.name]}
    if isinstance(argument, tf.TensorSpec) and argument.shape.rank is not None:
        return {TENSOR: [argument.shape.as_list(), argument.dtype.name]}
    return argument if isinstance(argument, bool | int | float | str) else None
