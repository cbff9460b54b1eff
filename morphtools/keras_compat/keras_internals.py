"""Every private Keras 3 name that morphtools relies on. Each has a test."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.src.applications import convnext, inception_resnet_v2
from keras.src.models.functional import Functional
from keras.src.trainers.data_adapters import tf_dataset_adapter

from morphtools.keras_compat.keras_copying import Copying, ordered_nodes
from morphtools.keras_compat.protocols import (
    Layer,
    LayerCaller,
    Model,
    Nest,
    Optimizer,
    Variable,
    WeightPairs,
)

_PLAIN_LAYERS = (layers.Activation, layers.BatchNormalization, layers.Conv2D, layers.ReLU)


class KerasLibrary:
    """What differs between the libraries, as Keras 3 does it. `TfKeras` overrides it."""

    LIBRARY = keras
    COPYING = Copying()
    TITLE = "Keras 3"
    # An .h5 file does not say where these are defined.
    APPLICATION_LAYERS = (
        convnext.LayerScale,
        convnext.StochasticDepth,
        inception_resnet_v2.CustomScaleLayer,
    )

    def layer_graph(self, layer: keras.Layer) -> Model | None:
        """Returns the graph of layers that `layer` runs, or None if it runs code of its own."""
        if type(layer).call is keras.Sequential.call:
            return layer._functional
        return layer if type(layer).call is Functional.call else None

    def replay(self, model: keras.Model, inputs: Nest, call: LayerCaller) -> Nest:
        """Runs a model's graph, with `call(layer, *args, **kwargs)` standing in for each layer."""
        graph: keras.Model = self.layer_graph(model)
        outputs = _run(graph, graph._standardize_inputs(inputs), call)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    def invoke(self, layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nest:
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

    def input_structure(self, model: keras.Model) -> Nest:
        """Returns the model's symbolic inputs, nested as its callers pass them."""
        graph: keras.Model = self.layer_graph(model)
        return graph._inputs_struct

    def input_like(
        self, original: keras.KerasTensor, shape: Sequence[int | None]
    ) -> keras.KerasTensor:
        """Returns a new symbolic input that differs from `original` at most in its shape."""
        layer = original._keras_history.operation
        return keras.Input(
            batch_shape=shape,
            dtype=original.dtype,
            sparse=original.sparse,
            name=layer.name if isinstance(layer, keras.layers.InputLayer) else original.name,
            optional=getattr(layer, "optional", False),
        )

    def flatten_layers(self, layer: keras.Layer, recursive: bool) -> list[Layer]:
        """Returns `layer` and the layers inside it, each after its parent."""
        return layer._flatten_layers(recursive=recursive)

    def stateless(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which layers can't change their weights."""
        return keras.StatelessScope()

    def unwrapped(self, weight: Variable) -> tf.Variable:
        """Returns the TensorFlow variable inside a weight. Under JAX there is none."""
        is_wrapper = isinstance(weight, keras.Variable) and keras.backend.backend() == "tensorflow"
        return weight.value if is_wrapper else weight  # type: ignore[attr-defined]

    def compile_arguments(self, model: keras.Model) -> dict[str, Any] | None:
        """Returns the very objects that were passed to `model.compile`, if it was called."""
        return dict(model._compile_config.config) if model.compiled else None

    def uncompile(self, model: keras.Model) -> None:
        """Makes a copy save neither its optimizer nor how it was compiled."""
        flags = vars(model).keys() & {"compiled", "_is_compiled"}
        vars(model).update(dict.fromkeys(flags, False), optimizer=None)

    @contextlib.contextmanager
    def calling(self, model: keras.Model, call: Callable[..., Nest]) -> Iterator[None]:
        """Gives a copy another `call` for the while, and keeps it from using XLA."""
        own = {name: vars(model)[name] for name in ("call", "_jit_compile") if name in vars(model)}
        vars(model).update(call=call, _jit_compile=False)
        try:
            yield
        finally:
            del vars(model)["call"]
            vars(model).update(own)

    def with_mask_of(self, source: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        """Gives a tensor the mask that Keras has put on another."""
        if (mask := getattr(source, "_keras_mask", None)) is not None:
            tensor._keras_mask = mask
        return tensor

    def compute_loss(self, model: keras.Model, *data: Nest, training: bool) -> tf.Tensor:
        """Returns the loss of `x, y, predictions, sample_weight`."""
        return model._compute_loss(*data, training=training)

    def loss_on_host(
        self, model: keras.Model, x: Nest, y: Nest, predictions: Nest, sample_weight: Nest
    ) -> tf.Tensor:
        """Returns the same loss in inference, outside any replica."""
        return self.compute_loss(model, x, y, predictions, sample_weight, training=False)

    def minimize(
        self,
        optimizer: keras.Optimizer,
        loss: tf.Tensor,
        weights: Sequence[Variable],
        tape: tf.GradientTape,
    ) -> None:
        """Takes one step, with the optimizer's loss scaling."""
        with tape:
            loss = optimizer.scale_loss(loss)
        optimizer.apply_gradients(zip(tape.gradient(loss, list(weights)), weights, strict=True))

    def build_training_state(self, model: keras.Model, batch: Nest) -> None:
        """Creates the variables of a compiled model's metrics and optimizer, as `fit` does."""
        model._symbolic_build(data_batch=batch)

    def forget_losses(self, model: keras.Model) -> None:
        """Drops the `add_loss` tensors of the last call, as the start of each call does."""
        model._clear_losses()

    def set_extra_loss(
        self, model: keras.Model, key: object, loss: Callable[[], tf.Tensor] | None
    ) -> None:
        """Makes `loss()` one of `model.losses`, or with None takes it out again.

        Keras 3's `add_loss` takes no callable, and a weight's regularizer falls silent once that
        weight is frozen. This way also holds in a nested model, and is never saved with it.
        """
        _set_hook(model, "_get_own_losses", key, loss)
        # Steps that are already traced would go on with the old losses.
        model.train_function = model.test_function = None

    def fresh_optimizer(self, optimizer: keras.Optimizer, twins: WeightPairs = ()) -> Optimizer:
        """Returns a new optimizer with the same settings and no state, for the weights' copies."""
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return keras.optimizers.LossScaleOptimizer(
                self.fresh_optimizer(optimizer.inner_optimizer, twins),
                initial_scale=optimizer.initial_scale,
                dynamic_growth_steps=optimizer.dynamic_growth_steps,
            )
        pick = getattr(optimizer, "_optimizer_map", None)
        if pick is not None and not hasattr(pick, "get_config"):
            fresh_pick = _picking_fresh(pick, lambda each: self.fresh_optimizer(each, twins))
            return type(optimizer)(fresh_pick, optimizer.loss_scale_factor, optimizer.name)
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

    def build_optimizer(self, optimizer: keras.Optimizer, weights: Sequence[Variable]) -> None:
        """Creates an optimizer's state for these weights."""
        optimizer.build(weights)

    def optimized_weights(self, optimizer: keras.Optimizer, model: keras.Model) -> list[Variable]:
        """Returns the weights that an optimizer was built for, in its own order."""
        return list(getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables)

    def step_count(self, optimizer: keras.Optimizer) -> Variable:
        """Returns the variable behind `iterations`, which under accumulation is only a tensor."""
        return getattr(optimizer, "inner_optimizer", optimizer)._iterations

    def optimizer_variables(self, optimizer: keras.Optimizer) -> list[Variable]:
        """Returns all of an optimizer's state."""
        return list(optimizer.variables)

    def copy_python_state(self, source: keras.Optimizer, target: keras.Optimizer) -> None:
        """Copies what an optimizer keeps outside its variables, which in Keras 3 is nothing."""

    def stand_in(self, value: np.ndarray, name: str, weight: keras.Variable) -> Variable:
        """Returns a weight to build an optimizer on. Some of them go by the `weight`'s path."""
        variable = keras.Variable(value, name=name)
        variable._path = f"{name}/{weight.path}"
        return variable


KERAS = KerasLibrary()


def _picking_fresh(
    pick: Callable[[Variable], Any], copy: Callable[[Optimizer], Optimizer]
) -> Callable[[Variable], Optimizer]:
    """Wraps the function of a `MultiOptimizer`, whose optimizers belong to the original model."""
    copy_once = functools.cache(copy)

    def picked(weight: Variable) -> Optimizer:
        return copy_once(pick(weight))

    # A file knows a function by its name, and would hold a lambda's code and closure.
    is_named = getattr(pick, "__name__", "<lambda>") != "<lambda>"
    return functools.wraps(pick)(picked) if is_named else picked


def _run(graph: keras.Model, inputs: Nest, call: LayerCaller) -> Nest:
    """Does what Keras does to run a graph, but lets go of each tensor after its last use."""
    nodes = ordered_nodes(graph)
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


def class_weighting(class_weight: Mapping[Any, float]) -> Callable[..., Nest]:
    """Returns the map by which `fit` gives a dataset's batches the weights of their classes."""
    return tf_dataset_adapter.make_class_weight_map_fn(class_weight)


def set_call_hook(model: keras.Layer, key: object, hook: Callable[[], None] | None) -> None:
    """Makes each outermost call of a model of either library start with `hook()`, or no longer."""
    _set_hook(model, "_clear_losses", key, hook)


def _set_hook(layer: Layer, method: str, key: object, hook: Callable[[], Any] | None) -> None:
    """Adds a hook to a method of one layer, or with None removes it."""
    hooked = getattr(layer, method)
    if not isinstance(hooked, _Hooked):
        hooked = vars(layer)[method] = _Hooked(hooked)
    if hook is None:
        hooked.hooks.pop(key, None)
    else:
        hooked.hooks[key] = hook
    if not hooked.hooks:
        del vars(layer)[method]


class _Hooked:
    """Calls a method, and then its hooks. If the method returns a list, their results join it."""

    def __init__(self, method: Callable[[], list[tf.Tensor] | None]) -> None:
        self.method = method
        self.hooks: dict[object, Callable[[], Any]] = {}

    def __call__(self) -> list[tf.Tensor] | None:
        own = self.method()
        added = [hook() for hook in list(self.hooks.values())]
        return None if own is None else [*own, *added]
