"""Measures a model on unlabelled examples once, for any number of cuts."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from morphtools._util import gc_pause
from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration import data_checks, linear_maps
from morphtools.calibration.data_ranking import Consumers
from morphtools.calibration.measurement import Measurement, Measurer, Watcher
from morphtools.calibration.refit import Refit, Thinning
from morphtools.calibration.traced import Traced
from morphtools.data.examples import Examples, Minibatch
from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.outputs.comparison import Comparison, Shift
from morphtools.outputs.fidelity import example_bytes
from morphtools.selection.analysis import Analysis
from morphtools.surgery import norm_correction
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery

# A batch's tensors may all be alive at once, for the gradients. Under the smaller size, the ops'
# overhead counts for more than the examples that only fill the batch of those held out.
_BATCH_BYTES, _SMALL_BYTES, _LARGEST_BATCH = 2**30, 2**26, 256
_NO_HARM = 1e-30


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The measurements of one model.

    Attributes:
        harms: Each channel's, in the loss for one example, or zeros if they were not asked for.
        held_out: On how many examples a refit is judged.
        problems: Warnings about the examples.
        comparison: With the given model, on those held out.
    """

    harms: np.ndarray
    held_out: int
    problems: Sequence[str]
    given: Traced
    _specs: Nest
    batches: Sequence[Minibatch]
    measured: Measurement
    comparison: Comparison

    def correct_norms(
        self, graph: KerasGraph, shapes: Shapes, surgery: Surgery, cut: KerasGraph
    ) -> None:
        """Corrects the norms that a cut of `graph` has narrowed. `cut` is from `trace`."""
        batches = (each.tensors() for each in self.batches if not each.is_held_out)
        norm_correction.correct(graph, shapes, surgery, (self.given.graph, cut), batches)

    def trace(self, model: Model) -> KerasGraph:
        """Traces a cut of the model, for `refit`."""
        return keras_adapter.trace_at(model, self._specs)

    def refit(self, surgery: Surgery, graph: KerasGraph, bar: ProgressBar) -> Shift:
        """Refits a cut of the model, unless that leaves it worse on the examples held out.

        Returns:
            How far the outputs on those have moved.
        """
        cut = Traced(graph)
        before = self.comparison.shift_of(cut.forward())
        refit = self.fit(surgery, cut, {}, bar)
        after = self.comparison.shift_of(cut.forward())
        if after.loss < before.loss:
            return after
        refit.undo()
        return before

    def fit(
        self, surgery: Surgery, cut: Traced, thinned: Mapping[int, Thinning], bar: ProgressBar
    ) -> Refit:
        """Refits a cut of the model, whatever comes of it."""
        refit = Refit(self.given, cut, surgery, self.measured, thinned)
        with bar.phase("Refitting the layers") as step:
            refit.run(self.batches, step)
        return refit


def measure(
    analysis: Analysis,
    examples: Examples,
    ranks: bool,
    bar: ProgressBar,
    watchers: Mapping[int, Watcher],
) -> Calibration:
    """Runs the examples through an analysed model, and if it `ranks` scores its channels.

    Args:
        watchers: By the id of each kernel or table that may be factored.
    """
    size = examples.fixed_batch_size or _batch_size(analysis.graph, examples)
    specs, batches = examples.specs(size, leaves_open=True), examples.batches(size)
    with gc_pause.paused():
        given = Traced(keras_adapter.trace_at(analysis.graph.model, specs), batches)
    channels = analysis.channels
    cuttable = {
        id(weight.variable)
        for weight, axes in channels.weights.items()
        if any(axis.groups - channels.frozen.keys() for axis in axes.values())
    }
    consumers = Consumers(analysis.network, analysis.is_prunable & ranks, given)
    maps = given.damaged(lambda weight: id(weight.variable) in cuttable, watchers)
    maps |= {key: given.maps[key] for key in consumers.channels}
    tables = linear_maps.find_tables(given.graph) if watchers else {}
    tied = {key: each for key, each in tables.items() if each.heads and key in watchers}
    maps |= {key: list(each.heads) for key, each in tied.items()}
    lookups = {key: each.lookups for key, each in tied.items()}
    others = [each.variable for each in consumers.others]
    measurer = Measurer(given, maps, consumers.channels, others, watchers, lookups)
    with bar.phase(f"Measuring on {examples.count} examples") as step:
        measured = measurer.run(batches, step)
    held_out = Comparison(given.forward(), measured.kinds, [b for b in batches if b.is_held_out])
    harms = np.zeros(channels.count)
    if ranks:
        with bar.phase("Ranking the channels") as step:
            share = max(examples.held_out, 1) / examples.count
            found = measurer.moments, measurer.harms, measured.levels
            harms = consumers.harms(*found, held_out, share, step)
        _check_ranking(harms[analysis.is_prunable], analysis.graph.name)
    harms.flags.writeable = False
    problems = list(data_checks.problems(given, measured, batches))
    return Calibration(
        harms, examples.held_out, problems, given, specs, batches, measured, held_out
    )


def _check_ranking(harms: np.ndarray, name: str) -> None:
    if len(harms) > 1 and harms.max() < _NO_HARM:
        raise MorphtoolsError(
            f"On data, no channel of {name!r} has any effect on its outputs, so they cannot be "
            "ranked. Check that the outputs vary with the examples, and that these are scaled as "
            "the model expects."
        )


def _batch_size(graph: KerasGraph, examples: Examples) -> int:
    size = example_bytes(graph)
    most = int(np.clip(_BATCH_BYTES // size, 1, _LARGEST_BATCH))
    # Equal batches, so that few examples only fill one up.
    held_out = math.ceil(examples.held_out / math.ceil(examples.held_out / most))
    return max(
        held_out,
        min(_SMALL_BYTES // size, most, math.ceil((examples.count - examples.held_out) / 3)),
    )
