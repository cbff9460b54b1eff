"""What every kind of file offers, and what all of them share."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError, first_line
from morphtools.runtimes.stopwatch import Call, Clock
from morphtools.shipping.source import Source

Arrays = Sequence[np.ndarray]


class Recipe(NamedTuple):
    """How a file is quantized.

    Attributes:
        activations: Whether they are int8 at ranges that were calibrated. If not, only the
            weights are stored so, and each product scales its input as it runs.
        float_layers: Those that stay in float.
    """

    activations: bool
    float_layers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"int8 weights{' and activations' if self.activations else ' alone'}"


@dataclasses.dataclass(frozen=True)
class Session:
    """A file that its runtime has opened.

    Attributes:
        batch_size: The one that the file is run at.
        run_batch: Takes flat inputs, and returns flat outputs.
        repeat: Returns a call that runs these inputs with as little Python as can be.
    """

    description: str
    clock: Clock
    batch_size: int
    run_batch: Callable[[Arrays], Arrays]
    repeat: Callable[[Arrays], Call]

    def run(self, inputs: Sequence[tf.Tensor]) -> list[np.ndarray]:
        """Runs any number of examples."""
        arrays, size = list(map(np.asarray, inputs)), self.batch_size
        parts = zip(*map(self.run_batch, in_batches(arrays, size)), strict=True)
        return [
            np.concatenate(each)[: len(arrays[0])] if each[0].shape[:1] == (size,) else each[0]
            for each in parts
        ]


class FileKind(Protocol):
    """One model on its way into one kind of file.

    Args:
        calibration: Batches at the shapes of `source`, for the ranges of activations.
    """

    def __init__(self, source: Source, calibration: Sequence[Arrays], threads: int) -> None: ...

    def content(self, recipe: Recipe | None) -> bytes:
        """Returns the file, which with no recipe is in float."""

    def layers(self, activations: bool) -> list[str]:
        """Returns, in the order in which they run, the layers that a recipe can leave in float."""

    def open(self, content: bytes) -> Session:
        """Hands a file to its runtime."""


def in_batches(arrays: Arrays, size: int) -> list[Arrays]:
    """Splits examples into batches of one size. The last is filled up with its own examples."""
    count = len(arrays[0])
    rows = (np.resize(np.arange(at, min(at + size, count)), size) for at in range(0, count, size))
    return [[array[each] for array in arrays] for each in rows]


def required(module: str, suffix: str, extra: str) -> Any:
    """Imports a package that only some kind of file needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MorphtoolsError(
            f"A {suffix} file needs {module.partition('.')[0].replace('_', '-')} "
            f'({first_line(error)}). Install it with: pip install "morphtools[{extra}]"'
        ) from error
