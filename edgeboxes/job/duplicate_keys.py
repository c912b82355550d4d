"""Makes keys unique across the splits of a container, which different workers read."""

from collections import defaultdict

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.job.compaction import run_rewrite_tasks
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.execution.shard_rewriter import RewriteTask, ShardSelection
from edgeboxes.job.planning.inventory import create_id_table
from edgeboxes.job.planning.planner import Plan
from edgeboxes.job.spec import Job
from edgeboxes.sources.entries import qualify_key
from edgeboxes.store.manifest import ShardMetadata
from edgeboxes.utils.database import filter_duplicate_hashes


def deduplicate_keys(
    job: Job, plan: Plan, scheduler: Scheduler | None, shards: list[ShardMetadata]
) -> list[ShardMetadata]:
    """Return `shards`, rewritten so that only a name's later occurrences have `#POSITION/`."""
    database, inventory = plan.database, plan.inventory
    final_shards = create_id_table(database, "final_shards", inventory.get_ids(shards))
    database.execute(f"""
    CREATE VIEW members AS
    SELECT *, coalesce(unqualified_key, key) AS base_key FROM {inventory.rows}
    WHERE shard_id IN (FROM {final_shards})
    """)
    is_repeated = filter_duplicate_hashes(database, "members", "base_key")
    misnamed_members = database.execute(f"""
    WITH ranked_members AS (
        SELECT *, 1 = row_number() OVER (PARTITION BY base_key ORDER BY position) AS is_first
        FROM members WHERE {is_repeated} OR unqualified_key IS NOT NULL
    ), split_containers AS (
        SELECT DISTINCT name AS entry, container FROM {inventory.entries}
    )
    SELECT shard_id, row_index, entry, base_key, position, is_first
    FROM ranked_members JOIN split_containers USING (entry)
    WHERE if(
        is_first,
        -- The earlier member may be in a part that is unreadable for now.
        key <> base_key AND container NOT IN (
            SELECT container FROM members JOIN split_containers USING (entry)
            WHERE unread_bytes IS NOT NULL
        ),
        key = base_key
    )
    """).fetchall()
    new_keys: dict[int, dict[int, str]] = defaultdict(dict)
    for shard_id, row_index, entry, key, position, is_first in misnamed_members:
        new_keys[shard_id][row_index] = key if is_first else qualify_key(entry, key, position)

    tasks = [
        RewriteTask(
            [ShardSelection(inventory.shards[shard_id].metadata, new_keys=keys)],
            job.settings,
            plan.state.generation,
            plan.state.base.version,
        )
        for shard_id, keys in new_keys.items()
    ]
    replacements = {}
    for result in run_rewrite_tasks(job, scheduler, tasks):
        if result.shard is None:
            raise EdgeBoxesError(f"a shard of {job.output} was removed or changed during the run")
        replacements[result.copied_indexes[0]] = result.shard
    return [replacements.get(shard.index, shard) for shard in shards]
