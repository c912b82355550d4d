"""Publishes a run's shards as the next generation, and only then deletes what they replace."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from edgeboxes.job.compaction import compact_shards
from edgeboxes.job.duplicate_keys import deduplicate_keys
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.failure_rate import FailureRate, measure_failure_rates
from edgeboxes.job.planning.data_loss import check_data_loss, compute_data_loss
from edgeboxes.job.planning.inventory import add_shards
from edgeboxes.job.planning.planner import Plan
from edgeboxes.job.retention import select_retained_rows, write_retained_rows
from edgeboxes.job.spec import Job, TaskResult
from edgeboxes.sources.paths import make_empty_source_error
from edgeboxes.store.layout import get_generation, select_indexes_after
from edgeboxes.store.manifest import Manifest, ShardMetadata, Totals, merge_library_versions
from edgeboxes.store.transaction import check_commit_conflict, clean_up, commit_manifest


class CommitResult(NamedTuple):
    manifest: Manifest
    dropped_count: int
    pruned_count: int
    merged_shard_count: int
    overall_failures: FailureRate
    new_failures: FailureRate  # Of the new and changed images.


def commit_run(
    job: Job,
    plan: Plan,
    scheduler: Scheduler | None,
    results: list[TaskResult],
    has_conditional_writes: bool,
) -> CommitResult:
    state, previous = plan.state, plan.state.base.manifest
    shards = plan.changes.kept + [result.shard for result in results]
    written_indexes = {result.shard.index for result in results}
    check_commit_conflict(job.output, state.base.version)

    # 1. Make keys unique.
    _load_new_indexes(job, plan, scheduler, written_indexes)
    if job.source.has_containers and not (previous and _sort_shards(shards) == previous.shards):
        shards = deduplicate_keys(job, plan, scheduler, shards)
        if len(plan.inventory.get_ids(shards)) < len(shards):
            _load_new_indexes(job, plan, scheduler, written_indexes)
    if not job.partition and not any(shard.rows for shard in shards):
        skipped = Totals.from_shards(shards, plan.listing.skipped).skipped
        raise make_empty_source_error(job.settings.source["uri"], Counter(skipped))

    # 2. Count the dropped and the failed images.
    loss = compute_data_loss(job, plan, shards, written_indexes | {s.index for s in shards})
    check_data_loss(job, loss)
    failure_rates = measure_failure_rates(job, plan, shards)
    library_versions = merge_library_versions(
        [plan.inventory.shards[i].library_versions for i in plan.inventory.get_ids(shards)]
        + [result.library_versions for result in results]
    )

    # 3. Retain the dropped rows, or prune them.
    retained_groups = select_retained_rows(job, plan, shards, loss.dropped_rows)
    pruned_count, retained = 0, []
    if job.prune:
        pruned_count = sum(part.row_count for _, group in retained_groups for part in group)
    else:
        retained = write_retained_rows(job, plan, scheduler, retained_groups)

    # 4. Merge small shards. A run that writes no rows does so only if `--shard-size` is given.
    committed_paths = {shard.path for shard in previous.shards} if previous else set()
    merged_count = 0
    if job.shard_size or any(shard.path not in committed_paths for shard in shards):
        first_keys = {result.shard.index: result.label for result in results}
        shards, merged_count = compact_shards(job, state, scheduler, shards, first_keys)

    # 5. Replace the manifest, and delete the files that it does not reference.
    totals = Totals.from_shards(shards, plan.listing.skipped)
    totals.retained = sum(shard.rows for shard in retained)
    manifest = Manifest(
        job.settings,
        _sort_shards(shards),
        totals,
        state.generation,
        plan.is_limited,
        retained=_sort_shards(retained),
        original_source=_get_original_source(job, plan),
        library_versions=library_versions,
    )
    # Only a new generation makes the files of an unfinished run safe to delete.
    has_orphans = any(get_generation(path) >= state.generation for path in state.file_sizes)
    if previous and not has_orphans and _has_same_contents(previous, manifest):
        manifest = previous
    else:
        commit_manifest(job.output, manifest, state.base, has_conditional_writes)
    clean_up(job.output)
    return CommitResult(manifest, loss.dropped_count, pruned_count, merged_count, *failure_rates)


def _load_new_indexes(
    job: Job, plan: Plan, scheduler: Scheduler | None, written_indexes: set[str]
) -> None:
    """Add this and any concurrent run's shards to the inventory, if a later step needs them."""
    file_sizes = job.output.list_files()
    is_first_run = not plan.inventory.shards and written_indexes.issuperset(
        select_indexes_after(0, file_sizes)
    )
    if job.source.has_containers or not is_first_run:
        add_shards(plan.database, job, plan.state, scheduler, plan.inventory, file_sizes)


def _get_original_source(job: Job, plan: Plan) -> dict[str, str] | None:
    previous = plan.state.base.manifest
    if previous is None or plan.is_overwrite:
        return None
    has_moved = previous.settings.source != job.settings.source
    return previous.original_source or (previous.settings.source if has_moved else None)


def _sort_shards(shards: list[ShardMetadata]) -> list[ShardMetadata]:
    return sorted(shards, key=lambda shard: shard.path)


def _has_same_contents(previous: Manifest, manifest: Manifest) -> bool:
    ignored = {
        name: getattr(previous, name) for name in ("generation", "created", "package_version")
    }
    return replace(manifest, **ignored) == previous
