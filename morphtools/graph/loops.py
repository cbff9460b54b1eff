"""Works out how often a loop runs."""

import math
from collections.abc import Sequence

import tensorflow as tf

from morphtools.graph import shape_arithmetic
from morphtools.graph.flat import Node, Value


def states(loop: Node, body: tf.Graph) -> list[Value]:
    """Returns a value for each argument of a loop's body: the loop's input, where that is fixed."""
    values = []
    for start, argument, update in zip(loop.inputs, body.inputs, body.outputs, strict=False):
        while update.op.type == "Identity":
            update = update.op.inputs[0]
        if update is argument:
            values.append(start)
            continue
        # A state may grow from trip to trip, along any axis but the batch.
        is_steady = argument.shape.rank is not None and argument.shape[1:].is_fully_defined()
        node = Node(argument.op, "LoopState", loop.layer, (start,))
        node.is_activation = loop.is_activation and not argument.dtype.is_integer
        node.outputs = (Value(node, argument, start.shape if is_steady else None),)
        values += node.outputs
    return values


def trip_limits(
    goes_on: Value, states: Sequence[Value], updates: Sequence[Value]
) -> list[int | None]:
    """Returns the trips that each term of a loop's condition allows, or None for no counter."""
    if goes_on.node.type != "LogicalAnd":
        return [_count_trips(goes_on.node, states, updates)]
    return [limit for term in goes_on.node.inputs for limit in trip_limits(term, states, updates)]


def _count_trips(node: Node, states: Sequence[Value], updates: Sequence[Value]) -> int | None:
    if node.type != "Less" or node.inputs[0].node.type != "LoopState":
        return None
    counter, limit = node.inputs
    update = updates[states.index(counter)].node
    if update.type != "AddV2" or update.inputs[0] is not counter:
        return None
    start, step, stop = map(
        shape_arithmetic.fold, (counter.node.inputs[0], update.inputs[1], limit)
    )
    if start is None or step is None or stop is None or step <= 0:
        return None
    if start % 1 or step % 1:  # How a sum of fractions rounds decides the last trip.
        return None
    return len(range(int(start), math.ceil(stop), int(step))) if math.isfinite(stop) else None
