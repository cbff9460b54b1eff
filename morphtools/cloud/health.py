"""Asks the Cloud TPU API how a named TPU is, and waits for it."""

import dataclasses
import datetime
import os
import time
from collections.abc import Callable
from typing import Any

from morphtools.cloud.credentials import default as default_credentials
from morphtools.errors import MorphtoolsError, check_amount

FORMAT, VERSION = "morphtools.tpu_status", 1

_DISCOVERY = "https://tpu.googleapis.com/$discovery/rest?version={apiVersion}"
_REQUEST_SECONDS, _FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 1.0, 30.0
# A TPU lists its symptoms for long after they have passed.
_RECENT = datetime.timedelta(minutes=10)
_ENDED_REQUESTS = ("FAILED", "SUSPENDED", "SUSPENDING")
_STOPPED = ("DELETING", "HIDDEN", "HIDING", "STOPPED", "STOPPING", "TERMINATED", *_ENDED_REQUESTS)
_GONE = ("preempted", "stopped")
# Symptoms of the TPU itself. The others are of the last job, and need not hold up the next.
_BLOCKING = frozenset({"MESH_BUILD_FAIL", "PROJECT_ABUSE"})
# By state or symptom. The first that applies is given, or else the advice for the condition.
_CAUSES = {
    "PROJECT_ABUSE": "Google has flagged the project for abuse. Ask its support.",
    "UNKNOWN": "A repair has failed. Delete it, and create it again.",
    **dict.fromkeys(_ENDED_REQUESTS, "Its queued resource has ended. Delete that, and ask again."),
    "WAITING_FOR_RESOURCES": "Its queued resource is waiting for capacity.",
    "MESH_BUILD_FAIL": "Its chips cannot find their neighbours. Restart it, or create it again.",
    "HBM_OUT_OF_MEMORY": "Lower the batch size. `morphtools tpu compile` says what fits in HBM.",
    "OUT_OF_MEMORY": "The runtime ran out of host memory. Cache, shuffle and prefetch less data.",
    "LOW_MEMORY": "The VM is low on memory. Cache, shuffle and prefetch less data.",
    "EXECUTE_TIMED_OUT": "A program timed out on it. Restart it if that happens again.",
}
_ADVICE = {
    "healthy": "",
    "preempted": "Create it again, and run the same command: it resumes from its last checkpoint.",
    "stopped": "Start it with `gcloud compute tpus tpu-vm start`, or create it again.",
    "out_of_memory": "Use less memory.",
    "starting": "Wait for it.",
    "unhealthy": "Wait for it, or restart it.",
}


