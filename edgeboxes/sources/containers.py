"""What tars and Parquet files share: they are planned as splits and read as streams."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import ClassVar, NamedTuple

import pyarrow as pa

from edgeboxes.errors import ImageError
from edgeboxes.fs import FileInfo, ObjectError, StorageError
from edgeboxes.sources.base import EntryStream, FetchedImage, Source, iter_rows, make_entry_batch
from edgeboxes.sources.canaries import as_object_error
from edgeboxes.sources.entries import format_split_name, qualify_key
from edgeboxes.sources.listing import FileSelection
from edgeboxes.sources.paths import escape_invalid_utf8
from edgeboxes.utils.prefetch import prefetch_iterator, prefetch_map

BYTES_PER_CHUNK, IMAGES_PER_CHUNK = 16 << 20, 64
PLANNING_CONCURRENCY = 16

ContainerError = ImageError | ObjectError | StorageError


class FileSplit(NamedTuple):
    """Bytes or rows `start` to `stop` of a container. A `stop` of None is its end."""

    file: FileInfo
    start: int = 0
    stop: int | None = None

    @property
    def name(self) -> str:
        return format_split_name(escape_invalid_utf8(self.file.name), self.start, self.stop)


class PlannedSplit(NamedTuple):
    split: FileSplit
    image_count: int  # An estimate for a tar.
    version: str


class Member(NamedTuple):
    """An image in a container, or a corrupt range of it."""

    name: str
    position: int  # The byte offset in a tar, or the Parquet row.
    data: bytes | ImageError
    image_id: str | None = None
    unread_bytes: int | None = None


@dataclass(frozen=True)
class ContainerSource(Source):
    files: FileSelection
    mean_file_size: int
    has_containers = True
    suffixes: ClassVar[frozenset[str]]

    @abstractmethod
    def plan_splits(self, file: FileInfo) -> list[PlannedSplit] | Counter[str]:
        """Return the splits of `file`, or its skip counts. Runs on a planning thread."""

    @abstractmethod
    def iter_members(self, split: FileSplit) -> Iterator[Member | str]:
        """Yield the images of `split`, and a skip reason for each other member."""

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        for page in self.files.iter_files(self.suffixes, skipped):
            yield self.make_entries(page, skipped)

    def make_entries(self, files: list[FileInfo], skipped: Counter[str]) -> pa.RecordBatch:
        planned: list[PlannedSplit] = []
        for result in prefetch_map(self.plan_splits, files, depth=PLANNING_CONCURRENCY):
            if isinstance(result, Counter):
                skipped.update(result)
            else:
                planned += result
        return make_entry_batch(
            [entry.split.name for entry in planned],
            [entry.version for entry in planned],
            [max(entry.image_count, 1) for entry in planned],
            [json.dumps(entry.split) for entry in planned],
        )

    def read_entries(self, entries: pa.Table) -> Iterator[EntryStream]:
        def open_stream(row: tuple[str, str, str | None]) -> EntryStream:
            file, start, stop = json.loads(row[2] or "")
            skipped: Counter[str] = Counter()
            items = self._assign_keys(FileSplit(FileInfo(*file), start, stop))
            images = _count_skips(prefetch_iterator(items, _get_weight), skipped)
            return chain(list(islice(images, 1)), images), skipped

        # Each split is opened while the previous one is consumed.
        return prefetch_map(open_stream, iter_rows(entries), depth=1)

    def estimate_lost_bytes(self, file: FileInfo) -> int:
        """Estimate the size of the images lost in a file that may be truncated.

        Its original size is unknown, and its present size, possibly 0, understates the loss.
        """
        return max(file.size, self.mean_file_size)

    def to_image_error(self, error: ContainerError) -> ImageError:
        """Attribute `error` to its container. Raises `StorageError` if an outage may explain it."""
        if isinstance(error, ImageError):
            return error
        if self.canaries.raise_if_outage(error):
            raise StorageError(str(error))
        return ImageError(as_object_error(error).kind, str(error))

    def _assign_keys(self, split: FileSplit) -> Iterator[FetchedImage | str]:
        """Keys are unique within the split. The commit qualifies those repeated across splits."""
        entry, version, position = split.name, split.file.version, split.start
        keys = set()
        try:
            for member in self.iter_members(split):
                if isinstance(member, str):
                    yield member
                    continue
                name, position, data, image_id, unread_bytes = member
                key = escape_invalid_utf8(f"{split.file.name}/{name}")
                if key in keys:
                    key = qualify_key(entry, key, position)
                keys.add(key)
                yield FetchedImage(
                    entry, key, version, data, image_id, None, position, unread_bytes
                )
        except (ImageError, ObjectError, StorageError) as error:
            # One row represents the images whose keys are unknown.
            if split.stop is None:
                unread_bytes = self.estimate_lost_bytes(split.file)
            else:
                unread_bytes = max(split.stop - position, 0)
            data = self.to_image_error(error)
            yield FetchedImage(entry, entry, version, data, unread_bytes=unread_bytes)


def _count_skips(
    items: Iterable[FetchedImage | str], skipped: Counter[str]
) -> Iterator[FetchedImage]:
    for item in items:
        if isinstance(item, str):
            skipped[item] += 1
        else:
            yield item


def _get_weight(item: FetchedImage | str) -> float:
    if isinstance(item, str):
        return 0.25 / IMAGES_PER_CHUNK
    size = len(item.data) if isinstance(item.data, bytes) else 0
    return max(size / BYTES_PER_CHUNK, 1 / IMAGES_PER_CHUNK)
