"""Turns a model, and each cut of it, into a file in memory."""

import dataclasses
import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from morphtools._util.progress_bar import ProgressBar
from morphtools.data.examples import Examples
from morphtools.errors import MorphtoolsError
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.frontend.made_up_inputs import noise
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.options import Options
from morphtools.outputs import repeatable
from morphtools.outputs.fidelity import Judge
from morphtools.runtimes.stopwatch import Call
from morphtools.shipping.file_kind import Arrays, FileKind, Recipe, Session
from morphtools.shipping.keras_file import KerasFile
from morphtools.shipping.onnx_file import OnnxFile
from morphtools.shipping.quantizer import Quantizer
from morphtools.shipping.source import Source
from morphtools.shipping.tflite_file import TfliteFile

KINDS: dict[str, type[FileKind]] = {".tflite": TfliteFile, ".onnx": OnnxFile, ".keras": KerasFile}

_MOST_EXAMPLES, _MOST_FOR_RANGES, _CHECKED_BATCHES = 128, 64, 4
# The most that a float file's outputs may be off, as a root mean square over that of the model's.
_SINGLE_ERROR, _HALF_ERROR = 2e-3, 5e-2


@dataclasses.dataclass(frozen=True)
class Packed:
    """A file that has run.

    Attributes:
        digest: Of the weights that it was made from.
    """

    suffix: str
    content: bytes
    recipe: Recipe | None
    digest: str
    source: Source
    session: Session

    @property
    def description(self) -> str:
        """What its times are of."""
        return self.session.description + f", {self.recipe}" * bool(self.recipe)


