"""Keeps a ranking by gradients from going blind behind an op that has none."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.graph.flat import PRODUCT_OPS, SHAPE_READERS

_STEPS = ("Ceil", "Floor", "FloorDiv", "Rint", "Round", "Sign")
_HOLD_PRODUCTS = (
    *PRODUCT_OPS,
    "PartitionedCall",
    "StatefulPartitionedCall",
    "StatelessWhile",
    "While",
)


def open_up(outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Lets gradients pass each `stop_gradient`, which means nothing in inference.

    Returns:
        The scores that reach the outputs only through a decision, such as an argmax or a
        threshold. They must be compared too, or the layers that make them would seem useless.
    """
    every = list(_behind(outputs, lambda _: True))
    for op in (each.op for each in every if each.op.type == "StopGradient"):
        # One around a rounding is a straight-through estimator, whose gradient is the useful one.
        near = _behind(op.inputs, lambda each: each.type not in _HOLD_PRODUCTS)
        if not any(_is_decision(each.op) for each in near):
            tf_internals.pass_gradient(op)
    reached = {each.op for each in _behind(outputs, lambda op: not _is_decision(op))}
    found = []

    def is_smooth(op: tf.Operation) -> bool:
        return not _is_decision(op) and op not in reached

    for op in dict.fromkeys(each.op for each in every if _is_decision(each.op)):
        for scores in (each for each in op.inputs if each.dtype.is_floating):
            new = {each.op for each in _behind([scores], is_smooth)} - reached
            if any(each.type in _HOLD_PRODUCTS for each in new):
                found.append(scores)
                reached.update(new)
    return found


def sources(outputs: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """Returns the ops whose values some outputs are computed from."""
    return {each.op for each in _behind(outputs, lambda _: True)}


def are_ranked(scores: tf.Tensor) -> bool:
    """Returns whether a trace picks the best of some scores, as it would of logits."""
    return any(
        op.type == "TopKV2"
        or (
            op.type == "ArgMax" and tf.get_static_value(op.inputs[1]) in (-1, scores.shape.rank - 1)
        )
        for op in scores.consumers()
    )


def _is_decision(op: tf.Operation) -> bool:
    is_discrete = not any(each.dtype.is_floating or each.dtype.is_complex for each in op.outputs)
    reads_numbers = any(each.dtype.is_floating for each in op.inputs)
    if op.type == "TopKV2":
        return not op.outputs[0].consumers()
    return reads_numbers and op.type not in SHAPE_READERS and (is_discrete or op.type in _STEPS)


def _behind(
    tensors: Iterable[tf.Tensor], passes: Callable[[tf.Operation], bool]
) -> Iterator[tf.Tensor]:
    """Yields these, and what they are computed from through the ops that a test passes."""
    pending, seen = list(tensors)[::-1], set[tf.Operation]()
    while pending:
        tensor = pending.pop()
        if (op := tensor.op) not in seen:
            seen.add(op)
            yield tensor
            pending += op.inputs if op.type not in SHAPE_READERS and passes(op) else ()
