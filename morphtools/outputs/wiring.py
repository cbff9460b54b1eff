"""Layers that a graph calls in training mode. `predict` may keep them so, and a trace does not."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Model, Nest


def in_training_mode(model: Model) -> list[Layer]:
    """Returns those layers."""
    graphs = filter(None, map(libraries.of(model).layer_graph, libraries.sublayers(model)))
    steps = (step for graph in graphs for step in libraries.of(model).COPYING.steps(graph))
    return [step.layer for step in steps if step.kwargs.get("training") is True]


def uses_batch_statistics(model: Model) -> bool:
    """Returns whether one is a batch norm. A dropout's noise is not to be blamed on a cut."""
    return any(map(layer_kinds.is_batch_norm, in_training_mode(model)))


def predict(model: Model, specs: Nest, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Runs a model on flat inputs as its `predict` would, and leaves its statistics as they are."""
    before = [(each, each.numpy()) for each in model.non_trainable_variables]
    try:
        return keras.tree.flatten(model(keras.tree.pack_sequence_as(specs, inputs), training=False))
    finally:
        libraries.of(model).forget_losses(model)
        for variable, value in before:
            variable.assign(value)
