"""The life of the child process, and the command."""

from tests.on_jax import backend  # noqa: F401

# isort: split
import os
import signal
import subprocess
import sys
from unittest import mock

import keras
from absl.testing import absltest

import morphtools as mt
from morphtools.on_jax import child
from tests.cli.running import python
from tests.on_jax.models import classifier, flops

ORPHANING = """
import os, signal
from morphtools.on_jax import child
started = child.current()
print(started.process.pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


class ChildTest(absltest.TestCase):
    def test_it_sees_no_accelerator_and_ends_with_an_interrupt(self):
        def settings():
            return keras.backend.backend(), os.environ["CUDA_VISIBLE_DEVICES"]

        first, regularizer = child.current(), mt.Regularizer(classifier())
        self.assertEqual(first.call(settings), ("tensorflow", "-1"))

        def interrupt():
            os.kill(os.getppid(), signal.SIGINT)
            signal.pause()

        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, usual)
        with self.assertRaises(KeyboardInterrupt):
            first.call(interrupt)
        self.assertIsNotNone(first.process.poll())
        # The next call starts another, and sends the model again.
        self.assertEqual(regularizer.structure()["a"], 16)

    def test_one_that_dies_is_an_error(self):
        with mock.patch.object(child, "_START", "raise SystemExit('No such module.')"):
            broken = child.Child()
        with self.assertRaisesRegex(mt.MorphtoolsError, "ended with status 1. No such module"):
            broken.call(int)

    @absltest.skipUnless(hasattr(os, "pidfd_open"), "It needs Linux.")
    def test_it_ends_with_a_parent_that_is_killed(self):
        import select

        pid = int(subprocess.run([sys.executable, "-c", ORPHANING], stdout=subprocess.PIPE).stdout)
        try:
            handle = os.pidfd_open(pid)
        except ProcessLookupError:
            return
        self.addCleanup(os.close, handle)
        self.assertEqual(select.select([handle], [], [], 120)[0], [handle])

    def test_the_command(self):
        folder, model = self.create_tempdir().full_path, classifier()
        model.save(os.path.join(folder, "m.keras"))
        line = "-m", "morphtools", "prune", "m.keras", "--budget", "0.5", "--out", "small.keras"
        done = python(*line, cwd=folder, KERAS_BACKEND="jax")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertLessEqual(flops(mt.load(os.path.join(folder, "small.keras"))), flops(model) / 2)
        done = python("-m", "morphtools", "tpu", "selftest", cwd=folder, KERAS_BACKEND="jax")
        self.assertEqual(done.returncode, 2)
        self.assertIn("TensorFlow's way to a TPU", done.stderr)


if __name__ == "__main__":
    absltest.main()
