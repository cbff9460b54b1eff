"""Makes one cut, and measures what it did."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import devices, gc_pause
from morphtools._util.figures import Figure
from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration.calibration import Calibration
from morphtools.costs.measured_time import Timing
from morphtools.cutting import timed
from morphtools.data.validation import Validation
from morphtools.errors import cause_of
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.frontend.made_up_inputs import noise
from morphtools.keras_compat import libraries, replay
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.outputs import distances, repeatable
from morphtools.outputs.fidelity import Fidelity, Judge
from morphtools.report.result import Result, Spending
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.ranking import Ranking
from morphtools.shipping import file_model
from morphtools.shipping.export import Shipment
from morphtools.shipping.packer import Packed, Packer
from morphtools.surgery import bias_correction, gate_edits, proof
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery

_COMPARED_EXAMPLES = 3


@dataclasses.dataclass(frozen=True)
class Choice:
    """The mask of the channels that stay, and the limits that they were chosen under."""

    analysis: Analysis[KerasGraph, Ranking]
    keep: np.ndarray
    limits: Sequence[Limit] = ()


@dataclasses.dataclass(frozen=True)
class Cut:
    """A choice that has been carried out and proved.

    Attributes:
        loss: After a refit, that of a `Shift` on the examples held out.
    """

    choice: Choice
    surgery: Surgery
    result: Result
    loss: float = np.nan

    def with_result(self, **fields: Any) -> "Cut":
        """Returns this cut with more in its result."""
        return dataclasses.replace(self, result=dataclasses.replace(self.result, **fields))

    def fidelity_by(self, judge: Judge) -> Fidelity:
        """Compares what ships with the given model."""
        if (packed := self._quantized) is None:
            return judge.measure(self.result.model)
        return judge.measure_run(packed.session.run)

    def metrics_on(self, data: Validation) -> dict[str, Figure]:
        """Evaluates what ships."""
        model, packed = self.result.model, self._quantized
        with file_model.running(model, packed) if packed else contextlib.nullcontext():
            return data.evaluate(model)

    @property
    def _quantized(self) -> Packed | None:
        return self.result.shipment.quantized if self.result.shipment else None

    def warning(self, *messages: str) -> "Cut":
        """Returns this cut with those of some warnings that are not empty."""
        return self.with_result(warnings=(*self.result.warnings, *filter(None, messages)))


@gc_pause.paused()
def plain(choice: Choice, dead: np.ndarray | None = None, inputs: Nest = None) -> Cut:
    """Removes channels, and compares the outputs on `inputs` or on noise.

    What the channels of the mask `dead` passed on is folded into the layers that read them.
    """
    graph = choice.analysis.graph
    inputs = noise(graph, _COMPARED_EXAMPLES, seed=1) if inputs is None else inputs
    with _proving(choice) as (surgery, run):
        if dead is not None:
            # If the model does not run, the comparison of the outputs says so.
            with contextlib.suppress(tf.errors.OpError):
                first = [a[: graph.batch_size] if a.ndim else a for a in keras.tree.flatten(inputs)]
                bias_correction.fold(choice.analysis.network, ~choice.keep & dead, first, surgery)
        shift = _shift(graph, surgery.model, inputs, run)
    return _cut(choice, surgery, shift)


def shift_on_noise(graph: KerasGraph, model: Model) -> float:
    """Returns how far a changed model's outputs are from those of a graph's."""
    return _shift(graph, model, noise(graph, _COMPARED_EXAMPLES, seed=1), replay.invoke)


def _shift(graph: KerasGraph, model: Model, inputs: Nest, visit: replay.Visitor) -> float:
    if repeatable.samples(graph):
        before, after = (_with_fixed_draws(each, inputs) for each in (graph.model, model))
    else:
        before = outputs(graph.model, inputs)
        after = before and outputs(model, inputs, visit)
    pairs = (pair for pair in zip(after, before, strict=False) if pair[0].shape == pair[1].shape)
    return distances.shift(distances.extremes(*pair) for pair in pairs)


def refitted(choice: Choice, calibration: Calibration, bar: ProgressBar) -> Cut:
    """Removes channels, and refits the layers that stay."""
    surgery, graph = traced(choice, calibration)
    shift = calibration.refit(surgery, graph, bar)
    return (
        dataclasses.replace(_cut(choice, surgery, shift.largest), loss=shift.loss)
        .with_result(held_out=calibration.held_out)
        .warning(*calibration.problems)
    )


def traced(choice: Choice, calibration: Calibration) -> tuple[Surgery, KerasGraph]:
    """Removes channels, and traces the model for a refit."""
    with gc_pause.paused(), _proving(choice) as (surgery, run):
        run.note(graph := calibration.trace(surgery.model))
    shapes = Shapes(choice.analysis.channels, choice.keep)
    calibration.correct_norms(choice.analysis.graph, shapes, surgery, graph)
    return surgery, graph


def sliced(choice: Choice) -> Surgery:
    """Removes channels, and does nothing to make up for them."""
    with _proving(choice) as (surgery, _):
        return surgery


def bare(choice: Choice) -> Cut:
    """Removes channels, for a model whose weights come from elsewhere."""
    return _cut(choice, sliced(choice), np.nan)


@contextlib.contextmanager
def _proving(choice: Choice) -> Iterator[tuple[Surgery, proof.RunShapes]]:
    """Cuts, and proves the cut by a second trace, or by the shapes that the block notes."""
    graph, shapes = choice.analysis.graph, Shapes(choice.analysis.channels, choice.keep)
    surgery, run = gate_edits.cut(graph, shapes), proof.RunShapes()
    if graph.code:  # The user's code is proved before anything runs it.
        proof.prove(graph, shapes, surgery)
    try:
        yield surgery, run
    finally:  # A run that fails is traced too, which names the cause.
        if not graph.code and not run.are_as_planned(graph, shapes, surgery.editor):
            proof.prove(graph, shapes, surgery)


def _cut(choice: Choice, surgery: Surgery, shift: float) -> Cut:
    analysis, counts = choice.analysis, choice.analysis.channels.counts(choice.keep)
    timing = timed.timing_of(analysis, choice.keep, choice.limits, surgery.model)
    costs = {each.name: each.cost(counts) for each in choice.limits}
    return described(
        choice, surgery, shift, {analysis.cost_name: analysis.cost(counts)} | costs, timing
    )


def described(
    choice: Choice,
    surgery: Surgery,
    shift: float,
    costs: Mapping[str, float],
    timing: Timing | None,
) -> Cut:
    """Returns a cut with its result, given by name what it costs."""
    analysis, keep, limits = choice.analysis, choice.keep, choice.limits
    graph = analysis.graph  # The result must not hold the analysis, with all its measurements.
    result = Result(
        model=surgery.model,
        structure=analysis.structure(keep),
        cost_before=analysis.full_cost,
        cost_after=costs[analysis.cost_name],
        budget=limits[0].budget if limits else None,
        frozen=analysis.frozen,
        output_shift=shift,
        costs={each.name: Spending(each.full, costs[each.name], each.budget) for each in limits},
        score=analysis.ranking.name,
        timing=timing,
        unit=analysis.unit,
        params_before=analysis.graph.model.count_params(),
        shipment=Shipment(Packer(graph.model, lambda: graph, None, analysis.options)),
    )
    return Cut(choice, surgery, result)


def outputs(model: Model, inputs: Nest, visit: replay.Visitor = replay.invoke) -> list[np.ndarray]:
    """Returns those that are numbers, or none if the model does not run here."""
    internals = libraries.of(model)
    try:
        with internals.stateless(), devices.memory_errors():
            tensors = keras.tree.flatten(replay.run(model, inputs, visit))
    except tf.errors.OpError as error:
        warnings.warn(
            f"Model {model.name!r} does not run on this device with made-up inputs, so how far the "
            f"cut moved its outputs is unknown: {cause_of(error)}",
            stacklevel=7,
        )
        return []
    finally:
        internals.forget_losses(model)
    return [np.asarray(each, np.float64) for each in tensors if _is_comparable(each)]


def _with_fixed_draws(model: Model, inputs: Nest) -> list[np.ndarray]:
    graph = keras_adapter.trace_at(
        model, keras.tree.map_structure(tf.TensorSpec.from_tensor, inputs)
    )
    run = repeatable.Repeatable(graph).function([graph.tensors[each] for each in graph.ends[1]])
    return [np.asarray(y, np.float64) for y in run(keras.tree.flatten(inputs)) if _is_comparable(y)]


def _is_comparable(output: object) -> bool:
    return isinstance(output, tf.Tensor) and output.dtype != tf.string
