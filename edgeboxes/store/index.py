"""A shard's index: its rows without their boxes, and what they were computed from."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from edgeboxes.store.layout import make_shard_path
from edgeboxes.store.manifest import LibraryVersions, Settings, ShardMetadata, from_fields
from edgeboxes.store.schema import INDEX_SCHEMA

_FOOTER_KEY = b"edgeboxes"
# Ends the version of a split of which `--limit` took only the first images.
PARTIAL_SUFFIX = " (in part)"
# The columns that `Index.to_metadata` reads.
METADATA_COLUMNS = ("box_count", "exif_applied", "error_kind", "pages")


class SplitRecord(NamedTuple):
    """A split of a container. It is stored apart from the rows because it may have none."""

    name: str
    version: str
    skipped: dict[str, int]


class Index(NamedTuple):
    """All fields after `rows` are stored in the Parquet footer, as a JSON array in this order."""

    rows: pa.Table
    splits: list[SplitRecord]
    shard_sha256: str
    shard_bytes: int
    # Since format version 2.
    row_groups: Sequence[Sequence[int]] | None = None
    settings: Settings | None = None
    # Since format version 3.
    library_versions: LibraryVersions | None = None
    shard_path: str | None = None  # Set if this index replaces the one written with the shard.

    def to_parquet(self) -> bytes:
        rows, *footer_fields = self
        footer = json.dumps(footer_fields, sort_keys=True, default=vars)
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink, INDEX_SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False
        ) as writer:
            writer.write_table(rows)
            writer.add_key_value_metadata({_FOOTER_KEY: footer})
        return bytes(sink.getvalue())

    @classmethod
    def from_parquet(cls, data: bytes, columns: Sequence[str] | None = None) -> "Index":
        """Decode `columns`, or all of them. Those that an earlier format lacks are null."""
        file = pq.ParquetFile(pa.BufferReader(data))
        footer: list[Any] = json.loads(file.metadata.metadata[_FOOTER_KEY])
        index = cls(_read_index_columns(file, columns), *footer[: len(cls._fields) - 1])
        settings: Any = index.settings
        return index._replace(
            splits=[SplitRecord(*split) for split in index.splits],
            settings=settings and from_fields(Settings, settings),
        )

    @classmethod
    def from_shard(cls, data: bytes) -> "Index":
        """Recover the columns that a shard has in common with its missing index."""
        rows = _read_index_columns(pq.ParquetFile(pa.BufferReader(data)), None)
        return cls(rows, [], hashlib.sha256(data).hexdigest(), len(data))

    def to_metadata(self, index_path: str, index_sha256: str) -> ShardMetadata:
        """Return the manifest's entry for the shard. `rows` must include `METADATA_COLUMNS`."""
        return ShardMetadata(
            path=self.shard_path or make_shard_path(index_path),
            rows=len(self.rows),
            sha256=self.shard_sha256,
            bytes=self.shard_bytes,
            index=index_path,
            index_sha256=index_sha256,
            boxes=_sum_column(self.rows["box_count"]),
            rotated=_sum_column(self.rows["exif_applied"]),
            failures=dict(Counter(self.rows["error_kind"].drop_null().to_pylist())),
            skipped=dict(sum((Counter(split.skipped) for split in self.splits), Counter())),
            multipage=_sum_column(pc.greater(self.rows["pages"], 1)),
        )


def _read_index_columns(file: pq.ParquetFile, columns: Sequence[str] | None) -> pa.Table:
    schema = pa.schema(map(INDEX_SCHEMA.field, columns)) if columns else INDEX_SCHEMA
    stored_names = set(file.schema_arrow.names)
    rows = file.read([name for name in schema.names if name in stored_names], use_threads=False)
    arrays = [
        rows[field.name] if field.name in stored_names else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.table(arrays, schema=schema)


def _sum_column(column: pa.ChunkedArray) -> int:
    return int(pc.sum(column, min_count=0).as_py())
