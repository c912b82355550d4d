"""Every test runs offline. Fixtures provide servers, a fault-injecting proxy and the CLI."""

import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support.fault_proxy import FaultProxy
from tests.support.in_process import InProcessCli
from tests.support.offline import go_offline
from tests.support.s3_server import S3Server
from tests.support.web_server import WebServer


def pytest_configure(config):
    # Before any test module is imported, since Ray reads its settings on import.
    home = Path(tempfile.mkdtemp(prefix="edgeboxes-home-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    go_offline(home)
    # A shell starts a background job with Ctrl-C ignored, and several tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        # A parameterized fixture, such as `root`, requests the server only when it runs.
        if "s3_server" in item.fixturenames or re.search(r"[\[-]s3\b", item.name):
            item.add_marker(pytest.mark.s3)


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture(scope="session")
def minio_server():
    """For tests of credentials and policies, which moto does not check."""
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH")
    with S3Server("minio") as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """`s3://NAME` of an empty bucket, with the AWS variables set to reach it."""
    for name, value in s3_server.get_environment().items():
        monkeypatch.setenv(name, value)
    return s3_server.create_bucket()


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    """A `FaultProxy` that AWS_ENDPOINT_URL points at. `s3_server.client` bypasses it."""
    with FaultProxy(s3_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """The address of an empty directory, on disk or on S3."""
    if request.param == "local":
        return str(tmp_path / "root")
    return request.getfixturevalue("bucket") + "/root"


@pytest.fixture
def cli(capsys, monkeypatch):
    """An `InProcessCli`, which runs jobs without Ray and retries tasks without delay."""
    monkeypatch.setattr("edgeboxes.job.execution.retry_policy.INITIAL_RETRY_DELAY", 0)
    # Small tests then cover the queries that process a large table in slices.
    monkeypatch.setattr("edgeboxes.utils.database.ROWS_PER_SLICE", 16)
    cli = InProcessCli(capsys)
    return cli


@pytest.fixture
def locations(tmp_path):
    """The paths of a local source and output."""
    return tmp_path / "images", tmp_path / "out"
