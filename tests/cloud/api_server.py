"""A loopback server that answers as the Cloud TPU API v2 is documented to."""

import contextlib
import datetime
import http.server
import json
import socket
import threading
import time
import urllib.parse
from unittest import mock

NODE = "/v2/projects/p/locations/z/nodes/n"
QUEUE = "/v2/projects/p/locations/z/queuedResources"
_STATUSES = {
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def _description(root):
    name = {"type": "string", "location": "path", "required": True}
    get = {
        "id": "tpu.projects.locations.nodes.get",
        "path": "v2/{+name}",
        "httpMethod": "GET",
        "parameters": {"name": name | {"pattern": "^projects/[^/]+/locations/[^/]+/nodes/[^/]+$"}},
        "parameterOrder": ["name"],
        "response": {"$ref": "Node"},
    }
    token = {"type": "string", "location": "query"}
    listing = {
        "id": "tpu.projects.locations.queuedResources.list",
        "path": "v2/{+parent}/queuedResources",
        "httpMethod": "GET",
        "parameters": {"parent": name, "pageToken": token},
        "parameterOrder": ["parent"],
        "response": {"$ref": "Page"},
    }
    kinds = {"nodes": {"methods": {"get": get}}, "queuedResources": {"methods": {"list": listing}}}
    resource = {"resources": kinds}
    for level in ("locations", "projects"):
        resource = {"resources": {level: resource}}
    schemas = {"Node": {"id": "Node", "type": "object", "properties": {}}}
    schemas["Page"] = {"id": "Page", "type": "object", "properties": {"nextPageToken": token}}
    return {
        "name": "tpu",
        "version": "v2",
        "rootUrl": root,
        "servicePath": "",
        "schemas": schemas,
    } | resource


def _timestamp(age):
    """Dates an event when it is sent, since a test may run long after its parameters were made."""
    return f"{datetime.datetime.now(datetime.timezone.utc) - age:%Y-%m-%dT%H:%M:%S}.123456789Z"


class Api(http.server.ThreadingHTTPServer):
    """Each look at the TPU gets the next reply, and the last one repeats.

    A reply is a node, an HTTP status, or a float of seconds for which to stay silent. A list
    stands for no node, and holds the queued resources, which are sent one to a page.
    """

    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.looks, self.tokens = replies, [], set()
        self.root = f"http://127.0.0.1:{self.server_port}/"
        self.discovery_url = self.root + "$discovery/rest?version={apiVersion}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith(":generateAccessToken"):
            token = f"impersonated by {self.headers['Authorization']}"
            return self._send(200, {"accessToken": token, "expireTime": "2999-01-01T00:00:00Z"})
        self._send(200, {"access_token": "granted", "expires_in": 3600, "token_type": "Bearer"})

    def do_GET(self):
        api = self.server
        if self.path == "/$discovery/rest?version=v2":
            api.looks.append(time.monotonic())
            return self._send(200, _description(api.root))
        api.tokens.add(self.headers["Authorization"])
        reply = api.replies[min(len(api.looks), len(api.replies)) - 1]
        path, _, query = self.path.partition("?")
        if path == QUEUE:
            queue = reply if isinstance(reply, list) else []
            at = int(dict(urllib.parse.parse_qsl(query)).get("pageToken", 0))
            more = {"nextPageToken": str(at + 1)} if at + 1 < len(queue) else {}
            return self._send(200, {"queuedResources": queue[at : at + 1]} | more if queue else {})
        reply = reply if path == NODE and not isinstance(reply, list) else 404
        if isinstance(reply, float):
            return time.sleep(reply)
        if isinstance(reply, int):
            return self._send(reply, {"error": {"code": reply, "status": _STATUSES[reply]}})
        endpoints = [{"ipAddress": "127.0.0.1", "port": 8470 + host} for host in range(2)]
        return self._send(200, {"name": NODE[4:], "networkEndpoints": endpoints} | reply)

    def _send(self, status, content):
        body = json.dumps(content, default=_timestamp).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def only_loopback():
    """Fails a test whose libraries look up any other host, before they do."""
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"A test must not reach {host}."
        return look_up(host, *args, **kwargs)

    return mock.patch.object(socket, "getaddrinfo", guarded)


@contextlib.contextmanager
def serving(*replies):
    with Api(replies) as api:
        threading.Thread(target=api.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield api
        finally:
            api.shutdown()
