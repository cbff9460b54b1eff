"""Compares a changed model's outputs with the given model's, on the examples held out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools.calibration import output_loss
from morphtools.calibration.examples import Batch, Examples
from morphtools.calibration.output_loss import Output
from morphtools.graph.runner import Runner

# The given model's outputs are kept while they fit in this. Those of a language model are large.
_KEPT_BYTES = 2**28

# Takes a batch of inputs, and returns the three tensors of each `Output`.
Forward = Callable[..., Sequence[Sequence[tf.Tensor]]]


class Shift(NamedTuple):
    """How far the outputs have moved.

    Attributes:
        loss: That of `output_loss`, for one example.
        largest: The largest change of an output, over that output's largest magnitude.
    """

    loss: float
    largest: float


def forward(runner: Runner, outputs: Sequence[Output], fed: Sequence[tf.Tensor] = ()) -> Forward:
    """Returns the function of a trace's outputs. It takes values for `fed` after the inputs."""
    return runner.function([each[:3] for each in outputs], [*runner.inputs, *fed])


class Comparison:
    """Holds the given model's side."""

    def __init__(
        self, runner: Runner, outputs: Sequence[Output], examples: Examples, batches: list[Batch]
    ) -> None:
        self._given, self._links = forward(runner, outputs), [each.link for each in outputs]
        self._batches = [batch for batch in batches if batch.is_held_out]
        self._inputs = [keras.tree.flatten(examples.tensors(batch)) for batch in self._batches]
        self._kept: dict[int, list[Output]] = {}

    def shift(self, changed: Forward, *values: tf.Tensor, share: float = 1.0) -> Shift:
        """Runs `changed` on a share of the examples, with `values` after the inputs."""
        loss, changes, sizes = 0.0, np.zeros(len(self._links)), np.zeros(len(self._links))
        batches = self._batches[: math.ceil(share * len(self._batches))]
        for index in range(len(batches)):
            pairs = zip(self._before(index), self._run(changed, index, *values), strict=True)
            for at, (old, new) in enumerate(pairs):
                # As in a detector, a shape may depend on the values.
                if old.tensor.shape == new.tensor.shape:
                    loss += output_loss.distance(old, new.tensor)
                    change = np.abs((new.returned - old.returned) * old.weights).max(initial=0)
                    size = np.abs(old.returned * old.weights).max(initial=0)
                    changes[at], sizes[at] = np.maximum([changes[at], sizes[at]], [change, size])
        largest = np.max(changes / np.where(sizes > 0, sizes, 1))
        return Shift(loss / sum(batch.size for batch in batches), float(largest))

    def _before(self, index: int) -> list[Output]:
        outputs = self._kept.get(index) or self._run(self._given, index)
        if (index + 1) * sum(each.tensor.nbytes for each in outputs) < _KEPT_BYTES:
            self._kept[index] = outputs
        return outputs

    def _run(self, function: Forward, index: int, *values: tf.Tensor) -> list[Output]:
        def real(tensor: tf.Tensor) -> Any:
            array = np.asarray(tensor, np.float32)
            return array[: self._batches[index].size] if array.ndim else array

        found = zip(function(*self._inputs[index], *values), self._links, strict=True)
        return [Output(real(a), real(b), real(c), link) for (a, b, c), link in found]
