"""gcsfs, adlfs and huggingface_hub, each against a loopback server that speaks its protocol."""

import json
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest

from edgeboxes.fs import ObjectError, PermanentStorageError, hub, parse_location
from edgeboxes.utils.prefetch import prefetch_map
from tests.support.images import make_jpeg
from tests.support.scripted_server import Response, ScriptedServer, make_xml_error

FILES = {f"photos/{index} é.jpg": make_jpeg(index, 32, 32) for index in range(40)}
SAS_TOKEN = "sv=2024-11-04&sig=hush%2Fhush%3D"
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def make_json_response(value, status=200):
    return Response(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def respond_as_gcs(request):
    def describe(name):
        return {"kind": "storage#object", "name": name, "size": len(FILES[name]), "etag": "CAE="}

    url = urlsplit(request.path)
    name = unquote(url.path.partition("/o/")[2])
    if not name:
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        return make_json_response({"items": [describe(n) for n in FILES if n.startswith(prefix)]})
    if name not in FILES:
        return Response(404)
    is_download = "alt=media" in url.query
    return Response(200, FILES[name]) if is_download else make_json_response(describe(name))


def respond_as_azure(request):
    url = urlsplit(request.path)
    query, name = parse_qs(url.query), unquote(url.path).removeprefix("/box").lstrip("/")
    if query.get("sig") != ["hush/hush="]:
        return Response(403, headers={"x-ms-error-code": "AuthenticationFailed"})
    if "comp" in query:
        blobs = "".join(
            f"<Blob><Name>{name}</Name><Properties><Etag>0x1</Etag><BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{len(data)}</Content-Length></Properties><Metadata/></Blob>"
            for name, data in FILES.items()
            if name.startswith(query.get("prefix", [""])[0])
        )
        body = (
            f'<EnumerationResults ContainerName="box"><Blobs>{blobs}</Blobs></EnumerationResults>'
        )
        return Response(200, body.encode(), {"Content-Type": "application/xml"})
    if name not in FILES:
        return Response(404, headers={"x-ms-error-code": "BlobNotFound"})
    size = len(FILES[name])
    headers = {"ETag": '"0x1"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
    if request.method == "HEAD":
        return Response(200, FILES[name], headers)
    last = min(int(request.headers["x-ms-range"].rpartition("-")[2]), size - 1)
    return Response(
        206, FILES[name][: last + 1], headers | {"Content-Range": f"bytes 0-{last}/{size}"}
    )


def respond_as_hub(request):
    path = unquote(urlsplit(request.path).path)
    if "/tree/" in path:
        return make_json_response(
            [{"type": "file", "path": n, "size": len(FILES[n]), "oid": "a1"} for n in FILES]
        )
    if path.startswith("/api/"):
        return make_json_response({"id": "org/name"})
    name = path.partition("/resolve/main/")[2]
    return Response(200, FILES[name]) if name in FILES else Response(404)


@pytest.fixture
def gs(monkeypatch):
    core = pytest.importorskip("gcsfs.core")
    # The default subclass would also ask Google's gRPC endpoint for the bucket's layout.
    fsspec.register_implementation("gs", core.GCSFileSystem, clobber=True)
    with ScriptedServer(respond_as_gcs) as server:
        config = {"token": "anon", "project": "test", "endpoint_url": server.url}
        monkeypatch.setitem(fsspec.config.conf, "gs", config)
        yield server, parse_location("gs://box/photos")


@pytest.fixture
def abfs(monkeypatch):
    pytest.importorskip("adlfs")
    from azure.storage.blob.aio import BlobServiceClient

    initialize = BlobServiceClient.__init__

    def initialize_without_tls(client, account_url, **options):
        initialize(client, account_url.replace("https:", "http:"), **options)

    monkeypatch.setattr(BlobServiceClient, "__init__", initialize_without_tls)
    with ScriptedServer(respond_as_azure) as server:
        # Without `anon`, adlfs would look for credentials at the instance metadata address.
        config = {"account_host": server.host, "anon": True}
        monkeypatch.setitem(fsspec.config.conf, "abfs", config)
        yield server, parse_location(f"abfs://box@account.dfs.core.windows.net/photos?{SAS_TOKEN}")


@pytest.fixture
def hf(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)  # The environment may set it.
    hub._create_client.cache_clear()
    with ScriptedServer(respond_as_hub) as server:
        config = {"endpoint": server.url, "token": "hf_hushhush"}
        monkeypatch.setitem(fsspec.config.conf, "hf", config)
        yield server, parse_location("hf://datasets/org/name/photos")


@pytest.mark.parametrize("scheme", ["gs", "abfs", "hf"])
def test_listed_image_takes_one_request(request, scheme):
    server, directory = request.getfixturevalue(scheme)
    files = list(directory.walk())
    server.requests.clear()

    def get_listed(info):
        return (directory / info.name).get(limit=10_000, listed_version=info.version)

    blobs = list(prefetch_map(get_listed, files, depth=32))
    assert len(server.requests) == len(FILES) == len(blobs)
    for info, blob in zip(files, blobs, strict=True):
        assert blob == (FILES[f"photos/{info.name}"], info.size, info.version)


@pytest.mark.parametrize("scheme", ["gs", "abfs", "hf"])
def test_get_returns_current_version_when_listed_size_is_stale(request, scheme):
    _, directory = request.getfixturevalue(scheme)
    info = next(directory.walk())
    assert (directory / info.name).get(listed_version="3-old")[1:] == info[1:]
    assert not (directory / "absent.jpg").exists()


@pytest.mark.parametrize("scheme", ["gs", "abfs", "hf"])
def test_second_listing_is_not_served_from_cache(request, scheme, monkeypatch):
    _, directory = request.getfixturevalue(scheme)
    file_count = len(list(directory.walk()))
    monkeypatch.setitem(FILES, "photos/new.jpg", b"new")
    assert len(list(directory.walk())) == file_count + 1


@pytest.mark.parametrize("scheme", ["gs", "abfs", "hf"])
def test_run_takes_one_request_per_image(request, scheme, cli, tmp_path):
    server, directory = request.getfixturevalue(scheme)
    url = directory.origin.redacted + directory.origin.query
    assert "hush" not in cli("run", url, tmp_path / "out")
    assert len(cli.computed_keys) == len(FILES)
    assert len(server.requests) <= len(FILES) + 10  # Listings and one canary.


def test_hub_threads_share_one_listing(hf):
    server, directory = hf
    names = [name.removeprefix("photos/") for name in FILES]
    blobs = prefetch_map(lambda name: (directory / name).get(), names, depth=32)
    assert [blob.data for blob in blobs] == list(FILES.values())
    assert sum(request.path.startswith("/api/") for request in server.requests) == 2
    assert all(r.headers["Authorization"] == "Bearer hf_hushhush" for r in server.requests)


def test_gated_dataset_is_denied_without_retries(hf):
    server, directory = hf
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "hf_hushhush is not authorized"}
    server.respond = lambda request: (
        Response(403, headers=headers) if "/main" in request.path else respond_as_hub(request)
    )
    message = r"access denied \(403 GatedRepo: \*\*\* is not authorized\)"
    with pytest.raises(ObjectError, match=message):
        (directory / "0 é.jpg").read()
    with pytest.raises(PermanentStorageError, match=message):
        list(directory.walk())
    assert sum("/main" in request.path for request in server.requests) == 2


def test_gcs_denial_is_forbidden_object_with_service_message(gs):
    server, directory = gs
    error = {"error": {"message": "Caller does not have storage.objects.get access"}}
    server.respond = lambda _: make_json_response(error, 403)
    with pytest.raises(ObjectError, match=r"storage\.objects\.get") as caught:
        (directory / "0 é.jpg").get(listed_version="7-CAE=")
    assert caught.value.kind == "forbidden"


def test_azure_archived_blob_is_archived_object(abfs):
    server, directory = abfs
    response = make_xml_error(409, "BlobArchived", "This operation is not permitted")
    headers = {**response.headers, "x-ms-error-code": "BlobArchived"}
    server.respond = lambda _: response._replace(headers=headers)
    with pytest.raises(ObjectError) as caught:
        (directory / "0 é.jpg").get(listed_version="7-0x1")
    assert caught.value.kind == "archived" and len(server.requests) == 1


def test_azure_rejected_sas_token_is_permanent_and_not_shown(abfs):
    server, directory = abfs
    response = make_xml_error(403, "AuthenticationFailed", "Signature hush/hush= is wrong")
    headers = {**response.headers, "x-ms-error-code": "AuthenticationFailed"}
    server.respond = lambda _: response._replace(headers=headers)
    with pytest.raises(PermanentStorageError, match="rejected the credentials") as caught:
        list(directory.walk())
    assert "hush" not in str(caught.value) + repr(directory)
