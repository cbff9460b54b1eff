"""LiteRT's interpreter on this machine's CPU, in float, with its default delegate."""

import contextlib
import importlib.metadata
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.errors import MorphtoolsError, first_line
from morphtools.options import Options
from morphtools.runtimes import stopwatch
from morphtools.runtimes.program import ConcreteFunction, Program, Unsupported, example

# A weight of this many entries is converted as one repeated number.
_LARGE = 2**14


class LiteRt:
    """A `Runtime`."""

    def __init__(self, options: Options) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ImportError as error:
            raise MorphtoolsError(
                f'runtime="litert" needs the package ai-edge-litert ({first_line(error)}). '
                "Install it, or the litert extra of morphtools."
            ) from error
        if not hasattr(tf, "lite"):
            raise MorphtoolsError(
                f"TensorFlow {tf.__version__} has no tf.lite, whose converter makes LiteRT's "
                "files. Install a TensorFlow that has it, such as 2.20, or use ONNX."
            )
        self._interpreter, self._threads = Interpreter, int(options.threads or 1)
        self.description = f"LiteRT with {self._threads} thread{'s' * (self._threads > 1)}"
        self.versions: Mapping[str, str] = {
            "ai-edge-litert": importlib.metadata.version("ai-edge-litert"),
            "tensorflow": tf.__version__,
        }
        self.clock = stopwatch.thread_clock() if self._threads == 1 else time.perf_counter

    @classmethod
    def on(cls, threads: int) -> "LiteRt":
        """Returns the runtime with this many threads."""
        return cls(Options(runtime="litert", threads=threads))

    def open(self, content: bytes) -> Any:
        """Returns an interpreter that is ready for its inputs."""
        interpreter = self._interpreter(model_content=content, num_threads=self._threads)
        interpreter.allocate_tensors()
        return interpreter

    def prepare(self, program: Program) -> Callable[[], object]:
        function = program.trace()
        with failures():
            interpreter = self.open(self.convert(function))
            for each in interpreter.get_input_details():
                values = example(each["shape"], np.dtype(each["dtype"]))
                interpreter.set_tensor(each["index"], values)
            interpreter.invoke()
        return interpreter.invoke

    def convert(self, function: ConcreteFunction) -> bytes:
        """Returns a flatbuffer that takes as long as the function."""
        return convert(function)


@contextlib.contextmanager
def failures() -> Iterator[None]:
    """Keeps the converter and the interpreter quiet, and turns their errors into `Unsupported`."""
    with silenced():
        try:
            yield
        except (MorphtoolsError, Unsupported):
            raise
        except Exception as error:  # The converter's own error derives from nothing else.
            ops = list(dict.fromkeys(re.findall(r"'tf\.(\w+)' op", str(error))))
            cause = re.search(r"error: (.+)", str(error))
            raise Unsupported(first_line(cause[1] if cause else error), ops) from error


def convert(function: ConcreteFunction) -> bytes:
    """Returns a flatbuffer with the ops of a concrete function, but not with its weights."""
    made = converter_of(function)
    tf_internals.keep_weights_outside_flatbuffer(made)
    return made.convert()


def converter_of(function: ConcreteFunction) -> Any:
    """Returns the converter that `convert` uses."""
    graph, definition = function.graph, function.graph.as_graph_def()
    if definition.library.function or not _freeze(definition, graph):
        return tf.lite.TFLiteConverter.from_concrete_functions([function])
    inputs = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
    return tf.compat.v1.lite.TFLiteConverter(definition, inputs, graph.outputs)


def _freeze(definition: tf.compat.v1.GraphDef, graph: tf.Graph) -> bool:
    """Turns variables into constants, unless some op does more than read them.

    The converter would do so itself, but spends most of its time on copying weights, whose values
    have no bearing on the time of a graph with no branch or loop.
    """
    variables = {id(each.handle): each for each in graph.variables}
    captured = {}
    for outer, inner in graph.captures:
        if outer.dtype == tf.resource:
            readers = {op.type for op in inner.consumers()}
            if id(outer) not in variables or not readers <= {"ReadVariableOp"}:
                return False
        captured[inner.op.name] = variables.get(id(outer), outer)
    for index, node in enumerate(definition.node):
        if node.name in captured:
            source = captured[node.name]
            size = math.prod(source.shape)
            # Each differs from the others, or the converter would store them as one.
            is_large = size >= _LARGE and source.dtype.is_floating
            value = (1 + index / 2**14) / size**0.5 if is_large else source.numpy()
            node.op = "Const"
            node.ClearField("attr")
            node.attr["dtype"].type = source.dtype.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(
                tf.make_tensor_proto(value, source.dtype, source.shape)
            )
        elif node.op == "ReadVariableOp":
            dtype, node.op = node.attr["dtype"].type, "Identity"
            node.ClearField("attr")
            node.attr["T"].type = dtype
        node.input[:] = [name for name in node.input if not name.startswith("^")]
    return True


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hides the lines that each conversion logs from C++, whatever the log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
