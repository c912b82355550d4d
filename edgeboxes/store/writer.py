"""Rows to the bytes of a shard and its index."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from edgeboxes.store.index import Index, SplitRecord
from edgeboxes.store.layout import INDEX, make_index_path
from edgeboxes.store.manifest import LibraryVersions, Settings, ShardMetadata
from edgeboxes.store.row_groups import describe_row_groups
from edgeboxes.store.schema import INDEX_SCHEMA, SHARD_SCHEMA

# Rows are buffered uncompressed up to this count, which amortizes the cost of building a table.
_ROWS_PER_FLUSH = 64
# A lookup decodes a whole row group, and each group costs a dictionary and a footer entry.
_BOXES_PER_GROUP = 4096


class Row(NamedTuple):
    """One image. A failed row has `error` and `error_kind`, and no `boxes` or `scores`."""

    key: str
    width: int | None = None
    height: int | None = None
    boxes: NDArray[Any] | None = None
    scores: NDArray[Any] | None = None
    error: str | None = None
    error_kind: str | None = None
    image_id: str | None = None
    source_version: str | None = None
    exif_orientation: int | None = None
    exif_applied: bool | None = None
    source_sha256: str | None = None
    format: str | None = None
    xmp_orientation: int | None = None
    pages: int | None = None
    annotated_size: str | None = None
    timeout: float | None = None
    entry: str | None = None
    entry_version: str | None = None
    position: int | None = None
    unread_bytes: int | None = None
    other_image_ids: Sequence[str] | None = None


class EncodedShard(NamedTuple):
    metadata: ShardMetadata
    data: bytes | None  # None if only the index is new.
    index_data: bytes


class ShardWriter:
    """Compresses rows incrementally, in memory. Equal rows give equal bytes."""

    def __init__(self) -> None:
        self._pending: list[Row] = []
        self._index_parts = [INDEX_SCHEMA.empty_table()]
        self._sink = pa.BufferOutputStream()
        self._parquet = pq.ParquetWriter(
            self._sink,
            SHARD_SCHEMA,
            compression="zstd",
            # Every reader supports plain, dictionary and run-length encodings, and version 1 pages.
            data_page_version="1.0",
            use_dictionary=["boxes.list.element.list.element"],
            write_statistics=["key"],
            write_page_checksum=True,
        )

    def add(self, row: Row) -> None:
        self._pending.append(row)
        if len(self._pending) == _ROWS_PER_FLUSH:
            self._flush()

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.add(row)

    def finish(
        self,
        generation: int,
        settings: Settings,
        splits: Sequence[SplitRecord] = (),
        library_versions: LibraryVersions | None = None,
        index_directory: str = INDEX,
    ) -> EncodedShard:
        """Close the shard, and encode its index."""
        if self._pending:
            self._flush()
        self._parquet.close()
        data = bytes(self._sink.getvalue())
        index = Index(
            rows=pa.concat_tables(self._index_parts),
            splits=list(splits),
            shard_sha256=hashlib.sha256(data).hexdigest(),
            shard_bytes=len(data),
            row_groups=describe_row_groups(data),
            settings=settings,
            library_versions=library_versions,
        )
        return encode_index(index, generation, index_directory)._replace(data=data)

    def _flush(self) -> None:
        columns = dict(zip(Row._fields, zip(*self._pending, strict=True), strict=True))
        self._pending = []
        is_failed = np.array([boxes is None for boxes in columns["boxes"]])
        counts = np.array([0 if boxes is None else len(boxes) for boxes in columns["boxes"]])
        offsets = pa.array(np.concatenate([[0], counts.cumsum()]), pa.int32())
        corners = pa.FixedSizeListArray.from_arrays(_concatenate(columns["boxes"], np.int32), 4)
        scores = _concatenate(columns["scores"], np.float32)
        columns["boxes"] = pa.ListArray.from_arrays(offsets, corners, mask=pa.array(is_failed))
        columns["scores"] = pa.ListArray.from_arrays(offsets, scores, mask=pa.array(is_failed))
        columns["box_count"] = pa.array(counts, pa.int32(), mask=is_failed)
        rows_per_group = max(_BOXES_PER_GROUP // max(int(counts.max()), 1), 1)
        self._parquet.write_table(pa.table(columns, schema=SHARD_SCHEMA), rows_per_group)
        self._index_parts.append(pa.table(columns, schema=INDEX_SCHEMA))


def encode_index(index: Index, generation: int, directory: str = INDEX) -> EncodedShard:
    """Encode an index, and name it by its checksum, which covers the shard's checksum.

    Files of the same name are therefore identical, and a retried or late task overwrites nothing.
    """
    data = index.to_parquet()
    sha256 = hashlib.sha256(data).hexdigest()
    metadata = index.to_metadata(make_index_path(generation, sha256, directory), sha256)
    return EncodedShard(metadata, None, data)


def _concatenate(arrays: Sequence[NDArray[Any] | None], dtype: type[np.number]) -> pa.Array:
    flat = [np.ravel(array) for array in arrays if array is not None]
    return pa.array(np.concatenate([np.empty(0, dtype), *flat], dtype=dtype, casting="unsafe"))


def decode_rows(shard: bytes, index: Index) -> Iterator[Row]:
    """Yield the rows of `shard`, with every column but `boxes` and `scores` from `index`."""
    index_rows = iter(index.rows.drop_columns("box_count").to_pylist())
    file = pq.ParquetFile(pa.BufferReader(shard))
    for batch in file.iter_batches(_ROWS_PER_FLUSH, columns=["boxes", "scores"], use_threads=False):
        for boxes, scores in zip(batch["boxes"], batch["scores"], strict=True):
            row = Row(**next(index_rows))
            if boxes.is_valid:
                corners = boxes.values.flatten().to_numpy().reshape(-1, 4)
                row = row._replace(boxes=corners, scores=scores.values.to_numpy())
            yield row
