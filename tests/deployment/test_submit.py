"""The manual's `ray job submit`, on two nodes with the packages of Ray's official images."""

import os
import re
from collections import Counter
from contextlib import suppress
from importlib.metadata import version

import pytest

from edgeboxes.fs import parse_location
from tests.support.clusters import TOKEN, Cluster
from tests.support.fault_proxy import FaultProxy
from tests.support.jobs import (
    PROJECT,
    Process,
    RequestBarrier,
    put_images,
    read_rows,
    require_programs,
    run_process,
)
from tests.support.s3_server import SECRET_KEY, S3Server

pytestmark = [pytest.mark.slow, pytest.mark.oldest_ray]

SOURCE, OUTPUT = "s3://my-images/photos", "s3://my-proposals/photos"
# Ray's Python 3.11 images up to 2.55 have such NumPy 1 builds, which crash if a runtime
# environment upgrades NumPy alone.
IMAGE_PACKAGES = ("numpy==1.26.4", "pandas==1.5.3", "scipy==1.11.4", "pyarrow==19.0.1")
MANUAL = (PROJECT / "docs" / "clusters.md").read_text()
SUBMIT = re.search(r"^ray job submit (.*\\\n)*.*", MANUAL, re.MULTILINE)[0]


class Shell:
    """A user's clean shell in the project's root, with Ray, the address and the token."""

    def __init__(self, bin_directory, cluster):
        offline = ("HOME", "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        settings = {name: os.environ[name] for name in offline} | TOKEN
        settings |= {
            "PATH": f"{bin_directory}:/usr/bin:/bin",
            "RAY_API_SERVER_ADDRESS": cluster.dashboard,
            "PYTHONUNBUFFERED": "1",  # As on a terminal.
        }
        self._shell = ("env", "-i", *map("=".join, settings.items()), "sh", "-c")

    def start(self, line):
        return Process(*self._shell, line, cwd=PROJECT)

    def __call__(self, line, status=0):
        return run_process(*self._shell, line, cwd=PROJECT, status=status)


def parse_job_id(output):
    return re.search(r"raysubmit_\w+", output)[0]


def read_logs(directory):
    logs = []
    for path in directory.glob("**/session_2*/logs/**/*"):
        with suppress(IsADirectoryError):
            logs.append(path.read_text(errors="replace"))
    return "\n".join(logs)


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ray-image")
    require_programs("python3.11")
    run_process("python3.11", "-m", "venv", directory)
    run_process(
        directory / "bin/pip",
        "install",
        "--no-compile",
        f"ray[default]=={version('ray')}",
        *IMAGE_PACKAGES,
    )
    assert "No module" in run_process(
        directory / "bin/python", "-c", "import edgeboxes", cwd="/", status=1
    )
    return directory / "bin"


def test_submitted_job_stops_and_resumes(bin_directory, minio_server, monkeypatch):
    # A server of its own, since the manual names the buckets.
    with (
        S3Server(minio_server.kind) as store,
        FaultProxy(store.endpoint) as proxy,
        Cluster(bin_directory / "python") as cluster,
    ):
        for name, value in store.get_environment().items():
            monkeypatch.setenv(name, value)
        for bucket in (SOURCE, OUTPUT):
            store.client.create_bucket(Bucket=bucket.split("/")[2])
        images = put_images(SOURCE, 8)
        common = {"PATH": f"{bin_directory}:{os.environ['PATH']}", "PIP_COMPILE": "0"}
        # Only the head knows where the store is, and its keys.
        storage = store.get_environment() | {"AWS_ENDPOINT_URL": proxy.endpoint}
        cluster.start_head(env=common | storage | {"EDGEBOXES_STORE_TIMEOUT": "600"})
        shell = Shell(bin_directory, cluster)
        assert "token" in shell(f"unset RAY_AUTH_TOKEN; {SUBMIT}", status=1).lower()

        barrier = RequestBarrier(proxy, "PUT", "/index/", nth=3)
        with shell.start(SUBMIT) as first_job:
            first_job.wait_until(lambda: "Starting on 8 images" in first_job.output)
            cluster.add_node(cores=2, env=common | {"NUMBA_DEBUG_CACHE": "1"})  # Mid-run.
            first_job.wait_until(barrier.reached.is_set)
            first_job.wait_until(lambda: "7 of 8 images" in first_job.output)
            shell(f"ray job stop {parse_job_id(first_job.output)}")
            first_job.wait()
            assert "was stopped" in shell(f"ray job status {parse_job_id(first_job.output)}")

        output = shell(SUBMIT)
        assert "Computed 1 image " in output and f"'{parse_job_id(output)}' succeeded" in output
        rows = read_rows(OUTPUT)
        assert [row["key"] for row in rows] == sorted(images) and all(row["boxes"] for row in rows)

        # Ray would delete this output along with its copy of the working directory.
        output = shell(SUBMIT.replace(OUTPUT, "proposals"), status=1)
        assert "temporary copy" in output
        assert "exit code 2" in shell(f"ray job status {parse_job_id(output)}")

        logs = read_logs(cluster.head.scratch)
        compiled = Counter(re.findall(r"\[cache\] data saved to (\S+)", logs))
        assert set(compiled.values()) == {1}, "two workers and two jobs compile each kernel once"
        assert "Computed 1 image " in logs and SECRET_KEY not in logs
        stored = [
            (parse_location(OUTPUT) / info.name).read() for info in parse_location(OUTPUT).walk()
        ]
        assert not any(SECRET_KEY.encode() in data for data in stored)
