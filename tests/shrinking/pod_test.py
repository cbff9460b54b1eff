"""A client and its worker, each with a process and a folder, as on a pod. CPUs stand for TPUs."""

import os
import pathlib
import socket
import subprocess
import sys

import tensorflow as tf

from tests.cli.command_test import CommandCase
from tests.cli.running import python

ROOT = pathlib.Path(__file__).parents[2]

WORKER = """
import sys, tensorflow as tf
config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
tf.distribute.Server({"worker": [sys.argv[1]]}, "worker", 0, config=config).join()
"""

CLIENT = """
import os, signal, sys
from unittest import mock
import tensorflow as tf
from morphtools import cloud
from morphtools.cli import main
from morphtools.trainer.loop import Loop

# A shell starts its background jobs with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
cluster = tf.train.ClusterSpec({"worker": [sys.argv[1]]})
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, sys.argv[1])
tf.config.experimental_connect_to_cluster(resolver)
assert "/job:worker/" in tf.add(1, 1).device
strategy = tf.distribute.MirroredStrategy([f"/job:worker/task:0/CPU:{i}" for i in range(2)])
take = Loop.take_steps

def shrink(*flags, at_second_epoch=lambda: None):
    def take_steps(loop, *arguments):
        if loop.model.optimizer.iterations.numpy() == 5:
            at_second_epoch()
        take(loop, *arguments)

    with mock.patch.object(cloud, "connect", lambda *_, **__: strategy):
        with mock.patch.object(Loop, "take_steps", take_steps):
            return main.main(["shrink", "run.yaml", *flags])

assert shrink(at_second_epoch=lambda: signal.raise_signal(signal.SIGINT)) == 130
assert shrink() == 0
kill = lambda: os.kill(int(sys.argv[2]), signal.SIGKILL)
sys.exit(shrink("--out", "lost", at_second_epoch=kill))
"""


class PodTest(CommandCase):
    def test_local_folders_stay_on_the_client_and_a_lost_worker_is_one_line(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        workers_folder = self.create_tempdir()
        worker = subprocess.Popen([sys.executable, "-c", WORKER, address], cwd=workers_folder)
        self.addCleanup(worker.wait)
        self.addCleanup(worker.kill)
        self.save_images("images")
        (self.folder / "run.yaml").write_text(
            "model: net.keras\ndata: images\nout: out\nbudget: 0.5\nbatch_size: 8\n"
            "validation_split: 1/40\n"
        )
        environment = {"PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "3"}
        done = python("-c", CLIENT, address, str(worker.pid), cwd=self.folder, **environment)

        self.assertFalse("Traceback" in done.stderr, done.stderr)
        self.assertIn("Resuming from step", done.stderr)
        self.assertEmpty(os.listdir(workers_folder))
        self.assertTrue((self.out / "model.keras").exists())
        events = [str(path) for path in (self.out / "tensorboard").iterdir()]
        self.assertGreater(len(list(tf.data.TFRecordDataset(events))), 15)
        self.assertEqual(done.returncode, 2)
        self.assertRegex(
            done.stderr.splitlines()[-1],
            "^morphtools: error: A worker was lost.*same command goes on",
        )


if __name__ == "__main__":
    tf.test.main()
