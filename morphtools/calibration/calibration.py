"""Measures a model on unlabelled examples once, for any number of cuts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration import output_loss
from morphtools.calibration.data_ranking import DataRanking, Readers
from morphtools.calibration.examples import Examples
from morphtools.calibration.measurement import Measurement
from morphtools.calibration.refit import Refit, Traced
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat.protocols import Model
from morphtools.selection.analysis import Analysis
from morphtools.surgery.surgery import Surgery

# A batch's tensors may all be alive at once, for the gradients.
_BATCH_BYTES, _LARGEST_BATCH = 2**29, 256


class Shift(NamedTuple):
    """How far a model's outputs are from the given model's, on the examples that are held out.

    Attributes:
        loss: That of `output_loss`, summed.
        largest: The largest change of an output, over that output's largest magnitude.
    """

    loss: float
    largest: float


class Calibration:
    """The measurements of one analysed model. If its ranking is a `DataRanking`, this ranks."""

    def __init__(self, analysis: Analysis, examples: Examples, bar: ProgressBar) -> None:
        self._examples, self._bar = examples, bar
        ranks = isinstance(ranking := analysis.ranking, DataRanking)
        size = examples.fixed_batch_size or _batch_size(analysis.graph, examples)
        self._specs, self._batches = examples.specs(size, leaves_open=True), examples.batches(size)
        self._given = given = self._traced(analysis.graph.model)
        readers = Readers(analysis.network, analysis.is_prunable & ranks, given.maps)
        others = [weight.variable for weight in readers.others]
        measured = Measurement(given.graph, given.maps, list(readers.channels), others)
        with bar.phase(f"Measuring on {examples.count} examples") as step:
            measured.run(examples, self._batches, lambda: step(1 / len(self._batches)))
        self._rows, self._outputs = measured.rows, measured.outputs
        if isinstance(ranking, DataRanking):
            has_offset = {key for key in readers.channels if given.offsets(given.maps[key])}
            with bar.phase("Ranking the channels") as step:
                ranking.rank(readers.harms(measured, has_offset, examples.count, step))

    def refit(self, surgery: Surgery) -> float:
        """Refits a cut of the model, unless that leaves it worse on the examples held out.

        Returns:
            How far the outputs on those have moved, as `Result.output_shift`.
        """
        cut = self._traced(surgery.model)
        refit = Refit(self._given, cut, surgery, self._rows)
        before = self._shift(cut)
        with self._bar.phase("Refitting the layers") as step:
            refit.run(self._examples, self._batches, step)
        after = self._shift(cut)
        helps = after.loss < before.loss
        refit.finish(keeps=helps)
        return (after if helps else before).largest

    def _traced(self, model: Model) -> Traced:
        return Traced(keras_adapter.trace_at(model, self._specs))

    def _shift(self, cut: Traced) -> Shift:
        loss, changes, sizes = 0.0, [], []
        for outputs in self._held_out_outputs(cut):
            loss += sum(output_loss.distance(old, new.tensor) for old, new in outputs)
            pairs = [
                [np.float32(each.returned) * old.weights for each in (old, new)]
                for old, new in outputs
            ]
            changes.append([np.abs(new - old).max(initial=0) for old, new in pairs])
            sizes.append([np.abs(old).max(initial=0) for old, _ in pairs])
        if len({len(each) for each in changes}) > 1 or not changes[0]:
            return Shift(loss, math.nan)
        size = np.max(sizes, 0)
        return Shift(loss, float(np.max(np.max(changes, 0) / np.where(size > 0, size, 1))))

    def _held_out_outputs(
        self, cut: Traced
    ) -> Iterator[list[tuple[output_loss.Output, output_loss.Output]]]:
        both = (self._given, self._outputs), (cut, output_loss.outputs(cut.graph))
        functions = [
            traced.runner.function([(each.tensor, each.returned, each.weights) for each in outputs])
            for traced, outputs in both
        ]
        for batch in (each for each in self._batches if each.is_held_out):
            inputs = keras.tree.flatten(self._examples.tensors(batch))
            old, new = (
                [
                    output_loss.Output(*(_head(each, batch.count) for each in found), output.link)
                    for found, output in zip(function(*inputs), self._outputs, strict=True)
                ]
                for function in functions
            )
            # As in a detector, a shape may depend on the values.
            yield [
                (a, b) for a, b in zip(old, new, strict=True) if a.tensor.shape == b.tensor.shape
            ]


def _head(tensor: object, count: int) -> np.ndarray:
    array = np.asarray(tensor, np.float32)
    return array[:count] if array.ndim else array


def _batch_size(graph: KerasGraph, examples: Examples) -> int:
    values = (value for node in graph.nodes if node.is_activation for value in node.outputs)
    size = sum(4 * value.size() for value in values) / graph.batch_size
    return int(np.clip(_BATCH_BYTES // max(size, 1), 1, min(_LARGEST_BATCH, examples.held_out)))
