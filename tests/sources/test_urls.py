"""Images on a web server. A URL's secrets reach the server and appear nowhere else."""

import json
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler
from itertools import count

import pytest

from edgeboxes.annotations import read_annotations
from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs import StorageError, StorageOptions, parse_location, redact_url
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.lookup import fetch_keys
from tests.support.datasets import (
    list_entries,
    list_versions,
    read_contents,
    write_files,
)
from tests.support.loopback import LoopbackServer
from tests.support.offline import find_free_port
from tests.support.scripted_server import Response, ScriptedServer

# Each URL, and its key.
URLS = {
    "http://{}/a.jpg?token=hush": "http://{}/a.jpg",
    "http://{}/a b.jpg?token=hush": "http://{}/a b.jpg",
    'http://{}/a.jpg?name=o\'neil "jr"&sig=hush%2F%3D': "http://{}/a.jpg",
    "http://hush@{}/a.jpg": "http://{}/a.jpg",
    "http://me:hush@{}/a@2x.jpg": "http://{}/a@2x.jpg",
    "http://me:x/y?z#hush@{}/a.jpg": "http://{}/a.jpg",
    "http://me@example:x/hush@{}/a.jpg": "http://{}/a.jpg",
    "HTTP://{}/é.jpg?next=/.x/&hush#hush": "HTTP://{}/é.jpg",
}


def format_error_chain(error):
    """Return the messages of a traceback, without its source lines."""
    chain = [error, *([] if error.__suppress_context__ else [error.__context__]), error.__cause__]
    return "".join("".join(traceback.format_exception_only(link)) for link in chain)


@pytest.mark.parametrize("url", URLS)
def test_listed_secret_is_sent_and_never_shown(tmp_path, web, url):
    gone = url.replace(".jpg", "-gone.jpg")
    (tmp_path / "x.txt").write_text(f"{url}\n{gone}\n".format(web.host, web.host))
    source = open_source(tmp_path / "x.txt")
    contents, key = read_contents(source), URLS[url].format(web.host)
    assert contents.data == {key: b"image", key.replace(".jpg", "-gone.jpg"): "missing"}
    assert "hush" not in repr([contents, source, source.describe()])


@pytest.mark.parametrize("url", URLS)
def test_read_errors_omit_url_secrets(web, url):
    for host, status in [(web.host, 400), (web.host, 401), ("127.0.0.1:x", 0)]:
        web.status = status
        with pytest.raises(EdgeBoxesError) as caught:
            parse_location(url.format(host), StorageOptions(retry_timeout=0.01)).read()
        assert "hush" not in format_error_chain(caught.value)


@pytest.mark.parametrize("is_up", [True, False])
def test_outage_error_omits_url_secret(web, is_up):
    web.status, host = 503, web.host if is_up else f"127.0.0.1:{find_free_port()}"
    with pytest.raises(StorageError, match="503" if is_up else "Connection refused") as caught:
        parse_location(f"http://{host}/a b.jpg?hush", StorageOptions(retry_timeout=0.01)).read()
    assert "hush" not in format_error_chain(caught.value)


def test_signed_url_is_sent_once_and_unmodified(web):
    assert parse_location(f"http://{web.host}/a%2Fb 5%.jpg?sig=hush%2F%3d+x").read() == b"image"
    assert web.paths == ["/a%2Fb%205%25.jpg?sig=hush%2F%3d+x"]


def test_ranges_are_exact_when_server_ignores_range_header(web):
    location = parse_location(f"http://{web.host}/x?hush")
    for data in (b"", b"0", bytes(range(256)) * 2000):
        web.files["/x"] = data
        assert location.stat().size == len(data)
        for start, stop in [(0, 1), (2, 5), (7, None), (-3, None), (8, 10**7), (4, 4)]:
            assert location.get(start, stop)[:2] == (data[start:stop], len(data))


def test_relative_paths_inherit_query_of_web_list(web):
    web.files["/list.txt"] = b"a.jpg\nb.jpg?own=hush\n"
    source = open_source(f"http://{web.host}/list.txt?sig=hush")
    assert read_contents(source).data == {"a.jpg": b"image", "b.jpg": b"image"}
    assert "hush" not in repr(source.describe())


def test_url_within_other_text_is_rejected_without_its_secret(tmp_path):
    (tmp_path / "x.txt").write_text("url=http://127.0.0.1:1/a.jpg?hush\n")
    for address in (tmp_path / "x.txt", "zip::http://127.0.0.1/?hush", "http:/127.0.0.1/?hush"):
        with pytest.raises(UsageError, match="URL") as caught:
            open_source(address)
        assert "hush" not in format_error_chain(caught.value)


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("ftp://me:hu/sh@host/a", "ftp://host/a"),
        ("abfs://box@account.example/a?sig=hush", "abfs://box@account.example/a"),
        ("s3://bucket/a@2x?#.jpg", "s3://bucket/a@2x?#.jpg"),
        ("http://[::1]:80/a@2x.jpg", "http://[::1]:80/a@2x.jpg"),
        ("photos/what?.jpg", "photos/what?.jpg"),
    ],
)
def test_redact_url_keeps_public_parts_of_other_schemes(url, public):
    assert redact_url(url) == public


@pytest.mark.parametrize("password", ["hush", "x/hush", "12/hush", "x@y/?#hush"])
def test_endpoint_password_is_never_shown(password, monkeypatch):
    host = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:{password}@{host}")
    for endpoint in (None, f"me:{password}@{host}"):
        location = parse_location("s3://bucket/x", StorageOptions(endpoint, retry_timeout=0.01))
        with pytest.raises(StorageError, match=host) as caught:
            location.read()
        assert "hush" not in format_error_chain(caught.value) + repr(location)


