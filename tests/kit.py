"""Parts to build test models from, in either Keras, and independent ways to measure them."""

import contextlib
import importlib
import math
import types
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

LIBRARIES = ("keras", "tf_keras")
_current = [keras]

# What tf_keras users write in place of keras.ops.
_SAME = "abs cast cumsum exp expand_dims matmul minimum pad reshape sqrt square squeeze where"
_TF_OPS = types.SimpleNamespace(
    stop_gradient=tf.stop_gradient,
    **{name: getattr(tf, name) for name in _SAME.split()},
    depth_to_space=tf.nn.depth_to_space,
    space_to_depth=tf.nn.space_to_depth,
    erf=tf.math.erf,
    gelu=tf.nn.gelu,
    softmax=tf.nn.softmax,
    sum=tf.reduce_sum,
    split=lambda x, at, axis: tf.split(
        x, at if isinstance(at, int) else np.diff([0, *at, x.shape[axis]]).tolist(), axis
    ),
)


class _Current:
    """Stands for a part of whichever library is in use."""

    def __init__(self, find):
        self._find = find

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._find(_current[-1]), name)


library = _Current(lambda current: current)
layers = _Current(lambda current: current.layers)
ops = _Current(lambda current: getattr(current, "ops", _TF_OPS))


@contextlib.contextmanager
def using(name):
    _current.append(importlib.import_module(name))
    try:
        yield _current[-1]
    finally:
        _current.pop()


def seed_weights(seed, module=keras):
    """Initializers are stateless. TensorFlow's own seed would make it drop all its kernels."""
    with (
        mock.patch.object(tf.random, "set_seed"),
        mock.patch.object(tf.compat.v2.random, "set_seed"),
    ):
        module.utils.set_random_seed(seed)


def library_of(model):
    return keras if isinstance(model, keras.Layer) else importlib.import_module("tf_keras")


def keras_model(*input_shapes):
    """Turns `body(*inputs) -> outputs` into a function that builds the model."""

    def decorate(body):
        def build():
            inputs = [library.Input(shape) for shape in input_shapes]
            return library.Model(inputs[0] if len(inputs) == 1 else inputs, body(*inputs))

        return build

    return decorate


def norm(x, name=None, activation="relu", **options):
    x = layers.BatchNormalization(name=name and f"{name}_bn", **options)(x)
    return layers.Activation(activation)(x) if activation else x


def conv(x, width, name=None, size=3, activation="relu", **options):
    x = layers.Conv2D(width, size, padding="same", name=name, **options)(x)
    return norm(x, name, activation)


def head(x):
    return layers.Dense(5, name="logits")(layers.GlobalAveragePooling2D()(x))


def as_regularizer(function):
    """Returns it as it is, or in a class for the versions of Keras that take no function."""
    try:
        keras.Variable(0.0).regularizer = function
    except ValueError:
        methods = {"__call__": staticmethod(function), "get_config": lambda _: {}}
        return type("Own", (keras.Regularizer,), methods)()
    return function


def all_layers(model):
    """Yields the layers of a model, with those of nested models and of classes in their place."""
    is_model = hasattr(model, "layers")
    for layer in model.layers if is_model else model._flatten_layers(False, False):
        has_parts = type(layer).__module__.startswith("tests")
        if not hasattr(layer, "layers"):
            yield layer
        if hasattr(layer, "layers") or has_parts:
            yield from all_layers(layer)


def norms(model):
    return [layer for layer in all_layers(model) if type(layer).__name__ == "BatchNormalization"]


def inputs_for(model, examples=4, seed=0):
    rng = np.random.default_rng(seed)
    shapes = getattr(model, "example_shape", None)
    shapes = [shapes] if shapes else [x.shape[1:] for x in model.inputs]
    arrays = [rng.normal(size=(examples, *shape)).astype("float32") for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def short_name(weight):
    return weight.name.rpartition("/")[2].partition(":")[0]


def randomize(model, seed=0):
    """Makes the weights differ, so that a wrong slice changes the outputs."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        name = short_name(weight)
        if name in ("gamma", "moving_variance"):
            signs = rng.choice([-1, 1, 1], weight.shape) if name == "gamma" else 1
            weight.assign(np.float32(signs * rng.uniform(0.5, 1.5, weight.shape)))
        elif name in ("alpha", "beta", "bias", "moving_mean"):
            weight.assign(np.float32(rng.uniform(-0.1, 0.3, weight.shape)))
    return model


def zero(weight, channels, axis=-1):
    values = weight.numpy()
    np.moveaxis(values, axis, 0)[channels] = 0
    weight.assign(values)


def kill(layer, channels):
    """Zeroes gamma and beta on some of a batch norm's channels."""
    for weight in (layer.gamma, layer.beta):
        zero(weight, channels)


def infer(model, x):
    """Runs a model, and puts back any statistics that it updates even in inference."""
    values = [(each, each.numpy()) for each in model.non_trainable_variables]
    outputs = model(x)
    for variable, value in values:
        variable.assign(value)
    return outputs


def count_kernels(model):
    return sum(math.prod(w.shape) for w in model.weights if "kernel" in short_name(w))


def count_flops(model, input_shape=None, run=None):
    """Counts FLOPs layer by layer, from kernel sizes and the shapes in one eager call."""
    total = 0

    def macs(layer, x, output):
        kind, kernels = type(layer).__name__, count_kernels(layer)
        if kind == "MultiHeadAttention":
            heads, depth = layer.get_config()["num_heads"], layer.get_config()["key_dim"]
            return x.shape[1] * (kernels + 2 * heads * depth * x.shape[1])
        if kind == "GroupedQueryAttention":
            return x.shape[1] * (kernels + 2 * layer.num_query_heads * layer.head_dim * x.shape[1])
        if hasattr(layer, "own_macs"):
            return layer.own_macs(x)
        if kind in ("LSTM", "GRU", "RNN", "SimpleRNN", "EinsumDense"):
            return x.shape[1] * kernels
        pixels = x if "Transpose" in kind else output
        is_first = getattr(layer, "data_format", None) == "channels_first"
        positions = pixels.shape[2:] if is_first else pixels.shape[1:-1]
        return kernels * pixels.shape[0] * math.prod(positions)

    def counting(layer, call):
        def counted(*args, **kwargs):
            nonlocal total
            output = call(*args, **kwargs)
            total += 2 * macs(layer, args[0], output)
            return output

        return counted

    def find(layer):
        kinds = ("Conv", "Dense", "Attention", "LSTM", "GRU", "RNN")
        if any(word in type(layer).__name__ for word in kinds):
            return {id(layer): layer}
        children = layer._flatten_layers(include_self=False, recursive=False)
        own = {id(layer): layer} if hasattr(layer, "own_macs") else {}
        return own | {key: each for child in children for key, each in find(child).items()}

    counted = find(model).values()
    own_calls = [vars(layer).get("call") for layer in counted]
    for layer in counted:
        vars(layer)["call"] = counting(layer, layer.call)
    try:
        x = inputs_for(model, 1) if input_shape is None else np.ones((1, *input_shape), "float32")
        run(model, x) if run else infer(model, tf.nest.map_structure(tf.constant, x))
    finally:
        for layer, call in zip(counted, own_calls, strict=True):
            del vars(layer)["call"]
            vars(layer).update({"call": call} if call else {})
    return total
