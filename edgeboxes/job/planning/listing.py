"""Loads the source's entries into a table. Ray tasks list the key ranges of a large source."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa

from edgeboxes.errors import UsageError
from edgeboxes.fs import KeyRange
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.planning.columns import append_parsed_columns, get_parsed_columns
from edgeboxes.job.spec import Job
from edgeboxes.sources.base import ENTRY_SCHEMA
from edgeboxes.sources.paths import make_empty_source_error
from edgeboxes.utils.database import (
    Database,
    Duplicates,
    Table,
    create_table,
    fetch_column,
    filter_duplicate_hashes,
    find_duplicates,
    insert_rows,
)

# The driver lists one such range itself, so a smaller source needs no Ray to be planned.
KEYS_PER_RANGE = 100_000
# It lists this many in less time than an autoscaling cluster takes to boot its first worker.
MAX_DRIVER_KEYS_WITHOUT_WORKERS = 2_000_000


class Listing(NamedTuple):
    # ENTRY_SCHEMA, `is_known`, `is_given`, `is_missing`, and the job's parsed columns.
    table: Table
    image_count: int  # For containers, an estimate.
    skipped: Counter[str]
    duplicates: Duplicates
    file_count: int  # All files or splits listed, including skipped ones and other partitions'.


class _RangeResult(NamedTuple):
    entries: pa.Table
    skipped: Counter[str]
    remaining_ranges: list[KeyRange]


def load_listing(
    database: Database, job: Job, scheduler: Scheduler | None, on_listed: Callable[[int], None]
) -> Listing:
    """Create the table `listed` from the entries of the job's partition.

    `on_listed` receives the number of images so far, and is not called for an empty source.
    """
    table = "listed"
    skipped: Counter[str] = Counter()
    partition_index, partition_count = map(int, (job.partition or "0/1").split("/"))
    entry_count = image_count = 0

    def count_entries(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
        nonlocal entry_count, image_count
        for part in filter(len, parts):
            entry_count += len(part)
            image_count += int(part["image_count"].to_numpy().sum())
            on_listed(image_count // partition_count)
            yield part

    # All splits of a container share a partition, so re-splitting it moves no image. Users depend
    # on this hash to be the same in every release, which DuckDB's `hash` is not.
    hashed_column = "container" if job.source.has_containers else "name"
    name_hash = f"('0x' || left(md5({hashed_column}), 15))::BIGINT"
    condition = f"{name_hash} % {partition_count} = {partition_index}" if job.partition else "true"
    create_table(database, table, _to_table(job, []))
    with _reduce_garbage_collection():
        insert_rows(
            database, table, count_entries(_list_entries(job, scheduler, skipped)), condition
        )
    if not entry_count:
        raise make_empty_source_error(job.settings.source["uri"], skipped)
    duplicates = _remove_duplicates(database, table)
    (image_count,) = fetch_column(database, f"SELECT coalesce(sum(image_count), 0) FROM {table}")
    on_listed(image_count)
    return Listing(table, image_count, skipped, duplicates, entry_count + skipped.total())


def _list_entries(
    job: Job, scheduler: Scheduler | None, skipped: Counter[str]
) -> Iterator[pa.Table]:
    if not (scheduler and job.source.supports_key_ranges):
        yield from (_to_table(job, [batch]) for batch in job.source.iter_entries(skipped))
        return
    key_ranges, entry_count = [KeyRange()], 0
    results: Iterable[_RangeResult]
    while key_ranges:
        key_count = entry_count + skipped.total()
        if key_count > MAX_DRIVER_KEYS_WITHOUT_WORKERS or (key_count and scheduler.has_workers()):
            results = scheduler.map(_list_range, key_ranges, "a key range of the listing")
            key_ranges = []
        else:
            results = [_list_range(job, key_ranges.pop())]
        for result in results:
            skipped.update(result.skipped)
            entry_count += len(result.entries)
            key_ranges += result.remaining_ranges
            yield result.entries


def _list_range(job: Job, key_range: KeyRange) -> _RangeResult:
    skipped: Counter[str] = Counter()
    with _reduce_garbage_collection():
        batches, remaining_ranges = job.source.list_entry_range(key_range, KEYS_PER_RANGE, skipped)
    return _RangeResult(_to_table(job, batches), skipped, remaining_ranges)


def _to_table(job: Job, batches: list[pa.RecordBatch]) -> pa.Table:
    columns = ["is_known", "is_given", "is_missing", *get_parsed_columns(job)]
    entries = (
        pa.Table.from_batches(batches, ENTRY_SCHEMA) if batches else ENTRY_SCHEMA.empty_table()
    )
    return append_parsed_columns(entries.combine_chunks(), columns)


def _remove_duplicates(database: Database, listed: Table) -> Duplicates:
    """Keep one row of each entry that `listed` repeats. Raises if the repeats differ."""
    condition = filter_duplicate_hashes(database, listed, "name")
    duplicates = find_duplicates(database, listed, "name", condition)
    if duplicates.row_count:
        database.execute(f"""
        CREATE TABLE distinct_entries AS SELECT DISTINCT * FROM {listed} WHERE {condition};
        DELETE FROM {listed} WHERE {condition};
        INSERT INTO {listed} FROM distinct_entries
        """)
        if examples := find_duplicates(database, listed, "name", condition).examples:
            raise UsageError(f"the source has duplicate keys for different entries: {examples}")
    return duplicates


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """A listing's pages contain no reference cycles, and searching them doubles its CPU time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
