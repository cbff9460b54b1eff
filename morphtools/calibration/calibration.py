"""Measures a model on unlabelled examples once, for any number of cuts."""

import numpy as np

from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration import comparison, output_loss
from morphtools.calibration.comparison import Comparison
from morphtools.calibration.data_ranking import DataRanking, Readers
from morphtools.calibration.examples import Examples
from morphtools.calibration.measurement import Measurement
from morphtools.calibration.refit import Refit
from morphtools.calibration.traced import Traced
from morphtools.calibration.trial_cuts import TrialCuts
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat.protocols import Model
from morphtools.selection.analysis import Analysis
from morphtools.surgery.surgery import Surgery

# A batch's tensors may all be alive at once, for the gradients.
_BATCH_BYTES, _LARGEST_BATCH = 2**29, 256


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
        self._rows = measured.rows
        self._held_out = Comparison(given.runner, measured.outputs, examples, self._batches)
        if isinstance(ranking, DataRanking):
            with bar.phase("Ranking the channels") as step:
                trials = TrialCuts(given, measured, self._held_out)
                ranking.rank(readers.harms(measured, trials, examples, step))

    def refit(self, surgery: Surgery) -> float:
        """Refits a cut of the model, unless that leaves it worse on the examples held out.

        Returns:
            How far the outputs on those have moved, as `Result.output_shift`.
        """
        cut = self._traced(surgery.model)
        refit = Refit(self._given, cut, surgery, self._rows)
        forward = comparison.forward(cut.runner, output_loss.outputs(cut.graph))
        before = self._held_out.shift(forward)
        with self._bar.phase("Refitting the layers") as step:
            refit.run(self._examples, self._batches, step)
        after = self._held_out.shift(forward)
        helps = after.loss < before.loss
        refit.finish(keeps=helps)
        return (after if helps else before).largest

    def _traced(self, model: Model) -> Traced:
        return Traced(keras_adapter.trace_at(model, self._specs))


def _batch_size(graph: KerasGraph, examples: Examples) -> int:
    values = (value for node in graph.nodes if node.is_activation for value in node.outputs)
    size = sum(4 * value.size() for value in values) / graph.batch_size
    return int(np.clip(_BATCH_BYTES // max(size, 1), 1, min(_LARGEST_BATCH, examples.held_out)))
