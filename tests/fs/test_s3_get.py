"""The GET that bypasses botocore, which depends on private names of s3fs and aiobotocore."""

import re
from pathlib import Path

import edgeboxes
from edgeboxes.fs import StorageOptions, parse_location
from edgeboxes.fs.s3_client import get_connection
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY


def test_only_s3_get_uses_private_names_of_s3_libraries():
    pattern = re.compile(r"\._(call_s3|s3|endpoint)\b|\.http_session\b|\bS3SigV4Auth\b")
    paths = Path(edgeboxes.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["s3_get.py"]


def test_direct_get_has_valid_signature_for_any_key(minio_server):
    options = StorageOptions(minio_server.endpoint, keys=(ACCESS_KEY, SECRET_KEY, None))
    directory = parse_location(minio_server.create_bucket(), options)
    names = ["a b+é", "100%25", "#1?versionId=2", "~'(x)*!", "a/b=c&d;e", "last"]
    for name in names:
        (directory / name).write(name.encode())
    for name in names:
        assert (directory / name).read() == name.encode()
        assert (directory / name).read(1, 3) == name.encode()[1:3]
    routes = get_connection(options).get_object_clients().getter.routes
    assert list(routes) == [directory.uri.removeprefix("s3://")]
