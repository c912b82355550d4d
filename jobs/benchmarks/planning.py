"""The driver's CPU time to list and plan an S3 prefix, beside release 0.2.0, and a year of updates.

It takes about 5 minutes, and needs the repository's history to extract 0.2.0.
"""

import hashlib
import io
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil

from edgeboxes.job.compaction import plan_merges
from edgeboxes.job.execution.ray_proxy import create_ray_executor
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.planning.tasks import get_default_shard_size, get_task_size
from edgeboxes.job.run import run_job
from jobs.benchmarks.figures import report_figure
from jobs.benchmarks.synthetic_keys import (
    SIMULATED_CORES,
    create_s3_job,
    plan_tasks,
    write_synthetic_shards,
)
from tests.support.jobs import PROJECT
from tests.support.key_server import KeyServer

BASELINE_COMMIT = "aa90018"  # Release 0.2.0.
_MAX_BOXES = 1000

# Runs in the baseline's tree, with that release's own helpers for the same measurement.
_BASELINE_PROGRAM = """
import sys, time
from jobs.benchmarks import synthetic_keys as keys
endpoint, output, step = sys.argv[1:]
root = keys.locate("s3://bucket/photos", keys.Access(endpoint, anonymous=True))
source = keys.FolderSource(root, keys.Canaries(()), keys.Files(root))
job = keys.Job(source, keys.Output(keys.locate(output)), keys.resolve())
start_time = time.process_time()
if step == "prepare":
    keys._finish_every_shard(job)
    keys._resume(job)
else:
    keys._plan(job)
print(time.process_time() - start_time)
"""


def run(data: Path, key_count: int = 1_000_000, round_count: int = 3) -> None:
    report_updates()
    with tempfile.TemporaryDirectory() as directory:
        report_driver_cpu(Path(directory), key_count, round_count)


def report_updates(row_count: int = 1_000_000, update_count: int = 365) -> None:
    """Apply the real task sizing and merge policy to row counts alone."""
    added_count = row_count // 1000
    sizes, rewritten_count = _simulate_run([], row_count)
    for _ in range(update_count):
        sizes, count = _simulate_run(sizes, added_count)
        rewritten_count += count
    fresh_count = len(_simulate_run([], sum(sizes))[0])
    ratio, rewrites = len(sizes) / fresh_count, rewritten_count / sum(sizes)
    name = f"{update_count} updates: {len(sizes):,} shards, a fresh run {fresh_count:,}"
    report_figure(name, f"{ratio:.2f} times", "≤ 2", ratio <= 2)
    report_figure("  rewrites per row", f"{rewrites:.2f}", "≤ 5", rewrites <= 5)
    report_figure(
        "  rewrites per added row", f"{rewritten_count / (added_count * update_count):.2f}"
    )


def _simulate_run(sizes: list[int], added_count: int) -> tuple[list[int], int]:
    """Return the shards' row counts after a run, and the number of rows that it rewrote."""
    task_size = get_task_size(added_count, SIMULATED_CORES, _MAX_BOXES, is_cluster=False)
    sizes = sizes + [min(task_size, added_count - n) for n in range(0, added_count, task_size)]
    target_size = get_default_shard_size(sum(sizes), 1, _MAX_BOXES)
    groups = [[sizes[index] for index in group] for group in plan_merges(sizes, target_size)]
    return list(map(sum, groups)), sum(sum(group) for group in groups if len(group) > 1)


def report_driver_cpu(directory: Path, key_count: int, round_count: int) -> None:
    archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT], cwd=PROJECT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory / "baseline", filter="data")
    keys = [f"photos/{hashlib.sha1(b'%d' % number).hexdigest()}.jpg" for number in range(key_count)]
    context = multiprocessing.get_context("spawn")
    with KeyServer(keys) as server, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:

        def run_baseline(step: str) -> float:
            arguments = [_BASELINE_PROGRAM, server.endpoint, str(directory / "old"), step]
            command = [sys.executable, "-c", *arguments]
            return float(subprocess.check_output(command, cwd=directory / "baseline"))

        for case in ("First run", "Update"):
            if case == "Update":
                run_baseline("prepare")
                pool.submit(_commit_synthetic_shards, server.endpoint, directory / "new").result()
            seconds = defaultdict(list)
            for _ in range(round_count):
                seconds["baseline"].append(run_baseline("plan"))
                future = pool.submit(_measure_driver_cpu, server.endpoint, directory / "new")
                seconds["current"].append(future.result())
            old, new = (median(seconds[side]) * 1e6 / key_count for side in ("baseline", "current"))
            name = f"{case}: driver's CPU per million keys (0.2.0: {old:.1f} s)"
            report_figure(name, f"{new:.1f} s", f"≤ {old / 3:.1f} s", new <= old / 3)


def _commit_synthetic_shards(endpoint: str, output: Path) -> None:
    job = create_s3_job(endpoint, output)
    write_synthetic_shards(job)
    with closing(create_ray_executor("local", None)) as executor:
        assert run_job(job, executor).computed == 0


def _measure_driver_cpu(endpoint: str, output: Path) -> float:
    """Return the CPU seconds of this process and its Ray client process, after Ray starts."""
    job = create_s3_job(endpoint, output)
    with closing(create_ray_executor("local", None)) as executor:
        scheduler = Scheduler(executor, job, {})
        scheduler.get_core_count()
        processes = [psutil.Process(), *psutil.Process().children()]

        def get_cpu_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        start_seconds = get_cpu_seconds()
        for _ in plan_tasks(job, scheduler):
            pass
        return get_cpu_seconds() - start_seconds
