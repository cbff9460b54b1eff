"""Brings labels into the form that a stock loss takes."""

import numpy as np

from morphtools.data.arrays import LazyArray, Parts
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model


def loss_name(loss: object) -> str:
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


def fitted(data: Parts, model: Model, argument: str) -> Parts:
    """Turns a classifier's labels from integers to one-hot or back, as its loss needs."""
    if len(data) < 2 or not getattr(model, "outputs", None):
        return data
    form, shape, y = label_form(model), tuple(model.outputs[0].shape), data[1]
    is_plain = isinstance(y, LazyArray) and y.source.dtype.kind in "biuf"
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
