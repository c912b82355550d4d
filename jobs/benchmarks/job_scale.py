"""The job at scale: 50 million keys, 20,000 tasks, and one worker's memory over 20,000 images.

It takes about 20 minutes, and 30 GB in the temporary directory.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

from edgeboxes.job.execution.in_process import InProcessExecutor
from edgeboxes.job.execution.ray_proxy import create_ray_executor
from edgeboxes.job.run import run_job
from edgeboxes.job.spec import Job
from edgeboxes.store.progress import Progress
from jobs.benchmarks.figures import read_peak_bytes, report_figure
from jobs.benchmarks.job import link_images
from jobs.benchmarks.synthetic_keys import create_synthetic_job, plan_tasks, write_synthetic_shards
from tests.support.jobs import PROJECT, start_cli


def run(
    data: Path, key_count: int = 50_000_000, task_count: int = 20_000, image_count: int = 20_000
) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        report_driver_memory(key_count, directory / "keys")
        report_task_overhead(task_count, directory / "shards")
        report_worker_memory(data, image_count, directory)


def report_driver_memory(key_count: int, output: Path) -> None:
    """Plan, and then resume with every shard written but no manifest, each in a new process."""
    job, context = create_synthetic_job(key_count, output), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, step in ("Plan", _plan), ("Resume", _resume):
            if step is _resume:
                pool.submit(write_synthetic_shards, job).result()
            cpu_seconds, peak = pool.submit(_measure_step, step, job, key_count).result()
            label = f"{name} {key_count:,} keys: driver's memory"
            report_figure(label, f"{peak / 1e9:.2f} GB", "< 2 GB", peak < 2e9)
            report_figure("  CPU time, without Ray tasks", f"{cpu_seconds:.0f} s")


def _measure_step(step: Callable[[Job], int], job: Job, key_count: int) -> tuple[float, int]:
    start_time = time.process_time()
    assert step(job) == key_count
    return time.process_time() - start_time, read_peak_bytes(os.getpid())


def _plan(job: Job) -> int:
    return sum(len(task.entries) for task in plan_tasks(job))


def _resume(job: Job) -> int:
    summary = run_job(job, InProcessExecutor())
    assert summary.computed == summary.checked == 0
    return summary.images


def report_task_overhead(task_count: int, output: Path) -> None:
    """Run real tasks that write real shards, each with one image that takes no work."""
    cpu_times = []

    def record_cpu_time(progress: Progress) -> None:
        if progress.computed:
            cpu_times.append(time.process_time())

    job = create_synthetic_job(task_count, output, shard_size=1)
    # The workers import the synthetic source.
    with (
        patch.dict(os.environ, PYTHONPATH=str(PROJECT)),
        closing(create_ray_executor("local", None)) as executor,
    ):
        shard_count = run_job(job, executor, record_cpu_time).shards
    report_figure(
        "Shards committed", f"{shard_count:,}", f"{task_count:,}", shard_count == task_count
    )
    milliseconds = (cpu_times[-1] - cpu_times[0]) / task_count * 1000
    report_figure("  driver's CPU per task", f"{milliseconds:.1f} ms")


def report_worker_memory(data: Path, image_count: int, directory: Path) -> None:
    images = sorted((data / "voc2007" / "JPEGImages").glob("*.jpg"))
    source = link_images(images, directory / "images", image_count)
    peak = 0.0
    # The largest default shard size, since a shard is built in memory.
    with start_cli("run", source, directory / "out", "--workers", 1, "--shard-size", 4096) as job:
        while job.popen.poll() is None:
            for pid in job.list_descendant_pids():
                with suppress(OSError):
                    if Path(f"/proc/{pid}/comm").read_text().startswith("ray::"):
                        peak = max(peak, read_peak_bytes(pid) / 1e6)
            time.sleep(0.5)
        assert job.wait() == 0 and peak, job.output
    report_figure(
        f"One worker's peak over {image_count:,} images", f"{peak:.0f} MB", "< 600 MB", peak < 600
    )
