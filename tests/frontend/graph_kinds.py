"""One small ResNet in each kind of model, and graphs for the rules that Keras never uses."""

import keras
import numpy as np
import tensorflow as tf
import tf_slim as slim

import morphtools.v1

tf1 = tf.compat.v1
SHAPE = (6, 6, 3)
KERNELS = {"a": (3, 3, 3, 8), "b": (3, 3, 8, 5), "c": (1, 1, 5, 8), "out": (72, 4)}


def _values(name):
    rng = np.random.default_rng(sorted(KERNELS).index(name))
    width = KERNELS[name][-1]
    used = np.arange(width) % 3 > 0
    kernel, gamma = rng.normal(size=KERNELS[name]), rng.uniform(-1, 2, width)
    return np.float32(kernel * used), np.float32(gamma * used)


KERNEL = {name: _values(name)[0] for name in KERNELS}
GAMMA = {name: _values(name)[1] for name in "abc"}


def keras_parts(library):
    """Returns the net's layers, and a function that calls them."""
    layers, constant = library.layers, library.initializers.Constant
    parts = {"out": layers.Dense(4, kernel_initializer=constant(KERNEL["out"]), name="out")}
    for name in "abc":
        *size, _, width = KERNELS[name]
        initializer = constant(KERNEL[name])
        parts[name] = layers.Conv2D(
            width, size, 1, "same", kernel_initializer=initializer, name=name
        )
        parts[f"{name}_bn"] = layers.BatchNormalization(gamma_initializer=constant(GAMMA[name]))
    parts |= {"relu": layers.ReLU(), "add": layers.Add(), "pool": layers.MaxPooling2D()}
    parts |= {"flatten": layers.Flatten(), "dropout": layers.Dropout(0.5)}

    def forward(x, **mode):
        def conv(x, name):
            return parts[f"{name}_bn"](parts[name](x), **mode)

        x = parts["relu"](conv(x, "a"))
        x = parts["add"]([x, conv(parts["relu"](conv(x, "b")), "c")])
        return parts["out"](parts["dropout"](parts["flatten"](parts["pool"](x)), **mode))

    return parts, forward


def functional(library):
    x = library.Input(SHAPE)
    return library.Model(x, keras_parts(library)[1](x))


def subclassed(library):
    parts, forward = keras_parts(library)

    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.parts = list(parts.values())

        def call(self, x):
            return forward(x)

    model = Net()
    model(tf.zeros((2, *SHAPE)))
    return model


def keras_in_training():
    _, forward = keras_parts(keras)
    forward(tf.zeros((1, *SHAPE)))
    return tf.function(lambda x: forward(x, training=True), [tf.TensorSpec((4, *SHAPE))])


class Module(tf.Module):
    def __init__(self):
        self.kernels = {name: tf.Variable(value) for name, value in KERNEL.items()}
        self.gammas = {name: tf.Variable(value) for name, value in GAMMA.items()}

    @tf.function(input_signature=[tf.TensorSpec((None, *SHAPE))])
    def __call__(self, x):
        def conv(x, name):
            x = tf.nn.conv2d(x, self.kernels[name], 1, "SAME")
            return tf.nn.batch_normalization(x, 0.0, 1.0, None, self.gammas[name], 1e-3)

        x = tf.nn.relu(conv(x, "a"))
        x = tf.nn.max_pool2d(x + conv(tf.nn.relu(conv(x, "b")), "c"), 2, 2, "VALID")
        return tf.reshape(x, [tf.shape(x)[0], -1]) @ self.kernels["out"]


def slim_net(x, is_training=False, fused=True, use_resource=True):
    def conv(x, name, activation):
        *size, _, width = KERNELS[name]
        norm = {"scale": True, "is_training": is_training, "fused": fused}
        norm["param_initializers"] = {"gamma": tf1.constant_initializer(GAMMA[name])}
        return slim.conv2d(
            x,
            width,
            size,
            activation_fn=activation,
            normalizer_fn=slim.batch_norm,
            normalizer_params=norm,
            weights_initializer=tf1.constant_initializer(KERNEL[name]),
            scope=name,
        )

    with tf1.variable_scope(tf1.get_variable_scope(), use_resource=use_resource):
        x = conv(x, "a", tf.nn.relu)
        x = slim.max_pool2d(x + conv(conv(x, "b", tf.nn.relu), "c", None), 2)
        x = slim.dropout(slim.flatten(x), is_training=is_training)
        initializer = tf1.constant_initializer(KERNEL["out"])
        return slim.fully_connected(x, 4, None, weights_initializer=initializer, scope="out")


