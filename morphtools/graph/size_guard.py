"""Measures a graph with its calls inlined, without inlining them."""

import tensorflow as tf

from morphtools._util import size_limits, tf_internals
from morphtools.errors import MorphtoolsError


class OpCounter:
    """Counts ops as they are met, and refuses a graph that passes a limit."""

    def __init__(self) -> None:
        self._ops = 0
        self._seen: set[tf.Operation] = set()
        # For each function, its ops and how deep its calls go.
        self._bodies: dict[tf.Graph, tuple[int, int]] = {}

    def add(self, op: tf.Operation) -> None:
        """Counts an op of the outermost graph, and all that it calls."""
        if op in self._seen:
            return
        self._seen.add(op)
        self._ops += self._measure(op, 0)[0]
        if self._ops > size_limits.GRAPH_OPS:
            raise MorphtoolsError(
                f"With its calls inlined, the model has more than {size_limits.GRAPH_OPS:,} ops, "
                "which is the limit. Analyse its parts one by one."
            )

    def _measure(self, op: tf.Operation, above: int) -> tuple[int, int]:
        ops, depth = 1, 0
        for body in tf_internals.function_bodies(op):
            if body not in self._bodies:
                _check_depth(above + 1)
                sizes = [self._measure(each, above + 1) for each in body.get_operations()]
                deepest = max((each for _, each in sizes), default=0)
                self._bodies[body] = sum(each for each, _ in sizes), deepest + 1
            ops, depth = ops + self._bodies[body][0], max(depth, self._bodies[body][1])
        _check_depth(above + depth)
        return ops, depth


def _check_depth(depth: int) -> None:
    if depth > size_limits.CALL_DEPTH:
        raise MorphtoolsError(
            f"The model's calls, loops and branches are nested more than {size_limits.CALL_DEPTH} "
            "deep, which is the limit. Take tf.function off its inner functions."
        )