class Packer:
    """Does nothing until it is asked.

    Args:
        graph: Traces the given model, for the shapes of its inputs where there are no examples.
        examples: Those that may be fitted on. They give the shapes and the ranges, and choose how
            to quantize.

    Attributes:
        is_for_time: As in `Quantizer.choose`.
    """

    def __init__(
        self,
        model: Model,
        graph: Callable[[], KerasGraph],
        examples: Examples | None,
        options: Options,
    ) -> None:
        self.model, self.say = model, ProgressBar(options.verbose).say
        self._graph, self._examples, self._options = functools.cache(graph), examples, options
        self.is_for_time = False
        self._recipes: dict[str, Recipe] = {}
        self._given: dict[tuple[str, bool], Packed] = {}
        self._unquantized: tuple[Packed, FileKind] | None = None

    def given(self, suffix: str, quantizes: bool) -> Packed:
        """Returns the file of the given model."""
        if (suffix, quantizes) not in self._given:
            if quantizes and self._unquantized and self._unquantized[0].suffix == suffix:
                packed, self._unquantized = self._quantized(*self._unquantized), None
            elif quantizes:
                packed = self.pack(self.model, suffix, quantizes)
            else:
                self._unquantized = self._in_float(self.model, suffix)
                packed = self._unquantized[0]
            self._given[suffix, quantizes] = packed
        return self._given[suffix, quantizes]

    def forget_float(self, suffix: str) -> None:
        """Frees the given model's float file, which with its runtime is thrice the model's size."""
        self._given.pop((suffix, False), None)
        self._unquantized = None

    def pack(self, model: Model, suffix: str, quantizes: bool) -> Packed:
        """The first model of each suffix chooses how to quantize. Later ones add float layers."""
        packed, kind = self._in_float(model, suffix)
        return self._quantized(packed, kind) if quantizes else packed

    def call_of(self, packed: Packed) -> Call:
        """Returns what to time."""
        return packed.session.repeat(self._largest)

    def call_like(self, model: Model, packed: Packed) -> Call:
        """Returns what to time for another model, in a file of the same kind and recipe."""
        source = Source(model, self._specs)
        # Ranges have no bearing on the time.
        kind = KINDS[packed.suffix](source, self._batches[:1], self._options.threads or 1)
        return kind.open(kind.content(packed.recipe)).repeat(self._largest)

    def _in_float(self, model: Model, suffix: str) -> tuple[Packed, FileKind]:
        source = Source(model, self._specs)
        kind = KINDS[suffix](source, self._for_ranges, self._options.threads or 1)
        self._check(source, session := kind.open(content := kind.content(None)), suffix)
        return Packed(suffix, content, None, libraries.digest(model), source, session), kind

    def _quantized(self, packed: Packed, kind: FileKind) -> Packed:
        assert self._sample is not None
        judge, suffix = Judge(packed.source.graph, self._sample), packed.suffix

        def harm(session: Session) -> float:
            return max(judge.measure_run(session.run).harm.values(), default=0)

        self.say(f"Quantizing for a {suffix} file.")
        quantizer, known = Quantizer(kind, harm, self._largest, self.say), self._recipes
        chosen = (
            quantizer.spare(known[suffix])
            if suffix in known
            else quantizer.choose(self.is_for_time)
        )
        known.setdefault(suffix, chosen.recipe)
        return dataclasses.replace(
            packed, content=chosen.content, recipe=chosen.recipe, session=chosen.session
        )

    @functools.cached_property
    def _sample(self) -> Examples | None:
        found = self._examples
        return found and found.split(min(found.count, _MOST_EXAMPLES))[1]

    @functools.cached_property
    def _specs(self) -> Nest:
        size = self._options.inference_batch
        if (found := self._examples) is not None:
            return found.specs(found.fixed_batch_size or size, leaves_open=True)
        return keras.tree.map_structure(tf.TensorSpec.from_tensor, noise(self._graph(), size))

    @functools.cached_property
    def _batches(self) -> list[Arrays]:
        size = keras.tree.flatten(self._specs)[0].shape[0]
        if self._sample is None:
            batches = [keras.tree.flatten(noise(self._graph(), size, seed)) for seed in (1, 2)]
        else:
            batches = [batch.tensors() for batch in self._sample.in_order(size)]
        return [list(map(np.asarray, batch)) for batch in batches]

    @property
    def _for_ranges(self) -> list[Arrays]:
        """A calibrator runs slow reference kernels."""
        count = sum(len(batch[0]) for batch in self._batches)
        return self._batches[:: math.ceil(count / _MOST_FOR_RANGES)]

    @property
    def _largest(self) -> Arrays:
        return max(self._batches, key=lambda batch: sum(each.size for each in batch))

    def _check(self, source: Source, session: Session, suffix: str) -> None:
        """Raises unless a float file computes what its model does."""
        types = {value.tensor.dtype for node in source.graph.nodes for value in node.outputs}
        most = _HALF_ERROR if types & {tf.float16, tf.bfloat16} else _SINGLE_ERROR
        most = np.inf if repeatable.samples(source.graph) else most
        for batch in self._batches[:_CHECKED_BATCHES]:
            wanted = map(np.asarray, source.function(*map(tf.constant, batch)))
            for name, old, new in zip(source.outputs, wanted, session.run(batch), strict=True):
                if problem := _difference(old, new, most):
                    raise MorphtoolsError(
                        f"The {suffix} file of {source.graph.name!r} is not that model: on "
                        f"{session.description} its output {name!r} {problem}. The converter or "
                        "the runtime gets one of its ops wrong. Choose another kind of file."
                    )


def _difference(old: np.ndarray, new: np.ndarray, most: float) -> str:
    if old.shape != new.shape:
        return f"has the shape {new.shape}, and not {old.shape}"
    if old.dtype.kind in "biu":
        # Rounding may break a tie the other way.
        wrong = int(np.sum(old != new))
        return f"differs in {wrong} of {old.size} values" * (wrong > most * old.size + 0.5)
    if old.dtype.kind in "OSU" or not (is_finite := np.isfinite(old.astype("f8"))).any():
        return ""
    old, new = (each.astype("f8")[is_finite] for each in (old, new))
    error = np.sqrt(np.mean((new - old) ** 2)) / (np.sqrt(np.mean(old**2)) + 1e-3)
    return "" if error <= most else f"is off by {error:.2g}, relative to its size"
