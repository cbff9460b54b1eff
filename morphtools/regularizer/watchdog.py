"""Warns when a model trains, and no gradient of the regularizer's term is taken."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from morphtools._util import tf_internals, variable_handles
from morphtools.keras_compat import keras_internals
from morphtools.keras_compat.protocols import Layer

# Eager updates to allow for a loop that applies the term only now and then.
_PATIENCE = 3
_WRITES = ("AssignAdd", "AssignSub", "ResourceApply", "ResourceSparseApply")


class Watchdog:
    """Watches from `start` until the term's gradient is first taken, or it has warned.

    Args:
        model: The Keras layer whose calls to watch, if the model is one.
        weights: Those that the term would move.
    """

    def __init__(self, model: Layer | None, weights: Sequence[tf.Variable]) -> None:
        self._model, self._weights = model, weights
        self._is_watching = self._is_settled = False
        self._last: np.ndarray | None = None
        self._updates = 0
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def start(self) -> None:
        """Starts to watch, unless the term is already known to be in use."""
        if not self._is_settled and not self._is_watching:
            self._is_watching = True
            if self._model is not None:
                keras_internals.set_call_hook(self._model, self, self._on_call)

    def stop(self) -> None:
        """Stops, and leaves nothing on the model."""
        if self._is_watching and self._model is not None:
            keras_internals.set_call_hook(self._model, self, None)
        self._is_watching = False

    def marked(self, term: tf.Tensor) -> tf.Tensor:
        """Returns the term in a form that tells when it is differentiated."""
        self.start()
        if not self._is_watching:
            return term

        @tf.custom_gradient
        def marker(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def backward(gradient: tf.Tensor) -> tf.Tensor:
                self._settle()
                return gradient

            return tf.identity(value), backward

        # A custom gradient does not survive in a SavedModel, where nothing trains anyway.
        if tf_internals.is_saving():
            return term
        with variable_handles.entered(term.graph if tf.is_symbolic_tensor(term) else None):
            return marker(term)

    def check_graph(self, graph: tf.Graph) -> None:
        """Warns if a finished graph updates the weights without the term."""
        if not self._is_watching:
            return
        handles = {id(tf_internals.handle_in(graph, weight)) for weight in self._weights}
        if any(
            op.type.startswith((*_WRITES, "Apply")) and id(op.inputs[0]) in handles
            for op in graph.get_operations()
        ):
            self._warn()

    def _on_call(self) -> None:
        if not tf_internals.is_recording_gradients():
            return
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            if tf.inside_function() and graph not in self._graphs:
                self._graphs.add(graph)
                tf_internals.on_trace_end(functools.partial(self.check_graph, graph))
            return
        trainable = next((each for each in self._weights if each.trainable), self._weights[0])
        values = trainable.numpy()
        self._updates += self._last is not None and bool((values != self._last).any())
        self._last = values
        if self._updates >= _PATIENCE:
            self._warn()

    def _warn(self) -> None:
        self._settle()
        warnings.warn(
            "The model is training, but the regularizer's term never reaches the loss, so no "
            "channel will shrink. With attach, a custom train_step or loop must add "
            "sum(model.losses). Without it, call term() inside the gradient tape at every step, "
            "and add it to the loss.",
            stacklevel=2,
        )

    def _settle(self) -> None:
        self.stop()
        self._is_settled = True
