"""Estimates a run's work and cost from its plan and a small sample, without writing anything."""

import math
import random
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from edgeboxes.job.execution.proposer import Proposer
from edgeboxes.job.execution.rpc import SubprocessClient
from edgeboxes.job.execution.shard_builder import ShardBuilder
from edgeboxes.job.planning.data_loss import estimate_data_loss
from edgeboxes.job.planning.diff import READ, STAT
from edgeboxes.job.planning.output_state import read_output_state
from edgeboxes.job.planning.planner import Plan, plan_job
from edgeboxes.job.planning.tasks import TaskRange, iter_tasks, split_work
from edgeboxes.job.spec import TASK_SCHEMA, Job, Task
from edgeboxes.sources.base import ENTRY_SCHEMA
from edgeboxes.sources.entries import qualify_key
from edgeboxes.store.manifest import ShardMetadata
from edgeboxes.utils.database import Table, create_table, insert_rows, open_temporary_database
from edgeboxes.utils.formatting import (
    Report,
    format_bytes,
    format_count,
    format_duration,
    format_kind_counts,
)

_SAMPLE_TASKS, _IMAGES_PER_SAMPLE_TASK = 8, 4
# Only reading a changed container shows which images it has lost.
MAX_INSPECTED_BYTES = 1 << 30
_KEYS_PER_LIST_REQUEST = 1000
_BYTES_PER_CONTAINER_REQUEST = 8 << 20


