"""A .tflite file, from TensorFlow's converter and quantizer, run by LiteRT."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import tf_converter_internals
from morphtools.runtimes import litert, program
from morphtools.runtimes.stopwatch import Call
from morphtools.shipping.file_kind import Arrays, Recipe, Session, required
from morphtools.shipping.source import Source

_SIGNATURE = b"serving_default"


class TfliteFile:
    """A `FileKind`. The file has the shapes of its source."""

    def __init__(self, source: Source, calibration: Sequence[Arrays], threads: int) -> None:
        self._tools = required("ai_edge_litert.tools.flatbuffer_utils", ".tflite", "litert")
        self._schema = required("ai_edge_litert.schema_py_generated", ".tflite", "litert")
        self._runtime = litert.LiteRt.on(threads)
        self._source, self._calibration = source, calibration

    def content(self, recipe: Recipe | None) -> bytes:
        with self._converting():
            if recipe is None:
                model = self._labelled(self._read(self._float))
            elif recipe.activations:
                ops = self._ops(self._read(self._float))
                names = [_label(op, layer) for op, _, layer in ops if layer in recipe.float_layers]
                model = self._read(tf_converter_internals.quantized(self._calibrated, names))
            else:
                model = self._read(self._weights)
                self._put_back(model, recipe.float_layers)
                model = self._labelled(model)
            self._sign(model)
            return self._written(model)

    def layers(self, activations: bool) -> list[str]:
        with self._converting():
            model = self._read(self._float if activations else self._weights)
        ops = self._ops(model)
        ops = (each for each in ops if activations or self._int8_weights(model, each[0]))
        return list(dict.fromkeys(layer for _, _, layer in ops))

    def open(self, content: bytes) -> Session:
        with self._converting():
            interpreter = self._runtime.open(content)
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        shapes = [tuple(each["shape"]) for each in inputs]

        def repeat(arrays: Arrays) -> Call:
            if shapes != [array.shape for array in arrays]:
                shapes[:] = [array.shape for array in arrays]
                for each, shape in zip(inputs, shapes, strict=True):
                    interpreter.resize_tensor_input(each["index"], shape)
                interpreter.allocate_tensors()
            for each, array in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(each["index"], array)
            return interpreter.invoke

        def run(arrays: Arrays) -> Arrays:
            try:
                repeat(arrays)()
            except (RuntimeError, ValueError):
                with self._converting():
                    raise
            return [interpreter.get_tensor(each["index"]) for each in outputs]

        runtime = self._runtime
        return Session(
            runtime.description, runtime.clock, self._source.graph.batch_size, run, repeat
        )

    def _converting(self) -> Any:
        return program.explained(self._source.graph, "LiteRT", litert.failures())

    @functools.cached_property
    def _float(self) -> bytes:
        return self._converted()

    @functools.cached_property
    def _weights(self) -> bytes:
        return self._converted(tf.lite.Optimize.DEFAULT)

    def _converted(self, *optimizations: Any) -> bytes:
        # With an owner of the variables it takes a third of the time and of the memory.
        function, owner = self._source.function, tf.Module()
        owner.weights = list(function.variables)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], owner)
        converter.optimizations = list(optimizations)
        return converter.convert()

    @functools.cached_property
    def _calibrated(self) -> bytes:
        labelled = self._written(self._labelled(self._read(self._float)))
        return tf_converter_internals.calibrated(labelled, self._calibration)

    def _read(self, content: bytes) -> Any:
        """Returns a model whose ends are in the order of the source, and which has no signature."""
        model = self._tools.convert_bytearray_to_object(content)
        graph = model.subgraphs[0]
        for signature in model.signatureDefs or ():
            # The names end in their positions, but for a first one.
            graph.inputs, graph.outputs = (
                [each.tensorIndex for each in sorted(ends, key=lambda e: (len(e.name), e.name))]
                for ends in (signature.inputs, signature.outputs)
            )
            for index, tensor in zip(graph.outputs, self._source.function.outputs, strict=True):
                graph.tensors[index].name = tensor.op.name.encode()
        model.signatureDefs = None
        return model

    def _written(self, model: Any) -> bytes:
        return bytes(self._tools.convert_object_to_bytearray(model))

    def _ops(self, model: Any) -> Iterator[tuple[Any, str, str]]:
        """Yields each op of the main graph, with the name of its output and that of its layer."""
        graph = model.subgraphs[0]
        for op in graph.operators:
            name = graph.tensors[op.outputs[0]].name.decode() if len(op.outputs) else ""
            yield op, name, self._source.layer_of(name.split(";"))

    def _int8_weights(self, model: Any, op: Any) -> list[int]:
        """Returns their positions among an op's inputs."""
        tensors = ((at, model.subgraphs[0].tensors[i]) for at, i in enumerate(op.inputs) if i >= 0)
        return [
            at
            for at, tensor in tensors
            if tensor.type == self._schema.TensorType.INT8
            and tensor.quantization is not None
            and tensor.quantization.scale is not None
            and model.buffers[tensor.buffer].data is not None
        ]

    def _put_back(self, model: Any, layers: Sequence[str]) -> None:
        """Gives layers their float weights again. For weights alone the converter spares none."""
        if not layers:
            return
        graph, original = model.subgraphs[0], self._read(self._float)
        types = self._schema.TensorType
        twins = {name: op for op, name, _ in self._ops(original)}
        restored = set[int]()
        for op, name, layer in list(self._ops(model)):
            for at in self._int8_weights(model, op) if layer in layers and name in twins else ():
                source = original.subgraphs[0].tensors[twins[name].inputs[at]]
                weight, data = graph.tensors[op.inputs[at]], original.buffers[source.buffer].data
                if data is not None and list(source.shape) == list(weight.shape):
                    model.buffers[weight.buffer].data = data
                    restored.add(op.inputs[at])
        # What is looked up in an int8 table stays int8 until an op that is now left out.
        same, ops = dict[int, int](), []
        for op in graph.operators:
            op.inputs = [same.get(each, each) for each in op.inputs]
            is_fed = not restored.isdisjoint(op.inputs)
            if is_fed and self._tools.opcode_to_name(model, op.opcodeIndex) == "DEQUANTIZE":
                same[op.outputs[0]] = op.inputs[0]
                continue
            if is_fed:
                restored.update(i for i in op.outputs if graph.tensors[i].type == types.INT8)
            ops.append(op)
        graph.operators, graph.outputs = ops, [same.get(each, each) for each in graph.outputs]
        for index in restored:
            graph.tensors[index].type, graph.tensors[index].quantization = types.FLOAT32, None

    def _labelled(self, model: Any) -> Any:
        """Names each op's output by its layer. The converter's names can outweigh the weights."""
        graph, ops = model.subgraphs[0], list(self._ops(model))
        for tensor in (each for part in model.subgraphs for each in part.tensors):
            tensor.name = b""
        for op, _, layer in (each for each in ops if len(each[0].outputs)):
            graph.tensors[op.outputs[0]].name = _label(op, layer).encode()
        return model

    def _sign(self, model: Any) -> None:
        """Names the ends as the model does."""
        graph = model.subgraphs[0]

        def named(indices: np.ndarray, names: Sequence[str]) -> list[Any]:
            found = []
            for index, name in zip(indices, names, strict=True):
                found.append(entry := self._schema.TensorMapT())
                entry.tensorIndex = int(index)
                entry.name = graph.tensors[index].name = name.encode()
            return found

        signature = self._schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = _SIGNATURE, 0
        signature.outputs = named(graph.outputs, self._source.outputs)
        signature.inputs = named(graph.inputs, self._source.inputs)
        model.signatureDefs = [signature]


def _label(op: Any, layer: str) -> str:
    return f"{layer}/{op.outputs[0]}" if len(op.outputs) else layer
