"""Shuffled lookups in an output the size of COCO train2017, and exporting it."""

import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

import edgeboxes
from edgeboxes.store.reader import Dataset
from edgeboxes.store.writer import Row
from jobs.benchmarks.figures import read_peak_bytes, report_figure
from tests.support.outputs import write_output

IMAGE_COUNT, BOX_COUNT = 120_000, 1000
ROUND_COUNT, LOOKUPS_PER_ROUND = 10, 2000
SHARD_SIZE = 4096


def run(data: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        output, file = Path(directory, "out"), Path(directory, "export")
        bytes_per_box = write_repeated_proposals(data, output, IMAGE_COUNT, BOX_COUNT)
        report_figure("Bytes a box", f"{bytes_per_box:.2f}", "≤ 8", bytes_per_box <= 8)
        seconds, rate, megabytes = call_in_new_process(_measure_lookups, output)
        name = f"Open {IMAGE_COUNT:,} images, with a first lookup"
        report_figure(name, f"{seconds:.2f} s", "< 2 s", seconds < 2)
        report_figure(
            "Shuffled lookups, one worker", f"{rate:,.0f} a second", "≥ 2,500", rate >= 2500
        )
        name = f"Memory added, where the boxes take {IMAGE_COUNT * BOX_COUNT * 20e-6:,.0f} MB"
        report_figure(name, f"{megabytes:.0f} MB", "< 150 MB", megabytes < 150)
        seconds, megabytes = measure_export(output, file, "detectron2")
        result = f"{seconds:.0f} s, {megabytes:,.0f} MB"
        report_figure("Export to detectron2", result, "< 60 s", seconds < 60)


def _make_key(index: int) -> str:
    return f"{index // 1000:04}/{index:012}.jpg"


def write_repeated_proposals(data: Path, output: Path, image_count: int, box_count: int) -> float:
    """Write real proposals, repeated too far apart to compress. Return the bytes per box."""
    paths = sorted((data / "voc2007" / "JPEGImages").glob("*.jpg"))[:100]
    proposals = cycle([edgeboxes.propose(path, max_boxes=box_count) for path in paths])
    rows = [Row(_make_key(index), 500, 500, *next(proposals)) for index in range(image_count)]
    totals = write_output(output, rows, shard_size=SHARD_SIZE).totals
    return totals.bytes / totals.boxes


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def get_private_megabytes() -> float:
    """Return the process's anonymous resident memory, which excludes shared file mappings."""
    _, _, rest = Path("/proc/self/status").read_text().partition("RssAnon:")
    return int(rest.split()[0]) * 1024 / 1e6


def measure_lookup_rate(dataset: Dataset, keys: list[str]) -> float:
    """Return lookups per second of CPU time."""
    start = time.process_time()
    for key in keys:
        dataset[key]
    return len(keys) / (time.process_time() - start)


def _measure_lookups(output: Path) -> tuple[float, float, float]:
    tempfile.tempdir = os.fspath(output.parent)  # The key index is deleted with the output.
    indexes = random.Random(0).sample(range(IMAGE_COUNT), ROUND_COUNT * LOOKUPS_PER_ROUND)
    keys = list(map(_make_key, indexes))
    initial_megabytes, start = get_private_megabytes(), time.process_time()
    dataset = edgeboxes.open_dataset(output)
    dataset[keys[0]]
    open_seconds = time.process_time() - start
    rates = [measure_lookup_rate(dataset, keys[i::ROUND_COUNT]) for i in range(ROUND_COUNT)]
    return open_seconds, statistics.median(rates), get_private_megabytes() - initial_megabytes


def measure_export(output: Path, file: Path, format: str) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of an export."""
    return call_in_new_process(_run_export, output, file, format)


def _run_export(output: Path, file: Path, format: str) -> tuple[float, float]:
    start = time.process_time()
    edgeboxes.export(output, file, format)
    return time.process_time() - start, read_peak_bytes(os.getpid()) / 1e6
