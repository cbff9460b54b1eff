"""Private names for converting: the steps of LiteRT's quantizer, and the marks of XLA."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf


def calibrated(content: bytes, batches: Sequence[Sequence[np.ndarray]]) -> bytes:
    """Returns a float flatbuffer that holds the range of each tensor on these inputs."""
    from tensorflow.lite.python import schema_py_generated
    from tensorflow.lite.python.optimize import calibrator

    if schema_py_generated.Model.GetRootAs(content).SubgraphsLength() > 1:
        raise ValueError("Its calibrator ends the process at a loop or a branch.")
    recorder = calibrator.Calibrator(calibrator.add_intermediate_tensors(content))
    # Each call sizes the tensors once, and adds to the ranges of those before it.
    for _, alike in itertools.groupby(batches, lambda batch: [each.shape for each in batch]):
        content = recorder.calibrate(functools.partial(map, list, alike))
    return content


def quantized(content: bytes, in_float: Sequence[str] = (), ends: tf.DType = tf.float32) -> bytes:
    """Turns what `calibrated` gave into int8, but for the ops whose outputs have these names."""
    from tensorflow.lite.python import convert

    return convert.mlir_quantize(
        content, input_data_type=ends, output_data_type=ends, denylisted_nodes=list(in_float)
    )


def allow_inlining(definition: tf.compat.v1.GraphDef) -> bool:
    """Unmarks the functions that XLA is to compile, and returns whether there were any."""
    functions = definition.library.function
    nodes = [*definition.node, *(node for each in functions for node in each.node_def)]
    marked = [each for each in (*functions, *nodes) if "_XlaMustCompile" in each.attr]
    for each in marked:
        for name in {"_XlaMustCompile", "_noinline"} & set(each.attr):
            del each.attr[name]
    return bool(marked)
