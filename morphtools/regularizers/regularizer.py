"""The public regularizer."""

from typing import Any

import keras
import tensorflow as tf

from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, check_amount
from morphtools.graph import keras_adapter, keras_internals
from morphtools.regularizers.analysis import Analysis, Frozen
from morphtools.regularizers.dense_term import DenseTerm

DEFAULT_THRESHOLD = 0.01


class Regularizer:
    """Pushes the channels of a model toward zero, each as hard as it is costly.

    The term is the sum over channels of |gamma| times the cost of one more such channel at the
    current alive widths (Gordon et al., MorphNet, arXiv 1711.06798). Channels that must go
    together, such as those of a residual sum, share the largest of their gammas.

    Args:
        model: A functional or Sequential Keras 3 model. Its weights are read, never written.
        score: What measures a channel's use: "gamma".
        cost: What to save: "flops".
        threshold: A channel is alive while its score is above this.
        input_shape: The shape of one example, where the model leaves a size open. For several
            inputs, a list or dict of shapes.

    Raises:
        MorphtoolsError: The model has no channel that could be pruned. The message says why.
    """

    def __init__(
        self,
        model: keras.Model,
        score: str = "gamma",
        cost: str = "flops",
        threshold: float = DEFAULT_THRESHOLD,
        *,
        input_shape: Any = None,
    ) -> None:
        check_amount("threshold", threshold)
        self._threshold = float(threshold)
        self._analysis = Analysis(keras_adapter.trace(model, input_shape), score, cost)
        self._dense = DenseTerm(self._analysis, self._threshold)

    @tf.autograph.experimental.do_not_convert
    def term(self) -> tf.Tensor:
        """Returns the float32 scalar to add to a loss, times a strength, in the cost's unit."""
        return self._dense.term()

    @tf.autograph.experimental.do_not_convert
    def cost(self) -> tf.Tensor:
        """Returns the cost of the alive channels, as a float32 scalar."""
        return self._dense.cost()

    def structure(self) -> Structure:
        """Returns the number of alive output channels by layer. Call it eagerly."""
        return self._analysis.structure(self._analysis.scores() > self._threshold)

    @property
    def frozen(self) -> tuple[Frozen, ...]:
        """The channels that are never penalized: their `layers`, `reason` and `cost_share`."""
        return self._analysis.frozen

    def attach(self, strength: float | tf.Variable) -> None:
        """Adds `strength * term()` to `model.losses`, so that `model.fit` minimizes it.

        A second call replaces the strength. A variable can be changed during training. Nothing
        of this is saved with the model.
        """
        if not isinstance(strength, tf.Variable | keras.Variable):
            check_amount("strength", strength)
        model = self._analysis.graph.model
        trainable = {id(weight.value) for weight in model.trainable_weights}
        if not any(id(each.variable) in trainable for each in self._analysis.scoring.sources):
            raise MorphtoolsError(
                f"No batch-norm gamma of model {model.name!r} is trainable, so the term would "
                "have no effect. Set trainable=True on the layers that should shrink."
            )
        keras_internals.set_extra_loss(
            model, self, lambda: tf.cast(strength, tf.float32) * self.term()
        )

    def detach(self) -> None:
        """Takes the term out of the model's losses, if it is there."""
        keras_internals.set_extra_loss(self._analysis.graph.model, self, None)
