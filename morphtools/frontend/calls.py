"""The calls of layers and operations in a trace, and what they say of its ops."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from morphtools.graph.flat import Pin, Value
from morphtools.keras_compat import operations
from morphtools.keras_compat.protocols import Layer


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer or an operation.

    Attributes:
        name: The layer's path through nested models and classes.
        inputs: Of a call inside another layer, only those that the model's outputs depend on.
        arguments: The positional and the keyword ones, with a `Value` or a spec for each tensor.
        parent: The layer whose code made the call. None for a step in a graph of layers.
        is_part: Whether it goes by its parent's name, as the projections of attention do.
    """

    layer: Layer
    name: str
    inputs: list[Value]
    outputs: list[Value]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    parent: Layer | None = None
    is_part: bool = False

    @property
    def constants(self) -> list[Any]:
        """The arguments after the first, with None in place of each tensor."""
        args, kwargs = self.arguments
        rest = [*args, *(value for key, value in kwargs.items() if key != "name")][1:]
        return tf.nest.map_structure(
            lambda x: None if isinstance(x, Value | tf.TypeSpec) or tf.is_tensor(x) else x, rest
        )


def pins_for_shapes(calls: Sequence[Call]) -> Iterator[Pin]:
    """Pins the axes whose sizes a model reads with `tf.shape`, and the sizes that it makes of them.

    A trace at static shapes turns all of these into constants, so the ops show nothing of it.
    """
    # For each value that holds sizes, the axes that each of its entries was computed from.
    origins: dict[Value, list[list[tuple[Value, int]]]] = {}
    for call in calls:
        if call.parent is not None:
            continue  # Python code, which a second trace checks.
        operation = operations.name(call.layer)
        if operation in ("shape", "size") and call.inputs[0].shape is not None:
            entries = [[(call.inputs[0], axis)] for axis in range(len(call.inputs[0].shape))]
            origins[call.outputs[0]] = entries
            if operation == "shape":
                continue
        used = [origins[value] for value in (*call.inputs, *call.outputs) if value in origins]
        if not used:
            continue
        axes = [axis for entries in used for entry in entries for axis in entry]
        key = call.constants[0] if operation == "getitem" and len(call.inputs) == 1 else None
        if isinstance(key, int):
            origins[call.outputs[0]] = [used[0][key]]
        elif isinstance(key, dict):
            origins[call.outputs[0]] = used[0][key["start"] : key["stop"] : key["step"]]
        elif operation == "unstack" and len(used[0]) == len(call.outputs):
            origins.update((value, [e]) for value, e in zip(call.outputs, used[0], strict=True))
        elif all(value.tensor.dtype.is_integer for value in call.outputs):
            for value in call.outputs:
                origins[value] = [axes] * ((value.shape or (1,))[0] or 1)
        else:
            reason = f"held by {call.name!r}, which computes with their number"
            yield Pin(reason, axes=[*axes, *_computed_axes(call)])


def _computed_axes(call: Call) -> list[tuple[Value, int]]:
    """Returns the axes of a reshape's output whose sizes are tensors."""
    if operations.name(call.layer) != "reshape":
        return []
    rank, sizes = len(call.outputs[0].shape or ()), call.constants[0]
    listed = sizes if isinstance(sizes, list | tuple) else [None] * rank
    return [(call.outputs[0], axis) for axis, size in enumerate(listed) if size is None]