def test_glob_lists_web_server_index(tmp_path):
    files = {"1.jpg": b"1", "a/2.jpg": b"22"}
    write_files(tmp_path / "photos", files)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with LoopbackServer(handler) as server:
        source = open_source(f"http://127.0.0.1:{server.server_port}/photos/**/*.jpg")
        assert read_contents(source).data == files


def echo_path(request):
    return Response(body=request.path.encode())


@pytest.fixture
def echo():
    """A server whose every image is its own request path."""
    with ScriptedServer(echo_path) as server:
        yield server


@pytest.fixture(params=["list", "coco"])
def open_urls(request, tmp_path):
    def open_urls(names, **options):
        file = tmp_path / ("x.txt" if request.param == "list" else "x.json")
        records = [{"id": index, "file_name": name} for index, name in enumerate(names)]
        file.write_text(
            "\n".join(names) if request.param == "list" else json.dumps({"images": records})
        )
        source = open_source(file, **options)
        if request.param == "coco":
            names = [image.file_name for image in read_annotations(file).images]
            assert names == list(list_versions(source))
        return source

    return open_urls


def test_urls_that_differ_in_query_or_final_slash_are_separate_images(echo, open_urls):
    paths = ["/img.php?id=11", "/img.php?id=22", "/p/1/", "/p/1", "/a.jpg", "/a.jpg?v=33"]
    paths += ["/get?token=44", "/get?token=55"]
    source = open_urls([echo.url + path for path in paths])
    data = read_contents(source).data
    assert list(data.values()) == [path.encode() for path in paths]
    assert not any(mark in key for key in data for mark in "?=")
    assert {image.key: image.data for image in fetch_keys(source.describe(), data)} == data


@pytest.mark.parametrize("path", ["img.php?n={}", "photo?id={}"])
def test_key_is_independent_of_other_urls_and_of_signature(echo, open_urls, path):
    def list_keys(ids, signature):
        urls = [f"{echo.url}/{path.format(n)}&Expires=1&X-Amz-Signature={signature}" for n in ids]
        return list(list_versions(open_urls(urls)))

    assert list_keys([1], "a") == list_keys([3, 2, 1], "b")[-1:] != list_keys([2], "a")


def test_lone_url_with_unknown_token_is_keyed_by_its_path(echo, open_urls):
    source = open_urls([f"{echo.url}/a.jpg?zz=1", f"{echo.url}/9f86?zz=2"])
    assert list(list_versions(source)) == [f"{echo.url}/a.jpg", f"{echo.url}/9f86"]


def test_relative_and_escaped_urls_are_resolved_and_then_redacted(echo, open_urls):
    host = echo.url.removeprefix("http://")
    expected = {
        "0.jpg?sig=hush": ("0.jpg", "/img/0.jpg?sig=hush"),
        "/1.jpg?hush": ("/1.jpg", "/img/1.jpg?hush"),
        "/img/2.jpg?sig=hush": ("/img/2.jpg", "/img/2.jpg?sig=hush"),
        f"//me:hush@{host}/3.jpg?sig=hush": (f"//{host}/3.jpg", "/3.jpg?sig=hush"),
        rf"http:\/\/{host}\/4.jpg?sig=hush\/\u0026a=1": (
            f"{echo.url}/4.jpg",
            "/4.jpg?sig=hush/&a=1",
        ),
        r"d\/5.jpg?sig=hush//x": ("d/5.jpg", "/img/d/5.jpg?sig=hush//x"),
    }
    source = open_urls(list(expected), image_root=f"{echo.url}/img")
    assert read_contents(source).data == {key: path.encode() for key, path in expected.values()}
    assert "hush" not in repr([list_versions(source), source.describe()])


def test_signed_relative_url_under_local_root_is_redacted(tmp_path, open_urls):
    write_files(tmp_path, {"a.jpg": b"a"})
    contents = read_contents(
        open_urls(["a.jpg", "b.jpg?sig=hush", "//me:hush@host/c.jpg?sig=hush"])
    )
    assert contents.data == {"a.jpg": b"a", "b.jpg": "missing", "//host/c.jpg": "missing"}
    assert "hush" not in repr(contents)


def test_any_error_of_one_url_is_a_failed_row(open_urls):
    statuses = [500, 302, 400, 405, 429, 451, 503]

    def respond(request):
        status = 200 if request.path.endswith("jpg") else int(request.path[1:])
        return Response(status, b"x", {"Location": request.path})  # 302 is a redirect loop.

    with ScriptedServer(respond) as server:
        dead_urls = [f"{server.url}/{status}" for status in statuses]
        dead_urls += [
            f"http://127.0.0.1:{find_free_port()}/a.jpg",
            "htp://a/b.jpg",
            "http://[/a.jpg",
        ]
        source = open_urls([*dead_urls, f"{server.url}/a.jpg"])
        assert list(read_contents(source).data.values()) == ["unavailable"] * 10 + [b"x"]
        assert list(source.fetch_versions(list_entries(source))) == [""] * 10 + ["1-"]


def test_outage_of_web_server_fails_no_image(open_urls):
    with ScriptedServer(echo_path) as server:
        urls = [f"{server.url}/{index}.jpg" for index in range(4)]
        source = open_urls(urls, storage_options=StorageOptions(retry_timeout=0.2))
        server.respond = lambda _: Response(503)
        with pytest.raises(StorageError, match="503"):
            read_contents(source)

        # An outage that outlasts the retries of one object, and ends within the retry timeout.
        server.respond = echo_path
        source = open_urls(urls)
        requests = count()
        server.respond = lambda _: Response(503 if next(requests) < 100 else 200, b"x")
        assert read_contents(source).data == dict.fromkeys(urls, b"x")
