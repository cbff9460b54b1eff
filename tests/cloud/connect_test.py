"""The real cloud-tpu-client, against a server on loopback."""

import datetime
import json
import os
import sys
from unittest import mock

import numpy as np
import rsa
import tensorflow as tf
from absl.testing import parameterized
from google.oauth2.credentials import Credentials

import morphtools as mt
from morphtools.cloud import health, strategy
from tests import (
    devices,  # noqa: F401
    formats,
)
from tests.cli.running import run
from tests.cloud import api_server

RUNTIME = f"tpu-vm-tf-{tf.__version__}-pod-pjrt"
HEALTHY = {"state": "READY", "health": "HEALTHY", "runtimeVersion": RUNTIME}


def queued(state, node_id="n", runtime=RUNTIME):
    spec = {"nodeId": node_id, "node": {"runtimeVersion": runtime}}
    return {"state": {"state": state}, "tpu": {"nodeSpec": [spec]}}


def symptom(kind, minutes_ago):
    age = datetime.timedelta(minutes=minutes_ago)
    return {"symptoms": [{"symptomType": kind, "createTime": age}]}


def key_of(api):
    key = {"type": "service_account", "token_uri": f"{api.root}token"}
    key |= dict.fromkeys(["client_email", "client_id", "private_key_id", "project_id"], "test")
    return key | {"private_key": rsa.newkeys(512)[1].save_pkcs1().decode()}


def place(api):
    # With all four given, no library asks a metadata host.
    credentials = Credentials("token")
    return {
        "zone": "z",
        "project": "p",
        "credentials": credentials,
        "discovery_url": api.discovery_url,
    }


class NamedTpuTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(health, "_FIRST_PAUSE", 0.05))
        self.start = self.enter_context(mock.patch.object(strategy, "_start"))
        # With a file named, google-auth never asks a metadata host.
        self.enter_context(mock.patch.dict(os.environ, GOOGLE_APPLICATION_CREDENTIALS="absent"))
        self.enter_context(api_server.only_loopback())

    @parameterized.parameters(
        (HEALTHY, "healthy"),
        ({"state": "READY"}, "healthy"),
        (HEALTHY | symptom("HBM_OUT_OF_MEMORY", 60), "healthy"),
        (HEALTHY | symptom("HBM_OUT_OF_MEMORY", 1), "out_of_memory"),
        ({"state": "READY", "health": "TIMEOUT"} | symptom("OUT_OF_MEMORY", 1), "out_of_memory"),
        ({"state": "READY", "health": "UNHEALTHY_MAINTENANCE"}, "unhealthy"),
        ({"state": "CREATING"}, "starting"),
        ({"state": "PREEMPTED"}, "preempted"),
        ({"state": "STOPPED"}, "stopped"),
        ({"state": "UNKNOWN"}, "unhealthy"),
        ([queued("ACTIVE", "other"), queued("FAILED"), queued("ACCEPTED")], "starting"),
        ([queued("SUSPENDED")], "stopped"),
    )
    def test_status(self, node, condition):
        with api_server.serving(node) as api:
            self.assertEqual(mt.cloud.status("n", **place(api)).condition, condition)

    @parameterized.parameters(
        ("MESH_BUILD_FAIL", "is unhealthy.*neighbours", False),
        ("PROJECT_ABUSE", "is unhealthy.*abuse", False),
        ("EXECUTE_TIMED_OUT", "is unhealthy.*timed out", True),
        ("LOW_MEMORY", "is unhealthy.*VM is low", True),
        ("OUT_OF_MEMORY", "is out of memory.*host memory", True),
        ("HBM_OUT_OF_MEMORY", "is out of memory.*fits in HBM", True),
    )
    def test_each_symptom_has_its_own_advice(self, kind, message, is_ready):
        with api_server.serving(HEALTHY | symptom(kind, 1)) as api:
            found = mt.cloud.status("n", **place(api))
        self.assertRegex(str(found), message)
        self.assertEqual(found.is_ready, is_ready)

    def test_waits_for_a_queued_resource(self):
        states = "CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING"
        replies = [[queued(state)] for state in states]
        with api_server.serving(*replies, HEALTHY) as api, mock.patch("time.sleep") as sleep:
            self.assertIs(mt.cloud.connect("n", **place(api)), self.start.return_value)
        self.assertEqual(sleep.call_count, len(states))

    def test_waits_through_errors_with_growing_pauses(self):
        replies = {"state": "CREATING"}, 503, 429, {"state": "READY", "health": "TIMEOUT"}, HEALTHY
        with api_server.serving(*replies) as api, mock.patch("time.sleep") as sleep:
            self.assertIs(mt.cloud.connect("n", **place(api)), self.start.return_value)
            workers = self.start.call_args.args[0].cluster_spec().job_tasks("worker")
        self.assertEqual(workers, ["127.0.0.1:8470", "127.0.0.1:8471"])
        self.assertAllClose(
            np.ravel([call.args for call in sleep.call_args_list]), [0.05, 0.1, 0.2, 0.4]
        )

    @parameterized.parameters(
        ({"state": "PREEMPTED"}, "is preempted.*resumes from its last checkpoint"),
        ({"state": "STOPPED"}, "is stopped.*tpu-vm start"),
        (404, "knows no TPU 'n' in the zone z"),
        ([queued("ACCEPTED", "other")], "knows no TPU 'n' in the zone z"),
        ([queued("FAILED")], "queued resource has ended"),
        ({"state": "UNKNOWN"}, "repair has failed"),
        (HEALTHY | symptom("PROJECT_ABUSE", 1), "abuse"),
        (
            {"state": "CREATING", "runtimeVersion": "tpu-vm-tf-2.18.0-pod-pjrt"},
            f"whose TensorFlow is 2.18. This is TensorFlow {tf.__version__}.*grpc://",
        ),
        (HEALTHY | {"runtimeVersion": "tpu-ubuntu2204-base"}, "not one of TensorFlow's"),
        (HEALTHY | {"runtimeVersion": RUNTIME.replace("-pod", "")}, "not for a pod"),
        ([queued("ACCEPTED", runtime="v2-alpha-tpuv5")], "runtime v2-alpha-tpuv5"),
        (403, "credentials may not read"),
    )
    def test_gives_up_at_once_where_waiting_cannot_help(self, reply, message):
        with api_server.serving(reply) as api, self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.cloud.connect("n", timeout=5, **place(api))
        self.assertLen(api.looks, 1)
        self.start.assert_not_called()

    @parameterized.parameters(
        ({"state": "STARTING"}, "is starting"), (3.0, "did not answer.*[Tt]ime")
    )
    def test_deadline_holds_for_slow_replies_too(self, reply, last):
        message = f"not ready within 0.3 s.*{last}"
        with api_server.serving(reply) as api, self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.cloud.connect("n", timeout=0.3, **place(api))

    def test_command_with_a_key_file(self):
        with api_server.serving({"state": "PREEMPTED"}, HEALTHY) as api:
            path = self.create_tempfile(content=json.dumps(key_of(api))).full_path
            environment = {
                "GOOGLE_APPLICATION_CREDENTIALS": path,
                "TPU_API_DISCOVERY_URL": api.discovery_url,
            }
            with mock.patch.dict(os.environ, environment):
                command = "tpu", "status", "n", "--zone", "z", "--project", "p"
                (first, text), (second, content) = run(*command), run(*command, "--json")
        self.assertEqual((first, second), (1, 0), text)
        self.assertIn("is preempted", text)
        self.assertEqual(json.loads(content)["condition"], "healthy")
        self.assertEqual(
            formats.outline(json.loads(content)), formats.stored_outline("status_v1.json")
        )
        self.assertEqual(api.tokens, {"Bearer granted"})

    @parameterized.parameters(
        ("external_account", "Bearer granted"),
        ("impersonated_service_account", "Bearer impersonated by Bearer granted"),
    )
    def test_federated_and_impersonated_credentials(self, kind, token):
        with api_server.serving(HEALTHY) as api:
            content = {
                "audience": "test",
                "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
                "token_url": f"{api.root}token",
                "credential_source": {"file": self.create_tempfile(content="subject").full_path},
            }
            if kind != "external_account":
                url = f"{api.root}v1/projects/-/serviceAccounts/a@p:generateAccessToken"
                content = {"service_account_impersonation_url": url}
                content["source_credentials"] = key_of(api)
            path = self.create_tempfile(content=json.dumps(content | {"type": kind})).full_path
            with mock.patch.dict(os.environ, GOOGLE_APPLICATION_CREDENTIALS=path):
                found = mt.cloud.status("n", **place(api) | {"credentials": None})
        self.assertEqual((found.condition, api.tokens), ("healthy", {token}))

    @parameterized.parameters(("s-1", {"nodeIdPrefix": "s"}), ("request-0", {}))
    def test_a_slice_of_a_queued_multislice_request(self, name, prefix):
        request = queued("WAITING_FOR_RESOURCES") | {"name": "projects/p/queuedResources/request"}
        request["tpu"]["nodeSpec"] = [{"multisliceParams": {"nodeCount": 2} | prefix}]
        with api_server.serving([request]) as api:
            self.assertEqual(mt.cloud.status(name, **place(api)).condition, "starting")
            with self.assertRaisesRegex(mt.MorphtoolsError, "knows no TPU"):
                mt.cloud.status(f"{name[:-1]}2", **place(api))

    def test_missing_credentials_and_missing_client(self):
        with mock.patch.dict(os.environ, GOOGLE_APPLICATION_CREDENTIALS="absent.json"):
            status, text = run("tpu", "status", "n", "--zone", "z", "--project", "p")
            self.assertEqual((status, "gcloud auth application-default login" in text), (2, True))
            with mock.patch.dict(sys.modules, cloud_tpu_client=None):
                self.assertIn(
                    "morphtools[tpu]", run("tpu", "status", "n", "--zone", "z", "--project", "p")[1]
                )


class LocalTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        (["tensorflow"], "no TPU kernels.*tensorflow-tpu==2.20.0"),
        (["tensorflow", "tensorflow-tpu"], "overwrites it"),
        (["tensorflow-tpu"], "libtpu is missing"),
    )
    def test_tpu_vm_with_a_wrong_install(self, installed, message):
        self.enter_context(mock.patch.object(strategy, "_is_installed", installed.__contains__))
        self.enter_context(mock.patch.dict(os.environ))
        os.environ.pop("TPU_LIBRARY_PATH", None)
        self.enter_context(mock.patch("importlib.util.find_spec", return_value=None))
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.cloud.connect("local")

    def test_no_tpu_is_an_error_and_never_a_cpu(self):
        self.enter_context(mock.patch.object(strategy, "_check_local_install"))
        with self.assertRaisesRegex(mt.MorphtoolsError, "could not be started.*PLUGGABLE"):
            mt.cloud.connect("local")

    def test_devices(self):
        self.assertIs(mt.cloud.connect(), tf.distribute.get_strategy())
        self.assertEqual(mt.cloud.connect(devices="cpu").num_replicas_in_sync, 2)
        self.assertEndsWith(
            mt.cloud.connect(devices=["/CPU:1"]).extended.worker_devices[0], "CPU:1"
        )

    @parameterized.parameters(
        ({"devices": "GPU:7"}, "no device 'GPU:7'"),
        ({"zone": "z"}, "belong to a named TPU"),
        ({"tpu": "local", "devices": "CPU"}, "not both"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            mt.cloud.connect(**arguments)

    @parameterized.parameters("{oops", '{"cluster": {"worker": ["127.0.0.1:1"]}}')
    def test_bad_tf_config(self, text):
        self.enter_context(mock.patch.dict(os.environ, TF_CONFIG=text))
        with self.assertRaisesRegex(mt.MorphtoolsError, "TF_CONFIG cannot be read"):
            mt.cloud.connect()


if __name__ == "__main__":
    tf.test.main()
