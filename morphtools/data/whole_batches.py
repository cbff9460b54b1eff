"""Batches that cannot be taken apart, as the nodes and links of a graph. Each is one example."""

import keras
import numpy as np
import tensorflow as tf

from morphtools.data import model_inputs
from morphtools.data.arrays import LazyArray
from morphtools.keras_compat import libraries, replay
from morphtools.keras_compat.protocols import Model, Nest


def is_whole(model: Model, x: Nest) -> bool:
    """Returns whether a batch's arrays differ in length, or the model takes no single row of it."""
    leaves = keras.tree.flatten(x)
    if len(leaves) < 2 or not all(each.source.ndim for each in leaves):
        return False
    if len(set(map(len, leaves))) > 1:
        return True
    declared = model_inputs.declared(model)
    is_fixed = declared is not None and any(each.shape[0] for each in keras.tree.flatten(declared))
    if is_fixed or not model.built:
        return False
    return not _runs(model, declared, x, slice(-1, None)) and _runs(model, declared, x, slice(None))


def as_example(x: Nest) -> Nest:
    """Gives a whole batch a first axis of length 1."""
    return keras.tree.map_structure(lambda each: LazyArray(np.asarray(each[:])[None]), x)


def as_batch(x: Nest) -> Nest:
    """Undoes `as_example`."""
    return keras.tree.map_structure(lambda each: each[0], x)


def _runs(model: Model, declared: Nest, x: Nest, rows: slice) -> bool:
    internals = libraries.of(model)
    try:
        x = keras.tree.map_structure(lambda each: tf.convert_to_tensor(each[rows]), x)
        with internals.stateless():
            replay.run(model, x if declared is None else model_inputs.fitted(declared, x, "data"))
    except Exception:  # The user's code may fail in any way. What reads the data later says how.
        return False
    finally:
        internals.forget_losses(model)
    return True
