"""Small Keras models that every property runs over, and independent ways to measure them."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

MODELS = {}


def keras_model(*input_shapes):
    """Turns `body(*inputs) -> outputs` into a function that builds the model."""

    def decorate(body):
        def build():
            inputs = [keras.Input(shape) for shape in input_shapes]
            return keras.Model(inputs[0] if len(inputs) == 1 else inputs, body(*inputs))

        return build

    return decorate


def model(*input_shapes):
    """Does the same, and adds the model to the catalogue."""
    return lambda body: MODELS.setdefault(body.__name__, keras_model(*input_shapes)(body))


def norm(x, name=None, activation="relu", **options):
    x = layers.BatchNormalization(name=name and f"{name}_bn", **options)(x)
    return layers.Activation(activation)(x) if activation else x


def conv(x, width, name=None, size=3, activation="relu", **options):
    x = layers.Conv2D(width, size, padding="same", name=name, **options)(x)
    return norm(x, name, activation)


def head(x):
    return layers.Dense(5, name="logits")(layers.GlobalAveragePooling2D()(x))


@model((12, 12, 3))
def chain(x):
    x = conv(conv(x, 8, "a"), 12, "b", (3, 5), strides=2, use_bias=False)
    x = layers.ZeroPadding2D()(layers.MaxPooling2D()(x))
    return head(conv(layers.AveragePooling2D(2, 1)(x), 10, "c"))


@model((8, 8, 3))
def residual(x):
    x = conv(x, 12, "a")
    y = conv(conv(x, 9, "b"), 12, "c", activation=None)
    return head(layers.ReLU(6.0)(layers.Add()([x, y])))


@model((8, 8, 3))
def concat(x):
    stem = conv(x, 8, "stem")
    parts = [conv(stem, 7, "left", 1), x, conv(stem, 7, "right"), stem]
    return head(conv(layers.Concatenate()(parts), 9, "mix"))


@model((6, 6, 3))
def misaligned_concats(x):
    left = layers.Concatenate()([conv(x, n) for n in (7, 17)])
    right = layers.Concatenate()([conv(x, n, size=1) for n in (13, 5, 6)])
    return head(conv(left + right, 9))


@model((6, 6, 3))
def concat_on_height(x):
    return head(conv(layers.Concatenate(axis=1)([conv(x, 8), conv(x, 8)]), 6))


@model((6, 6, 3))
def densenet(x):
    x = layers.Conv2D(8, 3, padding="same")(x)
    for _ in range(3):
        x = layers.Concatenate()([x, layers.Conv2D(6, 3, padding="same")(norm(x))])
    return head(norm(x))


@model((8, 8, 3))
def depthwise(x):
    x = norm(layers.DepthwiseConv2D(3, strides=2, padding="same")(conv(x, 12)))
    x = norm(layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same")(conv(x, 9, size=1)))
    return head(norm(layers.SeparableConv2D(8, 3, depth_multiplier=2)(x)))


@model((6, 6, 3))
def grouped(x):
    x = conv(conv(x, 12), 18, groups=3)
    return head(conv(conv(conv(x, 8, size=1), 16, groups=8), 6))


@model((8, 8, 3))
def flatten(x):
    x = layers.Flatten()(conv(x, 9, "a", strides=2))
    x = layers.Dropout(0.2)(norm(layers.Dense(12, name="b")(x), "b"))
    return layers.Dense(5, name="logits")(x)


@model((4, 4, 3))
def norm_after_flatten(x):
    x = layers.Flatten()(layers.Conv2D(6, 3)(x))
    return layers.Dense(5)(norm(layers.Dense(8)(norm(x))))


@model((6, 6, 3))
def squeeze_excite(x):
    x = conv(x, 12, "trunk")
    gate = layers.Reshape((1, 1, 12))(layers.GlobalAveragePooling2D()(x))
    gate = layers.Dense(12, "sigmoid")(layers.Dense(4, "relu")(gate))
    return head(conv(layers.Multiply()([x, gate]), 6))


@model((6, 6, 3))
def one_channel_gate(x):
    x = conv(x, 9)
    return head(conv(x * conv(x, 1, activation="sigmoid"), 6))


@model((8, 8, 3))
def unet(x):
    skip = conv(x, 6)
    x = conv(conv(skip, 12, strides=2), 9, dilation_rate=3)
    up = norm(layers.Conv2DTranspose(8, 3, strides=2, padding="same")(x))
    resized = layers.UpSampling2D()(x) + layers.UpSampling2D(interpolation="bilinear")(x)
    x = layers.Cropping2D(1)(layers.Concatenate()([skip, up, resized]))
    return layers.Conv2D(2, 1)(conv(x, 6))


@model((6,))
def decoder(x):
    x = layers.Reshape((2, 2, 9))(norm(layers.Dense(36)(x)))
    return layers.Conv2D(2, 1)(conv(x, 6))


@model((12, 3))
def one_dimension(x):
    x = norm(layers.Conv1D(9, 3, dilation_rate=2, padding="causal")(x))
    x = norm(layers.Conv1DTranspose(6, 2, strides=2)(layers.MaxPooling1D()(x)))
    x = norm(layers.Dense(8)(layers.UpSampling1D()(x)))
    return layers.Dense(5)(layers.GlobalMaxPooling1D()(x))


@model((4, 4, 4, 2))
def three_dimensions(x):
    x = layers.MaxPooling3D(2, 1)(norm(layers.Conv3D(6, 2)(x)))
    x = layers.AveragePooling3D(2)(norm(layers.Conv3DTranspose(9, 2, strides=2)(x)))
    return layers.Dense(5)(layers.GlobalAveragePooling3D()(x))


@model((6, 6, 3))
def moved_axes(x):
    x = layers.Permute((3, 1, 2))(layers.Conv2D(9, 3)(x))
    x = norm(x, axis=1)
    x = ops.reshape(x, (-1, 9, 16))
    x = x[:, None, :, ::-2][:, 0, ..., None][..., 1:, 0]
    x = ops.squeeze(ops.expand_dims(ops.sum(x, -1), 1), 1)
    return layers.Dense(5, "softmax")(norm(layers.Dense(8)(x)))


@model((6, 6, 3))
def activations(x):
    x = conv(x, 9, activation=None)
    names = "elu gelu hard_swish leaky_relu mish selu softsign swish tanh"
    branches = [layers.Activation(name)(x) for name in names.split()]
    branches += [layers.PReLU(shared_axes=[1, 2])(x), ops.gelu(x, approximate=True)]
    x = layers.Maximum()([layers.Average()(branches), ops.minimum(x, 0.5), -ops.abs(x)])
    x = x + ops.sqrt(ops.square(x)) + ops.erf(x) + (ops.exp(-ops.abs(x)) - 1)
    x = ops.where(x >= 0, x, ops.stop_gradient(x) * ops.cast(x > -1, "float32"))
    return head(conv(ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "reflect"), 6))


@model((6, 6, 3))
def always_training(x):
    x = layers.BatchNormalization()(layers.Conv2D(9, 3)(x), training=True)
    x = layers.Dropout(1e-9)(layers.ReLU()(x), training=True)
    return head(conv(x, 6))


@model((6, 6, 3), (4,))
def two_inputs_two_outputs(image, numbers):
    features = layers.GlobalAveragePooling2D()(conv(image, 9))
    x = layers.Concatenate()([features, norm(layers.Dense(6)(numbers))])
    x = norm(layers.Dense(12)(x))
    return [layers.Dense(5)(x), norm(layers.Dense(3)(x))]


@model((6, 6, 3))
def shared_and_nested(x):
    block = keras.Sequential(
        [layers.Conv2D(9, 3, padding="same", name="conv"), layers.BatchNormalization()],
        name="block",
    )
    inner = keras.Input((None, None, 9))
    tail = keras.Model(inner, conv(inner, 8, "conv"), name="tail")
    tail.get_layer("conv").trainable = False
    return head(tail(layers.ReLU()(block(conv(x, 6, "conv")) + block(conv(x, 6)))))


def sequential():
    stem = keras.Sequential([layers.Conv2D(9, 3), layers.BatchNormalization(), layers.ReLU()])
    tail = keras.Sequential([layers.Conv2D(6, 3), layers.BatchNormalization(), layers.Flatten()])
    return keras.Sequential([keras.Input((8, 8, 3)), stem, tail, layers.Dense(5)])


MODELS["sequential"] = sequential


@model((6, 6, 3))
def bare_shortcut(x):
    x = conv(x, 9, "stem")
    return head(conv(x, 8, "main") + layers.Conv2D(8, 1, name="shortcut")(x))


@model((6, 6, 6))
def input_shortcut(x):
    return head(x + conv(conv(x, 9, "inner"), 6, "outer"))


@model((6, 6, 3))
def partly_frozen(x):
    x = layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3])(x)
    x = layers.LayerNormalization(name="layer_norm")(conv(conv(x, 12, "free"), 4, "normalized"))
    x = ops.cumsum(conv(x, 4, "summed", 1), axis=-1)
    x = ops.softmax(conv(x, 4, "softened", 1))
    return head(conv(conv(x, 4, "sliced", 1)[..., :3], 9, "also_free"))


def random_model(seed):
    """Composes blocks at random."""
    rng = np.random.default_rng(seed)

    def width():
        return int(rng.integers(2, 9))

    def channels(x):
        return x.shape[-1]

    blocks = [
        lambda x: conv(x, width(), size=int(rng.integers(1, 4))),
        lambda x: x + conv(conv(x, width()), channels(x)),
        lambda x: layers.Concatenate()([conv(x, width()), x]),
        lambda x: layers.Concatenate()([x, x]),
        lambda x: norm(layers.DepthwiseConv2D(1, depth_multiplier=int(rng.integers(1, 3)))(x)),
        lambda x: norm(layers.Dense(width())(x)),
        lambda x: layers.MaxPooling2D(2, 1, "same")(x),
        lambda x: x * layers.Conv2D(channels(x), 1, activation="sigmoid")(x),
    ]
    x = image = keras.Input((4, 4, 2))
    x = conv(x, width())
    for index in rng.integers(len(blocks), size=6):
        x = blocks[index](x)
    x = conv(x, 6, size=1)
    return keras.Model(image, head(x) if seed % 2 else layers.Dense(3)(layers.Flatten()(x)))


MODELS.update({f"random_{seed}": functools.partial(random_model, seed) for seed in range(8)})


def all_layers(model):
    for layer in model.layers:
        yield from all_layers(layer) if isinstance(layer, keras.Model) else [layer]


def norms(model):
    return [layer for layer in all_layers(model) if isinstance(layer, layers.BatchNormalization)]


def inputs_for(model, examples=4, seed=0):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=(examples, *x.shape[1:])).astype("float32") for x in model.inputs]
    return arrays[0] if len(arrays) == 1 else arrays


def build(name, seed=0):
    """Builds a model with weights that differ, so that a wrong slice changes its outputs."""
    keras.utils.set_random_seed(seed)
    return randomize(MODELS[name](), seed)


def randomize(model, seed=0):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            signs = rng.choice([-1, 1, 1], weight.shape) if weight.name == "gamma" else 1
            weight.assign(signs * rng.uniform(0.5, 1.5, weight.shape))
        elif weight.name in ("alpha", "beta", "bias", "moving_mean"):
            weight.assign(rng.uniform(-0.1, 0.3, weight.shape))
    return model


def kill(layer, channels):
    """Zeroes gamma and beta on some of a batch norm's channels."""
    for weight in (layer.gamma, layer.beta):
        values = weight.numpy()
        values[channels] = 0
        weight.assign(values)


def count_flops(model):
    """Counts FLOPs layer by layer, from kernel sizes and Keras's own output shapes."""
    total = 0

    def count(layer, *args, **kwargs):
        nonlocal total
        if isinstance(layer, keras.Model):
            return run(layer, args[0])
        output = layer(*args, **kwargs)
        if any(word in type(layer).__name__ for word in ("Conv", "Dense")):
            pixels = args[0] if "Transpose" in type(layer).__name__ else output
            kernels = sum(np.prod(w.shape) for w in layer.weights if "kernel" in w.name)
            total += 2 * int(kernels) * int(np.prod(pixels.shape[1:-1]))
        return output

    def run(model, x):
        if isinstance(model, keras.Sequential):
            for layer in model.layers:
                x = count(layer, x)
            return x
        return model._run_through_graph(x, call_fn=count)

    run(model, tf.nest.map_structure(tf.constant, inputs_for(model, 1)))
    return total
