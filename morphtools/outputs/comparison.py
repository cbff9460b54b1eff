"""Compares a changed model's outputs with the given model's, on some batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from morphtools.data.examples import Minibatch
from morphtools.outputs import distances, traced
from morphtools.outputs.kinds import Kind
from morphtools.outputs.traced import Output

# The given model's outputs are kept while they fit in this. Those of a language model are large.
_KEPT_BYTES = 2**28

# Takes a batch of inputs, and returns the tensors of `traced.flat`.
Forward = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]


class Shift(NamedTuple):
    """How far the outputs have moved.

    Attributes:
        loss: That of `distances.loss`, for one example.
        largest: The largest change of an output, over that output's largest magnitude.
    """

    loss: float
    largest: float


class Comparison:
    """Holds the given model's side."""

    def __init__(self, given: Forward, kinds: Sequence[Kind], batches: Sequence[Minibatch]) -> None:
        self._given, self._kinds, self.batches = given, kinds, batches
        self._kept: dict[int, list[Output]] = {}

    def shift(self, changed: Iterable[Sequence[tf.Tensor]]) -> Shift:
        """Takes what a `Forward` returns for each batch, or for the first few."""
        loss, count, extremes = 0.0, 0, np.zeros((len(self._kinds), 2))
        for index, values in enumerate(changed):
            count += self.batches[index].size
            pairs = zip(self._before(index), self._real(index, values), self._kinds, strict=True)
            for at, (old, new, kind) in enumerate(pairs):
                if old.compared.shape == new.compared.shape:
                    loss += distances.loss(kind, new.compared, old.compared, old.weights)
                arrays = (np.asarray(a, np.float32) for a in (new.returned, *old[1:]))
                extremes[at] = np.maximum(extremes[at], distances.extremes(*arrays))
        return Shift(loss / count, distances.shift(extremes))

    def shift_of(self, forward: Forward) -> Shift:
        """Runs another model on all batches."""
        return self.shift(forward(batch.tensors()) for batch in self.batches)

    def _before(self, index: int) -> list[Output]:
        if (outputs := self._kept.get(index)) is None:
            outputs = self._real(index, self._given(self.batches[index].tensors()))
        if (index + 1) * sum(
            4 * each.compared.shape.num_elements() for each in outputs
        ) < _KEPT_BYTES:
            self._kept[index] = outputs
        return outputs

    def _real(self, index: int, values: Sequence[tf.Tensor]) -> list[Output]:
        """Leaves out the examples that only fill a batch up."""
        _, rows, size, _ = self.batches[index]
        return traced.nested([v[:size] if size < len(rows) and v.shape.rank else v for v in values])
