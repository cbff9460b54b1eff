"""Writes the widths that a regularizer has learnt."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import numpy as np
import tensorflow as tf

from morphtools import tpu_util
from morphtools._util import files
from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, abridge
from morphtools.v1.framework.op_regularizer_manager import OpRegularizerManager
from morphtools.v1.tools import _layers

SUPPORTED_OPS = ["Conv2D", "Conv2DBackpropInput", "Conv3D"]
ALIVE_FILENAME = "alive"


class StructureExporter:
    """Make one while the graph is being built, outside any TPU loop, and use it at any step.

    Args:
        op_regularizer_manager: A regularizer's manager.
        remove_common_prefix: Whether the counts drop a first name component that all ops share.
    """

    def __init__(
        self, op_regularizer_manager: OpRegularizerManager, remove_common_prefix: bool = False
    ) -> None:
        ops = _layers.layer_ops(op_regularizer_manager.analysis.products)
        with tpu_util.run_on_cpu():
            regularizers = {op: op_regularizer_manager.get_regularizer(op) for op in ops}
        self._alive = {op: each.alive_vector for op, each in regularizers.items() if each}
        self._tensors = {op.name: t for op, t in self._alive.items() if op.type in SUPPORTED_OPS}
        self._rename: Callable[[str], str] = str
        if remove_common_prefix:
            self._rename = get_remove_common_prefix_fn(self._tensors)
        self._values: Mapping[str, Any] | None = None

    @property
    def tensors(self) -> dict[str, tf.Tensor]:
        """By op name, the bool vectors to evaluate and give to `populate_tensor_values`."""
        return self._tensors

    def populate_tensor_values(self, values: Mapping[str, Any]) -> None:
        """Stores the values of `tensors`."""
        if values.keys() != self._tensors.keys():
            raise MorphtoolsError(
                "Expected a value for each of the exporter's tensors. The names differ in: "
                f"{abridge(sorted(values.keys() ^ self._tensors.keys()))}."
            )
        self._values = values

    def get_alive_counts(self) -> dict[str, int]:
        """Returns the number of alive channels by op name."""
        if self._values is None:
            raise RuntimeError("Call populate_tensor_values first.")
        return {self._rename(name): int(np.sum(alive)) for name, alive in self._values.items()}

    def save_alive_counts(self, f: IO[str]) -> None:
        """Writes the counts as JSON to an open file."""
        f.write(format_structure(self.get_alive_counts()))

    def create_file_and_save_alive_counts(self, base_dir: str, global_step: int) -> None:
        """Writes the counts to `base_dir/learned_structure/alive_<global_step>`."""
        text = format_structure(self.get_alive_counts())
        folder = os.path.join(base_dir, "learned_structure")
        tf.io.gfile.makedirs(folder)
        files.write_text(os.path.join(folder, f"{ALIVE_FILENAME}_{global_step}"), text)

    def get_structure(self, session: tf.compat.v1.Session) -> Structure:
        """Returns the indices that each convolution and dense layer keeps, by full op name."""
        alive = session.run({op.name: vector for op, vector in self._alive.items()})
        kept = {name: np.flatnonzero(flags).tolist() for name, flags in alive.items()}
        return Structure(kept, {name: len(flags) for name, flags in alive.items()})


def format_structure(structure: Mapping[str, int]) -> str:
    """Returns counts as JSON with sorted keys."""
    return json.dumps(dict(structure), indent=2, sort_keys=True, default=int)


def get_remove_common_prefix_fn(iterable: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that drops the first path component, if all these names share it."""
    prefixes = {name.partition("/")[:2] for name in iterable}
    prefix = "".join(prefixes.pop()) if len(prefixes) == 1 else ""
    return lambda name: name.removeprefix(prefix) if prefix.endswith("/") else name
