"""HTTP: proxies, redirects, retries and size limits."""

import base64
import itertools
import threading
import time
import tracemalloc
from collections import Counter
from email.utils import formatdate

import pytest

from edgeboxes.fs import (
    ObjectError,
    PermanentStorageError,
    StorageError,
    StorageOptions,
    http,
    parse_location,
    retry,
)
from edgeboxes.fs.errors import RetryableError, parse_error_response
from tests.support.scripted_server import Response, ScriptedServer, make_xml_error


@pytest.fixture
def server():
    retry.get_host_state.cache_clear()  # An earlier test's server may have had the same port.
    with ScriptedServer(lambda _: Response(200, b"image")) as server:
        yield server


@pytest.fixture
def sleeps(monkeypatch):
    """The durations that `retry` sleeps for, on a clock that only those sleeps advance."""
    durations = []

    class Clock:
        sleep = durations.append

        def monotonic():
            return sum(durations)

    monkeypatch.setattr(retry, "time", Clock)
    monkeypatch.setattr(retry.HostState, "last_success_on_any_host", -1)
    return durations


def test_read_and_listing_use_http_proxy_unless_no_proxy_matches(server, monkeypatch):
    with ScriptedServer(lambda _: Response(200, b"proxied")) as proxy:
        monkeypatch.delenv("http_proxy", raising=False)
        monkeypatch.setenv("HTTP_PROXY", f"http://me:password@{proxy.host}")
        monkeypatch.setenv("no_proxy", "localhost")
        assert parse_location(f"{server.url}/a.jpg").read() == b"proxied"
        assert list(parse_location(f"{server.url}/photos/").list_children()) == []
        assert server.requests == []
        assert proxy.requests[0].path == f"{server.url}/a.jpg"
        credentials = proxy.requests[0].headers["Proxy-Authorization"].split()[1]
        assert base64.b64decode(credentials) == b"me:password"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert parse_location(f"{server.url}/a.jpg").read() == b"image"


def test_https_proxy_receives_connect_and_its_password_is_not_shown(server, monkeypatch):
    with ScriptedServer(lambda _: Response(407)) as proxy:
        monkeypatch.delenv("https_proxy", raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"me:hush@{proxy.host}")
        monkeypatch.setenv("no_proxy", "localhost")
        with pytest.raises(PermanentStorageError, match="407") as caught:
            parse_location(f"https://{server.host}/a.jpg").read()
    assert [request[:2] for request in proxy.requests] == [("CONNECT", server.host)]
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("is_absolute", [True, False])
def test_redirect_target_keeps_its_escapes(server, is_absolute):
    target = "/a%2Fb c%7E.jpg?Signature=x%2F%3d~&Policy=%2b"
    redirect = Response(302, headers={"Location": server.url * is_absolute + target})
    server.respond = lambda request: redirect if request.path == "/x" else Response(200, b"image")
    assert parse_location(f"{server.url}/x").read() == b"image"
    assert server.requests[1].path == target.replace(" ", "%20")


def test_redirect_to_another_origin_keeps_range_and_drops_authorization(server):
    with ScriptedServer(lambda _: Response(307, headers={"Location": server.url})) as first:
        assert parse_location(f"http://me:hush@{first.host}/x").read(1, 3) == b"ma"
    assert "Authorization" in first.requests[0].headers
    assert "Authorization" not in server.requests[0].headers
    assert server.requests[0].headers["Range"] == "bytes=1-2"


@pytest.mark.parametrize(
    ("status", "request_count"),
    [(400, 1), (405, 1), (451, 1), (429, 4), (500, 4), (503, 4), (302, 11)],
)
def test_short_retries_fail_within_half_a_second(server, sleeps, status, request_count):
    server.respond = lambda _: Response(status, headers={"Location": "/x?sig=hush"})
    with pytest.raises(StorageError, match=f"/x: the server returned {status}"):
        parse_location(f"{server.url}/x").with_short_retries().read()
    assert len(server.requests) == request_count and sum(sleeps) < 0.5


