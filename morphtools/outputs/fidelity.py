"""Measures how faithful a model is to the given one, on examples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from morphtools._util import gc_pause
from morphtools._util.figures import Figure
from morphtools.data.examples import Examples, Minibatch
from morphtools.errors import MorphtoolsError, cause_of
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat.protocols import Model
from morphtools.outputs import kinds, tallies, wiring
from morphtools.outputs.kinds import Kind
from morphtools.outputs.repeatable import Repeatable
from morphtools.outputs.tallies import Tally
from morphtools.outputs.traced import Outputs

# Takes a batch of flat inputs, and returns all outputs, in the order of `keras.tree.flatten`.
Run = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor | np.ndarray]]

KEYS = ("agreement", "kl", "r2", "spearman", "cosine", "neighbours")

_BATCH_BYTES, _LARGEST_BATCH = 2**29, 256
# The given model's outputs are kept while they fit in this. Those of a language model are large.
_KEPT_BYTES = 2**28
# A model is ruined once it has lost these shares of its lead over a constant answer: in
# disagreement, and in divergence or squared error. So it is at this divergence, in nats.
_RUINOUS_DISAGREEMENT, _RUINOUS_ERROR, _RUINOUS_DIVERGENCE = 0.2, 0.25, 0.7


class Fidelity(dict[str, Figure]):
    """Figures by their keys. Each has its `examples` and its `interval`.

    Attributes:
        examples: How many were compared.
        length: For sequences the most real positions in one, and otherwise None.
        padded_length: The same with the padding.
        bounded: For each output, the key that `max_drop` bounds by default.
        harm: By the key of its worst figure, how near each output is to ruin, which starts at 1.
        least_harm: The same at the best end of the intervals.
    """

    def __init__(self) -> None:
        super().__init__()
        self.examples = 0
        self.length: int | None = None
        self.padded_length: int | None = None
        self.bounded: list[str] = []
        self.harm: dict[str, float] = {}
        self.least_harm: dict[str, float] = {}

    def loss(self, key: str) -> tuple[float, float]:
        """Returns how far a figure is from that of a perfect copy, and the most that it may be."""
        figure = self[key]
        if key.rpartition("_")[2] == "kl":
            return figure, figure.interval[1]
        return 1 - figure, 1 - figure.interval[0]

    def ruin(self) -> str:
        """Returns a sentence on an output that is ruined beyond what chance explains, or ""."""
        ruined = [key for key, harm in self.harm.items() if harm > 1 and self.least_harm[key] > 0.5]
        if not ruined:
            return ""
        key = max(ruined, key=lambda each: self.harm[each])
        return (
            f"The cut has ruined the model: {key} with the given one is {self[key]:.2f}, on "
            f"{self.examples:,} examples."
        )


@dataclasses.dataclass(frozen=True)
class _Reading:
    """How one output is read: its place, the start of its keys, and its kind unless it is ids."""

    at: int
    prefix: str
    kind: Kind | None
    is_sigmoid: bool = False
    may_be_logits: bool = False

    def tallies(self, shape: Sequence[int]) -> list[Tally]:
        """Takes the output's shape as (example, position, column)."""
        single: list[Tally] = [tallies.Ranks()] if tuple(shape[1:]) == (1, 1) else []
        if self.kind is Kind.NUMBERS:
            classes = [tallies.Classes(Kind.LOGITS)] if self.may_be_logits else []
            return [*classes, tallies.Columns(), *([tallies.Vectors()] if shape[2] > 1 else single)]
        if self.kind is Kind.BINARY_LOGITS:
            return [tallies.Classes(self.kind, self.is_sigmoid), tallies.Columns(), *single]
        return [tallies.Classes(self.kind)]


