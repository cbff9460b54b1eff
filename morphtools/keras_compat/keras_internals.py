"""Every private Keras 3 name that morphtools relies on. Each has a test."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers
from keras.src.applications import convnext, inception_resnet_v2
from keras.src.models.functional import Functional
from keras.src.trainers.data_adapters import tf_dataset_adapter

from morphtools.keras_compat import keras_copying
from morphtools.keras_compat.protocols import (
    Layer,
    LayerCaller,
    Model,
    Nest,
    Optimizer,
    Variable,
    WeightPairs,
)

LIBRARY = keras
COPYING = keras_copying
TITLE = "Keras 3"
# An .h5 file does not say where these are defined.
APPLICATION_LAYERS = (
    convnext.LayerScale,
    convnext.StochasticDepth,
    inception_resnet_v2.CustomScaleLayer,
)

_PLAIN_LAYERS = (layers.Activation, layers.BatchNormalization, layers.Conv2D, layers.ReLU)


def layer_graph(layer: Any) -> Model | None:
    """Returns the graph of layers that `layer` runs, or None if it runs Python code of its own."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if type(layer).call is Functional.call else None


def replay(model: Model, inputs: Nest, call: LayerCaller) -> Any:
    """Runs a model's graph, with `call(layer, *args, **kwargs)` standing in for each layer."""
    graph = layer_graph(model)
    assert graph is not None
    outputs = _run(graph, graph._standardize_inputs(inputs), call)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def _run(graph: Model, inputs: Nest, call: LayerCaller) -> Any:
    """Does what Keras does to run a graph, but lets go of each tensor after its last use."""
    by_depth = graph._nodes_by_depth
    nodes = [
        n for depth in sorted(by_depth, reverse=True) for n in by_depth[depth] if not n.is_input
    ]
    uses = collections.Counter(id(x) for node in nodes for x in node.input_tensors)
    uses.update(map(id, graph.outputs))
    tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=False))
    for node in nodes:
        needed = list(map(id, node.input_tensors))
        if not node.operation or not all(key in tensors for key in needed):
            continue
        args, kwargs = node.arguments.fill_in(tensors)
        outputs = keras.tree.flatten(call(node.operation, *args, **kwargs))
        for declared, tensor in zip(node.outputs, outputs, strict=False):
            # What a call of Python returns has no shape but the one that its layer declares.
            if tf.is_symbolic_tensor(tensor) and tensor.shape.rank is None:
                tensor.set_shape(declared.shape)
            tensors[id(declared)] = tensor
        uses.subtract(needed)
        for key in {key for key in needed if not uses[key]}:
            del tensors[key]
    return keras.tree.pack_sequence_as(
        graph._outputs_struct, [tensors[id(x)] for x in graph.outputs]
    )


