"""Merges small shards before a commit, so that the size of a task does not fix that of a file."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.execution.shard_rewriter import (
    RewriteResult,
    RewriteTask,
    ShardSelection,
    rewrite_shards,
)
from edgeboxes.job.parallel import map_files
from edgeboxes.job.planning.output_state import OutputState
from edgeboxes.job.planning.tasks import get_default_shard_size
from edgeboxes.job.spec import Job
from edgeboxes.store.manifest import ShardMetadata

_SMALL_SHARD_FRACTION = 0.25  # Of the target size.
_MAX_SHARD_COUNT_RATIO = 2  # To the number of shards of the target size.


def compact_shards(
    job: Job,
    state: OutputState,
    scheduler: Scheduler | None,
    shards: list[ShardMetadata],
    first_keys: Mapping[str, str],
) -> tuple[list[ShardMetadata], int]:
    """Return the shards after merging, and the number that were merged.

    `first_keys` orders new shards by index path, so that adjacent keys stay in one file.
    """
    shards = sorted(shards, key=lambda shard: (first_keys.get(shard.index, ""), shard.path))
    row_counts = [shard.rows for shard in shards]
    # The size that one core would choose, so that files do not depend on the cluster's size.
    target_size = job.shard_size or get_default_shard_size(
        sum(row_counts), 1, job.parameters.max_boxes
    )
    tasks = [
        RewriteTask(
            [ShardSelection(shards[index]) for index in group],
            job.settings,
            state.generation,
            state.base.version,
        )
        for group in plan_merges(row_counts, target_size)
        if len(group) > 1
    ]
    results = run_rewrite_tasks(job, scheduler, tasks)
    merged_indexes = {path for result in results for path in result.copied_indexes}
    unmerged = [shard for shard in shards if shard.index not in merged_indexes]
    return unmerged + [result.shard for result in results if result.shard], len(merged_indexes)


def plan_merges(row_counts: Sequence[int], target_size: int) -> list[list[int]]:
    """Partition the indexes of `row_counts` into groups, each of which becomes one shard.

    A small shard is merged once the smaller ones together are as large, so each rewrite about
    doubles a row's shard and a row is rewritten O(log target_size) times. Larger shards are merged
    only while there are more than twice as many shards as `target_size` requires.
    """
    order = sorted(range(len(row_counts)), key=row_counts.__getitem__)
    sizes = [row_counts[index] for index in order]
    min_merge_count = 0
    for rank, (size, cumulative) in enumerate(zip(sizes, accumulate(sizes), strict=True), 1):
        if size < _SMALL_SHARD_FRACTION * target_size and size <= cumulative - size:
            min_merge_count = rank
    max_shard_count = _MAX_SHARD_COUNT_RATIO * math.ceil(sum(sizes) / target_size)

    groups: list[list[int]] = []
    group_size = 0
    for rank, (index, size) in enumerate(zip(order, sizes, strict=True)):
        needs_merge = rank < min_merge_count or len(groups) + len(order) - rank > max_shard_count
        if groups and needs_merge and group_size + size <= target_size:
            groups[-1].append(index)
            group_size += size
        else:
            groups.append([index])
            group_size = size
    return groups


def run_rewrite_tasks(
    job: Job, scheduler: Scheduler | None, tasks: list[RewriteTask]
) -> list[RewriteResult]:
    byte_count = sum(selection.shard.bytes for task in tasks for selection in task.inputs)
    label = "a rewrite of shards"
    return list(
        map_files(job, scheduler, rewrite_shards, tasks, byte_count=byte_count, label=label)
    )
