"""A cut as plain data: what changes in each layer. A saved model can carry it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pydantic
import tensorflow as tf

from morphtools.channels.channel_map import ChannelMap
from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Shape, Value
from morphtools.keras_compat import layer_kinds, libraries, operations
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery.weight_slices import Kept, kept_shape

# A shape before the cut, and after it.
Change = tuple[Shape, Shape]
# Marks a tensor among the arguments of a call.
TENSOR = "__tensor_spec__"


class Follower(pydantic.BaseModel, extra="forbid"):
    """A new layer to put after another: a Gate, or a stock layer of this class and config."""

    kind: str = pydantic.Field(pattern="^(Gate|Identity|Rescaling)$")
    config: dict[str, Any]
    # Whether it becomes a step in a graph of layers. If not, the other layer calls it.
    is_step: bool = True


class Edit(pydantic.BaseModel, extra="forbid"):
    """What changes in one layer or operation.

    Attributes:
        weights: By their positions among the layer's own weights.
        kept: For a slice, the positions that stay on each axis of its input, counted from the end.
        attributes: What a function given to `extend.register_attributes` returned.
        is_dropped: Whether the layer goes, with any `follower` in its place.
        call: For a class of the user's, the arguments of a call that builds all its sublayers.
    """

    weights: dict[int, Change] = {}
    inputs: list[Change] = []
    outputs: list[Change] = []
    kept: dict[int, list[int]] = {}
    attributes: dict[str, Any] | None = None
    follower: Follower | None = None
    is_dropped: bool = False
    policy: str | None = None
    call: Any = None

    @property
    def has_new_inputs(self) -> bool:
        return any(old != new for old, new in self.inputs)


class Shapes:
    """Knows the shape of each tensor after one cut."""

    def __init__(self, channels: ChannelMap, keep: np.ndarray) -> None:
        self._channels, self._keep = channels, keep

    def masks(self, value: Value) -> dict[int, np.ndarray]:
        """Returns the positions that stay on each axis that shrinks."""
        axes = self._channels.values.get(value, {})
        masks = {index: self._keep[axis.ids] for index, axis in axes.items()}
        return {index: mask for index, mask in masks.items() if not mask.all()}

    def of(self, value: Value) -> Shape:
        """Returns the new shape, which is () where the rank is unknown."""
        masks = self.masks(value)
        sizes = enumerate(value.shape or ())
        return tuple(int(masks[axis].sum()) if axis in masks else size for axis, size in sizes)

    def changes(self, values: Sequence[Value]) -> list[Change]:
        return [(value.shape or (), self.of(value)) for value in values]


def plan(
    graph: KerasGraph, shapes: Shapes, kept: Mapping[int, Kept], extra: Mapping[int, Edit]
) -> dict[int, Edit]:
    """Returns, by their ids, the edits of the layers that change, and of all that hold those.

    `kept` is by the id of a variable. `extra` has the followers, drops and policies.
    """
    edits = {key: edit.model_copy() for key, edit in extra.items()}
    first_calls = {id(call.layer): call for call in reversed([*graph.calls, *graph.nested])}
    for key, call in first_calls.items():
        inputs, outputs = shapes.changes(call.inputs), shapes.changes(call.outputs)
        if any(old != new for old, new in inputs + outputs):
            edit = edits.setdefault(key, Edit())
            edit.inputs, edit.outputs = inputs, outputs
            if operations.name(call.layer) == "getitem":
                rank, masks = len(inputs[0][0]), shapes.masks(call.inputs[0])
                edit.kept = {a - rank: np.flatnonzero(m).tolist() for a, m in masks.items()}
    layers = libraries.sublayers(graph.model)
    for layer in layers:
        for index, weight in enumerate(libraries.own_weights(layer)):
            if part := kept.get(id(libraries.unwrapped(weight))):
                change = tuple(weight.shape), tuple(kept_shape(weight.shape, part))
                edits.setdefault(id(layer), Edit()).weights[index] = change
    for layer in layers:
        if len(libraries.sublayers(layer)) > 1 and any(
            id(member) in edits for member in libraries.members(layer)
        ):
            edits.setdefault(id(layer), Edit())
    for key in edits.keys() & first_calls.keys():
        call = first_calls[key]
        if _may_be_saved_alone(call):
            edits[key].call = tf.nest.map_structure(_as_json, call.arguments)
    return edits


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


def resized(shape: Sequence[Any], change: Change) -> tuple[Any, ...]:
    """Applies a change to a shape that may lack the batch axis, or leave sizes open."""
    sizes, (old, new) = list(shape), change
    for index in range(-min(len(sizes), len(old)), 0):
        if sizes[index] is not None and old[index] != new[index] and sizes[index] == old[index]:
            sizes[index] = new[index]
    return tuple(sizes)
