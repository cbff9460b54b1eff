"""Small models that every property runs over. Each builds in Keras 3 and in tf_keras."""

import functools

import numpy as np

from tests import kit, own_layers
from tests.kit import conv, head, layers, library, norm, ops

MODELS = {}


def model(*input_shapes):
    """Adds `body(*inputs) -> outputs` to the catalogue."""
    return lambda body: MODELS.setdefault(body.__name__, kit.keras_model(*input_shapes)(body))


def build(name, seed=0, library="keras"):
    """Builds a model of the catalogue, with weights that differ."""
    with kit.using(library) as module:
        kit.seed_weights(seed, module)
        return kit.randomize(MODELS[name](), seed)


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
    names = "elu gelu leaky_relu mish selu softsign swish tanh"
    names += " hard_swish" * hasattr(library, "ops")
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
    block = library.Sequential(
        [layers.Conv2D(9, 3, padding="same", name="conv"), layers.BatchNormalization()],
        name="block",
    )
    inner = library.Input((None, None, 9))
    tail = library.Model(inner, conv(inner, 8, "conv"), name="tail")
    tail.get_layer("conv").trainable = False
    return head(tail(layers.ReLU()(block(conv(x, 6, "conv")) + block(conv(x, 6)))))


def sequential():
    stem = library.Sequential([layers.Conv2D(9, 3), layers.BatchNormalization(), layers.ReLU()])
    tail = library.Sequential([layers.Conv2D(6, 3), layers.BatchNormalization(), layers.Flatten()])
    return library.Sequential([library.Input((8, 8, 3)), stem, tail, layers.Dense(5)])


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


@model((6, 6, 3))
def groups_of_several_sizes(x):
    x = layers.Concatenate()([conv(x, 8), conv(x, 16)])
    shared = layers.Conv2D(24, 3, padding="same", groups=2)
    x = conv(x, 24, groups=4)
    return head(conv(norm(shared(x)) + norm(shared(x * x)), 6, groups=3))


@model((6, 6, 3))
def equal_split(x):
    left, right = ops.split(conv(x, 16, "whole"), 2, -1)
    return head(conv(layers.Concatenate()([conv(right, 7), left]), 9))


@model((6, 6, 3))
def unequal_split_and_slices(x):
    first, second, third = ops.split(conv(x, 18, "whole"), [4, 9], -1)
    x = conv(layers.Concatenate()([third, conv(first, 6), second]), 15)
    top, bottom = ops.split(x, 2, 1)
    x = layers.Concatenate()([top[..., -5:], bottom[:, :, :, 2:9], top[..., :3]])
    return head(conv(x, 6))


@model((6, 6, 3))
def gated_halves(x):
    value, gate = ops.split(conv(x, 24, activation=None), 2, -1)
    return head(conv(value * layers.Activation("sigmoid")(gate), 6))


