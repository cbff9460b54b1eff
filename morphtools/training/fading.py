"""Fades chosen channels to exactly zero, so that removing them changes nothing."""

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import Axis
from morphtools.regularizers.analysis import Analysis

_NEVER = 1e30


class Fader:
    """Scales each chosen channel's gamma and beta down, linearly, and then holds them at zero.

    The kernel rows that read the channel fade with them. That keeps the cut exact where there is no
    batch norm, or where a sigmoid or a bias turns zero into some other constant.
    """

    def __init__(self, analysis: Analysis, steps: int) -> None:
        self._steps = steps
        places = {
            (weight, 0): None
            for weight in analysis.graph.weights
            if weight.role in ("gamma", "beta")
        }
        for product in analysis.products:
            at = product.layout
            if at is not None and not product.hands_on and (rows := at.stored(at.kernel_in)):
                places[rows] = None
        self._targets: dict[Axis, list[tuple[tf.Variable, list[int]]]] = {}
        for weight, index in places:
            axis = analysis.channels.weights[weight][index]
            if not axis.groups.isdisjoint(analysis.prunable):
                shape = [-1 if i == index else 1 for i in range(len(weight.shape))]
                self._targets.setdefault(axis, []).append((weight.variable, shape))
        self._ids = np.concatenate([axis.ids for axis in self._targets])
        # In a variable, so that choosing more channels never retraces the step.
        self._steps_left = tf.Variable(np.full(len(self._ids), _NEVER, np.float32), trainable=False)

    def fade_all_but(self, keep: np.ndarray) -> None:
        """Starts the fade of each channel outside the mask `keep` that is not fading yet."""
        steps_left = self._steps_left.numpy()
        self._steps_left.assign(
            np.where(keep[self._ids], steps_left, np.minimum(steps_left, self._steps))
        )

    def step(self) -> None:
        """Takes one step of the fade. Call it after each update of the weights."""
        steps_left = tf.maximum(self._steps_left - 1, 0)
        self._steps_left.assign(steps_left)
        factors = tf.where(steps_left > self._steps, 1.0, steps_left / (steps_left + 1))
        pieces = tf.split(factors, [len(axis.ids) for axis in self._targets])
        for piece, targets in zip(pieces, self._targets.values(), strict=True):
            for variable, shape in targets:
                variable.assign(variable * tf.cast(tf.reshape(piece, shape), variable.dtype))