class Judge:
    """Holds the given model's side, for any number of changed models. It runs nothing until asked.

    Args:
        graph: Any trace of the given model.
    """

    def __init__(self, graph: KerasGraph, examples: Examples) -> None:
        self.model, self.examples = graph.model, examples
        most = int(np.clip(_BATCH_BYTES // example_bytes(graph), 1, _LARGEST_BATCH))
        size = math.ceil(examples.count / math.ceil(examples.count / most))
        size = examples.fixed_batch_size or size
        self._specs, self.batches = examples.specs(size, leaves_open=True), examples.in_order(size)
        self._given: Run | None = None
        self._kept: dict[int, list[np.ndarray]] = {}

    def measure(self, model: Model) -> Fidelity:
        """Compares a Keras model."""
        if wiring.uses_batch_statistics(model):
            return self.measure_run(functools.partial(wiring.predict, model, self._specs))
        with gc_pause.paused():
            graph = keras_adapter.trace_at(model, self._specs)
        return self.measure_run(
            Repeatable(graph).function([graph.tensors[v] for v in graph.ends[1]])
        )

    def measure_run(self, run: Run) -> Fidelity:
        """Compares anything that can be run on the `tensors` of `batches`."""
        try:
            return self._measure(run(batch.tensors()) for batch in self.batches)
        except tf.errors.OpError as error:
            raise MorphtoolsError(
                f"Model {self.model.name!r} does not run on the examples: {cause_of(error)}"
            ) from error

    def _measure(self, changed: Iterable[Sequence[tf.Tensor | np.ndarray]]) -> Fidelity:
        found, counted = Fidelity(), dict[_Reading, list[Tally]]()
        for index, (batch, values) in enumerate(zip(self.batches, changed, strict=True)):
            before = self._before(index)
            groups = np.arange(found.examples, found.examples + batch.size) % tallies.GROUPS
            found.examples += batch.size
            masks = [each[: batch.size] for each in before[len(values) :]]
            self._note_length(found, batch, masks)
            for reading in self._readings:
                old, new = before[reading.at], np.asarray(values[reading.at])
                if batch.pool.is_whole:  # Its rows are the positions of one example.
                    old, new = old[None], new[None]
                # As in a detector, a shape may depend on the values.
                if old.shape == new.shape and old.shape[:1] == batch.rows.shape and old.size:
                    old, new, real = _laid_out(old[: batch.size], new[: batch.size], masks)
                    for tally in counted.setdefault(reading, reading.tallies(old.shape)):
                        tally.add(old, new, real, groups)
        for reading, each in counted.items():
            _enter(found, reading.prefix, each)
        return found

    def _before(self, index: int) -> list[np.ndarray]:
        """Returns the given model's outputs, and then its masks."""
        if index in self._kept:
            return self._kept[index]
        if is_first := self._given is None:
            with gc_pause.paused():
                graph = keras_adapter.trace_at(self.model, self._specs)
            outputs = Outputs(graph, self.batches)
            self._given = outputs.interpreter.function([*outputs.returned, *outputs.masks])
        assert self._given is not None
        values = self._given(self.batches[index].tensors())
        if is_first:
            self._readings = list(_readings(graph, outputs, values[: len(outputs.returned)]))
        if wiring.uses_batch_statistics(self.model):
            own = wiring.predict(self.model, self._specs, self.batches[index].tensors())
            values = [*own, *values[len(own) :]]
        arrays = list(map(np.asarray, values))
        if (index + 1) * sum(each.nbytes for each in arrays) < _KEPT_BYTES:
            self._kept[index] = arrays
        return arrays

    @staticmethod
    def _note_length(found: Fidelity, batch: Minibatch, masks: Sequence[np.ndarray]) -> None:
        sizes = [(int(each.sum(1).max()), each.shape[1]) for each in masks]
        for tensor in () if masks or batch.pool.is_whole else batch.tensors():
            rank = 2 if tensor.dtype.is_integer else 3
            if tensor.shape.rank in (rank, 3) and tensor.shape[1] > 1:
                sizes.append((tensor.shape[1], tensor.shape[1]))
        if sizes:
            padded = max(each[1] for each in sizes)
            real = min(each[0] for each in sizes if each[1] == padded)
            found.length = max(found.length or 0, real)
            found.padded_length = max(found.padded_length or 0, padded)


def example_bytes(graph: KerasGraph) -> int:
    """Returns the size of all tensors that one example leads to."""
    values = (value for node in graph.nodes if node.is_activation for value in node.outputs)
    return max(sum(4 * value.size() for value in values) // graph.batch_size, 1)


def _readings(
    graph: KerasGraph, outputs: Outputs, values: Sequence[tf.Tensor]
) -> Iterator[_Reading]:
    model, nest = graph.model, outputs.nested(values)
    names = graph.output_keys or getattr(model, "output_names", None) or ()
    names = (
        names if len(set(names)) == len(values) else [f"output_{i + 1}" for i in range(len(values))]
    )
    described = zip(kinds.of(model, nest), kinds.may_be_logits(model, nest), strict=True)
    for at, (kind, may_be_logits) in enumerate(described):
        prefix, link = f"{names[at]}_" * (len(values) > 1), outputs.link(outputs.returned[at])
        if not graph.ends[1][at].node.is_activation or values[at].dtype.is_complex:
            continue
        if not values[at].dtype.is_floating:
            yield _Reading(at, prefix, None)
        elif link is Kind.BINARY_LOGITS:
            yield _Reading(at, prefix, link, is_sigmoid=True)
        else:
            yield _Reading(at, prefix, kind, may_be_logits=may_be_logits)


def _laid_out(
    old: np.ndarray, new: np.ndarray, masks: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns two outputs as (example, position, column), and the mask of the real positions."""
    fits = [each for each in masks if each.shape == old.shape[:2]]
    is_ids = old.dtype.kind in "biuOS"
    # A score or an id for each token has no axis of columns.
    if old.ndim == 1 or (old.ndim == 2 and fits and is_ids):
        old, new = old[..., None], new[..., None]
    real = np.ones(old.shape[:-1], bool)
    for mask in fits if old.ndim > 2 else ():
        real &= mask.reshape(*mask.shape, *[1] * (old.ndim - 3))
    shape = len(old), -1, old.shape[-1]
    old, new = (
        a.reshape(shape).astype(a.dtype if is_ids else "f4", copy=False) for a in (old, new)
    )
    return old, new, real.reshape(shape[:2])


def _enter(found: Fidelity, prefix: str, counted: Sequence[Tally]) -> None:
    own = {key: figure for each in counted for key, figure in each.figures(found.examples).items()}
    found.update({prefix + key: figure for key, figure in own.items()})
    if (key := next((each for each in ("agreement", "r2") if each in own), None)) is None:
        return
    found.bounded.append(prefix + key)

    def harm(agreement: float, kl: float, r2: float) -> float:
        """Where an output has two readings, it is ruined only if it is by both."""
        harms = [(1 - r2) / _RUINOUS_ERROR] if "r2" in own else []
        if "kl" in own:
            assert isinstance(counted[0], tallies.Classes)
            disagreement, information = counted[0].chance()
            error = kl / min(_RUINOUS_ERROR * max(information, 1e-3), _RUINOUS_DIVERGENCE)
            harms += [error, (1 - agreement) / (_RUINOUS_DISAGREEMENT * max(disagreement, 1e-3))]
        elif "agreement" in own:
            harms.append((1 - agreement) / _RUINOUS_ERROR)
        return float(np.nan_to_num(np.min(harms), nan=np.inf))

    agreement, kl, r2 = (own.get(name, Figure(0)) for name in ("agreement", "kl", "r2"))
    found.harm[prefix + key] = harm(agreement, kl, r2)
    found.least_harm[prefix + key] = harm(agreement.interval[1], kl.interval[0], r2.interval[1])
