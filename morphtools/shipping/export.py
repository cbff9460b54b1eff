"""Writes a result's file, once that has run and is what was measured."""

import dataclasses
import os
import warnings
from collections.abc import Sequence

from morphtools._util import amounts, files
from morphtools.errors import MorphtoolsError, abridge, printable
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.outputs import wiring
from morphtools.outputs.fidelity import Fidelity, Judge
from morphtools.runtimes import stopwatch
from morphtools.shipping import keras_file
from morphtools.shipping.file_kind import Recipe
from morphtools.shipping.packer import KINDS, Packed, Packer


@dataclasses.dataclass(frozen=True)
class Exported:
    """A file that has been written, and what running it showed.

    Attributes:
        path: Where it is.
        bytes: Its size.
        seconds: The median time of one batch, on this machine.
        runtime: What it was run on.
        fidelity: To the model that was given, on the examples of `Result.fidelity`. It is empty
            where there were none.
        inputs: Their names in the file, in the order of `keras.tree.flatten`.
        outputs: The same.
        quantization: How it is quantized, or None. Its `activations` says whether those are int8
            too, and its `float_layers` names the layers that were spared.
    """

    path: str
    bytes: int
    seconds: float
    runtime: str
    fidelity: Fidelity
    inputs: Sequence[str]
    outputs: Sequence[str]
    quantization: Recipe | None

    def __str__(self) -> str:
        time = amounts.duration(self.seconds * 1e9)
        text = f"{self.path}: {self.bytes:,} bytes, {describe(self.quantization)}. "
        text += f"It takes {time} on {self.runtime}."
        if figures := ", ".join(f"{key} {value:.4g}" for key, value in self.fidelity.items()):
            text += f" Fidelity on {self.fidelity.examples:,} examples: {figures}."
        return printable(text)


@dataclasses.dataclass(frozen=True)
class Shipment:
    """What a result needs to be exported.

    Attributes:
        measured: The file that the result's figures are of, if they are of one.
        most_bytes: The budget, if there was one of bytes.
        note: For the result's summary.
    """

    packer: Packer
    measured: Packed | None = None
    most_bytes: float | None = None
    note: str = ""

    @property
    def quantized(self) -> Packed | None:
        """The file that was measured, if it differs from the model in its outputs."""
        return self.measured if self.measured and self.measured.recipe else None

    def remarks(self) -> list[str]:
        """Returns lines for the result's summary."""
        if (packed := self.measured) is None:
            return []
        size, how = amounts.size(len(packed.content)), describe(packed.recipe)
        return [f"The figures are of a {packed.suffix} file of {size}, {how}. {self.note}".strip()]


def describe(recipe: Recipe | None) -> str:
    """Returns words such as "in float"."""
    if recipe is None:
        return "in float"
    spared = f", but for {abridge(recipe.float_layers)} in float" * bool(recipe.float_layers)
    return f"with {recipe}{spared}"


def suffix_of(path: str | os.PathLike[str], quantizes: bool) -> str:
    """Returns the kind of file that a path names."""
    if (suffix := os.path.splitext(path)[1].lower()) not in KINDS:
        raise MorphtoolsError(
            f"The suffix says what to export: .tflite, .onnx or .keras. Found {os.fspath(path)}."
        )
    if quantizes and suffix == ".keras":
        raise MorphtoolsError(keras_file.IS_FLOAT)
    return suffix


def export(
    model: Model, shipment: Shipment, judge: Judge | None, path: str | os.PathLike[str]
) -> Exported:
    """Does what `Result.export` says."""
    packed, path = shipment.measured, os.path.expanduser(path)
    quantizes = shipment.quantized is not None
    suffix = suffix_of(path, quantizes)
    if os.path.isdir(path):
        raise MorphtoolsError(f"{path} is a folder. Choose another name.")
    files.check_writable(os.path.dirname(path) or ".")
    # The model may have been trained since.
    if packed is None or (packed.suffix, packed.digest) != (suffix, libraries.digest(model)):
        packed = shipment.packer.pack(model, suffix, quantizes)
    if shipment.most_bytes is not None and len(packed.content) > shipment.most_bytes:
        raise MorphtoolsError(
            f"{path} would have {len(packed.content):,} bytes, and the budget is "
            f"{int(shipment.most_bytes):,}. Prune with file_format={suffix!r}, which holds the "
            "budget for that kind of file."
        )
    session, source = packed.session, packed.source
    fidelity = Fidelity() if judge is None else judge.measure_run(session.run)
    seconds = stopwatch.seconds(shipment.packer.call_of(packed), session.clock).value
    with files.replacing(path) as draft:
        draft.write_bytes(packed.content)
    if quantizes and packed is not shipment.measured and (ruin := fidelity.ruin()):
        warnings.warn(f"In {path}: {ruin}", stacklevel=3)
    if suffix != ".keras" and (names := [each.name for each in wiring.in_training_mode(model)]):
        warnings.warn(
            f"The model calls {abridge(names)} with training=True. In {path} "
            "they run as in inference, so the outputs may differ from those of predict.",
            stacklevel=3,
        )
    return Exported(
        path,
        len(packed.content),
        seconds,
        session.description,
        fidelity,
        source.inputs,
        source.outputs,
        packed.recipe,
    )
