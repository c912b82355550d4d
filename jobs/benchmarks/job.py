"""The job's rate relative to a bare loop, its start-up time, and its output's size.

Rates use elapsed time, since a worker that waits for storage uses no CPU time.
"""

import json
import os
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import psutil

import edgeboxes
from jobs.benchmarks.figures import report_figure
from tests.support.fault_proxy import FaultProxy, Request
from tests.support.jobs import read_manifest, run_cli
from tests.support.s3_server import S3Server

CORES = len(os.sched_getaffinity(0))
DISK_TARGET = 0.9  # A fraction of the bare rate.
S3_TARGETS = {0.0: 0.88, 0.03: 0.8}  # By the latency in seconds that is added to each request.
_SHARDS_PER_CORE = 4
_BARE_IMAGE_COUNT = 500


def run(data: Path, shard_size: int = 1024, round_count: int = 3) -> None:
    images = sorted((data / "voc2007" / "JPEGImages").glob("*.jpg"))
    with tempfile.TemporaryDirectory() as temp_name:
        directory = Path(temp_name)
        small_source = link_images(images, directory / "small", 20)
        edgeboxes.propose(images[0])  # Fill Numba's cache.
        seconds = median(
            _measure_run(small_source, directory / f"small-{index}") for index in range(round_count)
        )
        report_figure(
            "20 local images, command to exit", f"{seconds:.1f} s", "< 10 s", seconds < 10
        )

        source = link_images(images, directory / "large", CORES * _SHARDS_PER_CORE * shard_size)
        output = directory / "output"
        _report_rates(source, output, shard_size, round_count)

        summary = json.loads(run_cli("run", source, output, "--json").splitlines()[-1])
        read_count = summary["computed"] + summary["checked"]
        report_figure("Update with no change: images read", str(read_count), "0", read_count == 0)
        byte_count = sum(path.stat().st_size for path in output.rglob("*.*"))
        size = byte_count / read_manifest(output)["totals"]["boxes"]
        report_figure("Output, with indexes and manifest", f"{size:.1f} B/box", "≤ 8", size <= 8)


def link_images(images: list[Path], directory: Path, count: int) -> Path:
    """Fill a new `directory` with `count` symbolic links, cycling through `images`."""
    directory.mkdir()
    for index in range(count):
        (directory / f"{index:07}.jpg").symlink_to(images[index % len(images)].resolve())
    return directory


def _report_rates(source: Path, output: Path, shard_size: int, round_count: int) -> None:
    """Divide each job's rate by the mean of the bare rates before and after it, to cancel drift."""
    paths = sorted(source.iterdir())
    files = [path.read_bytes() for path in paths[:: max(len(paths) // _BARE_IMAGE_COUNT, 1)]]
    bare_rates = [_measure_bare_rate(files)]
    fractions = defaultdict(list)

    def record_rate(label: str, target: float, rate: float) -> None:
        bare_rates.append(_measure_bare_rate(files))
        fractions[label, target].append(rate / (CORES * mean(bare_rates[-2:])))

    server_kind = "minio" if shutil.which("minio") else "moto"
    with S3Server(server_kind) as server:
        s3_source = f"{server.create_bucket()}/images"
        server.upload_directory(source, s3_source)
        for _ in range(round_count):
            label = f"Steady rate from disk, of {CORES} × bare"
            record_rate(label, DISK_TARGET, _measure_disk_rate(source, output, shard_size))
            for latency, target in S3_TARGETS.items():
                label = f"Steady rate, S3 to S3 ({server_kind}, +{latency * 1000:.0f} ms)"
                record_rate(label, target, _measure_s3_rate(server, s3_source, shard_size, latency))
    report_figure("Bare images a second, one core", f"{median(bare_rates):.0f}")
    for (label, target), values in fractions.items():
        report_figure(label, f"{median(values):.0%}", f"≥ {target:.0%}", median(values) >= target)


def _measure_run(source: Path, output: Path) -> float:
    start_time = time.perf_counter()
    run_cli("run", source, output)
    return time.perf_counter() - start_time


def _measure_bare_rate(files: list[bytes]) -> float:
    start_time = time.perf_counter()
    for file in files:
        edgeboxes.propose(file)
    return len(files) / (time.perf_counter() - start_time)


def _measure_disk_rate(source: Path, output: Path, shard_size: int) -> float:
    shutil.rmtree(output, ignore_errors=True)
    run_cli("run", source, output, "--shard-size", shard_size, "--workers", CORES)
    finish_times = [path.stat().st_mtime for path in output.glob("index/*")]
    return _compute_steady_rate(finish_times, shard_size)


def _measure_s3_rate(server: S3Server, source: str, shard_size: int, latency: float) -> float:
    finish_times = []
    server_process = psutil.Process(server.process.pid)

    def record_finish_time(request: Request) -> None:
        if request.method == "PUT" and "/index/" in request.path:
            # Subtract the CPU time that the server and this proxy take from the job's cores.
            server_seconds = time.process_time() + sum(server_process.cpu_times()[:2])
            finish_times.append(time.monotonic() - server_seconds / CORES)

    output = f"{server.create_bucket()}/output"
    with (
        FaultProxy(server.endpoint, latency) as proxy,
        patch.dict(os.environ, server.get_environment(), AWS_ENDPOINT_URL=proxy.endpoint),
    ):
        proxy.on_request = record_finish_time
        run_cli("run", source, output, "--shard-size", shard_size, "--workers", CORES)
    return _compute_steady_rate(finish_times, shard_size)


def _compute_steady_rate(finish_times: list[float], shard_size: int) -> float:
    """Return the images per second, excluding each core's first and last shard."""
    assert len(finish_times) == CORES * _SHARDS_PER_CORE, "the run rewrote or merged shards"
    steady_times = sorted(finish_times)[CORES - 1 : -CORES]
    return (len(steady_times) - 1) * shard_size / (steady_times[-1] - steady_times[0])
