"""The failed fractions that `--max-failed` limits: of all images, and of new and changed ones."""

from typing import NamedTuple

from edgeboxes.job.planning.inventory import create_id_table
from edgeboxes.job.planning.planner import Plan
from edgeboxes.job.spec import Job
from edgeboxes.store.manifest import ShardMetadata, Totals
from edgeboxes.utils.database import Table


class FailureRate(NamedTuple):
    row_count: int = 0
    failed_count: int = 0
    # The failed rows that represent unreadable parts of containers, and those parts' fraction of
    # the containers' bytes.
    unread_row_count: int = 0
    unread_fraction: float = 0.0

    @property
    def fraction(self) -> float:
        """The estimated fraction of failed images. Each unreadable part has at least one."""
        readable_count = max(self.row_count - self.unread_row_count, 1)
        readable_fraction = (self.failed_count - self.unread_row_count) / readable_count
        weighted = self.unread_fraction + (1 - self.unread_fraction) * readable_fraction
        return max(weighted, self.failed_count / max(self.row_count, 1))


def measure_failure_rates(
    job: Job, plan: Plan, shards: list[ShardMetadata]
) -> tuple[FailureRate, FailureRate]:
    """Return the rates of all rows of `shards`, and of their new and changed images."""
    database, inventory = plan.database, plan.inventory
    totals = Totals.from_shards(shards)
    overall = FailureRate(totals.images, totals.failed)
    final_ids = set(inventory.get_ids(shards))
    if job.source.has_containers and totals.failed:
        final_shards = create_id_table(database, "final_shards", final_ids)
        database.execute(
            f"CREATE VIEW final_rows AS FROM {inventory.rows} "
            f"WHERE shard_id IN (FROM {final_shards})"
        )
        overall = _count_failures(job, plan, "final_rows")
    committed_ids = inventory.select_ids(lambda shard: shard.is_committed and not shard.is_retained)
    if plan.is_overwrite or not committed_ids:
        return overall, overall
    if not (added_ids := final_ids.difference(committed_ids)):
        return overall, FailureRate()

    # Keys are unique, so an added row can only succeed a row of a shard that leaves the manifest.
    added = create_id_table(database, "added_shards", added_ids)
    removed = create_id_table(database, "removed_shards", set(committed_ids) - final_ids)
    # An image that cannot be read has no checksum, and is not known to have changed.
    database.execute(f"""
    CREATE TABLE changed_rows AS
    FROM (FROM {inventory.rows} WHERE shard_id IN (FROM {added})) AS added
    ANTI JOIN (
        SELECT hash(key) AS key_hash, checksum FROM {inventory.rows}
        WHERE shard_id IN (FROM {removed})
    ) AS previous ON hash(added.key) = previous.key_hash
        AND (added.checksum IS NULL OR added.checksum = previous.checksum)
    """)
    if job.source.has_containers:  # Nor is an unreadable split whose version is the same.
        database.execute(f"""
        DELETE FROM changed_rows WHERE unread_bytes IS NOT NULL AND entry IN (
            SELECT name FROM {plan.diff} WHERE shard_id IN (FROM {removed})
                AND existing_version IS NULL AND NOT is_partial
        )
        """)
    return overall, _count_failures(job, plan, "changed_rows")


def _count_failures(job: Job, plan: Plan, rows: Table) -> FailureRate:
    """`rows` has the columns of the inventory's rows."""
    counts = f"SELECT count(*), count(*) FILTER (is_failed) FROM {rows}"
    rate = FailureRate(*plan.database.execute(counts).fetchall()[0])
    if not job.source.has_containers:
        return rate
    ((unread_row_count, unread_bytes, total_bytes),) = plan.database.execute(f"""
    SELECT count(unread_bytes), coalesce(sum(unread_bytes), 0), (
        SELECT coalesce(sum(size), 0) FROM (
            SELECT max(size) AS size FROM {rows}
            JOIN {plan.inventory.entries} AS splits USING (shard_id) WHERE entry = splits.name
            GROUP BY container
        )
    ) FROM {rows}
    """).fetchall()
    # The size of a truncated container excludes the bytes that it lacks.
    unread_fraction = min(unread_bytes / max(total_bytes, 1), 1)
    return rate._replace(unread_row_count=unread_row_count, unread_fraction=unread_fraction)
