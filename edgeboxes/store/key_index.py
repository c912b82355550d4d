"""Lookup of a dataset's rows by key, image id or WebDataset sample key, in memory-mapped files.

The row file is an Arrow IPC file with one batch per shard. Each kind of name has a hash table: a
sorted array of `crc32(name) << 32 | row_index`. A lookup is a binary search there, followed by a
comparison of the name with each candidate row. Each file is built on first use.
"""

import hashlib
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from edgeboxes.errors import UsageError
from edgeboxes.sources.entries import split_container_key
from edgeboxes.store.index import Index
from edgeboxes.store.row_groups import RowGroup
from edgeboxes.store.shard_reader import ShardReader, read_indexes
from edgeboxes.utils.file_cache import (
    FileWriter,
    build_in_memory,
    map_cached_file,
    map_written_bytes,
)

NameKind = Literal["key", "image_id", "sample_key"]

# A smaller index takes milliseconds to build and a few megabytes, so it is kept in memory.
MIN_CACHED_ROWS = 20_000
# Part of the cached files' names. Increment it when their layout changes.
_LAYOUT_VERSION = 1
_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1

_NAME_COLUMNS = ["key", "image_id", "other_image_ids", "error"]
_FRAME_COLUMNS = ["width", "height", "exif_orientation", "exif_applied"]
# A row's numbers are adjacent, so that reading them costs one page fault, not one per column:
# `_FRAME_COLUMNS`, the row's offset in its row group, and the fields of `RowGroup`.
_RECORD_CODES = "iib?" + "I" + "IQQQIII"
_RECORD = struct.Struct("<" + _RECORD_CODES)
_RECORD_DTYPE = np.dtype(",".join("<" + code for code in _RECORD_CODES))
_ROW_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "image_id": pa.string(),
        "other_image_ids": pa.list_(pa.string()),
        "error": pa.string(),
        "record": pa.binary(_RECORD.size),
    }
)


class IndexedRow(NamedTuple):
    """A row's metadata, and the location of its boxes."""

    key: str
    image_id: str | None
    error: str | None
    width: int
    height: int
    exif_orientation: int
    exif_applied: bool
    shard_index: int
    index_in_shard: int
    index_in_group: int
    row_group: RowGroup | None  # Format version 1 does not record row groups.


class KeyIndex:
    def __init__(self, shards: Sequence[ShardReader]) -> None:
        self._shards = shards
        self._first_rows = [0, *accumulate(shard.metadata.rows for shard in shards)]
        self._hash_tables: dict[NameKind, NDArray[np.uint64]] = {}

    def find_rows(self, kind: NameKind, name: str) -> Iterator[IndexedRow]:
        """Yield the rows that have this name, in storage order."""
        table = self._get_hash_table(kind)
        name_hash = zlib.crc32(name.encode(errors="surrogatepass"))
        position = int(table.searchsorted(np.uint64(name_hash << _ROW_BITS)))
        while position < len(table) and table.item(position) >> _ROW_BITS == name_hash:
            row, other_ids = self._read_row(table.item(position) & _ROW_MASK)
            if kind == "image_id":
                is_match = name == row.image_id or name in other_ids
            else:
                is_match = name == (row.key if kind == "key" else _get_sample_key(row.key))
            if is_match:
                yield row
            position += 1

    def get_example_row(self, kind: NameKind) -> IndexedRow | None:
        """Return an arbitrary row that has a name of this kind."""
        table = self._get_hash_table(kind)
        return self._read_row(table.item(0) & _ROW_MASK)[0] if len(table) else None

    def iter_keys(self) -> Iterator[str]:
        for shard_index in range(len(self._shards)):
            yield from self._rows.get_batch(shard_index)["key"].to_pylist()

    def _read_row(self, row_index: int) -> tuple[IndexedRow, list[str]]:
        """Return a row and its `other_image_ids`."""
        shard_index = bisect_right(self._first_rows, row_index) - 1
        offset = row_index - self._first_rows[shard_index]
        columns = self._rows.get_batch(shard_index).columns
        key, image_id, other_ids, error, record = [column[offset].as_py() for column in columns]
        width, height, orientation, applied, index_in_group, *group = _RECORD.unpack(record)
        row = IndexedRow(
            key,
            image_id,
            error,
            width,
            height,
            orientation,
            applied,
            shard_index,
            offset,
            index_in_group,
            RowGroup(*group) if group[0] else None,
        )
        return row, other_ids or []

    @cached_property
    def _rows(self) -> pa.ipc.RecordBatchFileReader:
        if self._first_rows[-1] > _ROW_MASK:
            raise UsageError(f"lookups support {_ROW_MASK:,} rows: open fewer outputs at once")
        content = self._load_part("rows", partial(_write_rows, self._shards))
        return pa.ipc.open_file(pa.py_buffer(content))

    def _get_hash_table(self, kind: NameKind) -> NDArray[np.uint64]:
        if kind not in self._hash_tables:
            # `_rows` is loaded first, because the cache's lock is not reentrant.
            content = self._load_part(kind, partial(self._write_hash_table, self._rows, kind))
            self._hash_tables[kind] = np.frombuffer(content, np.uint64)
        return self._hash_tables[kind]

    def _load_part(self, part: str, write: FileWriter) -> memoryview:
        if self._first_rows[-1] < MIN_CACHED_ROWS:
            return build_in_memory(write)
        owner = _hash_strings(list(dict.fromkeys(shard.output.uri for shard in self._shards)))
        checksums = [shard.metadata.index_sha256 for shard in self._shards]
        return map_cached_file(
            owner, _hash_strings([str(_LAYOUT_VERSION), *checksums]), part, write
        )

    def _write_hash_table(
        self, rows: pa.ipc.RecordBatchFileReader, kind: NameKind, file: BinaryIO
    ) -> None:
        for shard_index, shard in enumerate(self._shards):
            if kind == "sample_key" and shard.settings.source["kind"] != "tar":
                continue
            for names, offsets in _list_names(rows.get_batch(shard_index), kind):
                encoded = names.cast(pa.binary()).to_numpy(zero_copy_only=False)
                hashes = np.fromiter(map(zlib.crc32, encoded), np.uint64, len(encoded))
                row_indexes = (offsets + self._first_rows[shard_index]).astype(np.uint64)
                file.write((hashes << np.uint64(_ROW_BITS) | row_indexes).data)
        if file.tell():
            # Sorted in the mapping, so that the build needs no private memory per row.
            np.frombuffer(map_written_bytes(file), np.uint64).sort()


