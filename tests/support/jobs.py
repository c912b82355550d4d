"""Runs the CLI in a subprocess, and reads its outputs without the package's reader."""

import io
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import edgeboxes
from edgeboxes.fs import parse_location
from tests.support.images import make_jpeg

PROJECT = Path(__file__).resolve().parents[2]
EDGEBOXES = (sys.executable, "-m", "edgeboxes")
POISON = {"PYTHONPATH": str(Path(__file__).with_name("poison"))}
TEST_TIMEOUT = 600  # Seconds. Only a failing test reaches it.


class Process:
    """A command whose descendants are identified by a marker in their environment."""

    def __init__(self, *command, env=None, cwd=None):
        self._marker = f"EDGEBOXES_TEST_{secrets.token_hex(8)}"
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._scratch = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        # Ray would otherwise write process titles over the environment.
        markers = {self._marker: "1", "SPT_NOENV": "1", "RAY_TMPDIR": self._scratch.name}
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | markers | (env or {}),
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        self._scratch.cleanup()

    @property
    def scratch(self):
        """The directory in which a Ray that it starts keeps its logs."""
        return Path(self._scratch.name)

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait(self):
        return self.popen.wait(TEST_TIMEOUT)

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.popen.poll() is not None)
        assert condition(), self.output

    def list_descendant_pids(self):
        """Return the ids of the command's live processes, its own included."""
        pids = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._marker.encode() in path.read_bytes():
                    pids.append(int(path.parent.name))
        return pids

    def kill_all(self):
        self.popen.kill()
        while pids := self.list_descendant_pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.popen.wait()


def run_process(*command, status=0, **options):
    """Run `command`, assert its exit status, and return its stdout and stderr."""
    with Process(*command, **options) as process:
        assert process.wait() == status, process.output
        return process.output


def start_cli(*arguments, **options):
    return Process(*EDGEBOXES, *arguments, **options)


def run_cli(*arguments, **options):
    return run_process(*EDGEBOXES, *arguments, **options)


def mark_slow(value):
    """Return a test parameter that only the slow suite runs."""
    return pytest.param(value, marks=pytest.mark.slow)


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            pytest.skip(f"{name} is not on PATH")


def require_namespaces():
    require_programs("unshare")
    if subprocess.run(["unshare", "-rmn", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot create namespaces")


def wait_until(condition, timeout=TEST_TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.05)
    return result


class DecodeBarrier:
    """Blocks the decoding of an image that ends in `suffix` until `open`. Requires POISON."""

    def __init__(self, directory):
        self._directory = directory
        directory.mkdir()
        (directory / "closed").touch()
        self.suffix = b"POISON:" + bytes(directory)

    def wait_for_worker(self, run):
        """Return the id of the next process that reaches the barrier during `run`."""
        run.wait_until(lambda: any(self._directory.glob("*.pid")))
        pid_file = next(self._directory.glob("*.pid"))
        pid_file.unlink()
        return int(pid_file.stem)

    def open(self):
        (self._directory / "closed").unlink()


class RequestBarrier:
    """Blocks the `nth` matching request to the S3 server until `released` is set."""

    def __init__(self, proxy, method, path, nth=1):
        self.reached, self.released = threading.Event(), threading.Event()
        count = iter(range(1, 1 << 30))

        def on_request(request):
            if request.method == method and path in request.path and next(count) == nth:
                self.reached.set()
                self.released.wait(TEST_TIMEOUT)

        proxy.on_request = on_request


def put_images(source, count, start=0):
    """Store seeded images as `0000.jpg` and so on, and return them by key."""
    images = {f"{seed:04}.jpg": make_jpeg(seed) for seed in range(start, start + count)}
    for key, data in images.items():
        (parse_location(source) / key).write(data)
    return images


def read_manifest(output):
    return json.loads((parse_location(output) / "manifest.json").read())


def list_shard_names(output):
    return {info.name for info in (parse_location(output) / "shards").walk()}


def read_rows(output):
    """Return a finished output's rows, sorted by key."""
    paths = [shard["path"] for shard in read_manifest(output)["shards"]]
    assert sorted(paths) == sorted(f"shards/{name}" for name in list_shard_names(output))
    tables = (pq.read_table(io.BytesIO((parse_location(output) / path).read())) for path in paths)
    return sorted((row for table in tables for row in table.to_pylist()), key=lambda r: r["key"])


def assert_output_contains(output, images, failed=None, **parameters):
    """Assert one row per image, with the boxes of `propose` or the error kind in `failed`."""
    rows, failed = read_rows(output), failed or {}
    assert [row["key"] for row in rows] == sorted({*images, *failed})
    assert {row["key"]: row["error_kind"] for row in rows if row["error"]} == failed
    for row in rows:
        if row["key"] not in failed:
            boxes, scores = edgeboxes.propose(images[row["key"]], **parameters)
            assert (row["boxes"], row["scores"]) == (boxes.tolist(), scores.tolist()), row["key"]
