"""Checks that data suits a model, before any training."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError, cause_of
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.training.arrays import Rows
from morphtools.training.teacher import LEAST_SKILL, batch_mean

_WHITE = 255


def example_shapes(model: Model, x: Any, argument: str) -> Any:
    """Returns the shape of one example for each model input, once it is known that they fit."""
    if not libraries.is_layer_graph(model):
        return tf.nest.map_structure(lambda a: tf.TensorSpec([None, *a.shape[1:]], a.dtype), x)
    structure = libraries.of(model).input_structure(model)
    inputs = keras.tree.flatten(structure)
    if isinstance(x, dict):
        names = sorted(structure) if isinstance(structure, dict) else [i.name for i in inputs]
        if not set(names) <= set(x):
            raise MorphtoolsError(f"The model takes inputs {names}, but {argument} has {list(x)}.")
        x = [x[name] for name in names]
    shapes = [tuple(each.shape) for each in keras.tree.flatten(x)]
    if len(shapes) != len(inputs):
        raise MorphtoolsError(
            f"The model takes {len(inputs)} inputs, but x in {argument} holds {len(shapes)}."
        )
    for index, (tensor, shape) in enumerate(zip(inputs, shapes, strict=True)):
        expected = tf.TensorShape([None, *tensor.shape[1:]])
        if expected.is_compatible_with(shape):
            continue
        if expected[1:].is_compatible_with(shape):
            advice = "A tf.data.Dataset must be batched: call its batch method."
        elif expected[-1] == 1 and expected[:-1].is_compatible_with(shape):
            shapes[index] = (*shape, 1)  # Keras adds a missing last axis of size 1 by itself.
            continue
        else:
            advice = "Reshape or resize the data to fit."
        raise MorphtoolsError(
            f"The model's input {tensor.name!r} takes batches of shape {expected}, but "
            f"{argument} gives {shape}. {advice}"
        )
    return [shape[1:] for shape in shapes]


def loss_name(loss: Any) -> str:
    """Returns the name of a stock loss in lower case without underscores, and otherwise ""."""
    if not isinstance(loss, str):
        is_stock = getattr(loss, "__module__", "").startswith(("keras.", "tf_keras."))
        loss = getattr(loss, "__name__", type(loss).__name__) if is_stock else ""
    return loss.lower().replace("_", "")


def label_form(model: Model) -> str | None:
    """Returns "sparse", "categorical" or "binary", for a stock loss whose name starts with one."""
    return next(
        filter(
            loss_name(getattr(model, "loss", None)).startswith, ("sparse", "categorical", "binary")
        ),
        None,
    )


def with_fitting_labels(data: tuple[Any, ...], model: Model, argument: str) -> tuple[Any, ...]:
    """Turns a classifier's `Rows` of labels from integers to one-hot or back, as its loss needs."""
    if not getattr(model, "outputs", None):
        return data
    form, shape, y = label_form(model), tuple(model.outputs[0].shape), data[1]
    is_plain = isinstance(y, Rows) and y.source.dtype.kind in "biuf"
    if not is_plain or form is None or len(model.outputs) > 1 or len(shape) != 2 or not shape[1]:
        return data
    classes, takes_integers = max(shape[1], 2), form == "sparse" or shape[1] == 1
    if y.shape[1:] == (classes,):
        blocks = (y[span] for span in y.spans())
        if takes_integers and all(
            np.isin(b, (0, 1)).all() and (b.sum(1) == 1).all() for b in blocks
        ):
            y = y.then(lambda rows: rows.argmax(1))
    elif y.shape[1:] in ((), (1,)) and shape[1] > 1:
        config = model.loss.get_config() if hasattr(model.loss, "get_config") else {}
        labels, ignored = y[:], config.get("ignore_class")
        if (wrong := labels[~np.isin(labels, np.arange(classes)) & (labels != ignored)]).size:
            raise MorphtoolsError(
                f"The model tells {classes} classes apart, numbered from 0, but {argument} has "
                f"the label {wrong[0]}."
            )
        if not takes_integers:
            y = y.then(lambda rows: np.float32(rows.reshape(-1, 1) == np.arange(classes)))
    return data[0], y, *data[2:]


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


def losses(model: Model, batch: tuple[Any, Any, Any], argument: str) -> Losses:
    """Tries the loss on a batch."""
    x, y, sample_weight = batch

    def both(inputs: Any) -> list[float]:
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


def _are_pixels(x: Any, model: Model) -> bool:
    if not isinstance(x, tf.Tensor):
        return False
    if not tf.as_dtype((getattr(model, "inputs", None) or [x])[0].dtype).is_floating:
        return False
    return x.shape.rank > 2 and np.min(x) >= 0 and _WHITE / 4 < np.max(x) <= _WHITE


@contextlib.contextmanager
def data_errors() -> Iterator[None]:
    """Rewords what TensorFlow raises on a label out of range, a broken image and the like."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        # What `Rows` raise comes back from tf.data as text.
        if own := re.search(r"\bMorphtoolsError: (.+)", error.message):
            raise MorphtoolsError(own[1]) from error
        if "tf2xla conversion failed" in error.message:
            op = re.search(r"on XLA_\w+: (\w+)", error.message)
            raise MorphtoolsError(
                f"XLA cannot compile the model's step: {f'the op {op[1]}' if op else 'an op'} is "
                "not supported. Replace it, or off a TPU compile the model with jit_compile=False."
            ) from error
        raise MorphtoolsError(
            f"The data could not be read, or does not fit the model: {cause_of(error)}"
        ) from error
