"""Puts gates into a Keras model, and folds them away again."""

import functools
from typing import Any

import numpy as np

from morphtools.channels.channel_map import ChannelMap
from morphtools.channels.propagation import map_channels
from morphtools.costs.product_search import find_products
from morphtools.costs.products import made_groups
from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Value
from morphtools.keras_compat import gates, layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.surgery import obstacles, optimizer_state
from morphtools.surgery.surgery import Surgery, copy

# For these, scaling the input by a positive number scales the output by the same.
_HOMOGENEOUS = ("linear", "relu", "leaky_relu")


def add_gates(model: Model, *, input_shape: Any = None, **gate_options: Any) -> Any:
    """Returns a copy of a model with a gate on every layer that could shrink, for score="gate".

    A gate follows each batch norm, and each convolution or dense layer that has none after it.
    In inference a new gate scales its channels by 0.92, so the copy needs some training.

    Args:
        model: A functional or Sequential model of Keras 3 or tf_keras. It is not changed.
        input_shape: The shape of one example, where the model leaves a size open.
        **gate_options: `temperature`, `straight_through` and `initial_logit`, as for `Gate`.
    """
    obstacles.check(model)
    graph = keras_adapter.trace(model, input_shape)
    surgery = gated_copy(graph, map_channels(graph), **gate_options)
    if optimizer_state.is_compiled(model):
        optimizer_state.carry_optimizer(model, surgery)
    return surgery.model


def gated_copy(graph: KerasGraph, channels: ChannelMap, **gate_options: Any) -> Surgery:
    """Copies the whole model, with gates wherever it has none yet."""
    readers = graph.readers()
    free = made_groups(find_products(graph, channels)[0]) - channels.frozen.keys()
    gate_class = libraries.gate_class(libraries.is_tf_keras(graph.model))
    added: dict[int, list[Any]] = {}
    for layer, _, _, outputs, _ in graph.calls:
        is_norm = layer_kinds.is_batch_norm(layer)
        if not is_norm and not layer_kinds.has_kernel(layer):
            continue
        if all(
            isinstance(reader, gates.GateMixin)
            or (not is_norm and layer_kinds.is_batch_norm(reader))
            for reader in readers[outputs[0]]
        ):
            continue
        for index, axis in channels.values.get(outputs[0], {}).items():
            if axis.groups & free:
                gate = gate_class(
                    index, name=f"{layer.name}_gate", dtype=layer.dtype_policy, **gate_options
                )
                added[id(layer)] = [gate]
    if not added and not any(isinstance(call.layer, gates.GateMixin) for call in graph.calls):
        raise MorphtoolsError(
            f"Model {graph.name!r} has no place for a gate: no convolution or dense layer has "
            "output channels that could be removed."
        )
    return copy(graph, channels, added=added)


class Ungating:
    """Takes a model's gates out in a cut, and moves each one's scale into the weights before it.

    Where that would not be exact, a stock Rescaling layer takes the gate's place.

    Attributes:
        replacements: By the id of each gate, the layers that stand in for it.
    """

    def __init__(self, graph: KerasGraph, channels: ChannelMap, keep: np.ndarray) -> None:
        weights = {id(weight.variable): axes for weight, axes in channels.weights.items()}
        self.replacements: dict[int, list[Any]] = {}
        self._folds = []
        for gate, host, value in _gates_with_hosts(graph):
            logits = libraries.unwrapped(gate.logits)
            (axis,) = weights[id(logits)].values()
            mask = gates.inference_mask(logits).numpy()[keep[axis.ids]]
            self.replacements[id(gate)] = []
            if host is not None:
                self._folds.append((host, mask))
                continue
            scale = mask.reshape([-1] + [1] * ((-1 - gate.axis) % len(value.shape or ())))
            rescaling = libraries.of(gate).LIBRARY.layers.Rescaling
            self.replacements[id(gate)] = [
                rescaling(scale.tolist(), name=gate.name, dtype=gate.dtype_policy)
            ]

    def fold(self, surgery: Surgery) -> None:
        """Scales the weights of the model that was cut with these replacements."""
        for host, mask in self._folds:
            for weight, index in _scalable_weights(surgery.copy_of(host)):
                scale = mask.reshape([-1] + [1] * (-1 - index))
                surgery.edit(weight, functools.partial(np.multiply, scale))


def _gates_with_hosts(graph: KerasGraph) -> list[tuple[Any, Any, Value]]:
    """Returns each gate, the layer whose weights can take over its scale or None, and its input."""
    readers, counts = graph.readers(), graph.uses()
    makers = {
        outputs[0]: (layer, inputs)
        for layer, _, inputs, outputs, _ in graph.calls
        if outputs and outputs[0] not in inputs
    }

    def host_of(gate: Any, value: Value) -> Any:
        axis = gate.axis % len(value.shape or ())
        while value in makers and len(readers[value]) == 1:
            layer, inputs = makers[value]
            if id(layer) not in graph.resizable or not _is_homogeneous(layer):
                break
            if not layer.weights:
                value = inputs[0]
                continue
            own_axis = layer_kinds.channel_axis(layer, len(value.shape or ()))
            fits = own_axis == axis and counts[id(layer)] == counts[id(gate)] == 1
            return layer if fits and _scalable_weights(layer) else None
        return None

    found = {
        id(layer): (layer, host_of(layer, inputs[0]), inputs[0])
        for layer, _, inputs, _, _ in graph.calls
        if layer_kinds.kind(layer) == "Gate"
    }
    return list(found.values())


def _is_homogeneous(layer: Layer) -> bool:
    kind = layer_kinds.kind(layer)
    if layer_kinds.is_quantized(layer):
        return False
    if kind == "ReLU":
        return layer.max_value is None and not layer.threshold
    if kind in (*layer_kinds.BATCH_NORMS, "LeakyReLU"):
        return True
    return layer_kinds.activation(layer) in _HOMOGENEOUS


def _scalable_weights(layer: Layer) -> list[tuple[Any, int]]:
    """Returns the weights that scale a layer's output channels, each with its axis of those."""
    if layer_kinds.is_batch_norm(layer):
        scale, shift = (layer.gamma, -1), layer.beta
    elif layer_kinds.has_kernel(layer):
        scale, shift = layer_kinds.output_kernel(layer), layer.bias
    else:
        return []
    return [] if scale[0] is None else [scale] + ([] if shift is None else [(shift, -1)])
