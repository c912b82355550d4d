"""Decides whether shards with another source address belong to a source that has moved."""

import hashlib
from collections import defaultdict
from itertools import islice

from edgeboxes.job.planning.inventory import ShardInventory, create_id_table
from edgeboxes.job.spec import Job
from edgeboxes.sources.base import ENTRY_SCHEMA
from edgeboxes.sources.entries import get_container_name, get_split_start
from edgeboxes.utils.database import Database, Table

_SAMPLE_ENTRIES, _IMAGES_PER_ENTRY = 32, 4
# A moved source may also have been edited, and the update then finds each edit.
_MIN_MATCH_FRACTION = 0.75


def detect_moved_sources(
    database: Database, job: Job, listed: Table, inventory: ShardInventory
) -> None:
    """Set `is_same_source` of each shard whose source differs from the job's only in address."""
    compared_sources = list(inventory.sources)
    shards = {i: shard for i, shard in inventory.shards.items() if not shard.is_retained}
    for source in (shard.settings.source for shard in shards.values()):
        if source in compared_sources or _strip_address(source) != _strip_address(
            job.settings.source
        ):
            continue
        compared_sources.append(source)
        shard_ids = [i for i, shard in shards.items() if shard.settings.source == source]
        is_same_source = _compare_checksums(database, job, listed, inventory, shard_ids)
        if is_same_source:
            inventory.sources.append(source)
        for shard_id in shard_ids:
            inventory.shards[shard_id].is_same_source = is_same_source


def _compare_checksums(
    database: Database, job: Job, listed: Table, inventory: ShardInventory, shard_ids: list[int]
) -> bool | None:
    """Whether sampled images of `listed` have the checksums that these shards record.

    None means that the two have entry names in common, but no checksum to compare.
    """
    # A container of another size has other splits, but its first starts with the same images.
    match_name = "if({0}.split_start = 0, {0}.container, {0}.name)"
    match_name = match_name if job.source.has_containers else "{0}.name"
    sample = database.sql(f"""
    SELECT shard_id, listed.* FROM {listed} AS listed JOIN {inventory.entries} AS existing
    ON {match_name.format("listed")} = {match_name.format("existing")}
    WHERE shard_id IN (FROM {create_id_table(database, "compared_shards", shard_ids)})
    ORDER BY is_failed OR is_missing, hash(listed.name) LIMIT {_SAMPLE_ENTRIES}
    """).to_arrow_table()
    if not sample:
        return False
    paths = {inventory.shards[i].metadata.index for i in sample["shard_id"].to_pylist()}
    columns = ["entry", "source_sha256"]
    checksums = defaultdict(set)
    for _, index in filter(None, job.output.read_indexes(paths, columns)):
        for row in index.rows.select(columns).drop_null().to_pylist():
            checksums[_get_match_name(row["entry"])].add(row["source_sha256"])
    matches = [
        hashlib.sha256(image.data).hexdigest() in checksums[_get_match_name(image.entry)]
        for images, _ in job.source.read_entries(sample.select(ENTRY_SCHEMA.names))
        for image in islice(images, _IMAGES_PER_ENTRY)
        # An empty file is one that is still being copied.
        if isinstance(image.data, bytes) and image.data and checksums[_get_match_name(image.entry)]
    ]
    return sum(matches) >= _MIN_MATCH_FRACTION * len(matches) if matches else None


def _strip_address(source: dict[str, str]) -> dict[str, str]:
    # A list's column only selects where the addresses are written, so the sample can decide.
    excluded = {"uri", "image_root"} | ({"column"} if source.get("kind") == "list" else set())
    return {name: value for name, value in source.items() if name not in excluded}


def _get_match_name(entry: str) -> str:
    return entry if get_split_start(entry) else get_container_name(entry)
