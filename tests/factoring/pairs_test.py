"""A kernel that has a low rank already is factored with no change to the outputs."""

import pathlib
import warnings

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from tests import devices  # noqa: F401
from tests.blobs import noise
from tests.factoring.low_rank import plant

RANK = 3
LIBRARIES = {"keras": keras, "tf_keras": tf_keras}
# Each with its arguments, its input's shape, and the axes of its kernel that the first part has.
KINDS = {
    "dense": ("Dense", {"units": 9, "activation": "tanh"}, (5, 8), [0]),
    "heads": (
        "EinsumDense",
        {"equation": "abc,cde->abde", "output_shape": (None, 3, 4), "bias_axes": "de"},
        (5, 8),
        [0],
    ),
    "from_heads": (
        "EinsumDense",
        {"equation": "abcd,cde->abe", "output_shape": (5, 7), "activation": "relu"},
        (5, 3, 4),
        [0, 1],
    ),
    "ellipsis": ("EinsumDense", {"equation": "...c,cd->...d", "output_shape": 7}, (2, 5, 8), [0]),
    "causal": (
        "Conv1D",
        {"filters": 8, "kernel_size": 3, "padding": "causal", "dilation_rate": 2},
        (9, 6),
        [0, 1],
    ),
    "strided": ("Conv2D", {"filters": 8, "kernel_size": 3, "strides": 2}, (9, 8, 6), [0, 1, 2]),
    "axes": (
        "Conv2D",
        {"filters": 8, "kernel_size": (3, 4), "strides": (2, 3), "padding": "same"},
        (9, 8, 6),
        [0, 2],
    ),
    "dilated_axes": (
        "Conv2D",
        {"filters": 8, "kernel_size": 3, "dilation_rate": 2},
        (9, 8, 6),
        [0, 2],
    ),
    "volume_axes": ("Conv3D", {"filters": 8, "kernel_size": (3, 2, 2)}, (5, 4, 4, 6), [0, 3]),
    "transposed": (
        "Conv2DTranspose",
        {"filters": 8, "kernel_size": 3, "strides": 2, "padding": "same"},
        (4, 4, 6),
        [0, 1, 3],
    ),
    "table": ("Embedding", {"input_dim": 30, "output_dim": 8}, (5,), [0]),
}
CASES = [(name, name, "keras", False) for name in KINDS]
CASES += [
    (f"{name}_tf_keras", name, "tf_keras", False) for name in ("dense", "heads", "axes", "table")
]
CASES += [(f"{name}_in_a_class", name, "keras", True) for name in ("heads", "axes", "table")]
CASES += [("dense_in_a_class_of_tf_keras", "dense", "tf_keras", True)]


def holder_class(library):
    @library.saving.register_keras_serializable("pairs_test")
    class Holder(library.Model):
        def __init__(self, kind, **options):
            super().__init__(**options)
            self.kind = kind
            self.part = getattr(library.layers, KINDS[kind][0])(name="part", **KINDS[kind][1])

        def call(self, x):
            return self.part(x)

        def get_config(self):
            return {"kind": self.kind, "name": self.name}

    return Holder


def structure(name, form="channels", rank=RANK):
    return mt.Structure({}, {}, {name: rank}, {name: form})


class PairTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(CASES)
    def test_gives_the_same_outputs_and_loads(self, name, library, is_in_class):
        library, (kind, arguments, shape, first_axes) = LIBRARIES[library], KINDS[name]
        x = noise(40, *shape) if name != "table" else np.arange(200).reshape(40, 5) % 30
        if is_in_class:
            (model := holder_class(library)(name))(x)
        else:
            layer = getattr(library.layers, kind)(name="part", **arguments)
            model = library.Model(given := library.Input(shape, dtype=x.dtype.name), layer(given))
        layer = model.get_layer("part")
        plant(layer.weights[0], first_axes, RANK)
        for bias in layer.weights[1:]:
            bias.assign(noise(*bias.shape))
        wanted = structure("part", "axes" if name.endswith("axes") else "channels")
        for data in (None, x):
            result = mt.prune(model, cost="params", structure=wanted, data=data, verbose=False)
            self.assertAllClose(result.model(x), model(x), atol=2e-3)
            self.assertAllClose(result.model.get_layer("part")(x), layer(x), atol=2e-3)
        self.assertIs(type(result.model), type(model))
        self.assertEqual(result.cost_after, result.model.count_params())
        self.assertLess(result.cost_after, model.count_params())
        self.assertEqual(result.structure.ranks, {"part": RANK})
        result.model.save(path := str(pathlib.Path(self.create_tempdir(), "model.keras")))
        loaded = mt.load(path) if is_in_class else library.saving.load_model(path)
        self.assertAllClose(loaded(x), result.model(x))
        if not is_in_class:
            self.assertNotIn("morphtools", result.model.to_json())

    @parameterized.parameters("Sequential", "functional", "class")
    def test_padding_stays_masked(self, holder):
        class Pooled(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.parts = parts()

            def call(self, x):
                return self.parts[2](self.parts[1](self.parts[0](x)))

        def parts():
            table = keras.layers.Embedding(30, 8, mask_zero=True, name="table")
            return [
                table,
                keras.layers.Dense(9, name="dense"),
                keras.layers.GlobalAveragePooling1D(),
            ]

        x, given = np.array([[4, 7, 0, 0], [3, 0, 0, 0]]), keras.Input((4,), dtype="int32")
        model = Pooled() if holder == "class" else keras.Sequential([given, *parts()])
        if holder == "functional":
            model = keras.Model(model.inputs[0], model.outputs[0])
        model(x)
        for weight in model.weights[:2]:
            plant(weight, [0], RANK)
        ranks = {"table": RANK, "dense": RANK} if holder == "class" else {"table": RANK}
        small = mt.prune(model, structure=mt.Structure({}, {}, ranks)).model
        small.save(path := str(pathlib.Path(self.create_tempdir(), "model.keras")))
        for each in (small, mt.load(path, custom_objects={"Pooled": Pooled})):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                self.assertAllClose(each.predict(x, verbose=0), model(x), atol=1e-4)

    @parameterized.parameters(
        (structure("nothing"), "factors 'nothing' by channels, and the model has no such layer"),
        (structure("part", "axes"), "factors 'part' by axes"),
        (structure("part", rank=9), "'part' cannot be factored to rank 9"),
    )
    def test_a_structure_that_does_not_fit(self, wanted, message):
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(9, name="part")])
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.prune(model, structure=wanted)


if __name__ == "__main__":
    tf.test.main()
