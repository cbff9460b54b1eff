"""Puts gates into a Keras model, and folds them away again."""

from typing import Any

from morphtools.costs.network import Network
from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FlatGraph, Value
from morphtools.keras_compat import gates, layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.surgery import holds, obstacles, optimizer_state
from morphtools.surgery.plan import Edit, Follower
from morphtools.surgery.planning import Shapes, plan
from morphtools.surgery.surgery import Surgery, apply

# For these, scaling the input by a positive number scales the output by the same.
_HOMOGENEOUS = ("linear", "relu", "leaky_relu")


def add_gates(model: Model, *, input_shape: Any = None, **gate_options: Any) -> Any:
    """Returns a copy of a model with a gate on every layer that could shrink, for score="gate".

    A gate follows each batch or group norm, and each convolution or dense layer that has none after
    it. In inference a new gate scales its channels by 0.92, so the copy needs training.

    Args:
        model: A model of Keras 3 or tf_keras. It is not changed, and the copy has its class.
        input_shape: The shape of one example, where the model leaves a size open.
        **gate_options: `temperature`, `straight_through` and `initial_logit`, as for `Gate`.
    """
    obstacles.check(model)
    graph = holds.pinned(keras_adapter.trace(model, input_shape), strict=True)
    surgery = gated_copy(graph, **gate_options)
    if libraries.is_compiled(model):
        optimizer_state.carry_optimizer(model, surgery)
    return surgery.model


def gated_copy(graph: KerasGraph, **gate_options: Any) -> Surgery:
    """Copies the whole model, with gates wherever it has none yet."""
    network, readers = Network.of(graph), graph.readers()
    channels = network.channels
    free = network.exact_groups
    libraries.gate_class(libraries.is_tf_keras(graph.model))(**gate_options)  # Checks them.
    added: dict[int, Edit] = {}
    for call in graph.leaves():
        layer, is_norm = call.layer, _is_norm(call.layer)
        if not call.outputs or not (is_norm or layer_kinds.has_kernel(layer) or _is_einsum(layer)):
            continue
        if layer_kinds.FOLLOWER in vars(layer) and not _has_spent_follower(layer):
            continue
        if all(
            isinstance(reader, gates.GateMixin) or (not is_norm and _is_norm(reader))
            for reader in readers[call.outputs[0]]
        ):
            continue
        for index, axis in channels.values.get(call.outputs[0], {}).items():
            if axis.groups & free:
                config = {"name": f"{layer.name}_gate", "dtype": layer.dtype_policy.name}
                config |= {"axis": index, **gate_options}
                gate = Follower(kind="Gate", config=config, is_step=call.parent is None)
                shape = call.outputs[0].shape or ()
                added[id(layer)] = Edit(follower=gate, outputs=((shape, shape),))
    if not added and not any(isinstance(call.layer, gates.GateMixin) for call in graph.calls):
        raise MorphtoolsError(
            f"Model {graph.name!r} has no place for a gate: no convolution or dense layer has "
            "output channels that could be removed."
        )
    return apply(plan(graph, Shapes.whole(channels), added), graph.model)


def _is_norm(layer: Any) -> bool:
    """Returns whether a layer would undo a gate before it."""
    return layer_kinds.is_batch_norm(layer) or layer_kinds.kind(layer) == "GroupNormalization"


def _is_einsum(layer: Layer) -> bool:
    """Returns whether this is an einsum that acts as a dense layer."""
    return layer_kinds.kind(layer) == "EinsumDense" and len(layer.kernel.shape) == 2


def _has_spent_follower(layer: Layer) -> bool:
    return layer_kinds.kind(getattr(layer, layer_kinds.FOLLOWER)) == "Identity"


def cut(graph: KerasGraph, shapes: Shapes) -> Surgery:
    """Cuts a model and takes its gates out, each one's scale going into the weights before it.

    Where that would not be exact, a stock Rescaling layer takes the gate's place.
    """
    weights = {id(weight.variable): axes for weight, axes in shapes.channels.weights.items()}
    drops, folds = {}, []
    for gate, host, value in _gates_with_hosts(graph):
        logits = libraries.unwrapped(gate.logits)
        (axis,) = weights[id(logits)].values()
        mask, follower = gates.inference_mask(logits).numpy()[shapes.keep[axis.ids]], None
        if host is None:
            scale = mask.reshape([-1] + [1] * ((-1 - gate.axis) % len(value.shape or ())))
            config = {"scale": scale.tolist(), "name": gate.name, "dtype": gate.dtype_policy.name}
            follower = Follower(kind="Rescaling", config=config)
        else:
            folds += [(w, mask.reshape([-1] + [1] * (-1 - i))) for w, i in _scalable_weights(host)]
        drops[id(gate)] = Edit(is_dropped=True, follower=follower)
    surgery = apply(plan(graph, shapes, drops), graph.model)
    for weight, scale in folds:
        surgery.scale(weight, scale)
    return surgery


def has_gates(graph: FlatGraph) -> bool:
    """Returns whether a model has a gate."""
    return any(each.role == "gate" for each in graph.weights)


def _gates_with_hosts(graph: KerasGraph) -> list[tuple[Any, Any, Value]]:
    """Returns each gate, the layer whose weights can take over its scale or None, and its input."""
    readers, counts = graph.readers(), graph.uses()
    makers = {
        call.outputs[0]: (call.layer, call.inputs)
        for call in graph.leaves()
        if call.outputs and call.outputs[0] not in call.inputs
    }

    def host_of(gate: Any, value: Value) -> Any:
        axis = gate.axis % len(value.shape or ())
        while value in makers and len(readers[value]) == 1:
            layer, inputs = makers[value]
            if layer_kinds.obstacle(layer) or not _is_homogeneous(layer):
                break
            if not libraries.own_weights(layer):
                value = inputs[0]
                continue
            own_axis = layer_kinds.channel_axis(layer, len(value.shape or ()))
            fits = own_axis == axis and counts[id(layer)] == counts[id(gate)] == 1
            return layer if fits and _scalable_weights(layer) else None
        return None

    found = {
        id(call.layer): (call.layer, host_of(call.layer, call.inputs[0]), call.inputs[0])
        for call in graph.calls
        if layer_kinds.kind(call.layer) == "Gate" and call.outputs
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
