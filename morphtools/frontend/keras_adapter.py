"""Traces a Keras model of either library into a flat graph, noting the layer behind each op."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.frontend.calls import Call, pins_for_shapes
from morphtools.frontend.input_shapes import input_specs
from morphtools.frontend.layer_facts import LayerFacts
from morphtools.frontend.recording import Recorded, Recording, tensors
from morphtools.graph.flat import (
    PRODUCT_OPS,
    FlatGraph,
    Node,
    Pin,
    Value,
    Weight,
    weight_behind,
    weight_source,
)
from morphtools.graph.flattener import Flattener
from morphtools.keras_compat import layer_kinds, libraries, plain_kernels
from morphtools.keras_compat.protocols import Layer, Model, Nest


@dataclasses.dataclass(frozen=True)
class KerasGraph(FlatGraph):
    """A flat graph, with what surgery needs to find its way back to the layers.

    Attributes:
        output_keys: Those of the outputs in their order, if the model returns a dict.
        calls: Each after the calls that its layer's code made.
        nested: The calls of nested graphs of layers, with the inputs in the order of their own.
        code: The names of the layers whose ops come from code that morphtools does not know.
        owners: For each of those names that stands for one kernel, the layer that multiplies by it.
        weight_paths: The path of the innermost layer that holds each weight.
        tensors: Of the outermost graph, for each value that is not hidden in a function or loop.
        value_of: The reverse. An identity's output is the same value as its input.
    """

    model: Model
    input_specs: Nest
    output_keys: Sequence[str]
    calls: Sequence[Call]
    nested: Sequence[Call]
    code: frozenset[str]
    owners: Mapping[str, str]
    weight_paths: Mapping[Weight, str]
    tensors: Mapping[Value, tf.Tensor]
    value_of: Callable[[tf.Tensor], Value | None]

    def uses(self) -> collections.Counter[int]:
        """Returns how often each layer is called, by its id."""
        return collections.Counter(id(call.layer) for call in self.calls)

    def leaves(self) -> list[Call]:
        """Returns the calls of the stock layers and operations that have names of their own."""
        parents = {id(call.parent) for call in self.calls if not call.is_part}
        return [
            call
            for call in self.calls
            if not call.is_part and id(call.layer) not in parents and call.name not in self.code
        ]

    def readers(self) -> dict[Value, list[Layer | None]]:
        """Returns the layers that read each value. None stands for Python code, or the caller."""
        readers: dict[Value, list[Layer | None]] = collections.defaultdict(list)
        leaves = self.leaves()
        for call in leaves:
            # A layer that passes its input on in inference, as dropout does, is not a reader.
            for value in (each for each in call.inputs if each not in call.outputs):
                readers[value].append(call.layer)
        named = {call.name for call in leaves}
        others = [v for node in self.nodes if node.layer not in named for v in node.inputs]
        for value in (*others, *self.ends[1]):
            readers[value].append(None)
        return readers


def trace(model: Model, input_shape: Any = None, training: bool = False) -> KerasGraph:
    """Returns the flat graph of the model's inference pass.

    Args:
        model: A built model of any kind.
        input_shape: The shape of one example, or for several inputs a list or dict of shapes.
            Needed only where the model leaves a size open.
        training: Whether to trace the forward pass of training instead.
    """
    check_model(model)
    return trace_at(model, input_specs(model, input_shape), training)


def trace_at(
    model: Model, specs: Nest, training: bool = False, names: Mapping[int, str] | None = None
) -> KerasGraph:
    """Traces a model on inputs of these specs. `names` are for its layers, by their ids."""
    return _trace(model, specs, lambda r, inputs: r.run_model(model, inputs, training), names or {})


def trace_call(
    layer: Any, args: Sequence[Any], kwargs: dict[str, Any], names: Mapping[int, str]
) -> KerasGraph:
    """Traces one call of a layer by itself, with a spec in place of each tensor."""
    flat = tf.nest.flatten((tuple(args), kwargs))

    def run(recording: Recording, inputs: list[tf.Tensor]) -> Nest:
        given = iter(inputs)
        filled = [next(given) if isinstance(each, tf.TensorSpec) else each for each in flat]
        arguments = tf.nest.pack_sequence_as((tuple(args), kwargs), filled)
        return recording.visit(layer, layer.name, *arguments)

    return _trace(layer, [each for each in flat if isinstance(each, tf.TensorSpec)], run, names)


def check_model(model: Model) -> None:
    """Raises unless `model` is built, and of one library."""
    if type(model) is libraries.of(model).LIBRARY.Sequential and not model.built:
        raise MorphtoolsError(
            f"Model {model.name!r} is not built. Start it with keras.Input, or call model.build."
        )
    if not model.built:
        raise MorphtoolsError(f"Model {model.name!r} is not built. Call it on a batch first.")
    libraries.check_one_library(model)


def _trace(
    model: Model, specs: Nest, run: Callable[[Recording, Nest], Nest], names: Mapping[int, str]
) -> KerasGraph:
    with tf.init_scope(), plain_kernels.without_cudnn(model):
        try:
            try:
                recording = Recording(run, specs, False, names)
            except tf.errors.OperatorNotAllowedInGraphError:
                # AutoGraph is slow, and only a custom layer that branches on a tensor needs it.
                recording = Recording(run, specs, True, names)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise MorphtoolsError(
                f"Model {model.name!r} could not be traced with tf.function on inputs of shape "
                f"{[tuple(spec.shape) for spec in keras.tree.flatten(specs)]}: {error}"
            ) from error
        finally:
            libraries.of(model).forget_losses(model)
    return _assemble(model, specs, recording)


def _assemble(model: Model, specs: Nest, recording: Recording) -> KerasGraph:
    positions = {id(op): position for position, op in enumerate(recording.graph.get_operations())}

    def layer_of(op: tf.Operation, caller: str | None) -> str:
        return recording.owner_at(positions[id(op)]) if caller is None else caller

    flattener = Flattener(recording.inputs, layer_of)
    for each in recording.calls:
        if each.parent is None:
            flattener.values([*each.inputs(), *tensors(each.outputs)])
    inputs, outputs = flattener.values(recording.inputs), flattener.values(recording.outputs)
    every = [_call(each, flattener) for each in (*recording.calls, *recording.nested)]
    calls = [call for call in every if not libraries.is_layer_graph(call.layer)]
    nested = [call for call in every if libraries.is_layer_graph(call.layer)]
    facts = LayerFacts(calls, flattener.nodes, flattener.weights, model)
    uses = facts.sized_calls
    for call in nested:
        uses[id(call.layer)].append(call.inputs)

    paths = {flattener.weights.get(key): path for key, path in layer_names(model).items()}
    held = {id(libraries.unwrapped(weight)): weight for weight in libraries.weights_of(model)}
    foreign = [weight for key, weight in flattener.weights.items() if key not in held]
    owners = _name_kernels(flattener.nodes, facts.code, paths)
    shape = keras.tree.flatten(specs)[0].shape
    return KerasGraph(
        name=model.name,
        nodes=flattener.nodes,
        weights=list(flattener.weights.values()),
        pins=[
            Pin("tied to the model's input", inputs),
            Pin("part of the model's output", outputs),
            *pins_for_shapes(calls),
            *facts.pins,
            Pin("tied to a variable that is no weight of the model", weights=foreign),
        ],
        batch_size=(shape[0] if shape else None) or 1,
        alike=[
            same for each in uses.values() if len(each) > 1 for same in zip(*each, strict=False)
        ],
        named_axes=facts.named_axes,
        balanced=facts.balanced,
        held_layers=facts.held_layers,
        parameters=_parameters(model, flattener.weights),
        ends=(inputs, outputs),
        effects=flattener.effects(recording.graph),
        is_rebuildable=not libraries.is_revived(model),
        companions=facts.companions,
        model=model,
        input_specs=specs,
        output_keys=recording.output_keys,
        calls=calls,
        nested=nested,
        code=frozenset((*facts.code, *owners)),
        owners=owners,
        weight_paths={weight: path for weight, path in paths.items() if weight is not None},
        tensors=flattener.tensors,
        value_of=flattener.known,
    )


def _call(recorded: Recorded, flattener: Flattener) -> Call:
    def known(found: list[tf.Tensor]) -> list[Value]:
        return [value for value in map(flattener.known, found) if value is not None]

    def described(argument: Any) -> Any:
        if not tf.is_symbolic_tensor(argument):
            return argument
        return flattener.known(argument) or tf.TensorSpec(argument.shape, argument.dtype)

    layer, parent, inputs = recorded.layer, recorded.parent, recorded.inputs()
    if libraries.is_layer_graph(layer):
        given = recorded.args[0] if recorded.args else recorded.kwargs["inputs"]
        inputs = tensors(_in_own_order(layer, given))
    return Call(
        layer,
        recorded.name,
        known(inputs),
        known(tensors(recorded.outputs)),
        tf.nest.map_structure(described, (recorded.args, recorded.kwargs)),
        None if parent is None else parent.layer,
        is_part=parent is not None and parent.name == recorded.name,
    )


def _in_own_order(model: Model, given: Nest) -> Nest:
    """Lists a dict of inputs as a model does, which may know them by their names."""
    structure = libraries.of(model).input_structure(model)
    if not isinstance(given, Mapping):
        return given
    is_dict = isinstance(structure, Mapping)
    names = sorted(structure) if is_dict else [x.name for x in keras.tree.flatten(structure)]
    return [given[name] for name in names] if set(names) <= set(given) else given


def _name_kernels(
    nodes: Sequence[Node], code: set[str], paths: Mapping[Any, str]
) -> dict[str, str]:
    """Where one layer's code multiplies by several kernels, names each product by its kernel.

    Returns:
        For each new name, that layer's.
    """
    found: dict[str, dict[Weight, list[Node]]] = collections.defaultdict(dict)
    for node in nodes:
        if node.layer in code and node.type in PRODUCT_OPS and node.is_activation:
            for value in node.inputs:
                # Keras rearranges a kernel of three axes, to run an einsum as a matrix product.
                weight = weight_source(value)
                if weight and (weight_behind(value) or paths.get(weight, node.layer) == node.layer):
                    found[node.layer].setdefault(weight, []).append(node)
    names: dict[str, str] = {}
    for layer, kernels in found.items():
        for index, (weight, products) in enumerate(kernels.items()):
            # A sublayer that ran inside a tf.function was not seen to be called.
            name = paths.get(weight, layer)
            if name == layer and len(kernels) > 1:
                name = f"{layer}/kernel_{index}"
            elif weight.layer != layer or len(kernels) == 1:
                continue
            names[name] = layer
            for node in products:
                node.layer = name
    return names


def _parameters(model: Model, read: Mapping[int, Weight]) -> tuple[list[Weight], int]:
    """Splits what `count_params` will count of a result, whose gates are folded away."""
    gates = [each for each in libraries.sublayers(model) if layer_kinds.kind(each) == "Gate"]
    logits = {id(weight) for gate in gates for weight in gate.weights}
    weights = [each for each in libraries.weights_of(model) if id(each) not in logits]
    shapes = {id(libraries.unwrapped(each)): each.shape for each in weights}
    unread = sum(math.prod(shape) for key, shape in shapes.items() if key not in read)
    return [weight for key, weight in read.items() if key in shapes], unread


def layer_names(model: Layer, prefix: str = "") -> dict[int, str]:
    """Returns, by the id of each variable, the path of the innermost layer that holds it."""
    names = {}
    for layer in libraries.sublayers(model, recursive=False)[1:]:
        for weight in libraries.weights_of(layer):
            names[id(libraries.unwrapped(weight))] = prefix + layer.name
        names |= layer_names(layer, f"{prefix}{layer.name}/")
    return names
