"""Parquet files with a column of images, as Hugging Face and img2dataset write them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from edgeboxes.annotations.names import is_url, normalize_path, redact_name
from edgeboxes.errors import ImageError
from edgeboxes.fs import FileInfo, Location, ObjectError, StorageError, StorageOptions
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.containers import ContainerSource, FileSplit, Member, PlannedSplit
from edgeboxes.sources.entries import PARQUET_SUFFIXES, format_unknown_version
from edgeboxes.sources.objects import LOCAL_CONCURRENCY, fetch_image
from edgeboxes.sources.paths import PathResolver
from edgeboxes.utils.prefetch import prefetch_map

IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
NAME_COLUMNS = ("key", "__key__", "path", "file_name", "filename")
MIN_SPLIT_ROWS = 32
READ_BUFFER_BYTES = 8 << 20
ROWS_PER_BATCH = 16


@contextmanager
def _wrap_parquet_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise ImageError("corrupt", f"{location} is not readable as Parquet: {error}") from None


def read_footer(location: Location, file: FileInfo, canaries: Canaries) -> pq.FileMetaData:
    """Raises `ImageError` for a corrupt file, and `ObjectError` for an unreadable one."""

    def read(location: Location) -> pq.FileMetaData:
        with _wrap_parquet_errors(location), location.open(file) as stream:
            footer = pq.ParquetFile(stream).metadata
            find_image_columns(footer)  # Decodes the column names, which may be corrupt.
            if _get_group_bounds(footer)[-1] != footer.num_rows:
                raise OSError("the row counts in its footer disagree")
            return footer

    return canaries.read_with_outage_check(location, read)


def find_image_columns(footer: pq.FileMetaData) -> list[str]:
    """Return the columns of bytes, plain or in Hugging Face's struct of `bytes` and `path`."""
    binary_types = (pa.binary(), pa.large_binary(), pa.binary_view())

    def is_image_type(data_type: pa.DataType) -> bool:
        if pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0:
            # pandas infers the null type if every row has only a path.
            return data_type.field("bytes").type in (*binary_types, pa.null())
        return data_type in binary_types

    return [field.name for field in footer.schema.to_arrow_schema() if is_image_type(field.type)]


