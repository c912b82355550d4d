"""Faults on real Ray and a real S3 server. Each ends with the rows of a fault-free run."""

import os
import signal
import sys
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from edgeboxes.fs import parse_location
from tests.support.images import make_jpeg
from tests.support.jobs import (
    POISON,
    DecodeBarrier,
    RequestBarrier,
    assert_output_contains,
    list_shard_names,
    put_images,
    read_manifest,
    require_namespaces,
    run_cli,
    run_process,
    start_cli,
    wait_until,
)

pytestmark = pytest.mark.slow


class JobFixture(NamedTuple):
    source: str
    output: str
    images: dict[str, bytes]

    @property
    def arguments(self):
        return ("run", self.source, self.output, "--shard-size", 2, "--workers", 2)

    def put_image(self, key, data):
        (parse_location(self.source) / key).write(data)

    def add_barrier(self, tmp_path, key="0005.jpg"):
        barrier = DecodeBarrier(tmp_path / "barrier")
        self.put_image(key, self.images[key] + barrier.suffix)
        return barrier


@pytest.fixture
def job(proxy, bucket):
    return JobFixture(f"{bucket}/images", f"{bucket}/out", put_images(f"{bucket}/images", 12))


def list_image_reads(proxy):
    return [r.path for r in proxy.requests if r.method == "GET" and r.path.endswith(".jpg")]


def test_overwrite_survives_sigkill_at_every_stage(job, proxy):
    run_cli(*job.arguments, "--max-boxes", 5)
    assert "max_boxes: the existing output has 5, but this run requested 1000" in run_cli(
        *job.arguments, status=2
    )
    stages = [
        ("PUT", "progress.json", 1),  # Planning.
        ("PUT", "/index/", 3),  # Between a shard and its index.
        ("GET", "/index/", 1),  # Planning a resumed run.
        ("PUT", "manifest.json", 1),  # Committing.
        ("DELETE", "/shards/", 2),  # Removing the old shards.
    ]
    with ExitStack() as stack:
        runs = []
        for method, path, nth in stages:
            finished_count = sum(
                info.name.startswith("index/0002") for info in parse_location(job.output).walk()
            )
            proxy.requests.clear()
            request_barrier = RequestBarrier(proxy, method, path, nth)
            runs.append(run := stack.enter_context(start_cli(*job.arguments, "--overwrite")))
            run.wait_until(request_barrier.reached.is_set)
            run.popen.kill()
            assert "intact: 12 images" in run_cli("verify", job.output)
            # One more read shows that the source is readable.
            assert len(list_image_reads(proxy)) <= 12 - 2 * finished_count + 1
        assert "Computed 0 images" in run_cli(*job.arguments, "--overwrite")
        # Ray's two agents try for a minute to report the death of their node.
        wait_until(lambda: not any(run.list_descendant_pids() for run in runs))
    assert_output_contains(job.output, job.images)


