"""Joins the listing with the existing entries, which gives each entry its `Action`.

A diff table has ENTRY_SCHEMA's columns and these. An entry that it lacks leaves the manifest.

    action, max_images   as in TASK_SCHEMA
    container            for a single image, NULL
    is_missing           whether a list or annotations name a file that does not exist
    shard_id             the shard that contains the entry now, or NULL
    is_failed, is_partial, existing_image_count, existing_version
                         of the entry in that shard; the last only if it differs from `version`
"""

import pyarrow as pa

from edgeboxes.errors import UsageError
from edgeboxes.job.planning.inventory import ShardInventory, create_id_table
from edgeboxes.job.spec import Action, Job
from edgeboxes.utils.database import (
    Database,
    Table,
    create_table,
    fetch_column,
    filter_duplicate_hashes,
)

READ, STAT, COPY, CARRY = (action.value for action in Action)

# With `--assume-unchanged`, only the listing's own evidence of a change causes a read.
_ASSUMED_UNCHANGED = """
NOT existing.is_failed AND NOT listed.is_missing AND NOT listed.is_given
AND listed.size IS NOT DISTINCT FROM existing.size AND listed.labels = existing.labels
OR NOT existing.is_failed AND listed.version = existing.version
"""


def join_entries(database: Database, job: Job, listed: Table, inventory: ShardInventory) -> Table:
    """Create `diff` from `listed` and the entries of the reusable shards."""
    reusable = [
        {"shard_id": shard_id, "is_moved": shard.settings.source != job.settings.source}
        for shard_id, shard in inventory.shards.items()
        if shard.is_reusable
    ]
    schema = pa.schema({"shard_id": pa.int32(), "is_moved": pa.bool_()})
    create_table(database, "reusable_shards", pa.Table.from_pylist(reusable, schema))
    container = "coalesce(listed.container, existing.container)"
    # Each large join or sort is a statement of its own: DuckDB can spill one at a time, but several
    # together run out of memory at tens of millions of keys. A first run needs no copy at all.
    database.execute(f"""
    CREATE {"TABLE" if reusable else "VIEW"} diff AS
    SELECT
        name,
        coalesce(listed.version, existing.version) AS version,
        greatest(coalesce(listed.image_count, existing.image_count), 1) AS image_count,
        listed.read_metadata,
        CASE
            WHEN listed.name IS NULL THEN {CARRY}
            WHEN existing.name IS NULL OR existing.needs_retry OR existing.is_partial THEN {READ}
            WHEN {_ASSUMED_UNCHANGED if job.assume_unchanged else "false"} THEN {COPY}
            WHEN listed.version <> existing.version THEN {READ}
            WHEN NOT listed.is_known THEN {STAT}
            -- Only a storage version shows that a copy at another address has the same bytes.
            WHEN existing.is_moved AND listed.is_given THEN {STAT}
            ELSE {COPY}
        END::TINYINT AS action,
        NULL::INTEGER AS max_images,
        {container if job.source.has_containers else "NULL::VARCHAR"} AS container,
        coalesce(listed.is_missing, false) AS is_missing,
        existing.shard_id,
        existing.is_failed,
        existing.is_partial,
        existing.image_count AS existing_image_count,
        nullif(existing.version, listed.version) AS existing_version
    FROM {listed} AS listed
    {"LEFT" if job.limit is None else "FULL"} JOIN (
        FROM {inventory.entries} JOIN reusable_shards USING (shard_id) WHERE {bool(reusable)}
    ) AS existing USING (name)
    """)
    if any(shard.is_reusable and not shard.is_committed for shard in inventory.shards.values()):
        _remove_duplicate_entries(database, "diff", prefer_boxes=job.limit is not None)
    return "diff"


def _remove_duplicate_entries(database: Database, diff: Table, *, prefer_boxes: bool) -> None:
    """After an unfinished update several shards contain an entry: keep one row of `diff` for it.

    It is the one with the cheapest action, then one with boxes, then the newest. `prefer_boxes`
    ranks boxes first, because `--limit` must drop nothing.
    """
    condition = filter_duplicate_hashes(database, diff, "name")
    database.execute(f"""
    CREATE TABLE duplicate_entries AS FROM {diff} WHERE {condition};
    DELETE FROM {diff} WHERE {condition};
    INSERT INTO {diff} FROM duplicate_entries QUALIFY 1 = row_number() OVER (
        PARTITION BY name
        ORDER BY {prefer_boxes} AND is_failed, action DESC, is_failed, shard_id DESC
    )
    """)


def find_stale_splits(
    database: Database, job: Job, listed: Table, inventory: ShardInventory
) -> Table:
    """Create `stale_splits(container, split_start, shard_id)`.

    They are the reusable splits whose container has changed, so their images may have moved.
    """
    database.execute(
        "CREATE TABLE stale_splits (container TEXT, split_start BIGINT, shard_id INTEGER)"
    )
    if job.source.has_containers:
        shard_ids = inventory.select_ids(lambda shard: shard.is_reusable)
        database.execute(f"""
        INSERT INTO stale_splits
        SELECT existing.container, existing.split_start, shard_id
        FROM {inventory.entries} AS existing LEFT JOIN {listed} AS listed USING (name)
        WHERE listed.version IS DISTINCT FROM existing.version
            AND shard_id IN (FROM {create_id_table(database, "searched_shards", shard_ids)})
        """)
    return "stale_splits"


def apply_limit(
    database: Database, limit: int, diff: Table, stale_splits: Table
) -> tuple[Table, bool]:
    """Create `limited_diff` from `diff`. Also returns whether `limit` defers any work."""
    is_stale = f"coalesce(container IN (SELECT container FROM {stale_splits}), false)"
    # `capacity` is the number of images that the limit still allows at an entry, in name order.
    database.execute(f"""
    CREATE TABLE ranked_diff AS
    WITH capacities AS (
        SELECT name, {limit} - (sum(image_count) OVER (ORDER BY name) - image_count) AS capacity
        FROM (FROM {diff} WHERE action <> {CARRY} ORDER BY name LIMIT {limit})
    )
    SELECT *, (
        coalesce(capacity, 0) <= 0
        -- Each of these would drop rows.
        OR (is_missing AND shard_id IS NOT NULL)
        OR {is_stale}
        OR coalesce(is_partial AND existing_image_count >= capacity, false)
    ) AS is_deferred
    FROM {diff} LEFT JOIN capacities USING (name)
    """)
    database.execute(f"""
    CREATE TABLE limited_diff AS
    SELECT * REPLACE (
        if(is_deferred, greatest(action, {COPY}), action)::TINYINT AS action,
        if(
            NOT is_deferred AND capacity < image_count AND (shard_id IS NULL OR is_partial),
            capacity,
            NULL
        )::INTEGER AS max_images
    )
    FROM ranked_diff WHERE NOT is_deferred OR shard_id IS NOT NULL
    """)
    mixed_containers = fetch_column(
        database,
        f"""
        SELECT container FROM limited_diff WHERE {is_stale} GROUP BY container
        HAVING count(DISTINCT coalesce(existing_version, version)) > 1 LIMIT 1
        """,
    )
    if mixed_containers:
        raise UsageError(
            f"the update of {mixed_containers[0]!r} is unfinished: run without --limit"
        )
    (is_limited,) = fetch_column(
        database,
        f"""
        SELECT EXISTS (FROM limited_diff WHERE max_images IS NOT NULL) OR EXISTS (
            FROM ranked_diff WHERE is_deferred AND action = {READ}
                AND (shard_id IS NULL OR is_partial OR existing_version IS NOT NULL)
        )
        """,
    )
    return "limited_diff", is_limited
