"""A runtime with a clock of its own, whose times follow from a formula."""

import math
import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from morphtools.runtimes import bench
from tests import kit

_FREE = {"Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "Reshape"}


def graph_seconds(graph, step):
    """Products compute whole steps of output channels, and each other op pays for its output."""
    total = 0
    for op in graph.get_operations():
        shape = op.outputs[0].shape if op.outputs else tf.TensorShape(None)
        if op.type in _FREE or not shape.is_fully_defined() or shape.rank < 2:
            continue
        if op.type in ("Conv2D", "DepthwiseConv2dNative", "MatMul"):
            kernel = op.inputs[1].shape
            depth = math.prod(kernel[:2] if "Depthwise" in op.type else kernel[:-1])
            total += math.prod(shape[:-1]) * depth * math.ceil(shape[-1] / step) * step
        else:
            total += 4 * math.prod(shape)
    return 1e-8 * total


def seconds(model, step=16, batch=1):
    specs = [
        tf.TensorSpec((batch, *x.shape[1:])) for x in keras.tree.flatten(kit.inputs_for(model))
    ]
    function = tf.function(lambda *x: model(x[0] if len(x) == 1 else list(x), training=False))
    return graph_seconds(function.get_concrete_function(*specs).graph, step)


class Fake:
    """Is runtime="fake" for the rest of a test, with an empty cache.

    Attributes:
        slowness: Returns the factor on the next call's time.
        distort: Changes the time of a program that has several products, as caches would.
        prepared: For each program so far, the number of its convolutions.
    """

    def __init__(self, test, step=16):
        self.description, self.versions = "a fake", {"fake": "1"}
        self.step, self.now, self.prepared = step, 0.0, []
        self.slowness, self.distort = lambda: 1.0, lambda time: time
        self.cache = test.create_tempdir().full_path
        test.enter_context(mock.patch.dict(bench.RUNTIMES, fake=lambda options: self))
        test.enter_context(mock.patch.dict(os.environ, MORPHTOOLS_CACHE=self.cache))

    def clock(self):
        return self.now

    def prepare(self, program):
        graph = program.trace().graph
        self.prepared.append(sum(op.type == "Conv2D" for op in graph.get_operations()))
        time = graph_seconds(graph, self.step)
        time = self.distort(time) if self.prepared[-1] > 1 else time

        def run():
            self.now += time * self.slowness()

        return run

    def make_noisy(self):
        """Adds slow spells, jitter, and calls that another process breaks into."""
        rng = np.random.default_rng(0)
        self.slowness = lambda: (
            (1.6 if self.now % 3 > 1.7 else 1)
            * rng.uniform(1, 1.05)
            * (3 if rng.random() < 0.1 else 1)
        )


def wide_net():
    """Has layers of several steps, and none that is a whole number of them."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((12, 12, 3))
    x = kit.conv(kit.conv(inputs, 72, "a"), 100, "b", 1)
    x = kit.norm(keras.layers.DepthwiseConv2D(3, 2, name="d")(x), "d")
    x = kit.conv(kit.conv(x, 120, "c"), 150, "e", 1)
    return kit.randomize(keras.Model(inputs, kit.head(x), name="wide"))
