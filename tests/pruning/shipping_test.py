"""A result is an ordinary model: it converts, and it loads under Keras's other backends."""

import functools
import importlib.util
import pathlib
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter

import morphtools as mt
from tests import catalogue, converting, kit
from tests.cli.running import python

STOCK = ("depthwise", "squeeze_excite", "transformer")

LOAD = """
import pathlib, sys
import keras, numpy as np

assert keras.backend.backend() == sys.argv[1]
for path in pathlib.Path().glob("*.keras"):
    outputs = keras.saving.load_model(path).predict_on_batch(np.load(f"{path.stem}.npy"))
    np.save(f"{path.stem}.out.npy", outputs)
assert "morphtools" not in sys.modules
"""


@functools.cache
def pruned(name, library="keras"):
    """Returns a cut model, examples, and its outputs on them in TensorFlow."""
    model = catalogue.build(name, library=library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cut moved")
        small = mt.prune(model, 0.7).model
    x = kit.inputs_for(model, 16)
    return small, x, np.asarray(small(x))


class ShippingTest(parameterized.TestCase):
    @parameterized.parameters(
        *((name, "keras") for name in (*STOCK, "subclassed")),
        ("residual", "tf_keras"),
    )
    def test_saved_model_and_litert_in_float_and_int8(self, name, library):
        (model, x, expected), folder = pruned(name, library), self.create_tempdir().full_path
        converter = converting.converter(model, folder, x[:1])
        loaded = tf.saved_model.load(folder)
        (served,) = loaded.signatures["serving_default"](tf.constant(x[:1])).values()
        np.testing.assert_allclose(served, expected[:1], atol=1e-5)
        np.testing.assert_allclose(converting.outputs(converter.convert(), x), expected, atol=1e-4)

        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([each[None]] for each in x)
        content = converter.convert()
        tensors = Interpreter(model_content=content).get_tensor_details()
        self.assertGreater(np.mean([each["dtype"] == np.int8 for each in tensors]), 0.4)
        errors = np.abs(converting.outputs(content, x) - expected) / np.ptp(expected)
        self.assertLess(errors.mean(), 0.02)
        # Attention, pruned or not, has single larger errors.
        if name != "transformer":
            self.assertLess(errors.max(), 0.05)

    @parameterized.parameters("jax", "torch")
    def test_stock_layers_load_under_another_backend(self, backend):
        if importlib.util.find_spec(backend) is None:
            self.skipTest(f"{backend} is not installed")
        folder = pathlib.Path(self.create_tempdir())
        for name in STOCK:
            pruned(name)[0].save(folder / f"{name}.keras")
            np.save(folder / f"{name}.npy", pruned(name)[1])
        done = python("-c", LOAD, backend, cwd=folder, KERAS_BACKEND=backend, JAX_PLATFORMS="cpu")
        self.assertEqual(done.returncode, 0, done.stderr)
        for name in STOCK:
            found = np.load(folder / f"{name}.out.npy")
            np.testing.assert_allclose(found, pruned(name)[2], atol=1e-4, err_msg=name)


if __name__ == "__main__":
    absltest.main()
