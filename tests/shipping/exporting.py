"""What the tests of exported files share."""

import functools
import os
import pathlib
import warnings
from unittest import mock

import keras
import numpy as np
from absl.testing import parameterized

from morphtools.runtimes import stopwatch

X = np.random.default_rng(0).normal(size=(400, 48)).astype("float32")
X = X[:, :6] @ np.random.default_rng(1).normal(size=(6, 48)).astype("float32") + 0.05 * X


@functools.cache
def classifier():
    """Returns a trained model that no test changes, and its labels for X."""
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(160, "relu", name=name) for name in "ab"]
    model = keras.Sequential(
        [keras.Input((48,), name="x"), *hidden, keras.layers.Dense(4, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(X, y := X[:, :4].argmax(1), epochs=4, verbose=0)
    return model, y


class Case(parameterized.TestCase):
    """Has a folder, and spends next to no time on timing."""

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        brief = dict.fromkeys(["_TURN_SECONDS", "_MOST_SECONDS", "_OP_SECONDS"], 0)
        self.enter_context(mock.patch.multiple(stopwatch, **brief))
        cache = self.create_tempdir().full_path
        self.enter_context(mock.patch.dict(os.environ, MORPHTOOLS_CACHE=cache))
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The cut (moved|has ruined)")
