"""Runs a trace with the same random draws each time, so that no noise is blamed on a cut."""

from collections.abc import Sequence

import tensorflow as tf

from morphtools.graph.flat import FlatGraph
from morphtools.graph.interpreter import Interpreter

_SEEDED = {
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
}


def samples(graph: FlatGraph) -> bool:
    """Returns whether a model draws from TensorFlow's own state, which a copy does not share."""
    return any(node.type in _SEEDED for node in graph.nodes)


class Repeatable(Interpreter):
    """Seeds each random op by its place among them."""

    def __init__(self, graph: FlatGraph) -> None:
        super().__init__(graph)
        draws = (op for op in self.graph.get_operations() if op.type in _SEEDED)
        self._seeds = {op: [place, 0] for place, op in enumerate(draws)}

    def execute(self, op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if op not in self._seeds:
            return super().execute(op, inputs)
        return [_SEEDED[op.type](shape=inputs[0], seed=self._seeds[op], dtype=op.outputs[0].dtype)]