@dataclass(frozen=True)
class ParquetSource(ContainerSource):
    column: str
    # For rows that have a path instead of bytes.
    image_root: Location | None
    storage_options: StorageOptions
    suffixes = PARQUET_SUFFIXES

    def describe(self) -> dict[str, str]:
        image_root = {"image_root": self.image_root.uri} if self.image_root else {}
        return {"kind": "parquet", "uri": self.files.uri, "column": self.column} | image_root

    def plan_splits(self, file: FileInfo) -> list[PlannedSplit] | Counter[str]:
        try:
            footer = read_footer(self.root / file.name, file, self.canaries)
        except (ImageError, ObjectError):  # The task that reads it records the error.
            return [PlannedSplit(FileSplit(file), 1, file.version)]
        if not (columns := find_image_columns(footer)) or not footer.num_rows:
            return Counter(["Parquet without images"])
        if self.column not in columns:
            return Counter({f"row without column {self.column}": footer.num_rows})
        # A row group can only be read from its start, so it is never split.
        boundaries, group_bounds = [0], _get_group_bounds(footer)
        for row in group_bounds:
            if row - boundaries[-1] >= MIN_SPLIT_ROWS or boundaries[-1] < row == group_bounds[-1]:
                boundaries.append(row)
        # The version of this file says nothing about the images that it only refers to.
        has_paths = self._may_refer_to_files(footer)
        version = format_unknown_version(file.size) if has_paths else file.version
        return [
            PlannedSplit(FileSplit(file, start, stop), stop - start, version)
            for start, stop in pairwise(boundaries)
        ]

    def _may_refer_to_files(self, footer: pq.FileMetaData) -> bool:
        """Whether the statistics allow a row with a path and null bytes."""
        columns = {footer.schema.column(index).path: index for index in range(footer.num_columns)}
        if f"{self.column}.path" not in columns:
            return False
        for group in map(footer.row_group, range(footer.num_row_groups)):
            null_data_count, null_path_count = (
                _get_null_count(footer, group, columns[f"{self.column}.{field}"])
                for field in ("bytes", "path")
            )
            if null_data_count != 0 and null_path_count != group.num_rows:
                return True
        return False

    def iter_members(self, split: FileSplit) -> Iterator[Member | str]:
        location = self.root / split.file.name
        try:
            footer = read_footer(location, split.file, self.canaries)
        except (ImageError, ObjectError) as error:
            if split.stop is None:
                raise
            yield from _make_failed_members(split.start, split.stop, self.to_image_error(error))
            return
        bounds = _get_group_bounds(footer)
        first, last = (bisect_left(bounds, row) for row in (split.start, split.stop or bounds[-1]))
        with location.open(split.file) as stream:
            for group in range(first, last):
                next_row, stop = bounds[group], bounds[group + 1]
                try:
                    with _wrap_parquet_errors(location):
                        rows = islice(self._read_rows(stream, footer, group), stop - next_row)
                        for member in self._make_members(location, rows, next_row):
                            next_row += 1
                            yield member
                    cause = ImageError("corrupt", f"row group {group} of {location} ends early")
                except (ImageError, ObjectError, StorageError) as error:
                    cause = self.to_image_error(error)
                yield from _make_failed_members(next_row, stop, cause)

    def _read_rows(self, stream: Any, footer: pq.FileMetaData, group: int) -> Iterator[Any]:
        reader = pq.ParquetFile(
            stream,
            metadata=footer,
            buffer_size=READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        optional = (*NAME_COLUMNS, "image_id", "status")
        scalar = [field.name for field in reader.schema_arrow if not pa.types.is_nested(field.type)]
        columns = [self.column, *(name for name in scalar if name in optional)]
        for batch in reader.iter_batches(ROWS_PER_BATCH, [group], columns, use_threads=False):
            yield from batch.to_pylist()

    def _make_members(
        self, location: Location, rows: Iterator[dict[str, Any]], start: int
    ) -> Iterator[Member | str]:
        """Yield one item per row. The files that a batch of rows names are fetched concurrently."""
        position = start
        while batch := list(islice(rows, ROWS_PER_BATCH)):
            cells = [row[self.column] for row in batch]
            images = [c if isinstance(c, dict) else {"bytes": c} for c in cells]
            paths = [i["path"] for i in images if i["bytes"] is None and i.get("path")]
            files = prefetch_map(
                lambda path: self._fetch_file(location, path), paths, depth=LOCAL_CONCURRENCY
            )
            for row, image in zip(batch, images, strict=True):
                data, path = image["bytes"], image.get("path")
                yield _make_member(
                    position, row, next(files) if data is None and path else data, path
                )
                position += 1

    def _fetch_file(self, parquet_file: Location, path: str) -> bytes | ImageError:
        """Without `image_root`, a relative path starts beside the file, or else at the root."""
        path, options = normalize_path(path), self.storage_options
        resolver = PathResolver(
            self.image_root or parquet_file.parent, options, bool(self.image_root)
        )
        is_nested = not self.image_root and resolver.root != self.root
        if is_nested and not is_url(path) and not resolver.exists(path):
            resolver = PathResolver(self.root, options)
        try:
            result = fetch_image(resolver.resolve(path), self.canaries)
        except ObjectError as error:
            return ImageError(error.kind, str(error))
        assert result is not None
        return result[0]


def _make_member(
    position: int, row: dict[str, Any], data: bytes | ImageError | None, path: str | None
) -> Member | str:
    if data is None and row.get("status") not in (None, "success"):
        return "failed download"
    names = (path, *(row.get(column) for column in NAME_COLUMNS), position)
    name = next(str(name) for name in names if name not in (None, ""))
    if data is None:
        data = ImageError("corrupt", "the row has neither image bytes nor a path")
    image_id = row.get("image_id")
    return Member(redact_name(name), position, data, None if image_id is None else str(image_id))


def _make_failed_members(start: int, stop: int, error: ImageError) -> Iterator[Member]:
    """The footer gives the row count, so each unreadable row is a failed row of its own."""
    return (Member(f"#{row}", row, error) for row in range(start, stop))


def _get_group_bounds(footer: pq.FileMetaData) -> list[int]:
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [0, *accumulate(group.num_rows for group in groups)]


def _get_null_count(footer: pq.FileMetaData, group: pq.RowGroupMetaData, index: int) -> int | None:
    chunk = group.column(index)
    # pyarrow aborts the process if it decodes the statistics of a chunk whose type is corrupt.
    if chunk.physical_type != footer.schema.column(index).physical_type or not chunk.is_stats_set:
        return None
    return chunk.statistics.null_count
