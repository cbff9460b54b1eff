"""Tells whether a model has been trained, by its loss against a constant predictor's."""

import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools._util.tf_errors import data_errors
from morphtools.data.datasets import Batch
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.outputs.distances import batch_mean

# A model that saves less than this share of a constant predictor's loss may just be lucky.
LEAST_SKILL = 0.25
_WHITE = 255


class Losses(NamedTuple):
    """The loss of a model on one batch, and that of a constant predictor."""

    own: float
    constant: float

    @property
    def scale(self) -> float:
        """The size of the loss. The model's own would not do: on known data it is near zero."""
        return abs(self.constant) if 0 < abs(self.constant) < math.inf else 1.0

    @property
    def show_skill(self) -> bool:
        """Whether the model has been trained."""
        return self.constant - self.own > LEAST_SKILL * self.scale


def losses(model: Model, batch: Batch, argument: str) -> Losses:
    """Tries the loss on a batch."""
    x, y, sample_weight = batch

    def both(inputs: Nest) -> list[float]:
        outputs = model(inputs, training=False)
        tried = outputs, keras.tree.map_structure(batch_mean, outputs)
        loss_of = libraries.of(model).loss_on_host
        return [float(loss_of(model, inputs, y, each, sample_weight)) for each in tried]

    try:
        with model.distribute_strategy.scope(), data_errors():
            own, constant = both(x)
            scaled = both(tf.cast(x, tf.float32) / _WHITE) if _are_pixels(x, model) else None
            model.reset_metrics()
    except MorphtoolsError:
        raise
    except (TypeError, ValueError) as error:
        raise MorphtoolsError(
            f"The model's loss cannot be computed on the first batch of {argument}: {error}"
        ) from error
    if scaled and 0 <= scaled[0] < min(scaled[1], own / 2) / 2 and own > scaled[1] / 2:
        raise MorphtoolsError(
            f"The images of {argument} run up to {_WHITE}, but the model was trained on 0 to 1: "
            f"its loss is {own:.3g} on them as they are, and {scaled[0]:.3g} once they are divided "
            f"by {_WHITE}. Divide them, or add `rescale: 1/{_WHITE}` to the run config."
        )
    replicas = model.distribute_strategy.num_replicas_in_sync
    return Losses(own * replicas, constant * replicas)


def _are_pixels(x: Nest, model: Model) -> bool:
    if not isinstance(x, tf.Tensor):
        return False
    if not tf.as_dtype((getattr(model, "inputs", None) or [x])[0].dtype).is_floating:
        return False
    return x.shape.rank > 2 and np.min(x) >= 0 and _WHITE / 4 < np.max(x) <= _WHITE
