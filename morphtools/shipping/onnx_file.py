"""An .onnx file, from tf2onnx and ONNX Runtime's quantizer, run by ONNX Runtime."""

import contextlib
import functools
import logging
import pathlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import tf_converter_internals
from morphtools.errors import first_line
from morphtools.runtimes import litert, program, stopwatch
from morphtools.runtimes.program import Program, Unsupported
from morphtools.shipping.file_kind import Arrays, Recipe, Session, required
from morphtools.shipping.source import Source

_OPSET = 18
# Between other ops, a tensor in int8 saves nothing on ONNX Runtime's CPU kernels.
_WITH_WEIGHTS = ["Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"]


class OnnxFile:
    """A `FileKind`. The file leaves open the sizes that the model does."""

    def __init__(self, source: Source, calibration: Sequence[Arrays], threads: int) -> None:
        self._onnx, self._converter, self._runtime = (
            required(name, ".onnx", "onnx") for name in ("onnx", "tf2onnx", "onnxruntime")
        )
        self._source, self._calibration, self._threads = source, calibration, threads

    def content(self, recipe: Recipe | None) -> bytes:
        with self._converting():
            return self._float.SerializeToString() if recipe is None else self._quantized(recipe)

    def layers(self, activations: bool) -> list[str]:
        with self._converting():
            return list(dict.fromkeys(map(self._layer, self._with_weights())))

    def open(self, content: bytes) -> Session:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        with self._converting():
            session = self._runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        outputs = [each.name for each in session.get_outputs()]

        def repeat(arrays: Arrays) -> stopwatch.Call:
            return functools.partial(session.run, outputs, self._feeds(arrays))

        def run(arrays: Arrays) -> Any:
            try:
                return repeat(arrays)()
            except Exception:  # ONNX Runtime's errors derive from nothing else.
                with self._converting():
                    raise

        return Session(
            f"ONNX Runtime with {self._threads} thread{'s' * (self._threads > 1)}",
            stopwatch.thread_clock() if self._threads == 1 else time.perf_counter,
            # Under weights alone, an example's outputs depend on the others in its batch.
            self._source.graph.batch_size,
            run,
            repeat,
        )

    def _feeds(self, arrays: Arrays) -> dict[str, Any]:
        texts = (tf.nest.map_structure(tf.compat.as_text, a.tolist()) for a in arrays)
        given = (next(texts) if a.dtype == object else a for a in arrays)
        return dict(zip(self._source.inputs, given, strict=True))

    def _converting(self) -> Any:
        return program.explained(self._source.graph, "ONNX Runtime", _failures())

    def _with_weights(self) -> list[Any]:
        graph = self._float.graph
        weights = {each.name for each in graph.initializer if each.data_type == each.FLOAT}
        return [n for n in graph.node if n.op_type in _WITH_WEIGHTS and weights & set(n.input[:2])]

    def _layer(self, node: Any) -> str:
        return self._source.layer_of([node.name])

    @functools.cached_property
    def _float(self) -> Any:
        source = self._source
        try:
            function = Program(source.program.function, source.open_specs()).trace()
        except (TypeError, ValueError, NotImplementedError):  # Its code needs to know the sizes.
            function = source.function
        inputs = [each.name for each in function.inputs[: len(source.inputs)]]
        outputs = [each.name for each in function.outputs]
        definition = self._converter.tf_loader.from_function(function, inputs, outputs)
        # Keras runs grouped and channels-first convolutions through XLA.
        if tf_converter_internals.allow_inlining(definition):
            with tf.Graph().as_default():
                tf.import_graph_def(definition, name="")
                definition = self._converter.tf_loader.tf_optimize(inputs, outputs, definition)
        # One namespace holds both, and a model may give an output the name of an input.
        names = [f"output_{name}" if name in source.inputs else name for name in source.outputs]
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
            made = self._converter.tfonnx.process_tf_graph(
                graph,
                opset=_OPSET,
                input_names=inputs,
                output_names=outputs,
                custom_op_handlers={"Erfc": (_erfc, [])},
                tensors_to_rename=dict(zip(inputs + outputs, source.inputs + names, strict=True)),
            )
        model = self._converter.optimizer.optimize_graph(made).make_model(source.graph.name)
        kinds = dict.fromkeys((each.op_type, each.domain) for each in model.graph.node)
        if lacking := [kind for kind, domain in kinds if not self._onnx.defs.has(kind, domain)]:
            raise Unsupported("tf2onnx cannot convert it", lacking)
        return model

    def _quantized(self, recipe: Recipe) -> bytes:
        tools = required("onnxruntime.quantization", ".onnx", "onnx")
        chosen = {n.name for n in self._with_weights() if self._layer(n) not in recipe.float_layers}
        spared = [node for node in self._float.graph.node if node.name not in chosen]
        # The quantizer of weights turns each Gemm into a MatMul, and names it so.
        names = [name for node in spared for name in (node.name, f"{node.name}_MatMul")]
        # At their full range, the sums of int8 weights saturate on CPUs without VNNI.
        options = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": names}
        batches = map(self._feeds, self._calibration)

        class Reader(tools.CalibrationDataReader):  # type: ignore[name-defined]
            def get_next(self) -> dict[str, Any] | None:
                return next(batches, None)

        with tempfile.TemporaryDirectory() as folder:
            given, made = (pathlib.Path(folder, name) for name in ("float.onnx", "int8.onnx"))
            given.write_bytes(self._float.SerializeToString())
            if recipe.activations:
                options |= {"op_types_to_quantize": _WITH_WEIGHTS}
                tools.quantize_static(given, made, Reader(), **options)
            else:
                tools.quantize_dynamic(given, made, **options)
            return made.read_bytes()


def _erfc(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """TensorFlow's GELU has this op, for which tf2onnx has no rule."""
    output, dtype = node.output[0], graph.get_dtype(node.output[0])
    erf = graph.make_node("Erf", node.input[:1], op_name_scope=node.name)
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    cast = graph.make_node("Cast", one.output, {"to": dtype}, op_name_scope=node.name)
    node.type, node.domain = "Sub", ""
    graph.replace_inputs(node, [cast.output[0], erf.output[0]])
    graph.copy_shape(output, erf.output[0])


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    """Keeps the converter and the quantizer quiet, and turns their errors into `Unsupported`."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with litert.silenced():
            yield
    except (Unsupported, ImportError):
        raise
    except Exception as error:  # They fail in any way.
        raise Unsupported(first_line(error)) from error
    finally:
        logging.disable(level)