def test_short_retries_are_longer_only_where_retries_mostly_succeed(server, sleeps):
    counts = Counter()

    def fail_first_requests(request):
        counts[request.path] += 1
        return Response(503 if counts[request.path] <= int(request.path[1:]) else 200, b"image")

    server.respond = fail_first_requests
    root = parse_location(server.url).with_short_retries()
    with pytest.raises(StorageError):
        (root / "6").read()
    assert (root / "1").read() == b"image"
    with pytest.raises(StorageError):  # One success does not outweigh one failure.
        (root / "5").read()
    assert (root / "2").read() == (root / "3").read() == (root / "7").read() == b"image"


@pytest.mark.parametrize("is_network_up", [True, False])
def test_host_that_times_out_is_skipped_only_if_another_host_responds(sleeps, is_network_up):
    host, attempts = retry.HostState(), []

    def time_out():
        attempts.append(1)
        sleeps.append(5)
        if is_network_up:
            retry.call_with_retries(lambda: None, "read y", retry.HostState(), 120)
        raise RetryableError("connection timeout")

    for _ in range(3):
        with pytest.raises(StorageError, match="cannot read x: connection timeout"):
            retry.call_with_retries(time_out, "read x", host, 120, max_attempts=4)
    assert len(attempts) == (1 if is_network_up else 3)


@pytest.mark.parametrize(("header", "expected_delay"), [("60", 60), ("86400", 120)])
def test_retry_after_delays_retry_up_to_retry_timeout(server, sleeps, header, expected_delay):
    responses = iter([Response(429, headers={"Retry-After": header}), Response(200, b"image")])
    server.respond = lambda _: next(responses)
    assert parse_location(f"{server.url}/x").with_short_retries().read() == b"image"
    assert sum(sleeps) == pytest.approx(expected_delay)


def test_retry_after_pauses_other_urls_of_the_host(server, sleeps):
    server.respond = lambda _: Response(503, headers={"Retry-After": "60"})
    with pytest.raises(StorageError, match="attempt 2"):
        parse_location(f"{server.url}/x").with_short_retries().read()
    sleeps_before = sum(sleeps)
    server.respond = lambda _: Response(200, b"image")
    assert parse_location(f"{server.url}/y").read() == b"image"
    assert sum(sleeps) - sleeps_before == pytest.approx(60)


def test_retry_after_accepts_a_date_and_ignores_other_text():
    date = formatdate(time.time() + 3600, usegmt=True)
    assert parse_error_response(429, {"retry-after": date}).retry_after == pytest.approx(3600, 0.05)
    for text in ("soon", "-1", "nan", ""):
        assert parse_error_response(429, {"retry-after": text}).retry_after == 0


def test_endless_response_is_too_large_and_is_not_buffered(server, monkeypatch):
    monkeypatch.setattr(http, "MAX_UNSIZED_BYTES", 32 << 20)
    server.respond = lambda _: Response(200, itertools.repeat(bytes(1 << 16)))
    location = parse_location(f"{server.url}/x")
    with pytest.raises(ObjectError, match="exceeds the limit of 1,000"):
        location.get(limit=1000)
    tracemalloc.start()
    try:
        for operation in (location.stat, lambda: location.read(0, 100)):
            with pytest.raises(ObjectError, match="no Content-Length") as caught:
                operation()
            assert caught.value.kind == "too-large"
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_response_that_trickles_forever_fails(server):
    finished = threading.Event()
    server.respond = lambda _: Response(200, iter(lambda: finished.wait(0.01) or b"x", True))
    with pytest.raises(StorageError, match="slower than"):
        parse_location(f"{server.url}/x", StorageOptions(timeout=0.2, retry_timeout=0.01)).read()
    finished.set()


def test_ranges_are_exact_without_content_length(server):
    data = bytes(range(256)) * 2000
    server.respond = lambda _: Response(200, [data[:1000], data[1000:]])
    location = parse_location(f"{server.url}/x")
    for start, stop in [(0, None), (0, 1), (990, 300_000), (7, None), (-3, None), (10**7, None)]:
        assert location.get(start, stop)[:2] == (data[start:stop], len(data))


def test_error_shows_message_of_signed_urls_server_without_the_signature(server):
    server.respond = lambda _: make_xml_error(403, "AccessDenied", "Signature hush has expired")
    with pytest.raises(ObjectError, match=r"403 AccessDenied: Signature \*\*\* has expired"):
        parse_location(f"{server.url}/x?s=hush").read()