def invoke(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a layer. The commonest ones skip what Keras does for masks, casts and the like."""
    x: Any = args[0] if len(args) == 1 else None
    if (
        type(layer) not in _PLAIN_LAYERS
        or not tf.is_tensor(x)
        or x.dtype != tf.float32
        or layer.dtype_policy.name != "float32"
        or any(value is not None and value is not False for value in kwargs.values())
        or getattr(x, "_keras_mask", None) is not None
    ):
        return layer(*args, **kwargs)
    if getattr(layer, "axis", None) == len(x.shape) - 1:
        # The same sums, without a reshape of each weight.
        view = object.__new__(type(layer))
        vars(view).update(vars(layer), axis=-1)
        layer = view
    return layer.call(x, **kwargs)


def input_structure(model: Model) -> Any:
    """Returns the model's symbolic inputs, nested as its callers pass them."""
    graph = layer_graph(model)
    assert graph is not None
    return graph._inputs_struct


def input_like(original: keras.KerasTensor, shape: Sequence[int | None]) -> keras.KerasTensor:
    """Returns a new symbolic input that differs from `original` at most in its shape."""
    layer = original._keras_history.operation
    return keras.Input(
        batch_shape=shape,
        dtype=original.dtype,
        sparse=original.sparse,
        name=layer.name if isinstance(layer, keras.layers.InputLayer) else original.name,
        optional=getattr(layer, "optional", False),
    )


def flatten_layers(layer: Layer, recursive: bool) -> list[Layer]:
    """Returns `layer` and the layers inside it, each after its parent."""
    return layer._flatten_layers(recursive=recursive)


def stateless() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which layers can't change their weights."""
    return keras.StatelessScope()


def unwrapped(weight: Variable) -> tf.Variable:
    """Returns the TensorFlow variable inside a weight."""
    return weight.value if isinstance(weight, keras.Variable) else weight


def compile_arguments(model: Model) -> dict[str, Any] | None:
    """Returns the very objects that were passed to `model.compile`, if it was called."""
    return dict(model._compile_config.config) if model.compiled else None


def compute_loss(model: Model, *data: Any, training: bool) -> tf.Tensor:
    """Returns the loss of `x, y, predictions, sample_weight`."""
    return model._compute_loss(*data, training=training)


def loss_on_host(
    model: Model, x: Nest, y: Nest, predictions: Nest, sample_weight: Nest
) -> tf.Tensor:
    """Returns the same loss in inference, outside any replica."""
    return compute_loss(model, x, y, predictions, sample_weight, training=False)


def minimize(
    optimizer: Optimizer,
    loss: tf.Tensor,
    weights: Sequence[Variable],
    tape: tf.GradientTape,
    watched: Sequence[tf.Variable] = (),
) -> list[tf.Tensor | None]:
    """Takes one step, with the optimizer's loss scaling, and returns the gradients of `watched`."""
    with tape:
        loss = optimizer.scale_loss(loss)
    scale = optimizer.scale_loss(tf.constant(1.0))
    gradients, others = tape.gradient(loss, (list(weights), list(watched)))
    optimizer.apply_gradients(zip(gradients, weights, strict=True))
    return [None if each is None else tf.cast(each, tf.float32) / scale for each in others]


def build_training_state(model: Model, batch: Any) -> None:
    """Creates the variables of a compiled model's metrics and optimizer, as `fit` does."""
    model._symbolic_build(data_batch=batch)


def class_weighting(class_weight: Mapping[Any, float]) -> Callable[..., Any]:
    """Returns the map by which `fit` gives a dataset's batches the weights of their classes."""
    return tf_dataset_adapter.make_class_weight_map_fn(class_weight)


def forget_losses(model: Model) -> None:
    """Drops the `add_loss` tensors of the last call, as the start of each call does."""
    model._clear_losses()


class _ExtraLosses:
    """Stands in for the method that lists a layer's own losses, and adds to its list."""

    def __init__(self, own_losses: Callable[[], list[tf.Tensor]]) -> None:
        self.own_losses = own_losses
        self.extras: dict[object, Callable[[], tf.Tensor]] = {}

    def __call__(self) -> list[tf.Tensor]:
        return [*self.own_losses(), *(extra() for extra in self.extras.values())]


def set_extra_loss(model: Model, key: object, loss: Callable[[], tf.Tensor] | None) -> None:
    """Makes `loss()` one of `model.losses`, or with None takes it out again.

    Keras 3's `add_loss` takes no callable, and a weight's regularizer falls silent once that
    weight is frozen. This way also holds when the model is nested, and is never saved with it.
    """
    hook = model._get_own_losses
    if not isinstance(hook, _ExtraLosses):
        hook = vars(model)["_get_own_losses"] = _ExtraLosses(hook)
    if loss is None:
        hook.extras.pop(key, None)
    else:
        hook.extras[key] = loss
    if not hook.extras:
        del vars(model)["_get_own_losses"]
    # Steps that are already traced would go on with the old losses.
    model.train_function = model.test_function = None


def fresh_optimizer(optimizer: Optimizer, twins: WeightPairs = ()) -> Optimizer:
    """Returns a new optimizer with the same settings and no state, for the weights' new twins."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return keras.optimizers.LossScaleOptimizer(
            fresh_optimizer(optimizer.inner_optimizer, twins),
            initial_scale=optimizer.initial_scale,
            dynamic_growth_steps=optimizer.dynamic_growth_steps,
        )
    config = optimizer.get_config()
    if callable(getattr(optimizer, "_learning_rate", None)):
        config["learning_rate"] = optimizer._learning_rate
    fresh = type(optimizer).from_config(config)
    # No config holds what exclude_from_weight_decay was told.
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    fresh.exclude_from_weight_decay(
        var_list=[new for old, new in twins if optimizer._var_key(old) in keys],
        var_names=[pattern.pattern] if pattern else None,
    )
    return fresh


def build_optimizer(optimizer: Optimizer, weights: Sequence[Variable]) -> None:
    """Creates an optimizer's state for these weights."""
    optimizer.build(weights)


def optimized_weights(optimizer: Optimizer, model: Model) -> list[Variable]:
    """Returns the weights that an optimizer was built for, in its own order."""
    return list(getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables)


def optimizer_variables(optimizer: Optimizer) -> list[Variable]:
    """Returns all of an optimizer's state."""
    return list(optimizer.variables)


def copy_python_state(source: Optimizer, target: Optimizer) -> None:
    """Copies what an optimizer keeps outside its variables, which in Keras 3 is nothing."""


def stand_in(value: Any, name: str, weight: Variable) -> Variable:
    """Returns a weight to build an optimizer on. Some optimizers choose by the `weight`'s path."""
    variable = keras.Variable(value, name=name)
    variable._path = f"{name}/{weight.path}"
    return variable


def set_call_hook(model: Layer, key: object, hook: Callable[[], None] | None) -> None:
    """Makes each outermost call of a model of either library start with `hook()`, or no longer."""
    hooks = model._clear_losses
    if not isinstance(hooks, _CallHooks):
        hooks = vars(model)["_clear_losses"] = _CallHooks(hooks)
    if hook is None:
        hooks.by_key.pop(key, None)
    else:
        hooks.by_key[key] = hook
    if not hooks.by_key:
        del vars(model)["_clear_losses"]


class _CallHooks:
    """Stands in for the method that every outermost call starts with."""

    def __init__(self, clear_losses: Callable[[], None]) -> None:
        self.clear_losses = clear_losses
        self.by_key: dict[object, Callable[[], None]] = {}

    def __call__(self) -> None:
        self.clear_losses()
        for hook in list(self.by_key.values()):
            hook()
