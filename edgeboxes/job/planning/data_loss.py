"""The data-loss check: without `--prune`, a run may drop at most 10% of the existing images.

An image exists if any shard, committed or not and under any settings, has boxes for it. It is
dropped if the new manifest's shards would lack it or contain it as a failed row.
"""

from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa

from edgeboxes.errors import UsageError
from edgeboxes.job.planning.diff import COPY
from edgeboxes.job.planning.inventory import create_id_table
from edgeboxes.job.planning.planner import Plan
from edgeboxes.job.spec import Job
from edgeboxes.store.manifest import ShardMetadata
from edgeboxes.utils.database import Table, create_table, get_hash_slices

MAX_DROPPED_FRACTION = 0.1

_COUNTED_SHARD_SCHEMA = pa.schema(
    {"shard_id": pa.int32(), "is_committed": pa.bool_(), "is_abandoned": pa.bool_()}
)


class DataLoss(NamedTuple):
    existing_count: int = 0
    dropped_count: int = 0
    # Of the dropped images, those that an unfinished run with other settings computed.
    abandoned_count: int = 0
    # Checked separately, or an unfinished update's new images would mask the loss of older ones.
    committed_count: int = 0
    committed_dropped_count: int = 0
    # A view of the inventory's rows that have boxes for the dropped images, if there are any.
    dropped_rows: Table | None = None


def check_data_loss(job: Job, loss: DataLoss) -> None:
    max_fraction = 0 if job.limit else MAX_DROPPED_FRACTION
    for dropped_count, total_count in (
        (loss.dropped_count, loss.existing_count),
        (loss.committed_dropped_count, loss.committed_count),
    ):
        if dropped_count > max_fraction * total_count and not job.prune:
            if loss.abandoned_count:
                remedy = "An unfinished run with other settings computed them: finish that run"
            elif job.limit:
                remedy = "--limit never drops rows: try it on another output"
            else:
                remedy = "Check that the source is complete and readable"
            raise UsageError(
                f"{dropped_count:,} of the {total_count:,} images in {job.output} would lose their "
                f"boxes, so nothing was removed. {remedy}, or pass --prune to delete their rows"
            )


def estimate_data_loss(job: Job, plan: Plan, missing_keys: Table | None = None) -> DataLoss:
    """Return the loss that the listing proves.

    It proves nothing about a changed container, unless `missing_keys(key)` has the keys it lacks.
    """
    rows, entries = plan.inventory.rows, plan.inventory.entries
    remaining = f"SELECT name AS key FROM {plan.diff} WHERE NOT is_missing OR action >= {COPY}"
    if job.source.has_containers:
        remaining = f"""
        SELECT key FROM {rows} WHERE (entry IS NULL OR entry IN (
            SELECT name FROM {entries} WHERE container IN (SELECT container FROM {plan.diff})
        ))
        """
        remaining += f"AND key NOT IN (FROM {missing_keys})" if missing_keys else ""
    return _count_dropped_images(job, plan, plan.changes.kept, (), remaining)


def compute_data_loss(
    job: Job, plan: Plan, shards: list[ShardMetadata], written_indexes: Collection[str]
) -> DataLoss:
    """Return the loss of a manifest of `shards`, which must be in the inventory.

    `written_indexes` has the index paths of this run's shards.
    """
    final_shards = create_id_table(plan.database, "final_shards", plan.inventory.get_ids(shards))
    remaining = f"""
    SELECT key FROM {plan.inventory.rows} WHERE NOT is_failed AND shard_id IN (FROM {final_shards})
    """
    return _count_dropped_images(job, plan, shards, written_indexes, remaining)


def _count_dropped_images(
    job: Job,
    plan: Plan,
    kept_shards: list[ShardMetadata],
    written_indexes: Collection[str],
    remaining_keys_query: str,
) -> DataLoss:
    """Create `counted_shards`, `dropped_hashes` and `dropped_rows` from the inventory's rows."""
    counted_shards = {}
    for shard_id, shard in plan.inventory.shards.items():
        if shard.is_retained or (shard.is_late and shard.metadata.index in written_indexes):
            continue
        # Only `--overwrite` replaces rows with those of other settings or another source. So does
        # the first of two concurrent runs to commit.
        is_replaced = plan.is_overwrite or shard.is_late
        if shard.is_same_source is not False or not is_replaced or job.limit:
            counted_shards[shard_id] = {
                "shard_id": shard_id,
                "is_committed": shard.is_committed,
                "is_abandoned": not shard.matches_job and not is_replaced,
            }
    if counted_shards.keys() <= set(plan.inventory.get_ids(kept_shards)):
        return DataLoss()

    database, rows = plan.database, plan.inventory.rows
    counted_table = pa.Table.from_pylist(list(counted_shards.values()), _COUNTED_SHARD_SCHEMA)
    create_table(database, "counted_shards", counted_table)
    # Images are identified by 64-bit key hashes, which take a tenth of the space of keys.
    database.execute(f"""
    CREATE TABLE key_states AS
    SELECT hash(key) AS key_hash, true AS is_existing, is_committed, is_abandoned, false AS remains
    FROM {rows} JOIN counted_shards USING (shard_id) WHERE NOT is_failed
    UNION ALL
    SELECT hash(key), false, false, false, true FROM ({remaining_keys_query});
    CREATE OR REPLACE TABLE dropped_hashes (key_hash UBIGINT)
    """)
    slice_counts = []
    for condition in get_hash_slices(database, "key_states"):
        slice_counts += database.execute(f"""
        CREATE OR REPLACE TABLE image_states AS
        SELECT key_hash, bool_or(is_committed) AS is_committed,
            bool_or(is_abandoned) AS is_abandoned, bool_or(remains) AS remains
        FROM key_states WHERE {condition} GROUP BY key_hash HAVING bool_or(is_existing);
        INSERT INTO dropped_hashes
        SELECT key_hash FROM image_states WHERE is_abandoned OR NOT remains;
        SELECT
            count(*), count(*) FILTER (is_abandoned OR NOT remains), count(*) FILTER (is_abandoned),
            count(*) FILTER (is_committed), count(*) FILTER (is_committed AND NOT remains)
        FROM image_states
        """).fetchall()
    database.execute(f"""
    DROP TABLE key_states;
    CREATE OR REPLACE VIEW dropped_rows AS FROM {rows} WHERE NOT is_failed
        AND shard_id IN (SELECT shard_id FROM counted_shards) AND hash(key) IN (FROM dropped_hashes)
    """)
    loss = DataLoss._make([*map(sum, zip(*slice_counts, strict=True)), None])
    return loss._replace(dropped_rows="dropped_rows") if loss.dropped_count else loss
