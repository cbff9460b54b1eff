"""What the data says of one layer that may be factored."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from morphtools.calibration.data_ranking import MOST_INPUTS
from morphtools.calibration.moments import Moments, product
from morphtools.calibration.traced import Traced
from morphtools.channels.structure import Form
from morphtools.data.examples import Minibatch
from morphtools.factoring.candidates import Candidate
from morphtools.factoring.decomposition import Decomposition, Lookups, Moment
from morphtools.graph.flat import Node

# The least share of a table's weight that is spread evenly, for the rows that the data lacks.
_UNSEEN = 0.1
# Rows of gradients beyond these cost more than they tell, where each is taken back.
_MOST_CARRIED = 4096

# The inputs and the outputs of a kernel that stay.
Part = tuple[np.ndarray, np.ndarray]


class Statistics:
    """A `Watcher`. With no data, its decompositions are the plain ones.

    Attributes:
        rows: How many an example has.
        is_centred: Whether a bias can take up the mean of an error.
        frequencies: Of a table's rows.
    """

    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.rows, self.is_centred = candidate, 0.0, False
        self.frequencies: np.ndarray | None = None
        self._gradients, self._inputs = Moments(), {form: Moments() for form in candidate.forms}
        self._between: np.ndarray | int = 0
        self._at_lookups, self._looked_up = Moments(), 0
        self._sum, self._count = np.zeros(candidate.shape[0]), 0

    def see(self, inputs: tf.Tensor, gradients: np.ndarray | None, rows: float) -> None:
        patches, candidate = np.asarray(inputs)[0], self.candidate
        self.rows, self._count = self.rows + rows, self._count + len(patches)
        self._sum += patches.sum(0, np.float64)
        for form, moments in self._inputs.items():
            layout = candidate.layout(form)
            columns = layout.columns(patches[:: min(layout.trail, 2)])
            if layout.trail > 1:
                centred = columns - columns.mean(0)
                self._between = self._between + (centred @ centred.swapaxes(1, 2)).sum(0, "f8")
            found = columns.reshape(1, -1, columns.shape[2])
            if self._is_carried(form):
                found = product(found, layout.folded(candidate.matrix())[None])
            moments.add(found)
        if gradients is not None and not candidate.is_wide:
            self._gradients.add(gradients)
        elif gradients is not None and self._gradients.count < _MOST_CARRIED:
            self._gradients.add(product(gradients, candidate.matrix().T[None]))

    def see_lookups(self, gradients: tf.Tensor, examples: int) -> None:
        self._at_lookups.add(gradients)
        self._looked_up += examples

    @property
    def is_known(self) -> bool:
        """Whether anything that matters has passed through the layer."""
        is_table = self.candidate.is_table and not self.candidate.is_tied
        return self.frequencies is not None if is_table else bool(self._gradients.count)

    @property
    def mean(self) -> np.ndarray:
        """That of the inputs."""
        return self._sum / max(self._count, 1)

    def count_rows(
        self, given: Traced, lookups: Sequence[Node], batches: Sequence[Minibatch]
    ) -> None:
        """Counts the examples that hold each of a table's rows, so that padding counts little."""
        counts = np.zeros(self.candidate.weight.shape[0])
        run = given.interpreter.function([node.op.inputs[1] for node in lookups])
        for batch in batches:
            for ids in map(np.asarray, run(batch.tensors())):
                for example in ids[: batch.size] if ids.shape[:1] == batch.rows.shape else [ids]:
                    counts[np.unique(example)] += 1
        # The share of rows that were seen once estimates that of new ones (Good, 1953).
        unseen = max(_UNSEEN, np.sum(counts == 1) / max(counts.sum(), 1))
        self.frequencies = (1 - unseen) * counts / max(counts.sum(), 1) + unseen / len(counts)

    def row_moment(self, table: np.ndarray) -> np.ndarray:
        """Returns the second moment of a table's rows, each as often as it is looked up."""
        weights = np.ones(len(table)) if self.frequencies is None else self.frequencies
        scaled = table * np.sqrt(weights, dtype=np.float32)[:, None]
        return (scaled.T @ scaled).astype(np.float64)

    def decomposition(
        self, form: Form, kernel: np.ndarray, part: Part | None = None
    ) -> Decomposition:
        """Decomposes the layer's kernel, or a `part` of it, under the given model's moments."""
        layout, candidate = self.candidate.layout(form), self.candidate
        matrix = layout.folded(kernel)
        if candidate.is_table and not candidate.is_tied:
            inputs = Moment(self.row_moment(matrix), is_carried=True)
            return Decomposition(matrix, inputs, Moment(np.eye(matrix.shape[1])))
        if not self._gradients.count or not self._inputs:
            return _plain(matrix)
        values = self._inputs[form].second(self.is_centred)[0]
        if part is not None:
            mask = np.zeros(candidate.shape, bool)
            mask[np.ix_(*part)] = True
            kept = layout.folded(mask).any(0 if self._is_carried(form) else 1)
            values = _only(values, np.flatnonzero(kept))
        inputs = Moment(values, self._is_carried(form))
        gradients = self.gradients(layout.trail, self._between, part)
        return Decomposition(matrix, inputs, gradients, self._lookups(kernel, part))

    def release(self) -> None:
        """Lets go of the inputs' moments, if the refit will have its own."""
        if not self.candidate.is_table and self.candidate.shape[0] <= MOST_INPUTS:
            self._inputs = {}

    def gradients(self, trail: int, between: np.ndarray | int, part: Part | None) -> Moment:
        """Returns G. By axes, errors at neighbouring columns go together as their inputs do."""
        values, is_wide = self._gradients.second(centred=False)[0], self.candidate.is_wide
        values = values if part is None else _only(values, part[0 if is_wide else 1])
        if trail > 1:
            between = between if np.any(between) else np.eye(trail)
            values = np.kron(between * trail / np.trace(between), values)
        return Moment(values, is_wide)

    def _lookups(self, kernel: np.ndarray, part: Part | None) -> Lookups | None:
        if not self._at_lookups.count or not self.rows:
            return None
        gradients = self._at_lookups.second(centred=False)[0]
        gradients *= self._at_lookups.count / self._looked_up / self.rows
        kept = gradients if part is None else _only(gradients, part[0])
        return Lookups(self.row_moment(kernel.T), kept)

    def _is_carried(self, form: Form) -> bool:
        rows, columns = self.candidate.layout(form).shape(*self.candidate.shape)
        return columns < rows


def _plain(matrix: np.ndarray) -> Decomposition:
    matrix, is_narrow = matrix.astype(np.float64), len(matrix) < matrix.shape[1]
    gram = Moment(matrix @ matrix.T if is_narrow else matrix.T @ matrix, is_carried=True)
    same = Moment(np.eye(min(matrix.shape)))
    return Decomposition(matrix.astype("f4"), *((same, gram) if is_narrow else (gram, same)))


def _only(moment: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return moment[np.ix_(kept, kept)]
