"""Every private tf_keras name that morphtools relies on."""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras.optimizers import Optimizer
from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata as SavedMetadata
from tf_keras.src.applications import convnext, inception_resnet_v2
from tf_keras.src.engine.compile_utils import LossesContainer
from tf_keras.src.engine.functional import Functional
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable
from tf_keras.src.mixed_precision.loss_scale_optimizer import BaseLossScaleOptimizer
from tf_keras.src.optimizers.legacy.optimizer_v2 import _var_key

from morphtools.keras_compat.keras_copying import ordered_nodes
from morphtools.keras_compat.keras_internals import KerasLibrary
from morphtools.keras_compat.protocols import LayerCaller, Model, Nest, Variable, WeightPairs
from morphtools.keras_compat.tf_keras_copying import TfKerasCopying


class TfKeras(KerasLibrary):
    """Overrides all that tf_keras does otherwise than Keras 3."""

    LIBRARY = tf_keras
    COPYING = TfKerasCopying()
    TITLE = "tf_keras"
    APPLICATION_LAYERS = (
        convnext.LayerScale,
        convnext.StochasticDepth,
        inception_resnet_v2.CustomScaleLayer,
    )

    def layer_graph(self, layer: tf_keras.layers.Layer) -> Model | None:
        if type(layer).call is tf_keras.Sequential.call:
            return layer if layer._graph_initialized else None
        return layer if type(layer).call is Functional.call else None

    def replay(self, model: tf_keras.Model, inputs: Nest, call: LayerCaller) -> Nest:
        given = zip(model.inputs, model._flatten_to_reference_inputs(inputs), strict=True)
        # A node pops each of its arguments from a list, so a tensor is let go after its last use.
        uses = model._tensor_usage_count
        tensors = {str(id(x)): model._conform_to_reference_input(y, x) for x, y in given}
        stacks = {key: [tensor] * uses[key] for key, tensor in tensors.items()}
        for node in ordered_nodes(model):
            if all(key in stacks for key in node.flat_input_ids):
                args, kwargs = node.map_arguments(stacks)
                outputs = tf.nest.flatten(call(node.layer, *args, **kwargs))
                for key, tensor in zip(node.flat_output_ids, outputs, strict=False):
                    stacks[key] = [tensor] * uses[key]
        outputs = [stacks[str(id(each))].pop() for each in model.outputs]
        return tf.nest.pack_sequence_as(model._nested_outputs, outputs)

    def invoke(
        self, layer: tf_keras.layers.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Nest:
        return layer(*args, **kwargs)

    def input_structure(self, model: tf_keras.Model) -> Nest:
        return _plain(model._nested_inputs)

    def input_like(self, original: Any, shape: Sequence[int | None]) -> Any:
        layer = original._keras_history.layer
        kinds = {kind: getattr(layer, kind, False) for kind in ("ragged", "sparse")}
        return tf_keras.Input(
            batch_shape=tuple(shape), dtype=original.dtype, name=layer.name, **kinds
        )

    def unwrapped(self, weight: Variable) -> tf.Variable:
        return weight._variable if isinstance(weight, AutoCastVariable) else weight

    def stateless(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # tf_keras has no such context.

    def compile_arguments(self, model: tf_keras.Model) -> dict[str, Any] | None:
        if not model._is_compiled:
            return None
        with tf.init_scope():
            steps = None if (held := model._steps_per_execution) is None else int(held.numpy())
        return model._get_compile_args() | {
            "run_eagerly": model._run_eagerly,
            "jit_compile": model._jit_compile,
            "steps_per_execution": steps,
        }

    def compute_loss(self, model: tf_keras.Model, *data: Nest, training: bool) -> tf.Tensor:
        return model.compute_loss(*data)

    def loss_on_host(
        self, model: tf_keras.Model, x: Nest, y: Nest, predictions: Nest, sample_weight: Nest
    ) -> tf.Tensor:
        # The model's own container updates metrics, which only a replica may do.
        arguments = model._get_compile_args()
        losses = LossesContainer(arguments["loss"], arguments["loss_weights"], model.output_names)
        losses.build(predictions)
        ignoring = types.SimpleNamespace(update_state=lambda *_, **__: None)
        losses._loss_metric = losses._total_loss_mean = ignoring
        losses._per_output_metrics = [None] * len(losses._per_output_metrics)
        return losses(y, predictions, sample_weight, model.losses)

    def minimize(
        self,
        optimizer: Optimizer,
        loss: tf.Tensor,
        weights: Sequence[Variable],
        tape: tf.GradientTape,
    ) -> None:
        optimizer.minimize(loss, list(weights), tape=tape)

    def build_training_state(self, model: tf_keras.Model, batch: Nest) -> None:
        def measure(x: Nest, y: Nest, sample_weight: Nest) -> None:
            predictions = model(x, training=False)
            model.compute_loss(x, y, predictions, sample_weight)
            model.compute_metrics(x, y, predictions, sample_weight)

        def step() -> None:
            model.distribute_strategy.run(measure, batch)

        # Tracing makes the variables, and runs nothing.
        tf.function(step, autograph=False).get_concrete_function()

    def set_extra_loss(
        self, model: tf_keras.Model, key: object, loss: Callable[[], tf.Tensor] | None
    ) -> None:
        # add_loss has no inverse.
        losses = model._callable_losses
        for entry in [each for each in losses if getattr(each, "morphtools_key", None) is key]:
            losses.remove(entry)
        if loss is not None:
            model.add_loss(loss)
            losses[-1].morphtools_key = key
        model.train_function = model.test_function = None

    def fresh_optimizer(self, optimizer: Optimizer, twins: WeightPairs = ()) -> Optimizer:
        if isinstance(optimizer, BaseLossScaleOptimizer):
            return tf_keras.mixed_precision.LossScaleOptimizer(
                self.fresh_optimizer(optimizer.inner_optimizer, twins),
                optimizer.dynamic,
                optimizer.initial_scale,
                optimizer.dynamic_growth_steps,
            )
        config = optimizer.get_config()
        rate = (
            optimizer._hyper.get("learning_rate")
            if _is_legacy(optimizer)
            else optimizer._learning_rate
        )
        if callable(rate):
            config["learning_rate"] = rate
        copy = type(optimizer).from_config(config)
        if not _is_legacy(optimizer):
            keys = getattr(optimizer, "_exclude_from_weight_decay", ())
            copy.exclude_from_weight_decay(
                var_list=[new for old, new in twins if optimizer._var_key(old) in keys],
                var_names=getattr(optimizer, "_exclude_from_weight_decay_names", None),
            )
        return copy

    def build_optimizer(self, optimizer: Optimizer, weights: Sequence[Variable]) -> None:
        inner = _inner(optimizer)
        if _is_legacy(inner):
            inner._create_all_weights(weights)
        else:
            inner.build(weights)

    def optimized_weights(self, optimizer: Optimizer, model: tf_keras.Model) -> list[Variable]:
        inner = _inner(optimizer)
        weights = [each for each in model.weights if isinstance(each, tf.Variable)]
        if not _is_legacy(inner):
            by_key = {inner._var_key(each): each for each in weights}
            return [by_key[key] for key in getattr(inner, "_index_dict", ()) if key in by_key]
        if not inner._slots:  # Plain SGD has none.
            return model.trainable_weights if inner._iterations is not None else []
        by_key = {_var_key(each): each for each in weights}
        return [by_key[key] for key in inner._slots if key in by_key]

    def step_count(self, optimizer: Any) -> Variable:
        return optimizer.iterations

    def optimizer_variables(self, optimizer: Optimizer) -> list[Variable]:
        inner = _inner(optimizer)
        scaling = [] if inner is optimizer or not optimizer.dynamic else [optimizer._loss_scale]
        state = [part for each in scaling for part in (each.current_loss_scale, each.counter)]
        if not _is_legacy(inner):
            # Nadam lists one of its variables nowhere.
            unlisted = [inner._u_product] if hasattr(inner, "_u_product") else []
            return [*state, *inner.variables, *unlisted]
        slots = [slot for by_name in inner._slots.values() for slot in by_name.values()]
        others = {id(each): each for each in (inner.iterations, *inner.weights)}
        for slot in slots:
            others.pop(id(slot), None)
        return [*state, *others.values(), *slots]

    def copy_python_state(self, source: Optimizer, target: Optimizer) -> None:
        if hasattr(_inner(source), "_u_product_counter"):
            _inner(target)._u_product_counter = _inner(source)._u_product_counter

    def stand_in(self, value: np.ndarray, name: str, weight: Variable) -> tf.Variable:
        return tf.Variable(value, name=name)


TF_KERAS = TfKeras()


def _plain(nest: Nest) -> Nest:
    """Replaces the wrappers that tracking puts around lists and dicts."""
    if isinstance(nest, dict):
        return {key: _plain(value) for key, value in nest.items()}
    return [_plain(each) for each in nest] if isinstance(nest, list | tuple) else nest


def _inner(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, BaseLossScaleOptimizer) else optimizer


def _is_legacy(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer)
