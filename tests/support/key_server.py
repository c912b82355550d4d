"""An S3 server that only lists, so that it can serve millions of keys quickly."""

import threading
import time
from bisect import bisect_left, bisect_right
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlsplit

from tests.support.loopback import LoopbackServer

ITEM = (
    "<Contents><Key>{}</Key><LastModified>2024-01-01T00:00:00.000Z</LastModified>"
    "<ETag>&quot;9b2cf535f27731c974343645a3985328&quot;</ETag><Size>90000</Size>"
    "<StorageClass>STANDARD</StorageClass></Contents>"
)


class KeyServer(LoopbackServer):
    """Serves ListObjectsV2 for any bucket from `keys`, after `latency` seconds."""

    request_queue_size = 64

    def __init__(self, keys: list[str], latency: float = 0.0) -> None:
        super().__init__(_Handler)
        self.keys, self.latency = sorted(keys), latency
        self.items = [ITEM.format(quote_plus(key, safe="/")).encode() for key in self.keys]
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.requests = self.keys_sent = self.concurrency = self.max_concurrency = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: KeyServer

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        prefix = query.get("prefix", "")
        first = max(
            bisect_left(server.keys, prefix),
            bisect_right(server.keys, query.get("start-after", "")),
            int(query.get("continuation-token", 0)),
        )
        end = bisect_left(server.keys, prefix + "\U0010ffff")
        stop = max(min(first + int(query.get("max-keys", 1000)), end), first)
        with server.lock:
            server.requests += 1
            server.keys_sent += stop - first
            server.concurrency += 1
            server.max_concurrency = max(server.max_concurrency, server.concurrency)
        time.sleep(server.latency)
        with server.lock:
            server.concurrency -= 1
        head = (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<EncodingType>url</EncodingType><IsTruncated>{str(stop < end).lower()}</IsTruncated>"
            f"<NextContinuationToken>{stop}</NextContinuationToken>"
        )
        body = b"".join([head.encode(), *server.items[first:stop], b"</ListBucketResult>"])
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
