"""Fades chosen channels to exactly zero, so that removing them changes nothing."""

import numpy as np
import tensorflow as tf
from keras import ops

from morphtools.channels.channel_map import Axis
from morphtools.costs.products import along
from morphtools.graph.flat import Weight
from morphtools.selection.analysis import Analysis

_NEVER = 1e30


class Fader:
    """Scales each chosen channel's gamma and beta down, linearly, and then holds them at zero.

    The kernel rows that read the channel fade with them. That keeps the cut exact where there is no
    batch norm, or where a sigmoid or a bias turns zero into some other constant.
    """

    def __init__(self, analysis: Analysis, steps: int) -> None:
        self._steps = steps
        channels = analysis.channels
        # A product of two activations has no kernel to fade, so there the makers of a channel do.
        summed = {
            group
            for product in analysis.products
            for width in (product.inputs, product.outputs)
            if product.layout is None
            and isinstance(width, Axis)
            and width not in channels.values.get(product.node.outputs[0], {}).values()
            for group in width.groups
        }
        places = [rows for product in analysis.products if (rows := product.rows(channels))]
        for weight, axes in channels.weights.items():
            for index, axis in axes.items():
                is_summed = weight.variable.trainable and not summed.isdisjoint(axis.groups)
                is_read = weight.role == "recurrent" and index == 0
                if weight.role in ("gamma", "beta") or is_summed or is_read:
                    places.append((weight, along(weight, index, axis.ids)))
        # By the bytes of an array of channels, the weights that it broadcasts to, and its shape.
        targets: dict[bytes, dict[tuple[Weight, tuple[int, ...]], None]] = {}
        for weight, ids in places:
            if analysis.is_prunable[ids].any():
                targets.setdefault(ids.astype(int).tobytes(), {})[weight, ids.shape] = None
        self._targets = [[(w.variable, shape) for w, shape in each] for each in targets.values()]
        pieces = [np.frombuffer(key, int) for key in targets]
        self._ids, self._ends = np.concatenate(pieces), np.cumsum(list(map(len, pieces))).tolist()
        # In a variable, so that choosing more channels never retraces the step.
        self.steps_left = tf.Variable(np.full(len(self._ids), _NEVER, np.float32), trainable=False)

    def fade_all_but(self, keep: np.ndarray) -> None:
        """Starts the fade of each channel outside the mask `keep` that is not fading yet."""
        steps_left = self.steps_left.numpy()
        self.steps_left.assign(
            np.where(keep[self._ids], steps_left, np.minimum(steps_left, self._steps))
        )

    def step(self) -> None:
        """Takes one step of the fade. Call it after each update of the weights."""
        steps_left = ops.maximum(self.steps_left - 1, 0)
        self.steps_left.assign(steps_left)
        factors = ops.where(steps_left > self._steps, 1.0, steps_left / (steps_left + 1))
        for start, end, targets in zip([0, *self._ends], self._ends, self._targets, strict=False):
            piece = factors[start:end]
            for variable, shape in targets:
                variable.assign(variable * ops.cast(ops.reshape(piece, shape), variable.dtype))
