"""`connect` against a real TensorFlow server in another process, on loopback."""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent import futures

import grpc
from absl.testing import absltest

from morphtools.cloud import workers
from morphtools.errors import MorphtoolsError

SERVER = """
import sys, tensorflow as tf
server = tf.distribute.Server({"worker": [sys.argv[1]]}, "worker", 0, "grpc")
print("serving", flush=True)
server.join()
"""
# In a process of its own, since a connection cannot be undone.
CLIENT = """
import sys, morphtools as mt, tensorflow as tf
from tests.cloud import api_server, connect_test
live, dead = ({"ipAddress": "127.0.0.1", "port": int(port)} for port in sys.argv[1:])

def connect(tpu, **options):
    try:
        mt.cloud.connect(tpu, **options)
    except mt.MorphtoolsError as error:
        print(error)

def connect_by_name(endpoints, timeout):
    with api_server.serving(connect_test.HEALTHY | {"networkEndpoints": endpoints}) as api:
        connect("n", timeout=timeout, **connect_test.place(api))

connect(f"grpc://127.0.0.1:{dead['port']}", timeout=1)
connect_by_name([live, dead], 3)
connect_by_name([live], 60)
print(tf.add(1, 1).device)
"""


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class WorkersTest(absltest.TestCase):
    def test_real_server(self):
        port = unused_port()
        address = f"127.0.0.1:{port}"
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            command = [sys.executable, "-c", SERVER, address]
            server = stack.enter_context(
                subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(server.kill)
            self.assertEqual(server.stdout.readline(), "serving\n")
            # Bound and not listening, so that nothing else takes it.
            closed = stack.enter_context(socket.socket())
            closed.bind(("127.0.0.1", 0))
            dead = closed.getsockname()[1]

            command = [sys.executable, "-c", CLIENT, str(port), str(dead)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=180)

            self.assertEqual(done.returncode, 0, done.stderr)
            by_address, by_name, joined, device = done.stdout.splitlines()
            self.assertRegex(by_address, f"1 of the TPU's 1 workers did not answer.*:{dead} ")
            self.assertRegex(by_name, rf"1 of the TPU's 2 workers .* s: 127.0.0.1:{dead} \(\w+\)\.")
            # The server has no TPU, so joining it is as far as this can go.
            self.assertIn("The TPU could not be started", joined)
            self.assertStartsWith(device, "/job:worker/")

            server.send_signal(signal.SIGSTOP)
            with self.assertRaisesRegex(MorphtoolsError, "DEADLINE_EXCEEDED"):
                workers.wait_for([address], 0)

    def test_server_that_is_not_tensorflows(self):
        server = grpc.server(futures.ThreadPoolExecutor(1))
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.addCleanup(server.stop, None)
        with self.assertRaisesRegex(MorphtoolsError, "UNIMPLEMENTED"):
            workers.wait_for([f"127.0.0.1:{port}"], 60)


if __name__ == "__main__":
    absltest.main()