@dataclass(frozen=True)
class DryRun(Report):
    """`core_seconds` and `bytes` are those of the images to compute."""

    images: int
    to_compute: int
    to_check: int  # Images that may have changed. Only those that have are computed.
    to_drop: int
    requests: int  # To remote storage, for the source and the output together.
    core_seconds: float = 0.0
    bytes: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `edgeboxes run --dry-run --json`."""
        return {name: value for name, value in vars(self).items() if name != "lines"}


def estimate_run(job: Job) -> DryRun:
    with open_temporary_database() as database:
        plan = plan_job(database, job, read_output_state(job))
        missing_keys, is_drop_count_exact = _inspect_changed_containers(job, plan)
        drop_count = estimate_data_loss(job, plan, missing_keys).dropped_count
        ranges = split_work(job, plan, job.workers or 1)
        source_requests = _count_source_requests(job, plan)
        sample = _sample_entries(job, plan, ranges)
    output_requests = _count_output_requests(job, plan, ranges)
    image_count, changes = plan.listing.image_count, plan.changes

    about = "about " if job.source.has_containers else ""
    lines = [
        f"Source: {about}{format_count(image_count, 'image')}",
        f"To compute: {about}{format_count(changes.new_image_count, 'image')}",
    ]
    if changes.check_count:
        lines.append(f"To check: {about}{format_count(changes.check_count, 'image')}")
    if drop_count or not is_drop_count_exact:
        bound = "" if is_drop_count_exact else "at least "
        lines.append(f"To drop: {bound}{format_count(drop_count, 'image')}")
    if plan.listing.skipped:
        lines.append(f"Skipped: {format_kind_counts(plan.listing.skipped)}")
    request_count = source_requests + output_requests
    lines.append(
        f"Estimated requests: {request_count:,} "
        f"({source_requests:,} to the source, {output_requests:,} to the output)"
    )
    counts = image_count, changes.new_image_count, changes.check_count, drop_count, request_count
    if not changes.new_image_count:
        return DryRun(lines, *counts)

    # In a subprocess, since computing an image uses the alarm timer, which the caller may need.
    client: SubprocessClient[Any] = SubprocessClient(
        partial(nullcontext, job), "the dry run's process", start_new_session=True
    )
    with closing(client):
        shard, cpu_seconds = client.call(_compute_sample, sample)
    scale = changes.new_image_count / max(shard.rows, 1)
    seconds, byte_count = cpu_seconds * scale, round(shard.bytes * scale)
    hours = f"{seconds / 3600:{',.1f' if seconds >= 3600 else '.3f'}}"
    if shard.rows:
        lines += [
            f"Sample: {format_count(shard.rows, 'image')}, {sum(shard.failures.values())} failed",
            f"Estimated time: {hours} core-hours "
            f"({format_duration(seconds)} on one core like this one)",
            f"Estimated output size: {format_bytes(byte_count)}",
        ]
    return DryRun(lines, *counts, seconds, byte_count)


def _inspect_changed_containers(job: Job, plan: Plan) -> tuple[Table | None, bool]:
    """Create `missing_keys(key)` by reading changed containers, those that shrank first.

    Also returns whether all of them fitted within `MAX_INSPECTED_BYTES`.
    """
    if not job.source.has_containers or job.limit:
        return None, True
    database, entries = plan.database, plan.inventory.entries
    database.execute(f"""
    CREATE TABLE changed_containers AS
    SELECT container, sum(size) OVER (ORDER BY size >= existing_size, size, container)
        <= {MAX_INSPECTED_BYTES} AS is_inspected
    FROM (SELECT container, max(size) AS size FROM {plan.listing.table} GROUP BY container)
    JOIN (SELECT container, max(size) AS existing_size FROM {entries} GROUP BY container)
        USING (container)
    WHERE container IN (SELECT container FROM {plan.stale_splits})
    """)
    is_inspected = "container IN (SELECT container FROM changed_containers WHERE is_inspected)"
    columns = ", ".join(ENTRY_SCHEMA.names)
    splits = database.sql(f"SELECT {columns} FROM {plan.listing.table} WHERE {is_inspected}")
    key_schema = pa.schema({"key": pa.string()})
    key_tables = (
        pa.table(
            [
                [
                    key
                    for image in images
                    if isinstance(image.data, bytes) and image.data
                    for key in (image.key, qualify_key(image.entry, image.key, image.position))
                ]
            ],
            schema=key_schema,
        )
        for images, _ in job.source.read_entries(splits.to_arrow_table())
    )
    create_table(database, "readable_keys", key_schema.empty_table())
    insert_rows(database, "readable_keys", key_tables)
    is_complete = database.execute(f"""
    CREATE TABLE missing_keys AS SELECT key FROM {plan.inventory.rows}
    WHERE entry IN (SELECT name FROM {entries} WHERE {is_inspected})
        AND key NOT IN (FROM readable_keys);
    SELECT NOT EXISTS (FROM changed_containers WHERE is_inspected IS NOT TRUE)
    """).fetchall()[0][0]
    return "missing_keys", is_complete


def _count_source_requests(job: Job, plan: Plan) -> int:
    if all(location.is_local for location in job.source.canaries.locations):
        return 0
    is_listed = job.settings.source["kind"] != "list"
    list_count = math.ceil(plan.listing.file_count / _KEYS_PER_LIST_REQUEST) if is_listed else 1
    query = f"SELECT count(*) FROM {plan.diff} WHERE action <= {STAT}"  # One GET or HEAD each.
    if job.source.has_containers:  # About two requests locate a split's first and last member.
        query = f"""
        SELECT coalesce(sum(2 + size / split_count / {_BYTES_PER_CONTAINER_REQUEST}), 0) FROM (
            SELECT name, size, count(*) OVER (PARTITION BY container) AS split_count
            FROM {plan.listing.table}
        ) WHERE name IN (SELECT name FROM {plan.diff} WHERE action = {READ})
        """
    return list_count + round(plan.database.execute(query).fetchall()[0][0])


def _count_output_requests(job: Job, plan: Plan, ranges: list[TaskRange]) -> int:
    """Excludes the heartbeat and compaction, which depend on the cluster."""
    if job.output.root.is_local:
        return 0
    # Each task makes two PUTs and one HEAD, and two GETs if it replaces a shard.
    task_requests = 3 * len(ranges) + 2 * len(plan.changes.rebuilt)
    needs_new_indexes = plan.inventory.shards or job.source.has_containers
    index_reads = len(plan.inventory.shards) + (len(ranges) if needs_new_indexes else 0)
    # Three directories are listed four times, and a few requests concern the manifest.
    file_count = len(plan.state.file_sizes) + 2 * len(ranges)
    return task_requests + index_reads + 4 * (3 + file_count // _KEYS_PER_LIST_REQUEST) + 16


def _sample_entries(job: Job, plan: Plan, ranges: list[TaskRange]) -> Task:
    """Return a task with the first images of a few random new `ranges`."""
    new_ranges = [task_range for task_range in ranges if task_range.replaced_index is None]
    sampled_ranges = random.Random(0).sample(new_ranges, min(len(new_ranges), _SAMPLE_TASKS))
    entries_per_task = 1 if job.source.has_containers else _IMAGES_PER_SAMPLE_TASK
    entries = [
        entry | {"max_images": _IMAGES_PER_SAMPLE_TASK}
        for task in iter_tasks(plan, sampled_ranges)
        for entry in task.entries[:entries_per_task].to_pylist()
    ]
    return Task(pa.Table.from_pylist(entries, TASK_SCHEMA), plan.state.generation, None)


def _compute_sample(job: Job, sample: Task) -> tuple[ShardMetadata, float]:
    """Return the sample's shard, which is not written, and the CPU seconds that it took."""
    proposer = Proposer(job.parameters, job.exif, job.image_timeout)
    proposer.warm_up()
    start_time = time.process_time()
    shard = ShardBuilder(job, sample, proposer).encode_shard()
    return shard.metadata, time.process_time() - start_time
