"""Reads shard indexes, and reduces them to the columns that planning needs. Runs in workers too."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edgeboxes.job.planning.columns import append_parsed_columns, get_parsed_columns
from edgeboxes.job.spec import Job
from edgeboxes.sources.entries import qualify_key, split_container_key
from edgeboxes.store.index import PARTIAL_SUFFIX, Index
from edgeboxes.store.manifest import LibraryVersions, Settings, ShardMetadata
from edgeboxes.store.schema import INDEX_SCHEMA

_COMMON_COLUMNS = ("key", "error_kind", "source_sha256", "timeout")
_CONTAINER_COLUMNS = ("entry", "position", "unread_bytes")
_SPLIT_SCHEMA = pa.schema(
    {"shard_id": pa.int32(), "name": pa.string(), "version": pa.string()}
    | {"image_count": pa.int32(), "is_failed": pa.bool_(), "needs_retry": pa.bool_()}
    | {"is_partial": pa.bool_()}
)


class IndexRequest(NamedTuple):
    shard_id: int
    index_path: str
    committed: ShardMetadata | None  # The manifest's entry, if it has one.


class ShardInfo(NamedTuple):
    shard_id: int
    metadata: ShardMetadata
    entry_count: int
    settings: Settings | None  # None in format version 1, and if the index is missing or corrupt.
    library_versions: LibraryVersions | None


class IndexBatch(NamedTuple):
    """`ShardInventory` documents the columns."""

    shards: list[ShardInfo]
    rows: pa.Table
    splits: pa.Table


def load_indexes(job: Job, requests: Sequence[IndexRequest]) -> IndexBatch:
    """An uncommitted shard whose index is missing or corrupt is omitted."""
    has_containers = job.source.has_containers
    columns = [*_COMMON_COLUMNS, *(_CONTAINER_COLUMNS if has_containers else ["entry_version"])]
    results = job.output.read_indexes([request.index_path for request in requests], columns)
    shards, splits = [], []
    parts = [_add_locations(INDEX_SCHEMA.empty_table().select(columns), 0)]
    for request, result in zip(requests, results, strict=True):
        if result is None and request.committed:
            # The shard cannot be reused without its index, but its rows can still be dropped.
            data = job.output.read_file(request.committed.path, request.committed.sha256)
            index = Index.from_shard(data) if data else Index(INDEX_SCHEMA.empty_table(), [], "", 0)
            result = request.committed, index
        if result is None:
            continue
        metadata, index = result
        entry_count = len(index.splits or index.rows)
        shards.append(
            ShardInfo(
                request.shard_id, metadata, entry_count, index.settings, index.library_versions
            )
        )
        parts.append(_add_locations(index.rows.select(columns), request.shard_id))
        splits += _describe_splits(job, index, request.shard_id) if has_containers else []
    split_table = pa.Table.from_pylist(splits, _SPLIT_SCHEMA)
    return IndexBatch(
        shards,
        _reduce_rows(job, pa.concat_tables(parts).combine_chunks()),
        append_parsed_columns(split_table, get_parsed_columns(job)),
    )


def _add_locations(rows: pa.Table, shard_id: int) -> pa.Table:
    rows = rows.append_column("shard_id", pa.array(np.full(len(rows), shard_id, np.int32)))
    return rows.append_column("row_index", pa.array(np.arange(len(rows), dtype=np.int32)))


def _reduce_rows(job: Job, rows: pa.Table) -> pa.Table:
    digits = pc.utf8_slice_codeunits(rows["source_sha256"], 0, 16)
    columns = {name: rows[name] for name in ("shard_id", "row_index", "key")} | {
        "is_failed": rows["error_kind"].is_valid(),
        "checksum": pc.binary_join_element_wise("0x", digits, "").cast(pa.uint64()),
    }
    if job.source.has_containers:
        columns |= {name: rows[name] for name in _CONTAINER_COLUMNS}
        return pa.table(columns | {"unqualified_key": _get_unqualified_keys(rows)})
    columns |= {"version": rows["entry_version"], "needs_retry": _get_retry_mask(job, rows)}
    return append_parsed_columns(pa.table(columns), get_parsed_columns(job), name="key")


def _get_retry_mask(job: Job, rows: pa.Table) -> pa.Array:
    mask = rows["error_kind"].is_valid().to_numpy().copy()
    failures = rows.select(["error_kind", "timeout"]).filter(mask).to_pylist()
    mask[mask.nonzero()] = [job.should_retry(**failure) for failure in failures]
    return pa.array(mask)


def _get_unqualified_keys(rows: pa.Table) -> pa.Array:
    """Return each key without its `#POSITION/`, or null if it has none."""
    keys = np.full(len(rows), None, object)
    for row_index in pc.match_substring(rows["key"], "/#").to_numpy().nonzero()[0].tolist():
        key, entry, position = (rows[n][row_index].as_py() for n in ("key", "entry", "position"))
        unqualified_key = "/".join(split_container_key(key) or ())
        if position is not None and qualify_key(entry, unqualified_key, position) == key:
            keys[row_index] = unqualified_key
    return pa.array(keys, pa.string())


def _describe_splits(job: Job, index: Index, shard_id: int) -> list[dict[str, object]]:
    entries = index.rows["entry"]
    image_counts = Counter({c["values"]: c["counts"] for c in entries.value_counts().to_pylist()})
    failed_entries = set(entries.filter(index.rows["error_kind"].is_valid()).to_pylist())
    retried_entries = set(entries.filter(_get_retry_mask(job, index.rows)).to_pylist())
    return [
        {
            "shard_id": shard_id,
            "name": name,
            "version": version.removesuffix(PARTIAL_SUFFIX),
            "image_count": image_counts[name],
            "is_failed": name in failed_entries,
            "needs_retry": name in retried_entries,
            "is_partial": version.endswith(PARTIAL_SUFFIX),
        }
        for name, version, _ in index.splits
    ]
