"""Compiles a model's inference pass or training step for a TPU."""

from typing import Any

import keras
import tensorflow as tf

from morphtools._util import backend_check
from morphtools.cloud import compiler
from morphtools.cloud.compiler import Compiled
from morphtools.costs.hardware import chip_name
from morphtools.errors import MorphtoolsError, check_count
from morphtools.frontend import dispatch
from morphtools.keras_compat import libraries


def compile_model(
    model: Any,
    chip: str = "v5e",
    batch_size: int = 128,
    *,
    train: bool = False,
    input_shape: Any = None,
) -> Compiled:
    """Compiles a model with the real TPU compiler, and no TPU. It needs the `compile` extra.

    Args:
        model: A Keras model, or anything else that `load` returns. It is traced, never run.
        chip: "v2", "v3", "v4", "v5e", "v5p" or "v6e".
        batch_size: The batch on one device.
        train: Whether to compile a training step, with the model's optimizer or else with Adam. Its
            loss is the mean square of the outputs, which needs no labels.
        input_shape: The shape of one example, where the model leaves a size open.
    """
    backend_check.only_tensorflow(
        "cloud.compile_model", "Save it, and run `morphtools tpu compile`."
    )
    chip = chip_name(chip)
    check_count("batch_size", batch_size)
    function, *specs = step_of(model, batch_size, train, input_shape)
    try:
        with compiler.running() as compile_for:
            return compile_for(chip, function, *specs)
    finally:
        if libraries.is_layer(model):
            libraries.of(model).forget_losses(model)


def step_of(model: Any, batch_size: int, train: bool, input_shape: Any) -> tuple[Any, ...]:
    """Returns the function to compile, and then the spec of each of its arguments."""
    graph = dispatch.flatten(model, input_shape)
    if graph.batch_size not in (1, batch_size):
        raise MorphtoolsError(
            f"The model fixes its batch size at {graph.batch_size}. Ask for that."
        )
    specs = getattr(graph, "input_specs", None)
    if specs is None:
        specs = [tf.TensorSpec(value.shape, value.tensor.dtype) for value in graph.ends[0]]
    specs = keras.tree.map_structure(
        lambda s: tf.TensorSpec((batch_size, *s.shape[1:]), s.dtype), specs
    )
    is_keras = libraries.is_layer(model)

    def forward(*flat: tf.Tensor) -> Any:
        if not is_keras:
            return model(*flat)
        inputs = keras.tree.pack_sequence_as(specs, flat)
        is_one = isinstance(inputs, list) and len(inputs) == 1
        return model(inputs[0] if is_one else inputs, training=train)

    if not train:
        return (tf.function(forward, jit_compile=True, autograph=False), *keras.tree.flatten(specs))

    traced = [each.variable for each in graph.weights if each.variable.trainable]
    weights = list(model.trainable_weights) if is_keras else traced
    if not weights:
        raise MorphtoolsError(
            f"Model {graph.name!r} has no trainable weights, and so no training step."
        )
    internals, own = libraries.of(model), getattr(model, "optimizer", None)
    optimizer = internals.fresh_optimizer(own) if own else internals.LIBRARY.optimizers.Adam()
    internals.build_optimizer(optimizer, weights)

    def step(*flat: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            outputs = [y for y in keras.tree.flatten(forward(*flat)) if y.dtype.is_floating]
            parts = [*map(tf.square, outputs), *(model.losses if is_keras else ())]
            loss = sum(tf.reduce_mean(tf.cast(each, tf.float32)) for each in parts)
        internals.minimize(optimizer, loss, weights, tape)
        return loss

    return (tf.function(step, jit_compile=True, autograph=False), *keras.tree.flatten(specs))
