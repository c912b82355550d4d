"""Checks a finished output against its manifest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.fs import LocationLike
from edgeboxes.store.layout import SHARDS, get_generation
from edgeboxes.store.manifest import Manifest, ShardMetadata, Totals
from edgeboxes.store.output import Output, parse_output_location
from edgeboxes.utils.database import (
    Duplicates,
    create_table,
    find_duplicates,
    insert_rows,
    open_temporary_database,
)
from edgeboxes.utils.formatting import Report, escape_control_characters, format_count
from edgeboxes.utils.prefetch import prefetch_map

_READ_CONCURRENCY = 8


@dataclass(frozen=True)
class Verification(Report):
    """Its truth value is `intact`."""

    intact: bool
    images: int
    shards: int
    damaged: dict[str, str]  # The error message, by shard name.
    problems: list[str]  # Errors that concern the whole output.

    def __bool__(self) -> bool:
        return self.intact


def verify(output: LocationLike, **storage_options: Any) -> Verification:
    """Check every shard against the manifest, and record damage for the next run to repair."""
    store = Output(parse_output_location(output, storage_options))
    manifest = store.read_manifest()
    shard_errors, duplicates = _check_shards(store, manifest)
    if shard_errors:
        if store.read_manifest() != manifest:
            raise EdgeBoxesError(f"{store} was updated during the check: verify it again")
        store.write_damage_record(shard_errors)

    problems = []
    if duplicates.row_count > manifest.duplicate_keys:
        problems.append(f"keys appear more than once: {duplicates.examples}")
    actual, expected = Totals.from_shards(manifest.shards), manifest.totals
    if (actual.images, actual.boxes) != (expected.images, expected.boxes):
        problems.append("the manifest's totals differ from the sums over its shards")
    unlisted_paths = _list_unlisted_parquet_files(store, manifest)
    foreign_paths = [path for path in unlisted_paths if not get_generation(path)]
    problems += [f"{path} is not from edgeboxes" for path in foreign_paths]

    lines = list(map(escape_control_characters, (*shard_errors.values(), *problems)))
    if uncommitted_count := len(unlisted_paths) - len(foreign_paths):
        shards = format_count(uncommitted_count, "shard")
        lines.append(f"{shards} outside the manifest: a run has not finished")
    if shard_errors:
        shards = format_count(len(shard_errors), "damaged shard")
        lines.append(f"Recorded {shards} for the next run to repair")
    if intact := not (shard_errors or problems):
        shards = format_count(len(manifest.shards), "shard")
        lines.append(f"{store} is intact: {format_count(expected.images, 'image')} in {shards}")
    return Verification(
        lines, intact, expected.images, len(manifest.shards), shard_errors, problems
    )


def _check_shards(output: Output, manifest: Manifest) -> tuple[dict[str, str], Duplicates]:
    """Return an error message for each corrupt shard, and the duplicate keys of the others."""
    errors = {}

    def iter_valid_keys(shards: list[ShardMetadata]) -> Iterator[pa.Table]:
        results = prefetch_map(partial(_check_shard, output), shards, depth=_READ_CONCURRENCY)
        for shard, result in zip(shards, results, strict=True):
            if isinstance(result, str):
                errors[shard.name] = result
            else:
                yield result

    for _ in iter_valid_keys(manifest.retained):
        pass  # A retained row may have the key of another row.
    with open_temporary_database() as database:
        create_table(database, "keys", pa.table({"key": pa.array([], pa.string())}))
        insert_rows(database, "keys", iter_valid_keys(manifest.shards))
        return errors, find_duplicates(database, "keys", "key")


def _check_shard(output: Output, shard: ShardMetadata) -> pa.Table | str:
    """Return the shard's keys, or an error message."""
    if (data := output.read_file(shard.path, shard.sha256)) is None:
        return f"{shard.path} is missing or does not match its checksum"
    keys = pq.ParquetFile(pa.BufferReader(data)).read(["key"], use_threads=False)
    if len(keys) != shard.rows:
        return f"{shard.path} has {len(keys):,} rows, and the manifest says {shard.rows:,}"
    if (result := output.read_index(shard.index)) is None:
        return f"{shard.index} is missing or does not match its checksum"
    metadata, index = result
    if metadata != shard or not index.rows["key"].equals(keys["key"]):
        return f"{shard.index} disagrees with the manifest or with the shard's keys"
    return keys


def _list_unlisted_parquet_files(output: Output, manifest: Manifest) -> list[str]:
    """Return the files that a glob for the shards matches, but the manifest does not name."""
    paths = {f"{SHARDS}/{info.name}" for info in (output.root / SHARDS).walk()}
    paths -= {shard.path for shard in manifest.all_shards}
    return sorted(path for path in paths if path.endswith(".parquet"))
