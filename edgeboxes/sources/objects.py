"""Sources in which each image is one object, prefetched while earlier images are computed."""

import json
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa

from edgeboxes.annotations.names import IMAGE_SUFFIXES
from edgeboxes.errors import ImageError
from edgeboxes.fs import FileInfo, KeyRange, Location, ObjectError, StorageError
from edgeboxes.sources.base import EntryStream, FetchedImage, Source, iter_rows, make_entry_batch
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.entries import get_storage_version
from edgeboxes.sources.listing import FileSelection
from edgeboxes.sources.paths import PathResolver, escape_invalid_utf8, is_web
from edgeboxes.utils.prefetch import prefetch_map

# Half of these requests start together, which costs less CPU than one between every two images.
# At 10 ms an image, the other half hide 160 ms. A disk needs few, and each thread costs a little.
REMOTE_CONCURRENCY, LOCAL_CONCURRENCY = 32, 8
# Web lists contain dead URLs. While one is retried, the other threads run this far ahead of it.
WEB_PREFETCH_DEPTH = 1024
PREFETCH_BYTES = 96 << 20
# A larger file is not prefetched, and its header is checked before the rest is read.
MAX_PREFETCHED_FILE_BYTES = 32 << 20
HEADER_BYTES = 256 << 10


class FetchRequest(NamedTuple):
    location: Location
    image_id: str | None = None
    annotated_size: tuple[int, int] | None = None
    other_image_ids: tuple[str, ...] | None = None
    error: ImageError | None = None  # Known before the image is requested.


def read_within_limits(size: int, read: Callable[[int], bytes]) -> bytes | ImageError:
    """Return `read(size)`, unless `size` or the image's header exceeds a limit."""
    if size > MAX_PREFETCHED_FILE_BYTES:
        from edgeboxes.image.decode import MAX_BYTES, check_header

        if size > MAX_BYTES:
            return ImageError("too-large", f"{size:,} bytes exceeds the limit of {MAX_BYTES:,}")
        try:
            check_header(read(HEADER_BYTES))
        except ImageError as error:
            return error
    return read(size)


def fetch_image(
    location: Location, canaries: Canaries, listed_version: str = "", *, is_prefetch: bool = False
) -> tuple[bytes | ImageError, str] | None:
    """Return an image's bytes or error, and its version. A prefetch of a large file gives None."""

    def read(location: Location) -> tuple[bytes | ImageError, str] | None:
        try:
            data, _, version = location.get(
                limit=MAX_PREFETCHED_FILE_BYTES, listed_version=listed_version
            )
            return data, version
        except ObjectError as error:
            if error.kind != "too-large":
                raise
        if is_prefetch:
            return None
        _, size, version = location.stat()
        return read_within_limits(size, partial(location.read, 0, version=version)), version

    try:
        return canaries.read_with_outage_check(location, read)
    except ObjectError as error:
        return ImageError(error.kind, str(error)), ""


