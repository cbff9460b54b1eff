"""The runtime of a file, as a budget of time sees it."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from morphtools._util import tf_converter_internals
from morphtools.keras_compat.protocols import Model
from morphtools.options import Options
from morphtools.runtimes import litert, program
from morphtools.runtimes.stopwatch import Call, Clock
from morphtools.shipping.file_kind import Recipe
from morphtools.shipping.packer import Packed, Packer


class FileRuntime:
    """A `Files` that writes each cut in the way of the given model's file.

    Args:
        whole: Returns that file, and is called only once something is timed.
    """

    def __init__(self, packer: Packer, whole: Callable[[], Packed], options: Options) -> None:
        self._packer, self._whole, self._options = packer, whole, options

    def describe(self) -> tuple[str, Clock, program.Runtime | None]:
        whole = self._whole()
        recipe, session = whole.recipe, whole.session
        # ONNX's converter is too slow for hundreds of single ops.
        ops = _Int8(self._options, recipe) if recipe and whole.suffix == ".tflite" else None
        return whole.description, session.clock, ops

    def prepare_model(self, model: Model | None) -> Call:
        if model is None:
            return self._packer.call_of(self._whole())
        return self._packer.call_like(model, self._whole())


class _Int8(litert.LiteRt):
    """Times single ops in int8."""

    def __init__(self, options: Options, recipe: Recipe) -> None:
        super().__init__(options)
        self._recipe = recipe

    def convert(self, function: program.ConcreteFunction) -> bytes:
        converter = litert.converter_of(function)
        if not self._recipe.activations:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            return converter.convert()
        graph = function.graph
        inputs = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
        batch = [program.example(x.shape, np.dtype(x.dtype.as_numpy_dtype)) for x in inputs]
        calibrated = tf_converter_internals.calibrated(converter.convert(), [batch])
        # Inside a model, an op is handed int8 and hands it on.
        return tf_converter_internals.quantized(calibrated, ends=tf.int8)
