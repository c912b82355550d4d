"""Opening and lookups at 20 million rows with keys of 110 bytes. Needs 6 GB of temporary space."""

import hashlib
import os
import statistics
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import edgeboxes
from edgeboxes.store.index import Index
from edgeboxes.store.layout import MANIFEST
from edgeboxes.store.manifest import Totals
from edgeboxes.store.writer import Row, encode_index
from jobs.benchmarks.figures import report_figure
from jobs.benchmarks.reading import (
    call_in_new_process,
    get_private_megabytes,
    measure_lookup_rate,
)
from tests.support.outputs import write_output

LARGE_ROW_COUNT, SMALL_ROW_COUNT = 20_000_000, 120_000
SHARD_SIZE, BOX_COUNT = 4000, 100
ROUND_COUNT, LOOKUPS_PER_ROUND = 10, 2000
KEY_BYTES = 110


def run(data: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        large, small = Path(directory, "large"), Path(directory, "small")
        write_synthetic_output(large, LARGE_ROW_COUNT)
        write_synthetic_output(small, SMALL_ROW_COUNT)
        seconds, cpu_seconds, megabytes = call_in_new_process(measure_open, large)
        name = f"First open of {LARGE_ROW_COUNT:,} rows, with a lookup"
        report_figure(name, f"{seconds:.1f} s, {cpu_seconds:.1f} s CPU", "< 60 s", seconds < 60)
        report_figure(
            "Its peak private memory", f"{megabytes:.0f} MB", "≤ 300 MB", megabytes <= 300
        )
        cache_bytes = sum(path.stat().st_size for path in Path(directory).glob("*/cache/*"))
        report_figure("Key index on disk", f"{cache_bytes / LARGE_ROW_COUNT:.0f} bytes a row")
        seconds = statistics.median(call_in_new_process(measure_open, large)[0] for _ in range(3))
        report_figure("Later open, with a lookup", f"{seconds:.2f} s", "< 2 s", seconds < 2)

        call_in_new_process(measure_open, small)
        rate, ratio, megabytes = call_in_new_process(compare_lookup_rates, large, small)
        report_figure("Shuffled lookups, one worker", f"{rate:,.0f} a second")
        name = f"As a fraction of the rate at {SMALL_ROW_COUNT:,} rows"
        report_figure(name, f"{ratio:.0%}", "≥ 80%", ratio >= 0.8)
        report_figure(
            "The worker's private memory", f"{megabytes:.0f} MB", "≤ 300 MB", megabytes <= 300
        )


def make_keys(row_indexes: NDArray[np.int64]) -> list[str]:
    """Return distinct keys of `KEY_BYTES`, in no order, that compress like hashed file names."""
    multipliers = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
    digits = (row_indexes.astype(np.uint64)[:, None] * multipliers).tobytes().hex()
    prefix = "crawl/photographs/".ljust(KEY_BYTES - len("/.jpg") - 32, "x")
    return [f"{prefix}/{digits[start : start + 32]}.jpg" for start in range(0, len(digits), 32)]


def write_synthetic_output(output: Path, row_count: int) -> None:
    """Write complete indexes with distinct keys. The shards are hard links to one file.

    A lookup reads only boxes and scores from a shard, so it does not see the shard's own keys.
    """
    version = "123456-0123456789abcdef0123456789abcdef"
    row = Row("", 500, 500, source_version=version, entry_version=version, format="jpeg", pages=1)
    rng = np.random.default_rng(0)
    shard_rows = [
        row._replace(
            boxes=rng.integers(0, 500, (BOX_COUNT, 4)), scores=np.sort(rng.random(BOX_COUNT))[::-1]
        )
        for _ in range(SHARD_SIZE)
    ]
    manifest = write_output(output, shard_rows, shard_size=SHARD_SIZE)
    (template,) = manifest.shards
    index, shards = Index.from_parquet((output / template.index).read_bytes()), []
    for start in range(0, row_count, SHARD_SIZE):
        keys = pa.array(make_keys(np.arange(start, start + SHARD_SIZE)))
        digits = hashlib.shake_128(str(start).encode()).hexdigest(32 * SHARD_SIZE)
        checksums = pa.array(np.frombuffer(digits.encode(), "S64")).cast(pa.string())
        columns = dict(zip(index.rows.column_names, index.rows.columns, strict=True))
        columns |= {"key": keys, "entry": keys, "source_sha256": checksums}
        table = pa.table(columns, schema=index.rows.schema)
        metadata, _, index_data = encode_index(index._replace(rows=table), manifest.generation)
        (output / metadata.index).write_bytes(index_data)
        (output / metadata.path).hardlink_to(output / template.path)
        shards.append(metadata)
    manifest = replace(manifest, shards=shards, totals=Totals.from_shards(shards), duplicate_keys=0)
    (output / MANIFEST).write_bytes(manifest.to_json())


def measure_open(output: Path) -> tuple[float, float, float]:
    """Return the seconds, CPU seconds and peak private megabytes of opening and one lookup."""
    tempfile.tempdir = os.fspath(output.parent)  # The cache is deleted with the outputs.
    samples, is_done = [], threading.Event()

    def sample_memory() -> None:
        while not is_done.wait(0.02):
            samples.append(get_private_megabytes())

    threading.Thread(target=sample_memory).start()
    start, cpu_start = time.monotonic(), time.process_time()
    try:
        edgeboxes.open_dataset(output)[make_keys(np.arange(1))[0]]
    finally:
        is_done.set()
    seconds, cpu_seconds = time.monotonic() - start, time.process_time() - cpu_start
    return seconds, cpu_seconds, max([*samples, get_private_megabytes()])


def compare_lookup_rates(large: Path, small: Path) -> tuple[float, float, float]:
    """Return the median rate in `large`, its median ratio to `small`'s, and private megabytes."""
    tempfile.tempdir = os.fspath(large.parent)
    datasets = [edgeboxes.open_dataset(output) for output in (large, small)]
    rng = np.random.default_rng(0)
    rates = [
        [
            measure_lookup_rate(
                dataset, make_keys(rng.integers(0, len(dataset), LOOKUPS_PER_ROUND))
            )
            for dataset in datasets
        ]
        for _ in range(ROUND_COUNT)
    ]
    ratio = statistics.median(large_rate / small_rate for large_rate, small_rate in rates)
    return statistics.median(rate for rate, _ in rates), ratio, get_private_megabytes()