@pytest.mark.parametrize(("signal_number", "has_outage"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_signal_stops_run_and_prints_resume_hint(job, proxy, tmp_path, signal_number, has_outage):
    barrier = job.add_barrier(tmp_path)
    # A shell ignores SIGINT for what it starts in the background, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_cli(*job.arguments, env=POISON) as run:
        barrier.wait_for_worker(run)
        wait_until(lambda: "10 of 12 images" in run_cli("status", job.output))
        if has_outage:
            proxy.start_outage()
        # A terminal sends Ctrl-C to the whole group, and a scheduler SIGTERM to the one process.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(run.popen.pid, signal_number)
        assert run.popen.wait(60) == 130, run.output
        assert run.output.endswith("run the same command again to resume.\n"), run.output
        assert "Traceback" not in run.output
        wait_until(lambda: not run.list_descendant_pids(), 60)
    proxy.clear_faults()
    assert "Computed 2 images" in run_cli(*job.arguments)
    assert_output_contains(job.output, job.images)


def test_worker_death_fails_no_image(job, tmp_path):
    barrier = job.add_barrier(tmp_path)
    with start_cli(*job.arguments, env=POISON) as run:
        os.kill(barrier.wait_for_worker(run), signal.SIGKILL)
        barrier.open()
        assert run.wait() == 0, run.output
    assert_output_contains(job.output, job.images)


def test_images_that_crash_hang_or_exhaust_memory_are_isolated(job):
    for key, fault in (("0002a.jpg", b"crash"), ("0002b.jpg", b"hang"), ("0009a.jpg", b"memory")):
        job.put_image(key, make_jpeg() + b"POISON:" + fault)
    output = run_cli(*job.arguments, "--shard-size", 8, "--image-timeout", 5, env=POISON, status=3)
    assert "0002b.jpg: not finished after 5 seconds" in output
    assert "3 isolated images" in output and "Isolated 0002a.jpg: its process crashed" in output
    failed = {"0002a.jpg": "crashed", "0002b.jpg": "timeout", "0009a.jpg": "out-of-memory"}
    assert_output_contains(job.output, job.images, failed)


def test_intermittent_storage_errors_fail_no_image(job, proxy):
    rules = [
        proxy.inject_fault("drop-response", method="PUT", path="manifest.json", times=1),
        proxy.inject_fault("truncate", method="GET", path=".jpg", every=3),
        proxy.inject_fault("hang", method="GET", path="0003.jpg", times=1),
        proxy.inject_fault("stall", method="GET", path="0007.jpg", times=1),
        proxy.inject_fault("drop-response", method="PUT", path="/shards/", every=3),
        proxy.inject_fault("503", every=4),
        proxy.inject_fault("500", every=5),
    ]
    run_cli(*job.arguments, env={"EDGEBOXES_STORE_TIMEOUT": "3"})
    proxy.clear_faults()
    assert all(rule.hits for rule in rules)
    assert_output_contains(job.output, job.images)


def test_run_retries_through_one_minute_outage(job, proxy):
    request_barrier = RequestBarrier(proxy, "PUT", "/shards/", nth=2)
    with start_cli(*job.arguments) as run:
        run.wait_until(request_barrier.reached.is_set)
        outage = proxy.start_outage(60)
        request_barrier.released.set()
        assert run.wait() == 0, run.output
    assert 0 < outage.hits < 600, "retries back off"
    assert_output_contains(job.output, job.images)


@pytest.mark.parametrize(("fault", "cause"), [("503", "503 SlowDown"), ("forbidden", "denied")])
def test_persistent_outage_exits_1_and_records_no_failed_row(job, proxy, fault, cause):
    request_barrier = RequestBarrier(proxy, "PUT", "/index/")
    with start_cli(*job.arguments, "--workers", 1, env={"EDGEBOXES_STORE_PATIENCE": "1"}) as run:
        run.wait_until(request_barrier.reached.is_set)
        proxy.inject_fault(fault, path=".jpg")
        request_barrier.released.set()
        assert run.wait() == 1, run.output
        assert cause in run.output.splitlines()[-1]
    assert cause in run_cli("status", job.output)
    proxy.clear_faults()
    assert "Computed 10 images" in run_cli(*job.arguments)
    assert_output_contains(job.output, job.images)


def test_deleted_archived_or_forbidden_object_does_not_block_run(job, proxy):
    proxy.inject_fault("archived", path="0004.jpg")
    proxy.inject_fault("forbidden", path="0006.jpg")
    request_barrier = RequestBarrier(proxy, "PUT", "progress.json")
    with start_cli(*job.arguments) as run:
        run.wait_until(request_barrier.reached.is_set)
        (parse_location(job.source) / "0002.jpg").delete()
        request_barrier.released.set()
        assert run.wait() == 3, run.output
    failed = {"0002.jpg": "missing", "0004.jpg": "archived", "0006.jpg": "forbidden"}
    assert_output_contains(job.output, job.images, failed)


def test_losing_concurrent_run_leaves_output_intact(job, proxy):
    request_barrier = RequestBarrier(proxy, "PUT", "manifest.json")
    with start_cli(*job.arguments, env={"EDGEBOXES_STORE_TIMEOUT": "600"}) as loser:
        loser.wait_until(request_barrier.reached.is_set)
        images = job.images | put_images(job.source, 1, start=12)
        assert "Computed 1 image " in run_cli(*job.arguments)
        winning_manifest = read_manifest(job.output)
        request_barrier.released.set()
        assert loser.wait() == 1
        assert "another run" in loser.output
    assert read_manifest(job.output) == winning_manifest
    assert_output_contains(job.output, images)


def test_late_task_of_superseded_run_leaves_no_files(job, tmp_path):
    barrier = job.add_barrier(tmp_path)
    with start_cli(*job.arguments, env=POISON) as old_run:
        barrier.wait_for_worker(old_run)
        job.images["0005.jpg"] = make_jpeg(99)
        job.put_image("0005.jpg", job.images["0005.jpg"])
        run_cli(*job.arguments, "--shard-size", 3)
        names = list_shard_names(job.output)
        barrier.open()
        assert old_run.wait() == 1, old_run.output
    assert list_shard_names(job.output) == names
    assert_output_contains(job.output, job.images)
    assert ": finished" in run_cli("status", job.output)


def test_run_resumes_after_full_disk(job, tmp_path):
    require_namespaces()
    disk, copy = tmp_path / "disk", tmp_path / "copy"
    disk.mkdir()
    run = f"{sys.executable} -m edgeboxes run {job.source} {disk}/out --shard-size 2 --workers 2"
    script = f"""
        mount -t tmpfs -o size=48k none {disk} || exit
        {run}; echo "exit $?"
        mount -o remount,size=10m {disk} && {run} && cp -r {disk}/out {copy}
    """
    full, _, resumed = run_process("unshare", "-rm", "sh", "-c", script).partition("exit 1")
    assert "No space left on device" in full
    assert "Computed" in resumed and "Computed 12" not in resumed
    assert_output_contains(copy, job.images)
