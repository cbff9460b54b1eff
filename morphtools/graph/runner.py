"""Runs parts of a trace, and adds ops to it."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.graph.flat import FlatGraph


class Runner:
    """Runs the graph that a Keras model was traced into, with the weights as they are now."""

    def __init__(self, graph: FlatGraph) -> None:
        self.inputs = [value.tensor for value in graph.ends[0]]
        self.graph = self.inputs[0].graph
        self._wrapped = tf_internals.runnable(self.graph)

    def function(
        self, fetches: Any, feeds: Sequence[tf.Tensor] | None = None
    ) -> Callable[..., Any]:
        """Returns a function from `feeds`, by default the model's inputs, to a nest of tensors."""
        fed = list(self.inputs if feeds is None else feeds)
        # Without a signature, each call would first fail to match one, and print its tensors.
        specs = tuple(tf.TensorSpec(each.shape, each.dtype) for each in fed)
        return _with_xla_fallback(self._wrapped.prune(fed, fetches, input_signature=(specs, {})))

    def repeat(self, output: tf.Tensor, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Adds the op of a tensor once more, on other inputs, and returns the same output of it."""
        op = self.graph.create_op(output.op.type, inputs, attrs=dict(output.op.node_def.attr))
        found = op.outputs[output.value_index]
        found.set_shape(output.shape)  # That of a call is not inferred.
        return found


def _with_xla_fallback(plain: Callable[..., Any]) -> Callable[..., Any]:
    """XLA has kernels that a CPU otherwise lacks, such as those for channels first."""
    function = plain

    def call(*arguments: tf.Tensor) -> Any:
        nonlocal function
        try:
            return function(*arguments)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            compiled = tf.function(plain, jit_compile=True, autograph=False)
            try:
                found = compiled(*arguments)
            except tf.errors.OpError:
                raise error from None
            function = compiled
            return found

    return call
