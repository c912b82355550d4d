"""An HTTP proxy on loopback that makes an S3 server slow or faulty."""

import http.client
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from tests.support.loopback import LoopbackServer
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY, sign_headers

ERRORS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "forbidden": (403, "AccessDenied"),
    "archived": (403, "InvalidObjectState"),
    "expired": (400, "ExpiredToken"),
    "missing": (404, "NoSuchKey"),
    "precondition": (412, "PreconditionFailed"),
    "not-implemented": (501, "NotImplemented"),
}
# `truncate` sends half the body, `stall` does so and then hangs, `hang` never responds, `drop`
# closes the connection, and `drop-response` closes it after the server has handled the request.
FAULTS = {*ERRORS, "truncate", "stall", "hang", "drop", "drop-response"}

CONDITIONS = ("If-Match", "If-None-Match")
# For each emulated service, its fault for a request's headers.
STORES: dict[str, Callable[[Message], object]] = {
    "amazon": lambda request_headers: None,
    "b2": lambda request_headers: (
        any(name in request_headers for name in CONDITIONS) and "not-implemented"
    ),
    "ceph": lambda request_headers: '"' in request_headers.get("If-Match", "") and "precondition",
    "directory-bucket": lambda request_headers: (
        "Content-MD5" in request_headers and "not-implemented"
    ),
    "get-object-only": lambda request_headers: None,  # 403 for a listing or a missing key.
    "ignores-conditions": lambda request_headers: None,
    "requester-pays": lambda request_headers: (
        request_headers["x-amz-request-payer"] != "requester" and "forbidden"
    ),
}
SESSION_XML = (
    f"<CreateSessionResult><Credentials><AccessKeyId>{ACCESS_KEY}</AccessKeyId>"
    f"<SecretAccessKey>{SECRET_KEY}</SecretAccessKey><SessionToken>session</SessionToken>"
    "<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
).encode()


class Request(NamedTuple):
    method: str
    path: str  # Unescaped, with the bucket and the query.


@dataclass
class Rule:
    fault: str
    method: str | None
    path: str
    times: float
    every: int
    until: float
    match_count: int = 0
    hits: int = 0


class FaultProxy:
    """Forwards to `upstream`. `latency` is added to each request, and `requests` records them."""

    def __init__(self, upstream: str, latency: float = 0.0) -> None:
        self.upstream = urlsplit(upstream).netloc
        self.latency = latency
        self.store = "amazon"
        self.requests: list[Request] = []
        # Called with each request before it is handled, to act at an exact moment.
        self.on_request: Callable[[Request], object] = lambda request: None
        self.closing = threading.Event()
        self._rules: list[Rule] = []
        self._lock = threading.Lock()
        self._server = _Server(_Handler)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        self._server.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self._server.__exit__()

    def inject_fault(
        self,
        fault: str,
        *,
        method: str | None = None,
        path: str = "",
        times: float = float("inf"),
        every: int = 1,
        seconds: float = float("inf"),
    ) -> Rule:
        """Apply `fault` to every n-th request whose path contains `path`. See the rule's `hits`."""
        if fault not in FAULTS:
            raise ValueError(f"unknown fault {fault!r}")
        rule = Rule(fault, method, path, times, every, time.monotonic() + seconds)
        self._rules.append(rule)
        return rule

    def emulate_store(self, store: str) -> None:
        """Behave like one of `STORES`, as its documentation or its users describe it."""
        if store not in STORES:
            raise ValueError(f"unknown store {store!r}")
        self.store = store

    def start_outage(self, seconds: float = float("inf")) -> Rule:
        return self.inject_fault("drop", seconds=seconds)

    def clear_faults(self) -> None:
        self._rules = []

    def get_fault(self, request: Request) -> str | None:
        with self._lock:
            self.requests.append(request)
            for rule in self._rules:
                is_active = rule.hits < rule.times and time.monotonic() < rule.until
                if (
                    is_active
                    and rule.method in (None, request.method)
                    and rule.path in request.path
                ):
                    rule.match_count += 1
                    if (rule.match_count - 1) % rule.every == 0:
                        rule.hits += 1
                        return rule.fault
        return None


class _Server(LoopbackServer):
    request_queue_size = 256
    proxy: FaultProxy

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Tests kill clients and stop servers on purpose.
        if not isinstance(sys.exception(), OSError | http.client.HTTPException):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def setup(self) -> None:
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.proxy.upstream)

    def finish(self) -> None:
        self.upstream.close()
        super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def relay_request(self) -> None:
        proxy = self.server.proxy
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        request = Request(self.command, unquote(self.path))
        proxy.on_request(request)
        fault = "drop" if len(body) < length else proxy.get_fault(request)
        fault = fault or str(STORES[proxy.store](self.headers) or "") or None
        time.sleep(proxy.latency)
        if request.path.endswith("?session"):  # A directory bucket's first request.
            return self.send_reply(200, [("Content-Length", str(len(SESSION_XML)))], SESSION_XML)
        if fault in ERRORS:
            return self.send_fault(fault)
        if fault not in ("hang", "drop"):
            status, headers, content = self.forward_request(body)
            is_hidden = status == 404 or "list-type" in request.path
            if is_hidden and proxy.store == "get-object-only":
                return self.send_fault("forbidden")
            if fault is None:
                return self.send_reply(status, headers, content)
            if fault != "drop-response":
                self.send_reply(status, headers, content[: len(content) // 2])
        if fault in ("hang", "stall"):
            proxy.closing.wait()
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay_request

    def send_fault(self, fault: str) -> None:
        status, code = ERRORS[fault]
        xml = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send_reply(status, [("Content-Length", str(len(xml)))], xml)

    def forward_request(self, body: bytes) -> tuple[int, list[tuple[str, str]], bytes]:
        # The Host header is passed on, since the request's signature covers it.
        request_headers = {
            name: value for name, value in self.headers.items() if name.lower() != "expect"
        }
        if self.server.proxy.store == "ignores-conditions":
            request_headers = {
                name: value
                for name, value in request_headers.items()
                if name.title() not in CONDITIONS
            }
        if self.server.proxy.store in ("ignores-conditions", "directory-bucket"):
            request_headers = sign_headers(self.command, self.path, request_headers, body)
        self.upstream.request(self.command, self.path, body or None, request_headers)
        response = self.upstream.getresponse()
        content = response.read()
        if response.status >= 300:
            self.upstream.close()  # The server may not have read the body.
        hop_headers = ("connection", "transfer-encoding")
        headers = [pair for pair in response.getheaders() if pair[0].lower() not in hop_headers]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(content))))
        return response.status, headers, content

    def send_reply(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
