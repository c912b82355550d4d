"""Divides a plan's work into tasks."""

import math
import random
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from edgeboxes.job.planning.planner import Plan
from edgeboxes.job.spec import TASK_SCHEMA, Job, Task

# About 30 MB and under a minute of work: little to keep in memory, or to lose with a spot node.
MAX_BOXES_PER_SHARD = 4_096_000
MAX_IMAGES_PER_SHARD = 4096
# Enough work that a shard's own requests to remote storage are negligible.
DEFAULT_IMAGES_PER_SHARD = 1024
TASKS_PER_CORE = 8  # So that all cores finish at about the same time.
# An autoscaler adds at most one core per task, so a cluster's job has up to this many tasks,
# whatever its present size, as long as they have the minimum size.
_CLUSTER_TASK_COUNT, _MIN_CLUSTER_TASK_SIZE = 4096, 256
_ENTRIES_PER_QUERY = 1 << 20
# The tasks that start in one block of entries are loaded with one query.
_ENTRIES_PER_BLOCK = 8192


class TaskRange(NamedTuple):
    """The rows `start` to `stop` of `Plan.work`."""

    start: int
    stop: int
    replaced_index: str | None = None

    @property
    def block_index(self) -> int:
        return self.start // _ENTRIES_PER_BLOCK


def get_default_shard_size(image_count: int, core_count: int, max_boxes: int) -> int:
    """Small for few images. For many, the number of shards and their size grow together."""
    return min(
        math.ceil(max(image_count, 1) / (TASKS_PER_CORE * core_count)),
        max(math.isqrt(image_count), DEFAULT_IMAGES_PER_SHARD),
        MAX_IMAGES_PER_SHARD,
        max(MAX_BOXES_PER_SHARD // max_boxes, 1),
    )


def get_task_size(image_count: int, core_count: int, max_boxes: int, *, is_cluster: bool) -> int:
    size = get_default_shard_size(image_count, core_count, max_boxes)
    max_cluster_size = max(image_count // _CLUSTER_TASK_COUNT, _MIN_CLUSTER_TASK_SIZE)
    return min(size, max_cluster_size) if is_cluster else size


def split_work(
    job: Job, plan: Plan, core_count: int, *, is_cluster: bool = False
) -> list[TaskRange]:
    """Return the tasks with their blocks shuffled, to spread requests over a bucket's prefixes."""
    shards = plan.inventory.shards
    # Counting the uncommitted rows too gives a resumed run the task size of the first.
    image_count = plan.changes.new_image_count + sum(
        shard.metadata.rows
        for shard in shards.values()
        if shard.is_reusable and not shard.is_committed
    )
    task_size = job.shard_size or get_task_size(
        image_count, core_count, job.parameters.max_boxes, is_cluster=is_cluster
    )
    ranges = [TaskRange(*bounds) for bounds in pairwise(_find_boundaries(plan, task_size))]
    start = plan.changes.new_entry_count
    for shard_id, entry_count in plan.changes.rebuilt.items():
        ranges.append(TaskRange(start, start + entry_count, shards[shard_id].metadata.index))
        start += entry_count
    generator = random.Random(0)
    generator.shuffle(ranges)
    block_ranks = [generator.random() for _ in range(start // _ENTRIES_PER_BLOCK + 1)]
    return sorted(ranges, key=lambda task_range: block_ranks[task_range.block_index])


def iter_tasks(plan: Plan, ranges: list[TaskRange]) -> Iterator[Task]:
    """Load each task's entries only when it is needed."""
    for _, group in groupby(ranges, lambda task_range: task_range.block_index):
        block_ranges = list(group)
        offset, end = min(block_ranges).start, max(block_ranges).stop
        query = f"FROM {plan.work} WHERE position >= {offset} AND position < {end}"
        block = plan.database.sql(query).to_arrow_table()
        block_entries = block.select(TASK_SCHEMA.names).cast(TASK_SCHEMA)
        for start, stop, replaced_index in block_ranges:
            shard_ids = plan.cache_candidates.select_ids(block[start - offset : stop - offset])
            paths = (plan.inventory.shards[shard_id].metadata.index for shard_id in shard_ids)
            yield Task(
                # A copy, since the pickle of a slice contains the whole block.
                block_entries.take(np.arange(start - offset, stop - offset)),
                plan.state.generation,
                plan.state.base.version,
                replaced_index,
                tuple(path for path in paths if path != replaced_index),
            )


def _find_boundaries(plan: Plan, task_size: int) -> list[int]:
    """Return the positions that divide the new entries into tasks of `task_size` images or more."""
    entry_count = plan.changes.new_entry_count
    boundaries, pending_images = [0], 0  # The images after the last boundary.
    for start in range(0, entry_count, _ENTRIES_PER_QUERY):
        image_counts = plan.database.sql(f"""
        SELECT coalesce(max_images, image_count) FROM {plan.work}
        WHERE position >= {start} AND position < {min(start + _ENTRIES_PER_QUERY, entry_count)}
        """).to_arrow_table()[0]
        cumulative_counts = pending_images + np.cumsum(image_counts)
        assigned_images = 0
        while (last := int(cumulative_counts.searchsorted(assigned_images + task_size))) < len(
            cumulative_counts
        ):
            boundaries.append(start + last + 1)
            assigned_images = cumulative_counts[last]
        pending_images = cumulative_counts[-1] - assigned_images
    return [*boundaries, entry_count] if pending_images else boundaries
