"""Copies a model attribute by attribute, with edits. The copy keeps its class and its ties."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import devices
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import Shape
from morphtools.keras_compat import (
    class_attributes,
    keras_hub_layers,
    layer_kinds,
    libraries,
    operations,
    stock_attributes,
)
from morphtools.keras_compat.object_copies import Copier
from morphtools.keras_compat.protocols import Layer, Model, Nest, Step, Variable
from morphtools.keras_compat.shape_changes import resized
from morphtools.surgery import operation_sizes, pairs
from morphtools.surgery.plan import Edit, Follower

# tf_keras computes with these weights in float32 under any policy.
_NEVER_CAST = (*layer_kinds.BATCH_NORMS, *layer_kinds.NORMALIZING, "Embedding", "Gate")
_NO_EDIT = Edit()

Part = TypeVar("Part", Layer, Variable)
# Gives the values of a weight's copy, whose shape is the second argument.
Values = Callable[[Variable, Shape], np.ndarray]


def edited(
    root: Layer, edits: Mapping[int, Edit], values: Values, is_local: bool = False
) -> "Editor":
    """Copies a model or layer.

    Args:
        edits: By the id of a layer or operation.
        is_local: Whether to leave the copy out of the strategy that the original was built under.
    """
    editor = Editor(root, edits, values)
    own = None if is_local else getattr(root, "distribute_strategy", None)
    with devices.memory_errors(), tf.init_scope(), (own or tf.distribute.get_strategy()).scope():
        # First, since a layer may also hold the TensorFlow variable inside a weight.
        for weight in libraries.weights_of(root):
            editor.remember(libraries.unwrapped(weight), libraries.unwrapped(editor.copy(weight)))
        for layer in libraries.sublayers(root):
            if edits.get(id(layer), _NO_EDIT).rank:
                editor.factor(layer)
        editor.copy(root)
    editor.finish()
    return editor


class Editor(Copier):
    """Makes one copy of a model or layer. The original is never changed.

    Attributes:
        edits: Each with the attributes that followed it, once it has been applied.
        pairs: By the id of each layer that is factored.
    """

    def __init__(self, root: Layer, edits: Mapping[int, Edit], values: Values) -> None:
        layers = libraries.sublayers(root)
        self._root, self.edits, self.pairs = root, dict(edits), dict[int, pairs.Pair]()
        self._internals, self._values = libraries.of(root), values
        self._copying, self._weights = self._internals.COPYING, libraries.weights_of(root)
        library = self._internals.LIBRARY
        self._layer_types = self._copying.OPERATION, library.metrics.Metric
        super().__init__(_state_of(layers))
        self._shapes: dict[int, Shape] = {}
        self._cast: set[int] = set()
        self._followers: dict[int, Layer] = {}
        for layer in (each for each in layers if id(each) in edits):
            weights, edit = libraries.own_weights(layer), edits[id(layer)]
            self._shapes |= {id(weights[index]): new for index, (_, new) in edit.weights.items()}
            if "mixed" in (edit.policy or "") and not layer_kinds.is_a(layer, *_NEVER_CAST):
                self._cast.update(map(id, weights))

    @property
    def result(self) -> Any:
        """The copy of the root, which is of its class."""
        return self.copy(self._root)

    def factor(self, layer: Layer) -> None:
        """Has a pair of layers stand for one, before anything that holds it is copied."""
        # KerasHub tells quantized layers apart by their paths.
        with keras.name_scope(layer.name, override_parent=_parent_path(layer)):
            pair = self.pairs[id(layer)] = pairs.make(self.copy(layer), self.edits[id(layer)])
        self.remember(layer, pair.whole)
        if (bias := getattr(pair.second, "bias", None)) is not None and layer.bias is not None:
            self.remember(layer.bias, bias)
            self.remember(libraries.unwrapped(layer.bias), libraries.unwrapped(bias))

    def is_state(self, thing: object) -> bool:
        kinds = (*self._layer_types, self._copying.OPTIMIZER, keras.Variable, tf.Variable)
        return isinstance(thing, kinds) or self._copying.is_state(thing)

    def copy_anew(self, thing: Any) -> Any:
        if isinstance(thing, keras.Variable | tf.Variable):
            values = self._values(thing, self._shapes.get(id(thing), tuple(thing.shape)))
            is_raw = isinstance(thing, tf.Variable) and self._internals.LIBRARY is keras
            if is_raw:
                return tf.Variable(values, thing.trainable, aggregation=thing.aggregation)
            return self._copying.copy_variable(thing, values, id(thing) in self._cast)
        if isinstance(thing, self._copying.SYMBOLIC):
            return self._copy_tensor(thing)
        if isinstance(thing, self._copying.OPERATION):
            return self._copy_layer(thing)
        if isinstance(thing, self._copying.OPTIMIZER):
            twins = [(weight, self.copy(weight)) for weight in self._weights]
            return self._internals.fresh_optimizer(thing, twins)
        return super().copy_anew(thing)

    def _copy_layer(self, layer: Any) -> Any:
        edit = self.edits.get(id(layer))
        if libraries.is_connected_input(layer):
            return libraries.origin(self.copy(layer.output))[0]
        if edit is not None and edit.is_dropped:
            config = {"name": layer.name, "dtype": layer.dtype_policy.name}
            return self._make(edit.follower or Follower(kind="Identity", config=config))
        twin = self.remember(layer, object.__new__(type(layer)))
        graph = self._internals.layer_graph(layer) if libraries.is_layer(layer) else None
        graph = graph or (layer if libraries.is_wired(layer) else None)
        if graph is not None:
            self._rerun_graph(graph, edit or _NO_EDIT)
        for name, value in self._copying.attributes(layer).items():
            vars(twin)[name] = self.copy(value)
        self._copying.restart(twin, edit is not None and edit.has_new_inputs)
        if graph is not None:
            self._copying.connect(twin, layer, self.copy)
        if edit is not None:
            self._apply(layer, twin, edit)
        return twin

    def _apply(self, layer: Layer, twin: Layer, edit: Edit) -> None:
        if not operations.name(layer):
            stock_attributes.update(layer, twin, edit)
        elif edit.outputs:
            vars(twin).update(changes := operation_sizes.attributes(layer, edit))
            self._copying.set_arguments(twin, changes)
        if edit.attributes is None and (follow := class_attributes.find(layer)):
            attributes = follow(twin, [new for _, new in edit.inputs])
            edit = self.edits[id(layer)] = edit.changed(attributes=attributes)
        for name, value in (edit.attributes or {}).items():
            if name not in vars(twin):
                raise MorphtoolsError(
                    f"{type(layer).__name__} has no attribute {name!r} to update."
                )
            vars(twin)[name] = copy.deepcopy(value)
        if "call" not in vars(twin):
            keras_hub_layers.adapt_cache(twin)
        if edit.policy is not None:
            self._copying.set_policy(twin, edit.policy)
        if edit.follower is not None and not edit.follower.is_step:
            self._copying.attach(twin, layer_kinds.FOLLOWER, self._make(edit.follower))
            _call_follower(twin)
            shape = edit.outputs[0][1]
            getattr(twin, layer_kinds.FOLLOWER)(libraries.zeros([1, *(n or 1 for n in shape[1:])]))

    def _make(self, follower: Follower) -> Any:
        config = copy.deepcopy(dict(follower.config))
        if follower.kind == "Gate":
            return libraries.gate_class(self._internals.LIBRARY is not keras)(**config)
        return getattr(self._internals.LIBRARY.layers, follower.kind)(**config)

    def _rerun_graph(self, graph: Model, edit: Edit) -> None:
        for index, tensor in enumerate(keras.tree.flatten(self._internals.input_structure(graph))):
            if id(tensor) not in self.copies and index < len(edit.inputs):
                shape = resized(tuple(tensor.shape), edit.inputs[index])
                self.remember(tensor, self._internals.input_like(tensor, shape))
        for step in self._copying.steps(graph):
            if any(id(tensor) not in self.copies for tensor in step.outputs):
                self._rerun(step)

    def _copy_tensor(self, tensor: Any) -> Any:
        step = self._copying.step_of(tensor)
        if step is None:
            return self._internals.input_like(tensor, tuple(tensor.shape))
        output = step.outputs[libraries.origin(tensor)[1]]
        if id(output) not in self.copies:
            self._rerun(step)
        return self.copies[id(output)]

    def _rerun(self, step: Step) -> None:
        """Calls a layer's copy on the copies of its symbolic inputs."""
        edit = self.edits.get(id(step.layer), _NO_EDIT)
        args, kwargs = self.copy(tuple(step.args)), dict(self.copy(step.kwargs))
        if edit.is_dropped:
            outputs = args[0] if args else kwargs["inputs"]
            outputs = self.copy(step.layer)(outputs) if edit.follower else outputs
        else:
            if operations.name(step.layer) and edit.inputs:
                args, kwargs = operation_sizes.arguments(step.layer, edit, args, kwargs)
            outputs = self.copy(step.layer)(*args, **kwargs)
            if edit.follower is not None and edit.follower.is_step:
                if id(step.layer) not in self._followers:
                    self._followers[id(step.layer)] = self._make(edit.follower)
                outputs = self._followers[id(step.layer)](outputs)
        for old, new in zip(step.outputs, keras.tree.flatten(outputs), strict=False):
            self.remember(old, new)


def _parent_path(layer: Layer) -> str:
    return (getattr(layer, "path", None) or "").rpartition("/")[0]


def _state_of(layers: list[Layer]) -> Iterator[object]:
    for layer in layers:
        yield layer
        yield from libraries.own_metrics(layer)
        yield from (each for each in vars(layer).values() if hasattr(type(each), "apply_gradients"))
    for weight in libraries.weights_of(layers[0]):
        yield from (weight, libraries.unwrapped(weight))


def _call_follower(layer: Layer) -> None:
    """Makes a layer pass its output through its follower, where no graph can be rewired."""
    own_call = type(layer).call.__get__(layer)

    @functools.wraps(own_call)
    def call(*args: Any, **kwargs: Any) -> Nest:
        return getattr(layer, layer_kinds.FOLLOWER)(own_call(*args, **kwargs))

    vars(layer)["call"] = call
