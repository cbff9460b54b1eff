"""Writes the widths that a regularizer has learnt."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import IO

import numpy as np
import tensorflow as tf

from morphtools import tpu_util
from morphtools._util import files
from morphtools.channels.channel_map import Axis
from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, abridge
from morphtools.graph.flat import weight_behind
from morphtools.tf1_graphs.inference import forces_first_channel
from morphtools.v1.framework.op_regularizer_manager import OpRegularizerManager
from morphtools.v1.tools import _layers

SUPPORTED_OPS = ["Conv2D", "Conv2DBackpropInput", "Conv3D"]
ALIVE_FILENAME = "alive"


class StructureExporter:
    """Make one while the graph is being built, outside any TPU loop, and use it at any step.

    Args:
        op_regularizer_manager: A regularizer's manager.
        remove_common_prefix: Whether the counts drop a first name component that all ops share.

    Attributes:
        tensors: By op name, the bool vectors to evaluate and give to `populate_tensor_values`.
    """

    def __init__(
        self, op_regularizer_manager: OpRegularizerManager, remove_common_prefix: bool = False
    ) -> None:
        self._analysis = op_regularizer_manager.analysis
        self._widths = ops = _layers.layer_ops(self._analysis.products)
        with tpu_util.run_on_cpu():
            regularizers = {op: op_regularizer_manager.get_regularizer(op) for op in ops}
        self._alive = {op: each.alive_vector for op, each in regularizers.items() if each}
        self.tensors = {op.name: t for op, t in self._alive.items() if op.type in SUPPORTED_OPS}
        self._rename = get_remove_common_prefix_fn(self.tensors if remove_common_prefix else ())
        self._values: Mapping[str, np.ndarray] | None = None

    def populate_tensor_values(self, values: Mapping[str, np.ndarray]) -> None:
        """Stores the values of `tensors`."""
        if values.keys() != self.tensors.keys():
            raise MorphtoolsError(
                "Expected a value for each of the exporter's tensors. The names differ in: "
                f"{abridge(sorted(values.keys() ^ self.tensors.keys()))}."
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
        """Returns the indices that each convolution and dense layer keeps, by full op name.

        A channel that its gate passes in inference stays, whichever mask was last drawn.
        """
        alive = session.run({op.name: vector for op, vector in self._alive.items()})
        passed = self._passed_by_gates(session)
        for op, axis in self._widths.items():
            if op in self._alive and isinstance(axis, Axis):
                alive[op.name] = alive[op.name] | passed[axis.ids]
        kept = {name: np.flatnonzero(flags).tolist() for name, flags in alive.items()}
        return Structure(kept, {name: len(flags) for name, flags in alive.items()})

    def _passed_by_gates(self, session: tf.compat.v1.Session) -> np.ndarray:
        channels, ranking = self._analysis.channels, self._analysis.ranking
        passed = np.zeros(channels.count, bool)
        # A higher threshold asks for open gates to go.
        scored = {each.weight for each in ranking.scoring.sources if ranking.threshold <= 0.5}
        for node in self._analysis.graph.nodes:
            if node.type == "Gate" and (logits := weight_behind(node.inputs[0])):
                ids = channels.weights[logits][0].ids
                passed[ids[0]] |= forces_first_channel(node)
                if logits in scored:
                    passed[ids[session.run(logits.variable) > 0]] = True
        return passed


def format_structure(structure: Mapping[str, int]) -> str:
    """Returns counts as JSON with sorted keys."""
    return json.dumps(dict(structure), indent=2, sort_keys=True, default=int)


def get_remove_common_prefix_fn(iterable: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that drops the first path component, if all these names share it."""
    prefixes = {name.partition("/")[:2] for name in iterable}
    prefix = "".join(prefixes.pop()) if len(prefixes) == 1 else ""
    return lambda name: name.removeprefix(prefix) if prefix.endswith("/") else name
