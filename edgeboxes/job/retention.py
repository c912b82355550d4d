"""Moves dropped rows to the retained shards, from which a later run restores them by checksum."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from edgeboxes.job.compaction import plan_merges, run_rewrite_tasks
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.execution.shard_rewriter import RewriteTask, ShardSelection
from edgeboxes.job.planning.inventory import create_id_table
from edgeboxes.job.planning.planner import Plan
from edgeboxes.job.planning.tasks import MAX_BOXES_PER_SHARD, MAX_IMAGES_PER_SHARD
from edgeboxes.job.spec import Job
from edgeboxes.store.manifest import Settings, ShardMetadata
from edgeboxes.utils.database import Table, create_table

# Selections of rows that one set of settings computed.
RetainedGroup = tuple[Settings, list[ShardSelection]]


def select_retained_rows(
    job: Job, plan: Plan, shards: list[ShardMetadata], dropped_rows: Table | None
) -> list[RetainedGroup]:
    """Return `dropped_rows` and the rows already retained, except those that `shards` contain."""
    database, inventory = plan.database, plan.inventory
    # `--overwrite` with another source replaces all rows of the old one.
    is_other_source = plan.is_overwrite and any(
        shard.is_committed and not shard.is_retained and shard.is_same_source is False
        for shard in inventory.shards.values()
    )
    retained_ids = inventory.select_ids(lambda shard: shard.is_retained and not is_other_source)
    if not retained_ids and not dropped_rows:
        return []

    group_settings, group_ids = [job.settings], []
    for shard in inventory.shards.values():
        settings = job.settings if shard.is_compatible else shard.settings
        if settings not in group_settings:
            group_settings.append(settings)
        group_ids.append(group_settings.index(settings))
    groups_table = pa.table({"shard_id": list(inventory.shards), "group_id": group_ids})
    create_table(database, "shard_groups", groups_table)
    retained = create_id_table(database, "retained_shards", retained_ids)
    final = create_id_table(database, "live_shards", inventory.get_ids(shards))
    columns = "shard_id, row_index, key, coalesce(checksum, 0) AS checksum"
    database.execute(f"""
    CREATE TABLE retained_candidates AS
    SELECT *, shard_id IN (FROM {retained}) AS is_retained FROM (
        SELECT {columns} FROM {inventory.rows} WHERE shard_id IN (FROM {retained})
        {f"UNION ALL SELECT {columns} FROM {dropped_rows}" if dropped_rows else ""}
    ) JOIN shard_groups USING (shard_id);
    CREATE TABLE restored_rows AS
    SELECT key, checksum, 0 AS group_id FROM {inventory.rows}
    WHERE NOT is_failed AND shard_id IN (FROM {final})
        AND hash(key) IN (SELECT hash(key) FROM retained_candidates);
    CREATE TABLE retained_rows AS
    SELECT group_id, shard_id, row_index
    FROM retained_candidates ANTI JOIN restored_rows USING (key, checksum, group_id)
    QUALIFY 1 = row_number() OVER (
        PARTITION BY key, checksum, group_id ORDER BY is_retained DESC, shard_id DESC
    )
    """)
    rows = database.sql("FROM retained_rows ORDER BY shard_id, row_index").fetchnumpy()
    shard_ids, starts = np.unique(rows["shard_id"], return_index=True)
    selections = defaultdict(list)
    for shard_id, start, row_indexes in zip(
        shard_ids, starts, np.split(rows["row_index"], starts)[1:], strict=True
    ):
        shard = inventory.shards[int(shard_id)]
        is_unchanged = (
            shard.is_retained and shard.is_valid and len(row_indexes) == shard.metadata.rows
        )
        selection = ShardSelection(shard.metadata, None if is_unchanged else row_indexes)
        selections[int(rows["group_id"][start])].append(selection)
    return [(group_settings[group_id], group) for group_id, group in selections.items()]


def write_retained_rows(
    job: Job, plan: Plan, scheduler: Scheduler | None, groups: list[RetainedGroup]
) -> list[ShardMetadata]:
    """Return the retained shards that contain `groups`. Small ones are merged."""
    unchanged, tasks = [], []
    for settings, selections in groups:
        max_boxes = settings.parameters["max_boxes"]
        target_size = max(min(MAX_IMAGES_PER_SHARD, MAX_BOXES_PER_SHARD // max_boxes), 1)
        for indexes in plan_merges([selection.row_count for selection in selections], target_size):
            inputs = [selections[index] for index in indexes]
            if len(inputs) == 1 and inputs[0].row_indexes is None:
                unchanged.append(inputs[0].shard)
            else:
                generation, base_version = plan.state.generation, plan.state.base.version
                tasks.append(
                    RewriteTask(inputs, settings, generation, base_version, is_retained=True)
                )
    results = run_rewrite_tasks(job, scheduler, tasks)
    return unchanged + [result.shard for result in results if result.shard]
