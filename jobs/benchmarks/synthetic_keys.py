"""Sources and outputs with millions of keys and no images, for measuring the driver."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edgeboxes.errors import ImageError
from edgeboxes.fs import StorageOptions, parse_location
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.planning.output_state import read_output_state
from edgeboxes.job.planning.planner import plan_job
from edgeboxes.job.planning.tasks import iter_tasks, split_work
from edgeboxes.job.spec import Job, Task
from edgeboxes.parameters import resolve_parameters
from edgeboxes.sources.base import ENTRY_SCHEMA, EntryStream, FetchedImage, Source
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.listing import FileSelection
from edgeboxes.sources.objects import DirectorySource
from edgeboxes.store.index import Index
from edgeboxes.store.output import Output
from edgeboxes.store.schema import INDEX_SCHEMA
from edgeboxes.store.writer import encode_index
from edgeboxes.utils.database import open_temporary_database

PAGE_SIZE = 1000
SIMULATED_CORES = 64


@dataclass(frozen=True)
class SyntheticSource(Source):
    """Unordered keys, with versions as long as S3's. Every image fails without any work."""

    key_count: int

    def describe(self) -> dict[str, str]:
        return {"kind": "synthetic", "uri": "synthetic"}

    def get_local_paths(self) -> list[str]:
        return []

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        join = pc.binary_join_element_wise
        for start in range(0, self.key_count, PAGE_SIZE):
            numbers = np.arange(start, min(start + PAGE_SIZE, self.key_count), dtype=np.uint64)
            # An odd factor permutes 64-bit integers, so the names stay distinct.
            stems, etags = (
                pa.array(numbers * np.uint64(factor)).cast(pa.string())
                for factor in (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)
            )
            names, versions = join("photos/train/", stems, ".jpg", ""), join(etags, stems, "-")
            image_counts, read_metadata = np.ones(len(names), np.int32), pa.nulls(len(names))
            yield pa.record_batch([names, versions, image_counts, read_metadata], ENTRY_SCHEMA)

    def read_entries(self, entries: pa.Table) -> Iterator[EntryStream]:
        for entry in entries.to_pylist():
            name, error = entry["name"], ImageError("synthetic", "no image")
            yield [FetchedImage(name, name, entry["version"], error)], Counter()


def create_synthetic_job(key_count: int, output: Path, shard_size: int | None = None) -> Job:
    source = SyntheticSource(parse_location(output), Canaries(()), key_count)
    return Job(
        source,
        Output(parse_location(output)),
        resolve_parameters(),
        shard_size=shard_size,
        max_failed=1,
    )


def create_s3_job(endpoint: str, output: Path) -> Job:
    """Return a job on `s3://bucket/photos` of a `KeyServer`, which only lists."""
    root = parse_location("s3://bucket/photos", StorageOptions(endpoint, anonymous=True))
    source = DirectorySource(root, Canaries(()), FileSelection(root))
    return Job(source, Output(parse_location(output)), resolve_parameters())


def plan_tasks(job: Job, scheduler: Scheduler | None = None) -> Iterator[Task]:
    """List, plan, and build every task."""
    with open_temporary_database() as database:
        plan = plan_job(database, job, read_output_state(job), scheduler)
        yield from iter_tasks(plan, split_work(job, plan, SIMULATED_CORES))


def write_synthetic_shards(job: Job) -> None:
    """Write real indexes beside empty shards, since planning reads only the indexes."""
    for task in plan_tasks(job):
        names, versions = task.entries["name"], task.entries["version"]
        columns = {field.name: pa.nulls(len(names), field.type) for field in INDEX_SCHEMA}
        columns |= {"key": names, "entry": names}
        columns |= {"source_version": versions, "entry_version": versions}
        columns["source_sha256"] = [
            hashlib.sha256(key.encode()).hexdigest() for key in names.to_pylist()
        ]
        rows = pa.table(columns, schema=INDEX_SCHEMA)
        index = Index(rows, [], hashlib.sha256().hexdigest(), 0, [], job.settings)
        metadata, _, index_data = encode_index(index, task.generation)
        (job.output.root / metadata.path).write(b"")
        (job.output.root / metadata.index).write(index_data)
