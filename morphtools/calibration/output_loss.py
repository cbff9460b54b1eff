"""A loss that needs no labels: how far the outputs are from the given model's.

For probabilities and logits it is the KL divergence, and otherwise the squared error over the
output's variance. Positions that are padding do not count.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat import libraries

_TINY = 1e-12
# Logits are scaled down until the best class leads by no more than this.
_WIDEST_MARGIN = 2.0


class Output(NamedTuple):
    """One of a model's outputs.

    Attributes:
        tensor: The output, or the logits of one that is a probability.
        returned: The output as the model returns it.
        weights: To be broadcast over the output: 0 at padding, and otherwise 1.
        link: "Softmax" or "Sigmoid" if `tensor` holds logits, and otherwise "".
    """

    tensor: tf.Tensor
    returned: tf.Tensor
    weights: tf.Tensor
    link: str


def outputs(graph: KerasGraph) -> list[Output]:
    """Returns a trace's outputs that are real numbers, and depend on its inputs."""
    outermost = graph.ends[0][0].tensor.graph
    values = [
        (value, graph.tensors[value])
        for value in graph.ends[1]
        if value.tensor.dtype.is_floating and value.node.is_activation
    ]
    if not values:
        raise MorphtoolsError(
            f"Model {graph.name!r} has no output of real numbers to compare. Prune a model that "
            "ends in its scores, before any argmax."
        )
    found = []
    with outermost.as_default():
        masks = list(_padding_masks(graph))
        links = _compiled_links(graph, len(values))
        for (value, returned), link in zip(values, links, strict=True):
            tensor = returned
            if value.node.type in ("Sigmoid", "Softmax") and value.node.op.graph is outermost:
                tensor, link = value.node.op.inputs[0], value.node.type
            shape = tensor.shape
            fits = [m for m in masks if (shape.rank or 0) > 2 and m.shape.as_list() == [*shape[:2]]]
            weights = tf.cast(fits[0] if fits else 1, tf.float32)
            weights = weights[(...,) + (None,) * (shape.rank - 2)] if fits else weights
            found.append(Output(tensor, returned, weights, link))
    return found


def _compiled_links(graph: KerasGraph, count: int) -> list[str]:
    arguments = libraries.of(graph.model).compile_arguments(graph.model) or {}
    losses = keras.tree.flatten(arguments.get("loss"))

    def link(loss: Any) -> str:
        settings = loss.get_config() if hasattr(loss, "get_config") else {}
        if not settings.get("from_logits"):
            return ""
        return "Softmax" if "Categorical" in type(loss).__name__ else "Sigmoid"

    return list(map(link, losses)) if len(losses) == count else [""] * count


def _padding_masks(graph: KerasGraph) -> Iterator[tf.Tensor]:
    """Yields inputs that are named as masks, and the masks that Keras makes from inputs."""
    inputs = [value.tensor for value in graph.ends[0]]
    paths = keras.tree.flatten_with_path(graph.input_specs)
    declared = graph.model.inputs if libraries.is_layer_graph(graph.model) else ()
    for index, (tensor, (path, _)) in enumerate(zip(inputs, paths, strict=True)):
        name = f"{path} {declared[index].name if declared else ''}"
        if tensor.shape.rank == 2 and re.search(r"(padding_|attention_|input_|\b)mask", name):
            yield tf.not_equal(tf.cast(tensor, tf.float32), 0)
    for op in inputs[0].graph.get_operations():
        source = op.inputs[0] if op.type == "NotEqual" else None
        while source is not None and source.op.type in ("Cast", "Identity"):
            source = source.op.inputs[0]
        if any(source is each for each in inputs) and (rank := op.outputs[0].shape.rank) >= 2:
            yield tf.reduce_any(op.outputs[0], list(range(2, rank)))


def random_gradient(output: Output, seed: tf.Tensor) -> tf.Tensor:
    """Returns a gradient at an output, whose covariance is the loss's curvature there."""
    values = tf.cast(output.tensor, tf.float32)
    signs = tf.sign(tf.random.stateless_uniform(tf.shape(values), seed, -1, 1))
    if output.link == "Softmax":
        chances = tf.nn.softmax(values / (heat := _temperature(values, output.link)))
        scaled = tf.sqrt(chances) * signs
        gradient = (scaled - chances * tf.reduce_sum(scaled, -1, keepdims=True)) / heat
    elif output.link == "Sigmoid":
        chances = tf.sigmoid(values / (heat := _temperature(values, output.link)))
        gradient = signs * tf.sqrt(chances * (1 - chances)) / heat
    else:
        gradient = signs * tf.math.rsqrt(_energy(values, output.weights))
    return tf.cast(gradient * output.weights, output.tensor.dtype)


def distance(before: Output, after: tf.Tensor) -> float:
    """Returns the loss, summed over a batch."""
    old, new = tf.cast(before.tensor, tf.float32), tf.cast(after, tf.float32)
    if not before.link:
        losses = tf.square(new - old) / (2 * _energy(old, before.weights))
        return float(tf.reduce_sum(losses * before.weights))
    weights, heat = before.weights, _temperature(old, before.link)
    old, new = old / heat, new / heat
    if before.link == "Sigmoid":
        old, new = (tf.stack([each, tf.zeros_like(each)], -1) for each in (old, new))
        weights = weights[..., None]
    old, new = tf.nn.log_softmax(old), tf.nn.log_softmax(new)
    return float(tf.reduce_sum(tf.exp(old) * (old - new) * weights))


def _temperature(logits: tf.Tensor, link: str) -> tf.Tensor:
    """Softens sure answers. The loss would otherwise rest on the few examples that are in doubt."""
    if link == "Sigmoid":
        return tf.maximum(tf.abs(logits) / _WIDEST_MARGIN, 1)
    best = tf.reduce_max(logits, -1, keepdims=True)
    others = tf.where(logits < best, logits, tf.reduce_min(logits, -1, keepdims=True))
    return tf.clip_by_value(
        (best - tf.reduce_max(others, -1, keepdims=True)) / _WIDEST_MARGIN, 1, 50
    )


def _energy(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns the sum of squares of one example's output, around the mean of all."""
    weights = tf.broadcast_to(weights, tf.shape(values))
    mean = tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))
    total = tf.reduce_sum(tf.square(values - mean) * weights)
    # A batch of one number has no variance.
    total = tf.where(total > 0, total, tf.square(mean) + _TINY)
    return total / tf.cast(tf.shape(tf.experimental.numpy.atleast_1d(values))[0], tf.float32)
