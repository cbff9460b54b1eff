"""Rewrites the widths in a layer's config, and in an operation's arguments."""

import itertools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from morphtools.channels.channel_map import ChannelMap
from morphtools.frontend.calls import Call
from morphtools.graph.flat import Value
from morphtools.keras_compat import layer_kinds, operations


class Resizer:
    """Knows the size of each tensor and weight after one cut.

    Args:
        shape_of: Gives the new shape of one of the original's weights.
    """

    def __init__(
        self, channels: ChannelMap, keep: np.ndarray, shape_of: Callable[[Any], list[int]]
    ) -> None:
        self._channels, self._keep, self._shape_of = channels, keep, shape_of

    def masks(self, value: Value) -> dict[int, np.ndarray]:
        """Returns the positions that stay on each axis that shrinks, counted from the end."""
        axes, rank = self._channels.values.get(value, {}), len(value.shape or ())
        masks = {index - rank: self._keep[axis.ids] for index, axis in axes.items()}
        return {index: mask for index, mask in masks.items() if not mask.all()}

    def config_changes(self, call: Call, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries of a layer's config that the cut changes."""
        layer, key = call.layer, layer_kinds.width_key(call.layer)
        if layer_kinds.has_kernel(layer):
            assert key is not None
            kernel, output_axis = layer_kinds.output_kernel(layer)
            changes = {key: self._shape_of(kernel)[output_axis]}
            if config.get("groups", 1) > 1 and kernel.shape[-2] == 1:
                changes["groups"] = config["groups"] * changes[key] // config[key]
            return changes
        if key == "num_heads":
            return self._attention(call, config)
        if key is not None or "newshape" in config:
            key = key or "newshape"
            return {key: self._sizes(config[key], call.outputs[0])}
        if not isinstance(config.get("indices_or_sections", 0), int):
            sizes = self._split_sizes(call, config["axis"])
            return {"indices_or_sections": tuple(itertools.accumulate(sizes))[:-1]} if sizes else {}
        return {}

    def arguments(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments that an operation is called with after the cut."""
        operation = operations.name(call.layer)
        if operation not in operations.SIZED or not self.masks(call.inputs[0]):
            return args, kwargs
        keyword = next((key for key in ("shape", "num_or_size_splits") if key in kwargs), None)
        if keyword is None and len(args) < 2:
            return args, kwargs  # Keras 3 keeps these in the config.
        sizes = args[1] if keyword is None else kwargs[keyword]
        if operation == "getitem":
            sizes = self._key(sizes, call.inputs[0])
        elif operation == "reshape" and isinstance(sizes, list | tuple | np.ndarray):
            sizes = list(self._sizes(sizes, call.outputs[0]))
        elif operation == "split" and not isinstance(sizes, numbers.Integral):
            axis = args[2] if len(args) > 2 else kwargs.get("axis", 0)
            sizes = self._split_sizes(call, axis) or sizes
        if keyword is None:
            return (args[0], sizes, *args[2:]), kwargs
        return args, kwargs | {keyword: sizes}

    def _sizes(self, old: Any, output: Value) -> tuple[Any, ...]:
        # Counted from the end, because a layer's target shape leaves out the batch axis.
        sizes = [old] if isinstance(old, numbers.Integral) else list(old)
        sizes = [int(size) if isinstance(size, numbers.Integral) else size for size in sizes]
        for index, mask in self.masks(output).items():
            if -index <= len(sizes) and isinstance(sizes[index], int) and sizes[index] != -1:
                sizes[index] = int(mask.sum())
        return tuple(sizes)

    def _split_sizes(self, call: Call, axis: int) -> list[int] | None:
        rank = len(call.inputs[0].shape or ())
        index = axis % rank - rank
        if index not in self.masks(call.inputs[0]):
            return None
        parts = [self._channels.values[value][index + rank] for value in call.outputs]
        return [int(self._keep[part.ids].sum()) for part in parts]

    def _key(self, key: Any, data: Value) -> Any:
        """Moves the bounds of each slice along an axis that shrinks."""
        entries = list(key) if isinstance(key, list | tuple) else [key]
        indexing = [i for i, entry in enumerate(entries) if entry is not None and entry is not ...]
        ellipsis = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        rank, masks = len(data.shape or ()), self.masks(data)
        for order, i in enumerate(indexing):
            mask = masks.get(order - (rank if i < ellipsis else len(indexing)))
            # tf_keras keeps a slice as a dict.
            is_dict = isinstance(entries[i], dict)
            if mask is None or not (is_dict or isinstance(entries[i], slice)):
                continue
            fields = ("start", "stop", "step")
            *bounds, step = (entries[i][f] if is_dict else getattr(entries[i], f) for f in fields)
            moved = [int(mask[:n].sum()) if isinstance(n, numbers.Integral) else n for n in bounds]
            new = (*moved, step)
            entries[i] = dict(zip(fields, new, strict=True)) if is_dict else slice(*new)
        return tuple(entries) if isinstance(key, list | tuple) else entries[0]

    def _attention(self, call: Call, config: dict[str, Any]) -> dict[str, Any]:
        query, *_, output = map(self._shape_of, layer_kinds.attention_kernels(call.layer))
        heads, _, *width = output
        changes: dict[str, Any] = {"num_heads": heads}
        if config["output_shape"] is not None or width != query[:1]:
            changes["output_shape"] = tuple(width)
        # tf_keras would build the layer for these old shapes.
        return changes | {
            k: None for k in ("query_shape", "key_shape", "value_shape") if k in config
        }
