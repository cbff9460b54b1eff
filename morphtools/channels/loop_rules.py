"""The rules for the loop of a recurrent layer, and for the lists that it reads and fills."""

from collections.abc import Callable

import tensorflow as tf

from morphtools.channels.tracker import Tracker
from morphtools.graph.flat import Node, Value

LIST_OPS = ("TensorListFromTensor", "TensorListGetItem", "TensorListSetItem", "TensorListStack")


def loop(tracker: Tracker, node: Node, visit: Callable[[Node], None]) -> None:
    """Runs `visit` over a loop's body, and ties each state to its update."""
    assert node.loop is not None
    states = list(zip(node.inputs, node.loop.states, node.loop.outputs, node.outputs, strict=False))
    for start, state, _, _ in states:
        if state is not start:
            _enter(tracker, node, start, state)
    for inner in node.loop.nodes:
        visit(inner)
    tracker.node = node
    for _, state, update, result in states:
        for axis in tracker.of(state) | tracker.of(update):
            tracker.unify(node, [(state, axis), (update, axis)])
        if tracker.of(state):
            tracker.axes[result] = tracker.of(state)
        if update in tracker.lists:
            tracker.lists[result] = tracker.lists[update]


def _enter(tracker: Tracker, node: Node, start: Value, state: Value) -> None:
    if state.tensor.dtype == tf.variant:
        tracker.lists[state] = tracker.lists.get(start, {})
    elif not (state.shape and state.is_static() and state.tensor.dtype.is_floating):
        tracker.freeze_axes(node, start, "has a shape that is known only at run time")
    else:
        # A state that starts at zero gets its channels only from its update.
        axis = node.state_axis % len(state.shape)
        tracker.axes[state] = {axis: tracker.new_ids(state.shape[axis] or 0)} | tracker.of(start)
        tracker.unify(node, [(state, axis), (start, axis)])


def tensor_list(tracker: Tracker, node: Node) -> None:
    """Moves ids into or out of a list, whose own axis is the first of the stacked tensor."""
    source, output = node.inputs[0], node.outputs[0]
    if node.type == "TensorListFromTensor":
        axes = tracker.pass_all_but(node, {0}, "steps along them")
        tracker.lists[output] = {axis - 1: ids for axis, ids in axes.items()}
    elif node.type == "TensorListSetItem":
        tracker.lists[output] = tracker.of(node.inputs[2])
    elif axes := tracker.lists.get(source, {}):
        shift = node.type == "TensorListStack"
        tracker.axes[output] = {axis + shift: ids for axis, ids in axes.items()}