def _graph_model(middle):
    """Returns a builder of a function with `middle` between two convs. It has a dead channel."""

    def build():
        kernels = [tf.Variable(np.float32([[[[1, 0, 1]]]])), tf.Variable(tf.ones([1, 1, 3, 2]))]

        def forward(x):
            x = middle(tf.nn.conv2d(x, kernels[0], 1, "SAME"))
            return tf.nn.conv2d(x, kernels[1], 1, "SAME")

        return tf.function(forward, [tf.TensorSpec([None, 4, 4, 1])])

    return build


def _fused(op):
    def middle(x):
        ones = tf.ones([3])
        return op(x=x, scale=ones, offset=ones, mean=ones, variance=ones, is_training=False)[0]

    return middle


@_graph_model
def mixing_of_columns(x):
    return tf.raw_ops.BatchMatMulV3(x=tf.ones([1, 1, 4, 4]), y=x, Tout=tf.float32)


def _gated():
    logits = tf.Variable(tf.ones([3]))
    return _graph_model(lambda x: morphtools.gate(x, logits, training=True))()


def _rare_functions(x):
    x = tf.debugging.check_numerics(tf.ensure_shape(x, [None, 4, 4, None]), "")
    x = tf.sin(x) * tf.cos(x) + tf.math.ceil(x) - tf.floor(x) + tf.math.expm1(x)
    x = tf.math.log(x) + tf.math.log1p(x) + tf.math.reciprocal(x) + tf.ones_like(x)
    x = tf.math.divide_no_nan(x, x) + tf.math.multiply_no_nan(x, x) + tf.zeros_like(x)
    x = tf.raw_ops.ClipByValue(t=x, clip_value_min=0.0, clip_value_max=1.0)
    is_odd = tf.math.is_nan(x) | tf.math.is_inf(x) | ~tf.math.is_finite(x)
    is_odd &= (x < 0) | (x <= 0) | tf.equal(x, 0) | tf.not_equal(x, 1)
    is_odd &= tf.reduce_all(is_odd, 1, True) | tf.reduce_any(is_odd, 1, True)
    return tf.compat.v1.where(is_odd, x, x) + tf.reduce_min(x, 1, True) * tf.cast(
        tf.size(x), x.dtype
    )


def _rare_moves(x):
    x = tf.stack(tf.unstack(tf.reverse(x, [1]), axis=2), 1)
    x = tf.gather(tf.pad(x, [[0, 0], [1, 0], [0, 0], [0, 0]], constant_values=1), range(4), axis=1)
    return tf.nn.log_softmax(x, axis=1) * tf.cast(tf.raw_ops.Rank(input=x), x.dtype)


def _segments(x):
    ids = tf.zeros(tf.shape(x)[:1], tf.int32)
    parts = [getattr(tf.math, f"segment_{kind}")(x, ids) for kind in ("max", "mean", "min", "sum")]
    parts += [getattr(tf.math, f"unsorted_segment_{k}")(x, ids, 1) for k in ("max", "min", "sum")]
    return tf.ensure_shape(tf.add_n(parts), [1, 4, 4, 3])


GRAPH_ONLY_MODELS = {
    "segments": _graph_model(_segments),
    "rare_functions": _graph_model(_rare_functions),
    "rare_moves": _graph_model(_rare_moves),
    "fused_norm": _graph_model(_fused(tf.raw_ops.FusedBatchNorm)),
    "fused_norm_v2": _graph_model(_fused(tf.raw_ops.FusedBatchNormV2)),
    "fused_norm_v3": _graph_model(_fused(tf.raw_ops.FusedBatchNormV3)),
    "sums": _graph_model(lambda x: tf.add_n([x, tf.raw_ops.Add(x=x, y=x)])),
    "moments": _graph_model(lambda x: tf.math.squared_difference(x, tf.reduce_mean(x, [0, 1, 2]))),
    "resize": _graph_model(lambda x: tf.image.resize(x, [4, 4], "nearest")),
    "cond": _graph_model(lambda x: tf.cond(tf.random.uniform([]) > 0.5, lambda: x, lambda: -x)),
    "noise": _graph_model(lambda x: tf.nn.dropout(x, 0.5) + tf.random.normal(tf.shape(x))),
    "gate": _gated,
    "quantizers": _graph_model(lambda x: tf.sign(x) * tf.round(x)),
    "fake_quant_args": _graph_model(tf.quantization.fake_quant_with_min_max_args),
    "fake_quant_vars": _graph_model(lambda x: tf1.fake_quant_with_min_max_vars(x, -6.0, 6.0)),
}
