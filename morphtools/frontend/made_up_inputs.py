"""Inputs for a model whose data is not at hand."""

import keras
import numpy as np
import tensorflow as tf

from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Value
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Nest


def noise(graph: KerasGraph, examples: int = 1, seed: int = 0) -> Nest:
    """Returns a batch of this many examples, unless the model fixes another number.

    The first is uniform from 0 to 1. The others are normal, each around a mean of its own.
    """
    rng, limits = np.random.default_rng(seed), iter(_table_sizes(graph))
    declared = graph.model.inputs if libraries.is_layer_graph(graph.model) else ()
    is_fixed = graph.batch_size > 1 or any(each.shape and each.shape[0] for each in declared)
    count = graph.batch_size if is_fixed else examples

    def draw(spec: tf.TensorSpec) -> tf.Tensor:
        shape, rows = (count, *spec.shape[1:])[: spec.shape.rank], next(limits, 0)
        if rows > 2:  # An id of 0 often means padding, and is masked out.
            return tf.cast(rng.integers(1, rows, shape), spec.dtype)
        if spec.dtype.is_floating and not rows:
            values = np.array(rng.uniform(size=shape))
            if values.ndim > 1:
                means = rng.normal(size=(count, *[1] * (values.ndim - 2), shape[-1]))
                values[1:] = (means + rng.normal(size=shape))[1:]
            return tf.cast(values, spec.dtype)
        if spec.dtype == tf.uint8:
            return tf.cast(rng.integers(256, size=shape), spec.dtype)
        return tf.fill(shape, "a") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    return keras.tree.map_structure(draw, graph.input_specs)


def _table_sizes(graph: KerasGraph) -> list[int]:
    """Returns for each input the rows of the smallest table that it indexes, or 0."""
    inputs = graph.ends[0]
    sources: dict[Value, set[Value]] = {value: {value} for value in inputs}
    rows: dict[Value, list[int]] = {value: [] for value in inputs}
    for node in graph.nodes:
        if node.type in ("GatherV2", "ResourceGather"):
            shape = node.table.shape if node.table else node.inputs[0].shape
            for source in sources.get(node.inputs[1], ()) if shape and shape[0] else ():
                rows[source].append(shape[0])  # type: ignore[index, arg-type]
        elif node.is_activation and node.inputs and node.outputs[0].tensor.dtype.is_integer:
            sources[node.outputs[0]] = set().union(*(sources.get(v, ()) for v in node.inputs))
    return [0 if v.tensor.dtype == tf.string else min(rows[v], default=0) for v in inputs]
