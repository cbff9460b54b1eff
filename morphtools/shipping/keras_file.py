"""A .keras file without the state of training, run by TensorFlow."""

import pathlib
import tempfile
import time
import warnings
from collections.abc import Sequence

import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.io import load, save
from morphtools.keras_compat import libraries
from morphtools.runtimes import program
from morphtools.runtimes.stopwatch import Call
from morphtools.shipping.file_kind import Arrays, Recipe, Session
from morphtools.shipping.source import Source
from morphtools.surgery import handing_on, surgery

IS_FLOAT = (
    "A .keras file is written in float, and so is not the int8 file that was measured. Export to "
    ".tflite or .onnx, or save the float model with result.model.save."
)


class KerasFile:
    """A `FileKind`."""

    def __init__(self, source: Source, calibration: Sequence[Arrays], threads: int) -> None:
        self._source = source

    def content(self, recipe: Recipe | None) -> bytes:
        if recipe is not None:
            raise MorphtoolsError(IS_FLOAT)
        model = self._source.model
        if libraries.is_compiled(model):
            libraries.of(model).uncompile(model := surgery.copy(model).model)
        with tempfile.TemporaryDirectory() as folder:
            save.save(model, path := pathlib.Path(folder, "model.keras"))
            return path.read_bytes()

    def layers(self, activations: bool) -> list[str]:
        raise MorphtoolsError(IS_FLOAT)

    def open(self, content: bytes) -> Session:
        source = self._source
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            (path := pathlib.Path(folder, "model.keras")).write_bytes(content)
            classes = handing_on.own_classes(source.model)
            model = load.load(path, custom_objects=classes, trust=True)
        size = source.graph.batch_size
        function = program.of_model(source.graph, size, model).trace()

        def run(arrays: Arrays) -> Arrays:
            return [each.numpy() for each in function(*map(tf.constant, arrays))]

        def repeat(arrays: Arrays) -> Call:
            tensors = list(map(tf.constant, arrays))
            return lambda: [each.numpy() for each in function(*tensors)]

        return Session("TensorFlow", time.perf_counter, size, run, repeat)
