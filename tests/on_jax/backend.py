"""Selects the JAX backend, on two simulated devices. Import this before Keras."""

import os
import sys
import unittest

if "keras" not in sys.modules:
    os.environ["KERAS_BACKEND"] = "jax"
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import keras

if keras.backend.backend() != "jax":
    raise unittest.SkipTest("These tests need KERAS_BACKEND=jax: run make test-jax.")

import jax

jax.config.update("jax_num_cpu_devices", 2)
# Most of the time would go into optimizing programs that run once.
jax.config.update("jax_disable_most_optimizations", True)