def _write_rows(shards: Sequence[ShardReader], file: BinaryIO) -> None:
    with pa.ipc.new_file(pa.PythonFile(file, "w"), _ROW_SCHEMA) as writer:
        for index in read_indexes(shards, _NAME_COLUMNS + _FRAME_COLUMNS):
            columns = [index.rows[name].combine_chunks() for name in _NAME_COLUMNS]
            writer.write_batch(pa.record_batch([*columns, _pack_records(index)], _ROW_SCHEMA))
    pa.default_memory_pool().release_unused()


def _pack_records(index: Index) -> pa.Array:
    frame = (index.rows[name].cast(pa.int32()).fill_null(0) for name in _FRAME_COLUMNS)
    fields = [column.to_numpy() for column in frame]
    if index.row_groups:
        groups = np.array(index.row_groups, np.int64)
        row_counts = groups[:, 0]
        first_rows = np.repeat(row_counts.cumsum() - row_counts, row_counts)
        fields += [np.arange(len(first_rows)) - first_rows, *np.repeat(groups, row_counts, 0).T]
    records = np.zeros(len(index.rows), _RECORD_DTYPE)
    for name, values in zip(_RECORD_DTYPE.names or (), fields, strict=False):
        records[name] = values
    buffers = [None, pa.py_buffer(records.tobytes())]
    return pa.Array.from_buffers(pa.binary(_RECORD.size), len(records), buffers)


def _list_names(batch: pa.RecordBatch, kind: NameKind) -> list[tuple[pa.Array, NDArray[np.int64]]]:
    """Return arrays of the batch's names of one kind, each with the offsets of their rows."""
    if kind == "sample_key":
        names = pa.array(map(_get_sample_key, batch["key"].to_pylist()), pa.string())
    else:
        names = batch[kind]
    arrays = [(names.drop_null(), np.flatnonzero(names.is_valid().to_numpy(zero_copy_only=False)))]
    if kind == "image_id":
        other_ids = batch["other_image_ids"]
        arrays.append((other_ids.flatten(), pc.list_parent_indices(other_ids).to_numpy()))
    return arrays


def _get_sample_key(key: str) -> str | None:
    """Return WebDataset's `__key__`: the member's path up to the first dot of its file name."""
    if not (parts := split_container_key(key)):
        return None
    directory, separator, file_name = parts[1].rpartition("/")
    stem, dot, _ = file_name.partition(".")
    return directory + separator + stem if stem and dot else None


def _hash_strings(strings: list[str]) -> str:
    return hashlib.sha256(ascii(strings).encode()).hexdigest()[:32]
