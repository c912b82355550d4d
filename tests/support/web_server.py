"""A web server on loopback that requires a secret."""

import base64
from http.server import BaseHTTPRequestHandler
from typing import Any

from tests.support.loopback import LoopbackServer


class WebServer(LoopbackServer):
    """Serves requests with `hush` in their URL or credentials. A path with `gone` in it is missing.

    Like many servers, it ignores ranges. `paths` records the requests.
    """

    def __init__(self) -> None:
        super().__init__(_Handler)
        self.host, self.status = f"127.0.0.1:{self.server_port}", 200
        self.files: dict[str, bytes] = {}
        self.paths: list[str] = []


class _Handler(BaseHTTPRequestHandler):
    server: WebServer

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        credentials = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        is_allowed = "hush" in self.path + credentials.decode() or self.path.startswith("/open/")
        status = self.server.status if is_allowed and not self.path.endswith("/") else 403
        body = self.server.files.get(self.path.partition("?")[0], b"image")
        self.send_response(404 if "gone" in self.path else status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