def shuffle(x):
    *size, width = x.shape[1:]
    x = layers.Permute((1, 2, 4, 3))(layers.Reshape((*size, 2, width // 2))(x))
    return layers.Reshape((*size, width))(x)


@model((4, 4, 3))
def shufflenet(x):
    x = conv(x, 24)
    for _ in range(2):
        left, right = ops.split(x, 2, -1)
        x = shuffle(layers.Concatenate()([left, conv(conv(right, 9), 12, size=1)]))
    return head(conv(x, 9))


@model((8, 8, 3))
def detector(x):
    fine = conv(x, 9)
    coarse = conv(fine, 9, strides=2)
    level = library.Input((None, None, 9))
    tower = library.Model(level, conv(level, 8))
    boxes, classes = layers.Conv2D(8, 1), layers.Conv2D(6, 1)
    levels = [tower(fine + layers.UpSampling2D()(coarse)), tower(coarse)]
    return [
        layers.Concatenate(axis=1)([layers.Reshape((-1, size))(last(each)) for each in levels])
        for last, size in ((boxes, 4), (classes, 3))
    ]


@model((3, 6, 6))
def channels_first(x):
    first = {"data_format": "channels_first"}
    x = norm(layers.Conv2D(9, 3, padding="same", **first)(x), axis=1)
    x = layers.Concatenate(axis=1)([x, norm(layers.Conv2D(6, 1, **first)(x), axis=1)])
    x = norm(layers.Conv2D(8, 3, **first)(x), axis=1)
    return layers.Dense(5)(layers.Flatten(**first)(x))


@model((6, 6, 3))
def shared_reshape(x):
    block = library.Sequential([layers.GlobalAveragePooling2D(), layers.Reshape((1, 1, 9))])
    return head(conv(layers.Concatenate()([block(conv(x, 9)), block(conv(x, 9))]), 8, size=1))


def encoder_block(x, heads, depth, hidden, name, **options):
    attended = layers.MultiHeadAttention(heads, depth, name=f"{name}_attention", **options)(x, x)
    x = layers.LayerNormalization()(x + attended)
    widened = layers.Dense(hidden, "gelu", name=f"{name}_hidden")(x)
    return layers.LayerNormalization()(x + layers.Dense(x.shape[-1])(widened))


@model((5, 3))
def transformer(x):
    x = layers.Dense(6)(norm(layers.Dense(48)(norm(layers.Dense(24)(x)))))
    x = encoder_block(encoder_block(x, 4, 3, 8, "one"), 1, 2, 8, "two", dropout=0.1)
    return layers.Dense(5)(layers.GlobalAveragePooling1D()(x))


@model((5, 3))
def attention_between_norms(x):
    x = norm(layers.EinsumDense("abc,cd->abd", (5, 12), bias_axes="d")(x))
    x = norm(layers.MultiHeadAttention(3, 2)(x, x, use_causal_mask=True))
    return layers.Dense(5)(layers.Flatten()(norm(layers.Dense(9)(x))))


@model((5, 3))
def recurrent(x):
    x = layers.Dense(3)(norm(layers.Conv1D(24, 3, padding="same")(norm(layers.Dense(16)(x)))))
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x)
    return layers.Dense(5)(norm(layers.Dense(9)(layers.GRU(3)(x))))


@model((6, 6, 3))
def own_code(x):
    own = own_layers.of(library)
    x = own.Scale(4)(conv(conv(x, 18), 4))
    x = own.Block(4)(layers.GroupNormalization(2)(conv(x, 4, size=1)))
    return head(conv(x, 12))


@model((6, 6, 3))
def classes_within_classes(x):
    x = own_layers.of(library).Stage(9)(conv(x, 6))
    return head(own_layers.of(library).Stage(6)(norm(x)))


def subclassed():
    net = own_layers.of(library).Net()
    net(np.zeros((1, *net.example_shape), "float32"))
    return net


MODELS["subclassed"] = subclassed


@model((5, 3))
def transformer_class(x):
    own = own_layers.of(library)
    x = own.Positions()(layers.Dense(9)(norm(layers.Dense(32)(x))))
    x = own.Transformer(6)(layers.Dense(6)(norm(layers.Dense(32)(x))))
    return layers.Dense(5)(layers.GlobalAveragePooling1D()(x))


@model((5,))
def masked_text(x):
    x = layers.Embedding(4, 12, mask_zero=True)(ops.cast(ops.minimum(ops.abs(2 * x), 3), "int32"))
    x = layers.MultiHeadAttention(4, 2)(x, x)
    x = layers.GRU(6, return_sequences=True, reset_after=False)(norm(layers.Dense(18)(x)))
    return layers.Dense(5)(norm(layers.Dense(9)(layers.LSTM(6)(x))))


@model((5, 3))
def grouped_queries(x):
    x = layers.Dense(6)(norm(layers.Dense(48)(x)))
    # Whole groups go from the first, and single heads from the second. tf_keras has no such layer.
    for heads in ((6, 3), (8, 2)) if hasattr(library, "ops") else ():
        x = x + layers.GroupQueryAttention(2, *heads)(x, x, use_causal_mask=True)
    return layers.Dense(5)(norm(layers.Dense(24)(x)))


@model((4, 3))
def stacked_cells(x):
    x = layers.SimpleRNN(6, return_sequences=True, unroll=True)(norm(layers.Dense(24)(x)))
    x = layers.RNN([layers.LSTMCell(6), layers.GRUCell(9)], return_sequences=True)(x)
    return layers.Dense(5)(norm(layers.Dense(12)(layers.Bidirectional(layers.GRU(6), "sum")(x))))


@model((3, 4, 4, 2))
def time_distributed(x):
    x = norm(layers.TimeDistributed(layers.Conv2D(12, 3))(x))
    x = layers.TimeDistributed(layers.Flatten())(x)
    x = norm(layers.TimeDistributed(layers.Dense(9))(x))
    return layers.Dense(5)(layers.GlobalAveragePooling1D()(x))


@model((6, 6, 3))
def group_norms(x):
    x = layers.GroupNormalization(6)(layers.Conv2D(12, 1)(conv(x, 18)))
    x = layers.GroupNormalization(-1)(layers.Conv2D(6, 1)(layers.ReLU()(x)))
    return head(conv(x, 12))


@model((4, 4, 3))
def pixel_shuffle(x):
    x = conv(ops.depth_to_space(conv(conv(x, 9), 24, size=1), 2), 6)
    return head(conv(ops.space_to_depth(x, 2), 9, size=1))


@model((2, 3, 3, 2))
def conv_lstm(x):
    x = layers.ConvLSTM2D(6, (1, 2), return_sequences=True)(norm(layers.Dense(12)(x)))
    return layers.Dense(5)(norm(layers.Dense(18)(x)))


@model((4,))
def spectral_norm_experts_and_dot_product(x):
    # That of tf_keras builds only where tf.keras is tf_keras.
    wrap = layers.SpectralNormalization if hasattr(library, "ops") else lambda layer: layer
    left, right = norm(wrap(layers.Dense(12))(x)), norm(layers.Dense(12)(x), activation=None)
    mixed = own_layers.of(library).Experts()(norm(layers.Dense(12)(x)))
    return ops.sum(left * right, -1, keepdims=True) + wrap(layers.Dense(1))(mixed)


@model((4, 2))
def graph_with_a_spatial_gate(x):
    x = own_layers.of(library).Neighbours()(norm(layers.Dense(12)(x)))
    left, right = ops.split(norm(layers.Dense(12)(x)), 2, -1)
    right = layers.Permute((2, 1))(layers.Dense(4)(layers.Permute((2, 1))(right)))
    return layers.Dense(5)(left * right)


@model((3, 2))
def packed_heads_and_a_hidden_norm(x):
    x = layers.Activation("tanh")(layers.LayerNormalization()(layers.Dense(6)(x)))
    x = own_layers.of(library).PackedHeads()(norm(layers.Dense(24)(x)))
    return layers.Dense(5)(norm(layers.Dense(24)(x)))


def random_model(seed):
    """Composes blocks at random."""
    rng = np.random.default_rng(seed)

    def width(unit=1):
        return unit * int(rng.integers(4, 10) if unit == 1 else rng.integers(2, 5))

    def channels(x):
        return x.shape[-1]

    def split(x):
        parts = ops.split(conv(x, width(4), size=1), 2 if rng.integers(2) else [3], -1)
        return layers.Concatenate()([conv(parts[1], width()), parts[0]])

    def excite(x):
        gate = layers.Reshape((1, 1, channels(x)))(layers.GlobalAveragePooling2D()(x))
        return x * layers.Conv2D(channels(x), 1, activation="sigmoid")(gate)

    def nested(x):
        inner = library.Input(x.shape[1:])
        block = library.Model(inner, conv(inner, channels(x)))
        return block(block(x))

    blocks = [
        lambda x: conv(x, width(), size=int(rng.integers(1, 4))),
        lambda x: conv(x, width(), dilation_rate=2),
        lambda x: x + conv(conv(x, width()), channels(x)),
        lambda x: layers.Concatenate()([conv(x, width()), x]),
        lambda x: layers.Concatenate()([x, x]),
        lambda x: norm(layers.DepthwiseConv2D(1, depth_multiplier=int(rng.integers(1, 3)))(x)),
        lambda x: norm(layers.SeparableConv2D(width(), 3, padding="same")(x)),
        lambda x: norm(layers.Conv2DTranspose(width(), 3, padding="same")(x)),
        lambda x: norm(layers.Dense(width())(x)),
        lambda x: layers.Dropout(0.1)(layers.MaxPooling2D(2, 1, "same")(x)),
        lambda x: conv(conv(x, width(6), size=1), width(6), groups=int(rng.integers(2, 4))),
        lambda x: shuffle(conv(x, width(4), size=1)),
        lambda x: conv(x, 4 + width())[..., 1:-1],
        split,
        excite,
        nested,
    ]
    x = image = library.Input((4, 4, 2))
    x = conv(x, width())
    for index in rng.integers(len(blocks), size=6):
        x = blocks[index](x)
    x = conv(x, 6, size=1)
    return library.Model(image, head(x) if seed % 2 else layers.Dense(3)(layers.Flatten()(x)))


MODELS.update({f"random_{seed}": functools.partial(random_model, seed) for seed in range(8)})
