"""A run that meets a fault stops with its last good checkpoint intact."""

import os
import pathlib
import resource
import signal
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import kit
from tests.shrinking import job, steps


class Stop(BaseException):
    pass


def stop(*_):
    raise Stop


def shrink(folder, data=None):
    keras.utils.set_random_seed(0)
    return mt.shrink(job.model(), data or job.data(), 0.4, 4, checkpoint_dir=folder, batch_size=16)


def at_step(step, action):
    return steps.before_steps(lambda now, _, loop: now == step and action(loop))


class FaultTest(parameterized.TestCase, tf.test.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.unbroken = shrink(None).model.get_weights()

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def assert_resumes_from(self, step):
        self.assertEndsWith(tf.train.latest_checkpoint(self.folder), f"ckpt-{step}")
        self.assertAllClose(shrink(self.folder).model.get_weights(), self.unbroken)

    def test_nan(self):
        def spoil(loop):
            loop.model.get_layer("out").bias.assign(np.full(2, np.nan))

        with at_step(8, spoil), self.assertRaisesRegex(mt.MorphtoolsError, "loss is nan"):
            shrink(self.folder)
        self.assert_resumes_from(8)

    @parameterized.parameters(signal.SIGINT, signal.SIGTERM)
    def test_signal_saves_first(self, number):
        self.addCleanup(signal.signal, number, signal.signal(number, stop))
        with at_step(2, lambda _: os.kill(os.getpid(), number)), self.assertRaises(Stop):
            shrink(self.folder)
        self.assertIs(signal.getsignal(number), stop)
        self.assert_resumes_from(3)

    def test_full_disk(self):
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)

        def fill(_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))

        # Nothing may be printed meanwhile, since the test runner keeps output in a file.
        quiet = mock.patch("morphtools.trainer.progress.Progress.say")
        try:
            with quiet, at_step(8, fill), self.assertRaises(mt.MorphtoolsError) as raised:
                shrink(self.folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        self.assertIn("Cannot write a checkpoint", str(raised.exception))
        self.assert_resumes_from(8)


class DataTest(tf.test.TestCase):
    def test_pixels_on_another_scale_than_the_models(self):
        x = np.random.default_rng(0).uniform(size=(64, 2, 2, 3)).astype("float32")
        model = kit.keras_model((2, 2, 3))(lambda x: kit.head(kit.conv(x, 8)))()
        model.compile("sgd", "mse")
        with self.assertRaisesRegex(mt.MorphtoolsError, "run up to 255.*trained on 0 to 1"):
            mt.shrink(model, (np.uint8(255 * x), model(x)), 0.5)

    def test_ten_times_the_data_takes_no_more_memory(self):
        def resident():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096

        def peak(batches):
            sizes = []

            def make():
                for _ in range(batches):
                    sizes.append(resident())
                    yield np.ones((64, 2**13), "float32"), np.ones((64, 1), "float32")

            specs = tuple(tf.TensorSpec((64, size)) for size in (2**13, 1))
            body = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((2**13,)), *body])
            model.compile("sgd", "mse")
            dataset = tf.data.Dataset.from_generator(make, output_signature=specs)
            mt.shrink(model, dataset, 0.5, 1, dataset, verbose=False)
            return max(sizes)

        if not os.path.exists("/proc/self/statm"):
            self.skipTest("needs Linux")
        # 30 batches are 60 MiB, and 300 are 600.
        small = peak(30)
        self.assertLess(peak(300) - small, 100 * 2**20)


if __name__ == "__main__":
    tf.test.main()
