"""Puts gates into a Keras 3 model, and folds them away again."""

import collections
from typing import Any

import keras
import numpy as np
from keras import activations, layers

from morphtools.channels.channel_map import ChannelMap, map_channels
from morphtools.costs.products import find_products, made_groups
from morphtools.errors import MorphtoolsError
from morphtools.graph import gates, keras_adapter, keras_layers
from morphtools.graph.flat import Value
from morphtools.graph.keras_adapter import KerasGraph
from morphtools.pruning import compiling
from morphtools.pruning.surgery import Surgery

# For these, scaling the input by a positive number scales the output by the same.
_HOMOGENEOUS = (activations.linear, activations.relu, activations.leaky_relu)


def add_gates(model: keras.Model, *, input_shape: Any = None, **gate_options: Any) -> keras.Model:
    """Returns a copy of a model with a gate on every layer that could shrink, for score="gate".

    A gate follows each batch norm, and each convolution or dense layer that has none after it.
    In inference a new gate scales its channels by 0.92, so the copy needs some training.

    Args:
        model: A functional or Sequential Keras 3 model. It is not changed.
        input_shape: The shape of one example, where the model leaves a size open.
        **gate_options: `temperature`, `straight_through` and `initial_logit`, as for `Gate`.
    """
    graph = keras_adapter.trace(model, input_shape)
    surgery = gated_copy(graph, map_channels(graph), **gate_options)
    if model.compiled:
        compiling.compile_afresh(surgery.model, model, surgery.twins)
    return surgery.model


def gated_copy(graph: KerasGraph, channels: ChannelMap, **gate_options: Any) -> Surgery:
    """Copies the whole model, with gates wherever it has none yet."""
    readers = _readers(graph)
    free = made_groups(find_products(graph, channels)[0]) - channels.frozen.keys()
    added: dict[int, list[keras.Layer]] = {}
    for layer, _, outputs in graph.calls:
        is_norm = isinstance(layer, layers.BatchNormalization)
        if not is_norm and keras_layers.width_key(layer) not in ("filters", "units"):
            continue
        covering = gates.Gate if is_norm else (gates.Gate, layers.BatchNormalization)
        if all(isinstance(reader, covering) for reader in readers[outputs[0]]):
            continue
        for index, axis in channels.values.get(outputs[0], {}).items():
            if axis.groups & free:
                gate = gates.Gate(
                    index, name=f"{layer.name}_gate", dtype=layer.dtype_policy, **gate_options
                )
                added[id(layer)] = [gate]
    if not added and not any(isinstance(call[0], gates.Gate) for call in graph.calls):
        raise MorphtoolsError(
            f"Model {graph.name!r} has no place for a gate: no convolution or dense layer has "
            "output channels that could be removed."
        )
    return Surgery(graph, channels, np.ones(channels.count, bool), added)


def cut_without_gates(graph: KerasGraph, channels: ChannelMap, keep: np.ndarray) -> Surgery:
    """Cuts a model, and moves each gate's scale into the weights before it.

    Where that would not be exact, a stock Rescaling layer takes the gate's place.
    """
    weights = {id(weight.variable): axes for weight, axes in channels.weights.items()}
    folds = []
    added: dict[int, list[keras.Layer]] = {}
    for gate, host, value in _gates_with_hosts(graph):
        (axis,) = weights[id(gate.logits.value)].values()
        mask = gates.inference_mask(gate.logits.value).numpy()[keep[axis.ids]]
        added[id(gate)] = []
        if host is not None:
            folds.append((host, mask))
        else:
            scale = mask.reshape([-1] + [1] * ((-1 - gate.axis) % len(value.shape or ())))
            added[id(gate)] = [
                layers.Rescaling(scale.tolist(), name=gate.name, dtype=gate.dtype_policy)
            ]
    surgery = Surgery(graph, channels, keep, added, dropped=set(added))
    for host, mask in folds:
        copy = surgery.copy_of(host)
        for weight, index in _scalable_weights(copy):
            weight.assign(weight.numpy() * mask.reshape([-1] + [1] * (-1 - index)))
    return surgery


def _readers(graph: KerasGraph) -> dict[Value, list[Any]]:
    """Returns the layers that read each value. None stands for the model's caller."""
    readers: dict[Value, list[Any]] = collections.defaultdict(list)
    for layer, inputs, outputs in graph.calls:
        # A layer that passes its input on in inference, as dropout does, is not a reader.
        for value in (each for each in inputs if each not in outputs):
            readers[value].append(layer)
    for value in graph.outputs:
        readers[value].append(None)
    return readers


def _gates_with_hosts(graph: KerasGraph) -> list[tuple[gates.Gate, Any, Value]]:
    """Returns each gate, the layer whose weights can take over its scale or None, and its input."""
    readers = _readers(graph)
    counts = collections.Counter(id(call[0]) for call in graph.calls)
    makers = {
        outputs[0]: (layer, inputs)
        for layer, inputs, outputs in graph.calls
        if outputs and outputs[0] not in inputs
    }

    def host_of(gate: gates.Gate, value: Value) -> Any:
        axis = gate.axis % len(value.shape or ())
        while value in makers and len(readers[value]) == 1:
            layer, inputs = makers[value]
            if id(layer) not in graph.layer_outputs or not _is_homogeneous(layer):
                break
            if not layer.weights:
                value = inputs[0]
                continue
            is_first = getattr(layer, "data_format", None) == "channels_first"
            own_axis = getattr(layer, "axis", 1 if is_first else -1) % len(value.shape or ())
            fits = own_axis == axis and counts[id(layer)] == counts[id(gate)] == 1
            return layer if fits and _scalable_weights(layer) else None
        return None

    found = {
        id(layer): (layer, host_of(layer, inputs[0]), inputs[0])
        for layer, inputs, _ in graph.calls
        if type(layer) is gates.Gate
    }
    return list(found.values())


def _is_homogeneous(layer: Any) -> bool:
    if isinstance(layer, layers.ReLU):
        return layer.max_value is None and not layer.threshold
    if isinstance(layer, layers.BatchNormalization | layers.LeakyReLU):
        return True
    return getattr(layer, "activation", None) in _HOMOGENEOUS


def _scalable_weights(layer: keras.Layer) -> list[tuple[keras.Variable, int]]:
    """Returns the weights that scale a layer's output channels, each with its axis of those."""
    if isinstance(layer, layers.BatchNormalization):
        scale, shift = (layer.gamma, -1), layer.beta
    elif keras_layers.width_key(layer) in ("filters", "units"):
        scale, shift = keras_layers.output_kernel(layer), layer.bias
    else:
        return []
    return [] if scale[0] is None else [scale] + ([] if shift is None else [(shift, -1)])
