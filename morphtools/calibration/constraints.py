"""Keeps refitted weights within their constraints, which the next training step would enforce."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from morphtools.keras_compat import libraries
from morphtools.surgery.surgery import Surgery

Projection = Callable[[np.ndarray], np.ndarray]

_STEPS = 200


def of(surgery: Surgery) -> dict[int, Projection]:
    """Returns by the id of each of a cut's variables the constraint that its original meets."""
    found = {}
    for old, new in surgery.twins:
        if (constraint := getattr(new, "constraint", None)) is not None:
            project, values = _projection(constraint), np.asarray(old.numpy())
            if np.allclose(_projection(old.constraint)(values), values, 1e-3, 1e-5):
                found[id(libraries.unwrapped(new))] = project
    return found


def nearest(wanted: np.ndarray, second: np.ndarray, project: Projection) -> np.ndarray:
    """Returns the allowed matrices whose products are nearest those of `wanted`.

    This is projected gradient descent with momentum (Beck and Teboulle, 2009). `second` is the
    second moment of the inputs.
    """
    found = ahead = project(wanted)
    if (largest := np.linalg.norm(second, axis=(1, 2)).max()) > 0:
        for step in range(_STEPS):
            last, found = found, project(ahead - second @ (ahead - wanted) / largest)
            ahead = found + step / (step + 3) * (found - last)
    return found


def _projection(constraint: Callable[[tf.Tensor], tf.Tensor]) -> Projection:
    return lambda values: np.asarray(constraint(tf.constant(values)))
