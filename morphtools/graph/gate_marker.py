"""The op that a gate leaves in a graph, by which it is found in any kind of model."""

import re

import tensorflow as tf

NAME = "LogisticSigmoidGating"
_NAME_PATTERN = re.compile(rf"(^|/){NAME}(_\d+)?$")


def is_marker(op: tf.Operation) -> bool:
    """Returns whether an IdentityN op is a gate's. Its inputs: final mask, logits, drawn mask."""
    return len(op.inputs) == 3 and _NAME_PATTERN.search(op.name) is not None
