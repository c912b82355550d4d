"""All shards of an output, committed or not and under any settings, as tables."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.parallel import map_files
from edgeboxes.job.planning.index_loader import IndexRequest, ShardInfo, load_indexes
from edgeboxes.job.planning.output_state import OutputState
from edgeboxes.job.spec import Job
from edgeboxes.store.layout import INDEX, RETAINED, is_retained, select_indexes_after
from edgeboxes.store.manifest import LibraryVersions, Settings, ShardMetadata
from edgeboxes.store.output import is_complete
from edgeboxes.utils.database import Database, Table, create_table, insert_rows

_BYTES_PER_BATCH = 8 << 20
_MAX_INDEXES_PER_BATCH = 256


@dataclass
class ExistingShard:
    metadata: ShardMetadata
    settings: Settings
    library_versions: LibraryVersions | None
    entry_count: int
    is_committed: bool
    is_valid: bool  # Complete, not recorded as damaged, and with checksums in its rows.
    is_compatible: bool  # Its settings give the same boxes as the job's.
    # None if there was no image to compare: the shard is neither reused nor replaced.
    is_same_source: bool | None
    is_late: bool  # It was written after this run had started.

    @property
    def is_retained(self) -> bool:
        return is_retained(self.metadata.index)

    @property
    def matches_job(self) -> bool:
        return self.is_compatible and bool(self.is_same_source)

    @property
    def is_reusable(self) -> bool:
        """Whether it can be in the new manifest's `shards`."""
        return self.matches_job and self.is_valid and not self.is_retained


@dataclass
class ShardInventory:
    """Each table has a column `shard_id`, which is higher for newer shards.

    `rows` has `row_index`, `key`, `is_failed` and `checksum` (64 bits of the SHA-256). For a source
    of containers it also has `entry`, `position`, `unread_bytes` and `unqualified_key`.
    `entries` has `name`, `version`, `image_count`, `is_failed`, `needs_retry`, `is_partial`, and
    the job's parsed columns.
    """

    rows: Table
    entries: Table
    # The job's source description, and those that the source was moved from.
    sources: list[dict[str, str]]
    shards: dict[int, ExistingShard] = field(default_factory=dict)

    def select_ids(self, predicate: Callable[[ExistingShard], object]) -> list[int]:
        return [shard_id for shard_id, shard in self.shards.items() if predicate(shard)]

    def get_ids(self, shards: Iterable[ShardMetadata]) -> list[int]:
        paths = {shard.index for shard in shards}
        return self.select_ids(lambda shard: shard.metadata.index in paths)


def load_inventory(
    database: Database, job: Job, state: OutputState, scheduler: Scheduler | None
) -> ShardInventory:
    """Create the tables `existing_rows` and `existing_entries` from the indexes in `state`."""
    inventory = ShardInventory("existing_rows", "existing_entries", [job.settings.source])
    empty_batch = load_indexes(job, [])
    create_table(database, inventory.rows, empty_batch.rows)
    if job.source.has_containers:
        create_table(database, inventory.entries, empty_batch.splits)
    else:  # Each row is its own entry.
        database.execute(f"""
        CREATE VIEW {inventory.entries} AS
        SELECT key AS name, 1 AS image_count, false AS is_partial, * FROM {inventory.rows}
        """)
    add_shards(database, job, state, scheduler, inventory, state.file_sizes, is_late=False)
    return inventory


def add_shards(
    database: Database,
    job: Job,
    state: OutputState,
    scheduler: Scheduler | None,
    inventory: ShardInventory,
    file_sizes: dict[str, int],
    *,
    is_late: bool = True,
) -> None:
    """Add the committed shards, and uncommitted ones in `file_sizes`, that `inventory` lacks."""
    manifest = state.base.manifest
    committed = {shard.index: shard for shard in manifest.all_shards} if manifest else {}
    paths = list(committed)
    for directory in (INDEX, RETAINED):
        paths += select_indexes_after(state.base.generation, file_sizes, directory)
    known_paths = {shard.metadata.index for shard in inventory.shards.values()}
    new_paths = [path for path in paths if path not in known_paths]
    requests = [
        IndexRequest(shard_id, path, committed.get(path))
        for shard_id, path in enumerate(new_paths, max(inventory.shards, default=-1) + 1)
    ]
    batches = map_files(
        job,
        scheduler,
        load_indexes,
        _batch_requests(requests, file_sizes),
        byte_count=sum(file_sizes.get(path, 0) for path in new_paths),
        label="a batch of indexes",
    )
    infos: list[ShardInfo] = []
    for batch in batches:
        infos += batch.shards
        insert_rows(database, inventory.rows, [batch.rows])
        if job.source.has_containers:
            insert_rows(database, inventory.entries, [batch.splits])

    settings, is_compatible = job.settings, True
    for info in sorted(infos, key=lambda info: info.shard_id):
        is_committed = info.metadata.index in committed
        shard_settings = info.settings or replace(state.settings, algorithm_revision=1)
        # The manifest has the current source of a shard that was written before a move.
        if is_committed and not is_retained(info.metadata.index):
            shard_settings = state.settings
        if shard_settings != settings:  # Consecutive shards share one copy and one comparison.
            settings, is_compatible = (
                shard_settings,
                shard_settings.is_compatible_with(job.settings),
            )
        inventory.shards[info.shard_id] = ExistingShard(
            info.metadata,
            settings,
            info.library_versions,
            info.entry_count,
            is_committed,
            is_valid=info.settings is not None
            and is_complete(info.metadata, file_sizes)
            and info.metadata.name not in state.damaged_names,
            is_compatible=is_compatible,
            is_same_source=settings.source in inventory.sources,
            is_late=is_late,
        )


def create_id_table(database: Database, table: Table, shard_ids: Iterable[int]) -> Table:
    """Create or replace `table(shard_id)`."""
    create_table(database, table, pa.table({"shard_id": pa.array(list(shard_ids), pa.int32())}))
    return table


def _batch_requests(
    requests: list[IndexRequest], file_sizes: dict[str, int]
) -> Iterator[list[IndexRequest]]:
    batch: list[IndexRequest] = []
    byte_count = 0
    for request in requests:
        batch.append(request)
        byte_count += file_sizes.get(request.index_path, 0)
        if byte_count >= _BYTES_PER_BATCH or len(batch) == _MAX_INDEXES_PER_BATCH:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
