"""The interface between the job and every kind of source."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import pyarrow as pa

from edgeboxes.errors import ImageError
from edgeboxes.fs import KeyRange, Location
from edgeboxes.sources.canaries import Canaries

# An entry is the unit of planning: one image, or a split of a container such as a tar, whose keys
# are known only once it is read. `entries.py` defines the syntax of names and versions.
ENTRY_SCHEMA = pa.schema(
    [
        # Unique, and equal in every listing. For a single image, its key.
        pa.field("name", pa.string(), nullable=False),
        # An entry is read again when this changes. If it is unknown, `fetch_versions` is called.
        pa.field("version", pa.string(), nullable=False),
        # 1, or an estimate for a split.
        pa.field("image_count", pa.int32(), nullable=False),
        # Private to the source and never stored: a signed URL, a byte range or an annotated size.
        ("read_metadata", pa.string()),
    ]
)


class FetchedImage(NamedTuple):
    """One image's bytes, or the error that makes it a failed row."""

    entry: str
    key: str
    version: str  # The storage version of the bytes that were read.
    data: bytes | ImageError
    image_id: str | None = None
    annotated_size: tuple[int, int] | None = None  # width, height
    position: int | None = None  # In a container: the byte offset in a tar, or the Parquet row.
    # Set on a failed row that represents an unknown number of images: the bytes that contain them.
    unread_bytes: int | None = None
    other_image_ids: tuple[str, ...] | None = None  # Further ids of the same file in COCO JSON.


# One entry's images, and its skip counts, which are complete once the images are exhausted.
EntryStream = tuple[Iterable[FetchedImage], Counter[str]]


@dataclass(frozen=True)
class Source(ABC):
    """A picklable dataset: the driver lists it, and workers read from their copies."""

    root: Location  # The base of relative names.
    canaries: Canaries
    # Whether entries are splits of containers rather than single images.
    has_containers: ClassVar[bool] = False

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Return the source's identity for the manifest (`kind`, `uri`), without credentials."""

    def get_local_paths(self) -> list[str]:
        """Return the local files or directories that every node needs for `read_entries`."""
        return [self.root.path] if self.root.is_local else []

    @abstractmethod
    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        """Stream all entries in any order, and count skipped files by reason in `skipped`.

        Raises if the listing cannot be completed. The planner reports duplicate names.
        """

    @property
    def supports_key_ranges(self) -> bool:
        """Whether `list_entry_range` can replace `iter_entries`."""
        return False

    def list_entry_range(
        self, key_range: KeyRange, max_keys: int, skipped: Counter[str]
    ) -> tuple[list[pa.RecordBatch], list[KeyRange]]:
        """List about `max_keys` keys of `key_range`, and return the ranges that remain."""
        raise NotImplementedError(f"{type(self).__name__} does not support key ranges")

    @abstractmethod
    def read_entries(self, entries: pa.Table) -> Iterator[EntryStream]:
        """Yield each entry's images in order, prefetching a bounded number of bytes.

        A storage outage raises `StorageError` and never becomes a `FetchedImage`.
        """

    def fetch_versions(self, entries: pa.Table) -> Iterable[str]:
        """Return each entry's current storage version, or "" where only a read can tell."""
        return [""] * len(entries)


def iter_rows(entries: pa.Table) -> Iterator[tuple[str, str, str | None]]:
    """Yield each entry's name, version and read metadata."""
    name, version, _, read_metadata = ENTRY_SCHEMA.names
    return zip(*(entries[c].to_pylist() for c in (name, version, read_metadata)), strict=True)


def make_entry_batch(
    names: Sequence[str],
    versions: Sequence[str],
    image_counts: Sequence[int] | None = None,
    read_metadata: Sequence[str | None] | None = None,
) -> pa.RecordBatch:
    columns = [
        names,
        versions,
        image_counts or pa.repeat(pa.scalar(1, pa.int32()), len(names)),
        read_metadata or pa.nulls(len(names), pa.string()),
    ]
    return pa.record_batch(columns, schema=ENTRY_SCHEMA)
