"""Restores the names that tf-slim 1.1 needs and current TensorFlow has moved."""

import importlib
import sys

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops


def apply() -> None:
    """Supplies each name that is missing, and leaves any that exists alone."""
    # slim.batch_norm reaches its layer class through these modules.
    try:
        importlib.import_module("tf_keras.legacy_tf_layers.normalization")
    except ModuleNotFoundError:
        for module in ("legacy_tf_layers", "legacy_tf_layers.normalization"):
            moved = importlib.import_module(f"tf_keras.src.{module}")
            sys.modules.setdefault(f"tf_keras.{module}", moved)

    # slim tells tensors from Python values with this class.
    if not hasattr(ops, "Tensor"):
        ops.Tensor = tf.Tensor

    # Its own batch norm, as after a dense layer, needs this where is_training is a tensor.
    if not hasattr(control_flow_ops, "cond"):
        control_flow_ops.cond = tf.compat.v1.cond
