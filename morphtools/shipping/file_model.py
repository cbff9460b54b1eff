"""Lets a Keras model evaluate its file, with its own loss, metrics and steps."""

import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from morphtools.data import model_inputs
from morphtools.data.feed import VALIDATION
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.shipping.packer import Packed


@contextlib.contextmanager
def running(model: Model, packed: Packed) -> Iterator[None]:
    """Within the block, calling the model runs the file. It must be a copy, and be called."""
    specs, declared = packed.source.graph.input_specs, model_inputs.declared(model)
    own_call, calls = model.call, list[None]()

    def run(*tensors: tf.Tensor) -> list[np.ndarray]:
        if declared is not None:
            tensors = keras.tree.flatten(model_inputs.fitted(declared, list(tensors), VALIDATION))
        pairs = zip(tensors, keras.tree.flatten(specs), strict=True)
        return packed.session.run([tf.cast(tensor, spec.dtype) for tensor, spec in pairs])

    def flat(inputs: Nest) -> list[tf.Tensor]:
        is_keyed = isinstance(inputs, Mapping) and set(packed.source.inputs) <= set(inputs)
        return [inputs[n] for n in packed.source.inputs] if is_keyed else keras.tree.flatten(inputs)

    def call(inputs: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        calls.append(None)
        # These give the nesting, the shapes and the masks. In a graph nothing computes them.
        nest = own_call(inputs, *args, **kwargs)
        own = [each for each in keras.tree.flatten(nest) if tf.is_tensor(each)]
        found = tf.py_function(run, flat(inputs), [each.dtype for each in own])
        made = {
            id(old): libraries.of(model).with_mask_of(old, tf.ensure_shape(new, old.shape))
            for old, new in zip(own, found, strict=True)
        }
        return keras.tree.map_structure(lambda each: made.get(id(each), each), nest)

    with libraries.of(model).calling(model, call):
        yield
    if not calls:
        raise MorphtoolsError(
            f"The test_step of {model.name!r} does not call the model itself, so its metrics "
            "cannot be those of the quantized file. Leave the labels out of validation_data."
        )