class _PrefetchBudget:
    """Bounds the memory of the images that are fetched and not yet consumed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buffered_bytes = self._max_image_bytes = 0

    def get_weight(self, _: object) -> float:
        """An image is assumed to be as large as any so far, and fairly large before the first."""
        return (self._max_image_bytes or MAX_PREFETCHED_FILE_BYTES / 2) / PREFETCH_BYTES

    @property
    def is_exceeded(self) -> bool:
        """True if the images turned out much larger than when their requests were queued."""
        return self._buffered_bytes > 4 * PREFETCH_BYTES

    def add(self, image: FetchedImage | None, sign: int) -> None:
        if image and isinstance(image.data, bytes):
            with self._lock:
                self._buffered_bytes += sign * len(image.data)
                self._max_image_bytes = max(self._max_image_bytes, len(image.data))


@dataclass(frozen=True)
class ObjectSource(Source):
    """A source whose entries are single images."""

    @abstractmethod
    def resolve_entry(self, name: str, read_metadata: str | None) -> FetchRequest:
        """Return what an entry refers to. Runs on a prefetch thread. May raise `ObjectError`."""

    def read_entries(self, entries: pa.Table) -> Iterator[EntryStream]:
        budget, no_skips = _PrefetchBudget(), Counter[str]()

        def prefetch(row: tuple[str, str, str | None]) -> FetchedImage | None:
            image = None if budget.is_exceeded else self._fetch_entry(*row, is_prefetch=True)
            budget.add(image, 1)
            return image

        rows = list(iter_rows(entries))
        prefetched = prefetch_map(
            prefetch,
            rows,
            depth=self._prefetch_depth,
            concurrency=self._concurrency,
            batch_size=self._concurrency // 2,
            get_weight=budget.get_weight,
        )
        for row, image in zip(rows, prefetched, strict=True):
            budget.add(image, -1)
            image = image or self._fetch_entry(*row, is_prefetch=False)
            assert image is not None
            yield [image], no_skips

    def _fetch_entry(
        self, name: str, version: str, read_metadata: str | None, *, is_prefetch: bool
    ) -> FetchedImage | None:
        try:
            request = self.resolve_entry(name, read_metadata)
        except ObjectError as error:
            return FetchedImage(name, name, "", ImageError(error.kind, str(error)))
        location, image_id, size, other_ids, known_error = request
        listed_version = get_storage_version(version)
        result = (
            (known_error, "")
            if known_error
            else fetch_image(location, self.canaries, listed_version, is_prefetch=is_prefetch)
        )
        if result is None:
            return None
        data, version = result
        return FetchedImage(name, name, version, data, image_id, size, other_image_ids=other_ids)

    def fetch_versions(self, entries: pa.Table) -> Iterable[str]:
        def fetch_version(row: tuple[str, str, str | None]) -> str:
            name, _, read_metadata = row
            try:
                location = self.resolve_entry(name, read_metadata).location
                return location.with_short_retries().stat().version
            except (ObjectError, StorageError) as error:
                self.canaries.raise_if_outage(error)
                return ""  # The read that follows records the error.

        return prefetch_map(
            fetch_version,
            iter_rows(entries),
            depth=self._prefetch_depth,
            concurrency=self._concurrency,
        )

    @property
    def _concurrency(self) -> int:
        return LOCAL_CONCURRENCY if self.canaries.locations[0].is_local else REMOTE_CONCURRENCY

    @property
    def _prefetch_depth(self) -> int:
        has_urls = any(map(is_web, self.canaries.locations))
        return WEB_PREFETCH_DEPTH if has_urls else self._concurrency


@dataclass(frozen=True)
class DirectorySource(ObjectSource):
    """Image files in a directory or prefix, or matching a glob."""

    files: FileSelection

    def describe(self) -> dict[str, str]:
        return {"kind": "folder", "uri": self.files.uri}

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        return map(_make_file_entries, self.files.iter_files(IMAGE_SUFFIXES, skipped))

    @property
    def supports_key_ranges(self) -> bool:
        return self.root.supports_key_ranges and not self.files.has_exact_names

    def list_entry_range(
        self, key_range: KeyRange, max_keys: int, skipped: Counter[str]
    ) -> tuple[list[pa.RecordBatch], list[KeyRange]]:
        page, remaining_ranges = self.root.list_key_range(key_range, max_keys)
        page = self.files.filter_suffixes(self.files.filter_pattern(page), IMAGE_SUFFIXES, skipped)
        return [_make_file_entries(page)] if page else [], remaining_ranges

    def resolve_entry(self, name: str, read_metadata: str | None) -> FetchRequest:
        file_name = unquote(read_metadata, errors="surrogateescape") if read_metadata else name
        return FetchRequest(self.root / file_name)


def _make_file_entries(files: list[FileInfo]) -> pa.RecordBatch:
    names, versions = [file.name for file in files], [file.version for file in files]
    try:
        return make_entry_batch(names, versions)
    except UnicodeEncodeError:  # A local name that is not UTF-8 differs from its key.
        keys = list(map(escape_invalid_utf8, names))
        quoted_names = [
            None if key == name else quote(name, errors="surrogateescape")
            for key, name in zip(keys, names, strict=True)
        ]
        return make_entry_batch(keys, versions, read_metadata=quoted_names)


@dataclass(frozen=True)
class PathSource(ObjectSource):
    """A source whose images are named by paths or URLs in a file."""

    resolver: PathResolver

    @staticmethod
    def encode_read_metadata(
        path: str | None, image_ids: list[str], size: tuple[int, int] | None = None
    ) -> str | None:
        """`path` is the path or URL with its secrets, or None if that equals the key."""
        return json.dumps([path, image_ids, size]) if path or image_ids else None

    def resolve_entry(self, name: str, read_metadata: str | None) -> FetchRequest:
        path, image_ids, size = json.loads(read_metadata) if read_metadata else (None, [], None)
        location = self.resolver.resolve(path or name)
        return FetchRequest(
            location.copy_connection_state(self.canaries.locations),
            image_id=image_ids[0] if image_ids else None,
            annotated_size=size and tuple(size),
            other_image_ids=tuple(image_ids[1:]) or None,
        )