@dataclasses.dataclass(frozen=True)
class Status:
    """How a TPU is.

    Attributes:
        condition: "healthy", "starting", "unhealthy", "preempted", "stopped" or "out_of_memory".
        state: As the API gives it, like `health`. Until there is a node, its queued resource's.
        symptoms: The types of those of the last ten minutes.
    """

    tpu: str
    condition: str
    state: str
    health: str
    symptoms: tuple[str, ...]

    @property
    def is_ready(self) -> bool:
        """Whether a job can start on it, whatever happened to the last one."""
        is_up = self.state == "READY" and self.health in ("HEALTHY", "HEALTH_UNSPECIFIED")
        return is_up and _BLOCKING.isdisjoint(self.symptoms)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `morphtools tpu status --json` prints."""
        return {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)

    def __str__(self) -> str:
        details = ", ".join([self.state, self.health, *self.symptoms])
        condition = self.condition.replace("_", " ")
        # What a stopped TPU last suffered from no longer matters.
        signs = [self.state, *(() if self.condition in _GONE else self.symptoms)]
        advice = next((_CAUSES[key] for key in _CAUSES if key in signs), _ADVICE[self.condition])
        return f"TPU {self.tpu!r} is {condition} ({details}). {advice}".strip()


class _TransientError(MorphtoolsError):
    """A failure that may be gone at the next try."""


class Node:
    """One named TPU. The zone and project default to those of this Compute Engine machine."""

    def __init__(
        self,
        tpu: str,
        zone: str | None = None,
        project: str | None = None,
        credentials: Any = None,
        discovery_url: str | None = None,
    ) -> None:
        try:
            from cloud_tpu_client import client
        except ImportError as error:
            raise MorphtoolsError(
                'A named TPU needs cloud-tpu-client: pip install "morphtools[tpu]".'
            ) from error
        self._name, self._client_class = tpu, client.Client
        if credentials is not None and not hasattr(credentials, "before_request"):
            raise MorphtoolsError(
                f"credentials must be of google-auth, found {type(credentials).__name__}."
            )
        self._credentials = default_credentials() if credentials is None else credentials
        self._url = discovery_url or os.environ.get("TPU_API_DISCOVERY_URL") or _DISCOVERY
        self._place = {"zone": zone, "project": project}

    def arguments(self, seconds: float = _REQUEST_SECONDS) -> dict[str, Any]:
        """Returns what a client or a cluster resolver needs, with requests that time out."""
        import google_auth_httplib2
        import httplib2
        from googleapiclient import discovery

        # The client's own service would use the deprecated v1 API, and fetch this for each request.
        plain = httplib2.Http(timeout=seconds)
        http = google_auth_httplib2.AuthorizedHttp(self._credentials, plain)
        document = self._url.format(api="tpu", apiVersion="v2")
        response, content = http.request(document)
        if response.status >= 400:
            raise discovery.HttpError(response, content, document)
        service = discovery.build_from_document(content.decode(), http=http)
        return dict(tpu=self._name, service=service, credentials=self._credentials, **self._place)

    def status(self) -> Status:
        """Asks once."""
        return self._look(_REQUEST_SECONDS)[0]

    def _look(self, seconds: float) -> tuple[Status, str | None]:
        """Returns the status and the runtime. `seconds` bounds the wait for each reply."""
        try:
            arguments = self.arguments(seconds)
            # The client fills in the zone and project, but reads neither runtime nor queue in v2.
            name = self._client_class(**arguments)._full_name()
            node = _node_or_request(arguments["service"].projects().locations(), name)
        except Exception as error:  # The libraries' failures share no base class.
            raise self._explain(error) from error
        now, symptoms = datetime.datetime.now(datetime.timezone.utc), node.get("symptoms") or ()
        recent = tuple(each["symptomType"] for each in symptoms if now - _time(each) < _RECENT)
        state = node.get("state") or "STATE_UNSPECIFIED"
        health = node.get("health") or "HEALTH_UNSPECIFIED"
        found = Status(self._name, "", state, health, recent)
        return dataclasses.replace(found, condition=_condition(found)), node.get("runtimeVersion")

    def wait(self, timeout: float, check_runtime: Callable[[str], None] | None = None) -> Status:
        """Asks until the TPU is ready, with growing pauses, for at most `timeout` seconds.

        `check_runtime` is given the node's runtime as soon as the API names one.
        """
        check_amount("timeout", timeout)
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        while True:
            # One look takes about four requests: a token, the API's description, node and queue.
            seconds = min(max((deadline - time.monotonic()) / 4, 0.5), _REQUEST_SECONDS)
            try:
                found, runtime = self._look(seconds)
                if runtime and check_runtime:
                    check_runtime(runtime)
                if found.is_ready:
                    return found
                is_lost = found.state == "UNKNOWN" or "PROJECT_ABUSE" in found.symptoms
                if is_lost or found.condition in _GONE:
                    raise MorphtoolsError(str(found))
                last = str(found)
            except _TransientError as error:
                last = str(error)
            if (left := deadline - time.monotonic()) <= 0:
                raise MorphtoolsError(
                    f"TPU {self._name!r} was not ready within {timeout:g} s. {last}"
                )
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _explain(self, error: BaseException) -> MorphtoolsError:
        from google.auth import exceptions

        while type(error) is ValueError and error.__context__ is not None:
            error = error.__context__
        code = getattr(getattr(error, "resp", None), "status", None)
        is_refused = isinstance(error, exceptions.RefreshError | exceptions.OAuthError)
        if is_refused or code in (401, 403):
            return MorphtoolsError(
                f"The credentials may not read TPU {self._name!r} ({code or error}). They need the "
                "role TPU Viewer, in a project where the Cloud TPU API is enabled."
            )
        if code is not None and code < 500 and code not in (408, 429):
            return MorphtoolsError(
                f"The API knows no TPU {self._name!r} in the zone {self._place['zone']} "
                f"of the project {self._place['project']} ({code}). Check all three."
            )
        is_placed = all(self._place.values())
        hint = "" if is_placed else " Outside Compute Engine, give zone and project."
        return _TransientError(f"The Cloud TPU API did not answer: {code or repr(error)}.{hint}")


def status(
    tpu: str,
    *,
    zone: str | None = None,
    project: str | None = None,
    credentials: Any = None,
    discovery_url: str | None = None,
) -> Status:
    """Returns how a named TPU is. The arguments are those of `connect`."""
    return Node(tpu, zone, project, credentials, discovery_url).status()


def _node_or_request(locations: Any, name: str) -> dict[str, Any]:
    """Returns a node, or else what its queued resource asks for, in the state of that request."""
    from googleapiclient import errors

    try:
        return locations.nodes().get(name=name).execute()
    except errors.HttpError as error:
        if error.resp.status != 404 or not hasattr(locations, "queuedResources"):
            raise
        missing = error
    parent, _, node_id = name.rpartition("/nodes/")
    queue, found = locations.queuedResources(), []
    request = queue.list(parent=parent)
    while request is not None:
        try:
            page = request.execute()
        except errors.HttpError as error:
            # Credentials that may not list the queue still tell that there is no such node.
            raise (missing if error.resp.status == 403 else error) from None
        found += [
            spec.get("node", {}) | {"state": each.get("state", {}).get("state")}
            for each in page.get("queuedResources", ())
            for spec in each.get("tpu", {}).get("nodeSpec", ())
            if node_id in _node_ids(spec, each.get("name", "").rpartition("/")[2])
        ]
        request = queue.list_next(request, page)
    if not found:
        raise missing
    # A request that has ended stays listed beside the one that replaces it.
    return min(found, key=lambda each: each["state"] in _STOPPED)


def _node_ids(spec: dict[str, Any], request_id: str) -> list[str]:
    """The slices of a multislice request are numbered, after its prefix or else its own id."""
    if (slices := spec.get("multisliceParams")) is None:
        return [spec.get("nodeId", "")]
    prefix = slices.get("nodeIdPrefix") or request_id
    return [f"{prefix}-{index}" for index in range(int(slices.get("nodeCount", 0)))]


def _time(symptom: dict[str, str]) -> datetime.datetime:
    # The API writes nanoseconds, which Python does not read.
    seconds = symptom.get("createTime", "1970-01-01T00:00:00")[:19]
    return datetime.datetime.fromisoformat(f"{seconds}+00:00")


def _condition(found: Status) -> str:
    if found.state == "PREEMPTED":
        return "preempted"
    if found.state in _STOPPED:
        return "stopped"
    if any("OUT_OF_MEMORY" in each for each in found.symptoms):
        return "out_of_memory"
    if found.is_ready and _CAUSES.keys().isdisjoint(found.symptoms):
        return "healthy"
    return "unhealthy" if found.state in ("READY", "REPAIRING", "UNKNOWN") else "starting"
