"""Every private Keras 3 name that morphtools relies on. Each has a test."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf
from keras.src.models.functional import Functional, functional_like_constructor

LayerCaller = Callable[..., Any]


def layer_graph(layer: Any) -> keras.Model | None:
    """Returns the graph of layers that `layer` runs, or None if it runs Python code of its own."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if type(layer).call is Functional.call else None


def replay(model: keras.Model, inputs: Any, call: LayerCaller) -> Any:
    """Runs a model's graph, with `call(layer, *args, **kwargs)` standing in for each layer."""
    graph = layer_graph(model)
    assert graph is not None
    outputs = graph._run_through_graph(graph._standardize_inputs(inputs), call_fn=call)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def input_structure(model: keras.Model) -> Any:
    """Returns the model's symbolic inputs, nested as its callers pass them."""
    graph = layer_graph(model)
    assert graph is not None
    return graph._inputs_struct


def input_layer(tensor: keras.KerasTensor) -> keras.Layer:
    """Returns the layer that made a symbolic tensor."""
    return tensor._keras_history.operation


def rewire(model: keras.Model, inputs: Any, call: LayerCaller) -> keras.Model:
    """Builds a functional model like `model` from new symbolic inputs, as `replay` runs it."""
    outputs = model._run_through_graph(inputs, call_fn=call)
    kind = type(model) if functional_like_constructor(type(model)) else keras.Model
    return kind(inputs, outputs, name=model.name)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and all layers inside it, each after its parent."""
    return layer._flatten_layers()


def detached_copy(layer: keras.Layer) -> keras.Layer:
    """Copies a layer that has no variables, without its config, and outside any model's graph."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), _inbound_nodes=[], _outbound_nodes=[], _losses=[])
    return copy


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the very objects that were passed to `model.compile`."""
    return dict(model._compile_config.config)


def build_training_state(model: keras.Model, batch: Any) -> None:
    """Creates the variables of a compiled model's metrics and optimizer, as `fit` does."""
    model._symbolic_build(data_batch=batch)


def forget_losses(model: keras.Model) -> None:
    """Drops the `add_loss` tensors of the last call, as the start of each call does."""
    model._clear_losses()


class _ExtraLosses:
    """Stands in for the method that lists a layer's own losses, and adds to its list."""

    def __init__(self, own_losses: Callable[[], list[tf.Tensor]]) -> None:
        self.own_losses = own_losses
        self.extras: dict[object, Callable[[], tf.Tensor]] = {}

    def __call__(self) -> list[tf.Tensor]:
        return [*self.own_losses(), *(extra() for extra in self.extras.values())]


def set_extra_loss(model: keras.Model, key: object, loss: Callable[[], tf.Tensor] | None) -> None:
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


def schedule(optimizer: keras.Optimizer) -> Any:
    """Returns the optimizer's learning-rate schedule or callable, or None for a plain rate."""
    rate = optimizer._learning_rate
    return rate if callable(rate) else None


def copy_decay_exclusions(
    source: keras.Optimizer,
    target: keras.Optimizer,
    twins: Iterable[tuple[keras.Variable, keras.Variable]],
) -> None:
    """Repeats `exclude_from_weight_decay`, which no config holds, on the weights' new twins."""
    pattern = getattr(source, "_exclude_from_weight_decay_pattern", None)
    keys = getattr(source, "_exclude_from_weight_decay", ())
    target.exclude_from_weight_decay(
        var_list=[new for old, new in twins if source._var_key(old) in keys],
        var_names=[pattern.pattern] if pattern else None,
    )


def set_tf_keras_loss(model: Any, key: object, loss: Callable[[], tf.Tensor] | None) -> None:
    """Does for a tf_keras model what `set_extra_loss` does. Its `add_loss` has no inverse."""
    losses = model._callable_losses
    for entry in [each for each in losses if getattr(each, "morphtools_key", None) is key]:
        losses.remove(entry)
    if loss is not None:
        model.add_loss(loss)
        losses[-1].morphtools_key = key
    model.train_function = model.test_function = None


def children(layer: Any) -> list[Any]:
    """Returns the layers directly inside a layer, of Keras 3 or of tf_keras."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def unwrapped(weight: Any) -> tf.Variable:
    """Returns the variable inside a Keras 3 weight, or inside a mixed-precision one of tf_keras."""
    if isinstance(weight, keras.Variable):
        return weight.value
    return weight._variable if type(weight).__name__ == "AutoCastVariable" else weight
