"""`plan_job`: from the source's listing and the output's shards to the tasks of a run.

No plan is stored. Every run lists the source and compares it with the existing shards, so a first
run, a resumed run and an update take the same steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from edgeboxes.errors import UsageError
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.planning.diff import COPY, STAT, apply_limit, find_stale_splits, join_entries
from edgeboxes.job.planning.inventory import ShardInventory, create_id_table, load_inventory
from edgeboxes.job.planning.listing import Listing, load_listing
from edgeboxes.job.planning.output_state import OutputState, check_settings
from edgeboxes.job.planning.relocation import detect_moved_sources
from edgeboxes.job.planning.row_reuse import (
    CacheCandidates,
    find_cache_candidates,
    find_retained_keys,
)
from edgeboxes.job.spec import TASK_SCHEMA, Job
from edgeboxes.store.manifest import ShardMetadata
from edgeboxes.utils.database import Database, Table


class ShardChanges(NamedTuple):
    kept: list[ShardMetadata]  # Shards that the new manifest takes unchanged.
    rebuilt: dict[int, int]  # By `shard_id`, the number of entries of each shard to rebuild.
    shrinking_ids: list[int]  # Reusable shards that lose some or all entries.
    new_entry_count: int
    new_image_count: int  # Images that no reusable shard contains.
    check_count: int  # Images that may have changed.


@dataclass(frozen=True)
class Plan:
    """Its tables are valid while `database` is open."""

    database: Database
    state: OutputState
    listing: Listing
    inventory: ShardInventory
    diff: Table
    stale_splits: Table
    work: Table
    changes: ShardChanges
    cache_candidates: CacheCandidates
    is_overwrite: bool  # `--overwrite` replaces rows of other settings or another source.
    is_limited: bool  # `--limit` defers some work.

    @property
    def has_work(self) -> bool:
        return bool(self.changes.new_entry_count or self.changes.rebuilt)


def plan_job(
    database: Database,
    job: Job,
    state: OutputState,
    scheduler: Scheduler | None = None,
    on_listed: Callable[[int], None] = lambda image_count: None,
) -> Plan:
    """Plan a run without writing to the output. Without a `scheduler`, no step uses Ray."""
    if state.base.manifest:  # Before the listing, which can take minutes.
        check_settings(job, state.settings, is_same_source=True)
    listing = load_listing(database, job, scheduler, on_listed)
    inventory = load_inventory(database, job, state, scheduler)
    detect_moved_sources(database, job, listing.table, inventory)

    shards = [shard for shard in inventory.shards.values() if not shard.is_retained]
    deciding_shards = [shard for shard in shards if shard.is_committed] or shards
    is_foreign = bool(deciding_shards) and not any(s.matches_job for s in deciding_shards)
    if is_foreign:
        shard = deciding_shards[0]
        check_settings(job, shard.settings, is_same_source=bool(shard.is_same_source))
    # With the manifest's own settings, `--overwrite` has no effect.
    is_overwrite = job.overwrite and (is_foreign or state.base.manifest is None)

    diff, is_limited = join_entries(database, job, listing.table, inventory), False
    stale_splits = find_stale_splits(database, job, listing.table, inventory)
    if job.limit is not None:
        if any(s.is_committed and s.matches_job and not s.is_valid for s in shards):
            raise UsageError(f"{job.output} is damaged: repair it with a run without --limit")
        diff, is_limited = apply_limit(database, job.limit, diff, stale_splits)

    changes = _classify_shards(database, diff, inventory)
    retained_keys = find_retained_keys(database, job, diff, inventory)
    work = _sort_work(database, diff, retained_keys, list(changes.rebuilt))
    candidates = find_cache_candidates(
        database, job, inventory, stale_splits, changes.shrinking_ids
    )
    return Plan(
        *(database, state, listing, inventory, diff, stale_splits, work, changes, candidates),
        is_overwrite=is_overwrite,
        is_limited=is_limited,
    )


def _classify_shards(database: Database, diff: Table, inventory: ShardInventory) -> ShardChanges:
    query = f"""
    SELECT shard_id, count(*), count(*) FILTER (action >= {COPY}),
        coalesce(sum(coalesce(max_images, image_count)) FILTER (action <= {STAT}), 0)
    FROM {diff} GROUP BY shard_id
    """
    counts = {shard_id: rest for shard_id, *rest in database.execute(query).fetchall()}
    new_entry_count, _, new_image_count = counts.get(None, (0, 0, 0))
    kept, rebuilt, shrinking_ids, check_count = [], {}, [], 0
    for shard_id in inventory.select_ids(lambda shard: shard.is_reusable):
        shard = inventory.shards[shard_id]
        entry_count, copied_count, image_count = counts.get(shard_id, (0, 0, 0))
        if entry_count < shard.entry_count:
            shrinking_ids.append(shard_id)
        if entry_count and copied_count == shard.entry_count:
            kept.append(shard.metadata)
        elif entry_count:
            rebuilt[shard_id] = entry_count
            check_count += image_count
    return ShardChanges(kept, rebuilt, shrinking_ids, new_entry_count, new_image_count, check_count)


def _sort_work(
    database: Database, diff: Table, retained_keys: Table, rebuilt_ids: list[int]
) -> Table:
    """Create `work` from the rows of `diff` that need a task, so that each task is a range of it.

    Its columns are `position`, those of TASK_SCHEMA, and `retained_shard_id`.
    """
    rebuilt = create_id_table(database, "rebuilt_shards", rebuilt_ids)
    database.execute(f"""
    CREATE TABLE work AS SELECT row_number() OVER () - 1 AS position, * FROM (
        SELECT {", ".join(TASK_SCHEMA.names)}, retained_shard_id
        FROM {diff} LEFT JOIN {retained_keys} USING (name)
        WHERE shard_id IS NULL OR shard_id IN (FROM {rebuilt})
        ORDER BY shard_id NULLS FIRST, name
    )
    """)
    return "work"
