"""Folds what dead channels still pass on into the layers that read them.

A channel whose gamma is zero puts out a constant: its beta, after the activation. What that adds
to the next layer's output goes into that layer's bias, or into the mean of the batch norm after
it. This is exact unless the layer pads, and then the mean over all positions is folded.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import ChannelMap
from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat import layer_kinds, libraries, replay
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery import layer_copies
from morphtools.surgery.surgery import Surgery
from morphtools.surgery.weight_slices import take


class Constants:
    """Watches one run of the original model, and then corrects the model that was cut.

    Args:
        removed: The mask of channels that are dead and go.
    """

    def __init__(self, graph: KerasGraph, channels: ChannelMap, removed: np.ndarray) -> None:
        self._readers, self._uses = graph.readers(), graph.uses()
        self._watched: dict[int, tuple[Call, np.ndarray]] = {}
        self._shifts: list[tuple[Call, np.ndarray]] = []
        for key, call in graph.resizable.items():
            if not layer_kinds.has_kernel(call.layer) or self._uses[key] > 1:
                continue
            if layer_kinds.is_quantized(call.layer):  # Its quantizer does not keep zero at zero.
                continue
            for index, axis in channels.values.get(call.inputs[0], {}).items():
                if (mask := removed[axis.ids]).any():
                    trailing = len(call.inputs[0].shape or ()) - 1 - index
                    self._watched[key] = call, mask.reshape([-1] + [1] * trailing)

    def visit(self, layer: Layer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a layer, and notes what the dead channels add to its output."""
        if id(layer) in self._watched:
            call, mask = self._watched[id(layer)]
            given = tf.cast(args[0] if args else kwargs["inputs"], tf.float32)
            passed = tf.reduce_mean(given, 0, keepdims=True) * mask
            if np.any(passed):
                linear = layer_copies.detached(layer, activation=None, use_bias=False, bias=None)
                added = np.asarray(linear(passed), np.float64)
                axis = layer_kinds.channel_axis(layer, added.ndim)
                others = tuple(i for i in range(added.ndim) if i != axis)
                self._shifts.append((call, added.mean(others)))
        return replay.invoke(layer, name, args, kwargs)

    def fold(self, surgery: Surgery) -> None:
        """Adds what was noted to the model that was cut."""
        for call, shift in self._shifts:
            layer = call.layer
            if layer.bias is not None:
                homes = [(layer.bias, surgery.copy_of(layer).bias, 1)]
            else:
                homes = [
                    (norm.moving_mean, surgery.copy_of(norm).moving_mean, -1)
                    for norm in self._norms_after(call)
                ]
            for old, new, sign in homes:
                kept = take(sign * shift, surgery.kept(old))
                dtype = libraries.unwrapped(new).dtype.as_numpy_dtype
                surgery.edit(new, functools.partial(np.add, kept.astype(dtype)))

    def _norms_after(self, call: Call) -> list[Any]:
        """Returns the batch norms that see the layer's output as it is."""
        rank = len(call.outputs[0].shape or ())
        axis = layer_kinds.channel_axis(call.layer, rank)
        return [
            reader
            for reader in self._readers[call.outputs[0]]
            if layer_kinds.activation(call.layer) == "linear"
            and layer_kinds.kind(reader) in layer_kinds.BATCH_NORMS
            and layer_kinds.channel_axis(reader, rank) == axis
            and self._uses[id(reader)] == 1
        ]
