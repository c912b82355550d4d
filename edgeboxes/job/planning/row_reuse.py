"""Selects the shards in which a task searches for an image's checksum before computing it."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from edgeboxes.job.planning.inventory import ExistingShard, ShardInventory, create_id_table
from edgeboxes.job.spec import Action, Job
from edgeboxes.sources.entries import get_container_name, get_split_start
from edgeboxes.utils.database import Database, Table

# A changed or returning container's images are searched for in this many of its nearest shards.
MAX_ADJACENT_SHARDS = 64
# A renamed image has no name to join on, so every task searches this many of the newest retained
# shards, and this many of the shards that lose entries.
MAX_COMMON_SHARDS = 8


class CacheCandidates(NamedTuple):
    common_ids: list[int]
    # By container, the sorted `(split_start, shard_id)` of its stale and retained splits.
    by_container: dict[str, list[tuple[int, int]]]

    def select_ids(self, entries: pa.Table) -> list[int]:
        """Return the shard ids for `entries`, which has `name` and `retained_shard_id`."""
        shard_ids = set(self.common_ids)
        shard_ids.update(pc.unique(entries["retained_shard_id"]).drop_null().to_pylist())
        for name in entries["name"].to_pylist() if self.by_container else ():
            splits = self.by_container.get(get_container_name(name), [])
            center = bisect_left(splits, (get_split_start(name),))
            first = max(
                min(center - MAX_ADJACENT_SHARDS // 2, len(splits) - MAX_ADJACENT_SHARDS), 0
            )
            shard_ids.update(i for _, i in splits[first : first + MAX_ADJACENT_SHARDS])
        return sorted(shard_ids)


def is_restorable(shard: ExistingShard) -> bool:
    """A row is found by checksum, so the source that it was computed from is irrelevant."""
    return shard.is_retained and shard.is_valid and shard.is_compatible


def find_cache_candidates(
    database: Database,
    job: Job,
    inventory: ShardInventory,
    stale_splits: Table,
    shrinking_ids: list[int],
) -> CacheCandidates:
    """`shrinking_ids` are the reusable shards that lose entries in this run."""
    retained_ids = inventory.select_ids(is_restorable)
    split_starts: dict[str, dict[int, int]] = defaultdict(dict)
    if job.source.has_containers:
        retained = create_id_table(database, "restorable_shards", retained_ids)
        query = f"""
        SELECT container, shard_id, split_start FROM {stale_splits}
        UNION ALL
        SELECT container, shard_id, split_start FROM {inventory.entries}
        WHERE shard_id IN (FROM {retained})
        """
        for container, shard_id, split_start in database.execute(query).fetchall():
            split_starts[container][shard_id] = split_start
    return CacheCandidates(
        retained_ids[-MAX_COMMON_SHARDS:] + shrinking_ids[-MAX_COMMON_SHARDS:],
        {
            container: sorted((start, shard_id) for shard_id, start in starts.items())
            for container, starts in split_starts.items()
        },
    )


def find_retained_keys(
    database: Database, job: Job, diff: Table, inventory: ShardInventory
) -> Table:
    """Create `retained_keys(name, retained_shard_id)`: the newest shard for each name to read."""
    shard_ids = [] if job.source.has_containers else inventory.select_ids(is_restorable)
    database.execute(f"""
    CREATE TABLE retained_keys AS
    SELECT key AS name, max(shard_id) AS retained_shard_id FROM {inventory.rows}
    WHERE {bool(shard_ids)}
        AND shard_id IN (FROM {create_id_table(database, "restorable_shards", shard_ids)})
        AND hash(key) IN (SELECT hash(name) FROM {diff} WHERE action = {Action.READ.value})
    GROUP BY key
    """)
    return "retained_keys"
