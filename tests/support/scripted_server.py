"""An HTTP server on loopback whose responses a test computes."""

import sys
from collections.abc import Callable, Iterable, Mapping
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from tests.support.loopback import LoopbackServer


class Request(NamedTuple):
    method: str
    path: str  # As it was sent, with the query.
    headers: Message


class Response(NamedTuple):
    status: int = 200
    body: bytes | Iterable[bytes] = b""  # Chunks are sent without Content-Length.
    headers: Mapping[str, str] = {}


class ScriptedServer(LoopbackServer):
    """Calls `respond` for each request, and records it in `requests`."""

    request_queue_size = 128

    def __init__(self, respond: Callable[[Request], Response]) -> None:
        super().__init__(_Handler)
        self.respond = respond
        self.requests: list[Request] = []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Clients abandon responses on purpose.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: ScriptedServer

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def send_scripted_response(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers)
        self.server.requests.append(request)
        status, body, headers = self.server.respond(request)
        self.send_response(status)
        if isinstance(body, bytes):
            headers, body = {"Content-Length": str(len(body)), **headers}, [body]
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in body if self.command != "HEAD" else ():
            self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = do_CONNECT = send_scripted_response


def make_xml_error(status: int, code: str, message: str = "") -> Response:
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(status, body.encode(), {"Content-Type": "application/xml"})
