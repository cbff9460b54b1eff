"""Runs exported files as another program would. It imports neither morphtools nor TensorFlow.

As a script it runs each file of a folder on the .npz of its name, and saves the outputs.
"""

import pathlib
import sys

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter


def outputs(path, inputs):
    """Takes and returns arrays by name. A .tflite file gets one example at a time."""
    if str(path).endswith(".onnx"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    run = Interpreter(str(path), num_threads=1).get_signature_runner()
    count = len(next(iter(inputs.values())))
    rows = [run(**{name: x[at : at + 1] for name, x in inputs.items()}) for at in range(count)]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def output(path, exported, x):
    """For a model of one input and one output."""
    return outputs(path, {exported.inputs[0]: x})[exported.outputs[0]]


if __name__ == "__main__":
    for file in [*pathlib.Path().glob("*.tflite"), *pathlib.Path().glob("*.onnx")]:
        np.savez(f"{file}.npz", **outputs(file, dict(np.load(file.with_suffix(".npz")))))
    assert not {"morphtools", "tensorflow", "keras"} & set(sys.modules)
