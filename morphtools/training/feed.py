"""The data of one run, checked against its model."""

from typing import Any

import tensorflow as tf

from morphtools.keras_compat.protocols import Model
from morphtools.training import data, data_checks, fingerprints, value_checks
from morphtools.training.arrays import Reader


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
        # Kept, since a reader's datasets work only while it lives.
        self._sources = {"train": _source(train, model, "train")}
        if validation is not None:
            self._sources["validation_data"] = _source(validation, model, "validation_data")
        with data_checks.data_errors():
            self.training = data.for_training(self._sources["train"], batch_size, steps_per_epoch)
            data.check_split(self.training, model.distribute_strategy.num_replicas_in_sync)
            self.batch = data.first_batch(self.training.batches(0, 0), "train")
            self.shapes = data_checks.example_shapes(model, self.batch[0], "train")
            self.validation = None
            if validation is not None:
                self.validation = data.for_validation(self._sources["validation_data"], batch_size)
                self._held_out = data.first_batch(self.validation, "validation_data")
                data_checks.example_shapes(model, self._held_out[0], "validation_data")

    def check_values(self, model: Model) -> None:
        """Looks for NaN and labels out of range. Of a training dataset it takes the first batch."""
        for argument, source in self._sources.items():
            with data_checks.data_errors():
                if isinstance(source, Reader):
                    value_checks.check_arrays(model, source.parts, argument)
                else:
                    batches = [self.batch] if argument == "train" else data.each_batch(source)
                    value_checks.check_batches(model, batches, argument)

    def loss_scale(self, model: Model) -> float:
        """Tries a model's loss on both kinds of data, and returns that of a constant predictor."""
        scale = data_checks.loss_scale(model, self.batch, "train")
        if self.validation is not None:
            data_checks.loss_scale(model, self._held_out, "validation_data")
        return scale

    def identity(self) -> dict[str, Any]:
        """Returns what tells this data from other data. None stands for what cannot be told."""
        shape = tf.nest.flatten(self.training.batches(0, 0).element_spec)[0].shape
        found = {"validation data": "none", "batch_size": shape[0] if shape.rank else None}
        for argument, source in self._sources.items():
            name = "training data" if argument == "train" else "validation data"
            if isinstance(source, Reader):
                found[name] = fingerprints.of_arrays(source.parts)
            else:
                found[name] = fingerprints.of_dataset(source)
                found[f"first batch of the {name}"] = fingerprints.of_first_batch(source)
        return found


def _source(given: Any, model: Model, argument: str) -> tf.data.Dataset | Reader:
    if isinstance(given, tf.data.Dataset):
        return given
    return Reader(data_checks.with_fitting_labels(data.as_rows(given, argument), model, argument))
