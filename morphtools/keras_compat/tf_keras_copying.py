"""The private tf_keras names that copying relies on."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras.src import backend
from tf_keras.src.engine.base_layer import AddLoss, AddMetric
from tf_keras.src.engine.compile_utils import Container
from tf_keras.src.engine.keras_tensor import KerasTensor
from tf_keras.src.mixed_precision.autocast_variable import (
    AutoCastVariable,
    create_autocast_variable,
)
from tf_keras.src.mixed_precision.loss_scale_optimizer import BaseLossScaleOptimizer
from tf_keras.src.saving.serialization_lib import Config

from morphtools.keras_compat.keras_copying import Copying, ordered_nodes
from morphtools.keras_compat.protocols import Nest, Step, Variable

_STATE = (
    backend.ContextValueCache,
    backend.RandomGenerator,
    Config,
    Container,
    tf.random.Generator,
    tf_keras.layers.InputSpec,
)
_GRAPH = (
    *("inputs", "outputs", "_nested_inputs", "_nested_outputs", "_feed_inputs"),
    *("_input_layers", "_output_layers", "_input_coordinates", "_output_coordinates"),
    *("_nodes_by_depth", "_layer_call_argspecs", "_output_mask_cache", "_output_tensor_cache"),
)
_LEFT_OUT = ("_thread_local", "_metrics_lock", "_checkpoint", "_clear_losses")
_EMPTIED = ("_inbound_nodes_value", "_outbound_nodes_value", "_losses", "_updates")
_CLEARED = ("train_function", "train_tf_function", "test_function", "predict_function", "history")


class TfKerasCopying(Copying):
    """Overrides all that tf_keras does otherwise than Keras 3."""

    SYMBOLIC = KerasTensor
    OPERATION = tf_keras.layers.Layer
    OPTIMIZER = (
        tf_keras.optimizers.Optimizer,
        tf_keras.optimizers.legacy.Optimizer,
        BaseLossScaleOptimizer,
    )
    BUILD_SHAPES = "_build_input_shape"

    def is_state(self, thing: object) -> bool:
        return isinstance(thing, _STATE)

    def attributes(self, layer: tf_keras.layers.Layer) -> dict[str, Any]:
        own = vars(layer)
        left_out = (*_LEFT_OUT, *(_GRAPH if own.get("_is_graph_network") else ()))
        found = {name: value for name, value in own.items() if name not in left_out}
        found |= {name: [] for name in _EMPTIED if name in own}
        found |= {
            name: None for name in _CLEARED if name in own and isinstance(layer, tf_keras.Model)
        }
        losses = own.get("_callable_losses", ())
        found["_callable_losses"] = [each for each in losses if not hasattr(each, "morphtools_key")]
        return found | ({"_created_nodes": set()} if "_created_nodes" in own else {})

    def restart(self, twin: tf_keras.layers.Layer, has_new_inputs: bool) -> None:
        own = vars(twin)
        own.update(_thread_local=threading.local(), _metrics_lock=threading.Lock())
        if isinstance(twin, tf_keras.Model):
            own["_checkpoint"] = tf.train.Checkpoint(root=weakref.ref(twin))
        if isinstance(twin, tf_keras.metrics.Metric):
            # Its __new__ wraps these around the one object, so the copied ones are the original's.
            fresh = tf_keras.metrics.Metric.__new__(type(twin))
            own.update(update_state=fresh.update_state, result=fresh.result)
            object.__setattr__(fresh, "__dict__", own)
        if has_new_inputs:
            own.update(_saved_model_inputs_spec=None, _saved_model_arg_spec=None)

    def copy_variable(
        self, weight: tf.Variable, values: np.ndarray, autocast: bool = False
    ) -> Variable:
        plain = weight._variable if isinstance(weight, AutoCastVariable) else weight
        settings = ("trainable", "constraint", "synchronization", "aggregation", "dtype")
        name = plain.name.rpartition(":")[0]
        twin = tf.Variable(values, name=name, **{key: getattr(plain, key) for key in settings})
        return create_autocast_variable(twin) if autocast or plain is not weight else twin

    def set_policy(self, twin: tf_keras.layers.Layer, policy: str) -> None:
        twin._set_dtype_policy(policy)

    def steps(self, graph: tf_keras.Model) -> list[Step]:
        return [_step(node) for node in ordered_nodes(graph) if not _is_extra(node)]

    def step_of(self, tensor: KerasTensor) -> Step | None:
        return None if tensor.node is None or tensor.node.is_input else _step(tensor.node)

    def connect(
        self, twin: tf_keras.Model, model: tf_keras.Model, copy: Callable[[Nest], Nest]
    ) -> None:
        nodes = [node for each in model._nodes_by_depth.values() for node in each]
        before = {id(copy(node.layer)) for node in nodes}
        others = [each for each in twin._self_tracked_trackables if id(each) not in before]
        twin._init_graph_network(copy(model._nested_inputs), copy(model._nested_outputs))
        if vars(twin).get("_inferred_input_shape") is not None:
            vars(twin)["_inferred_input_shape"] = tuple(twin.inputs[0].shape)
        # What add_loss and add_metric were given hangs off the graph, and has to be added anew.
        for node in filter(_is_extra, ordered_nodes(model)):
            tensor, layer = copy(node.call_args[0]), node.layer
            if isinstance(layer, AddLoss):
                twin.add_loss(tensor)
            else:
                twin.add_metric(tensor, name=layer.metric_name, aggregation=layer.aggregation)
        twin._self_tracked_trackables.extend(others)

    def attach(
        self, twin: tf_keras.layers.Layer, name: str, sublayer: tf_keras.layers.Layer
    ) -> None:
        setattr(twin, name, sublayer)

    def is_saving_h5(self) -> bool:
        return False  # It writes the configs of an .h5 file and of a SavedModel in the same way.

    @contextlib.contextmanager
    def building_at_once(self) -> Iterator[None]:
        yield  # It never puts a build off.

    def symbolic(self, spec: tf.TensorSpec) -> KerasTensor:
        return tf_keras.Input(type_spec=spec)

    def build_shapes(self, layer: tf_keras.layers.Layer) -> Sequence[Any]:
        shapes = vars(layer).get(self.BUILD_SHAPES)
        return [] if shapes is None else [shapes]


def _is_extra(node: Any) -> bool:
    return isinstance(node.layer, AddLoss | AddMetric)


def _step(node: Any) -> Step:
    return Step(node.layer, node.call_args, node.call_kwargs, tf.nest.flatten(node.outputs))
