"""The data of one run, checked against its model."""

from typing import Any

from morphtools.keras_compat.protocols import Model
from morphtools.training import data, data_checks


class Feed:
    """Training and validation batches.

    Attributes:
        batch: The first training batch, as (x, y, sample_weight).
        shapes: Those of one example, for each of the model's inputs.
    """

    def __init__(
        self,
        model: Model,
        train: Any,
        validation: Any,
        batch_size: int,
        steps_per_epoch: int | None,
    ) -> None:
        train = data_checks.with_fitting_labels(train, model, "train")
        self.training = data.for_training(train, batch_size, steps_per_epoch)
        data.check_split(self.training, model.distribute_strategy.num_replicas_in_sync)
        self.batch = data.first_batch(self.training.batches(0, 0), "train")
        self.shapes = data_checks.example_shapes(model, self.batch[0], "train")
        self.validation = None
        if validation is not None:
            validation = data_checks.with_fitting_labels(validation, model, "validation_data")
            self.validation = data.for_validation(validation, batch_size)
            self._held_out = data.first_batch(self.validation, "validation_data")
            data_checks.example_shapes(model, self._held_out[0], "validation_data")

    def loss_scale(self, model: Model) -> float:
        """Tries a model's loss on both kinds of data, and returns that of a constant predictor."""
        scale = data_checks.loss_scale(model, self.batch, "train")
        if self.validation is not None:
            data_checks.loss_scale(model, self._held_out, "validation_data")
        return scale
