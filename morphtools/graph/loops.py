"""Works out how often a loop runs."""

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


def count_trips(goes_on: Value, states: Sequence[Value], updates: Sequence[Value]) -> int | None:
    """Returns the trips of a loop whose condition holds counters below limits, or else None."""
    node = goes_on.node
    if node.type == "LogicalAnd":
        first, second = (count_trips(each, states, updates) for each in node.inputs)
        return None if first is None or second is None else min(first, second)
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
    return len(range(int(start), int(stop), int(step)))
