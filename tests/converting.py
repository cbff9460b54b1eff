"""Converts a model with Keras and TensorFlow alone, and runs the file."""

import contextlib
import io

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tests import kit


def converter(model, folder, example=None):
    """Writes a SavedModel for one example at a time, and returns its converter."""
    example = kit.inputs_for(model, 1) if example is None else example
    spec = tf.TensorSpec(example.shape, example.dtype)
    with contextlib.redirect_stdout(io.StringIO()):
        if isinstance(model, keras.Model):
            model.export(folder, input_signature=[spec])
        else:
            serve = tf.function(lambda x: model(x, training=False), input_signature=[spec])
            tf.saved_model.save(model, folder, serve)
    return tf.lite.TFLiteConverter.from_saved_model(folder)


def outputs(content, examples):
    runner = Interpreter(model_content=content).get_signature_runner()
    (name,) = runner.get_input_details()
    return np.concatenate([next(iter(runner(**{name: x[None]}).values())) for x in examples])
