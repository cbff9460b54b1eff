"""A loopback server that answers as the Cloud TPU API v2 is documented to."""

import contextlib
import http.server
import json
import socket
import threading
import time
from unittest import mock

NODE = "/v2/projects/p/locations/z/nodes/n"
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
    resource = {"methods": {"get": get}}
    for level in ("nodes", "locations", "projects"):
        resource = {"resources": {level: resource}}
    schemas = {"Node": {"id": "Node", "type": "object", "properties": {}}}
    return {
        "name": "tpu",
        "version": "v2",
        "rootUrl": root,
        "servicePath": "",
        "schemas": schemas,
    } | resource


class Api(http.server.ThreadingHTTPServer):
    """Each look at the TPU gets the next reply, and the last one repeats.

    A reply is a node, an HTTP status, or a float of seconds for which to stay silent.
    """

    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.looks, self.tokens = replies, [], set()
        self.root = f"http://127.0.0.1:{self.server_port}/"
        self.discovery_url = self.root + "$discovery/rest?version={apiVersion}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._send(200, {"access_token": "granted", "expires_in": 3600, "token_type": "Bearer"})

    def do_GET(self):
        api = self.server
        if self.path == "/$discovery/rest?version=v2":
            api.looks.append(time.monotonic())
            return self._send(200, _description(api.root))
        api.tokens.add(self.headers["Authorization"])
        reply = api.replies[min(len(api.looks), len(api.replies)) - 1]
        reply = reply if self.path.partition("?")[0] == NODE else 404
        if isinstance(reply, float):
            return time.sleep(reply)
        if isinstance(reply, int):
            return self._send(reply, {"error": {"code": reply, "status": _STATUSES[reply]}})
        endpoints = [{"ipAddress": "127.0.0.1", "port": 8470 + host} for host in range(2)]
        return self._send(200, {"name": NODE[4:], "networkEndpoints": endpoints} | reply)

    def _send(self, status, content):
        body = json.dumps(content).encode()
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
