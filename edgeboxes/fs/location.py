"""The interface that every kind of storage implements."""

import io
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from edgeboxes.fs.errors import ObjectError, ObjectNotFoundError

# Decides from a directory's relative name whether to list it: see `Location.list_pages`.
DirectoryFilter = Callable[[str], Hashable]
# The version of a directory that a listing skips because it was listed under another name.
DUPLICATE_DIRECTORY = "repeated"


def make_temporary_name() -> str:
    return f".edgeboxes-{os.urandom(8).hex()}.tmp"


def is_temporary(name: str) -> bool:
    """Whether `name` is a write in progress, or the remains of a killed writer."""
    return re.search(r"(^|/)\.edgeboxes-[0-9a-f]{16}\.tmp$", name) is not None


class FileInfo(NamedTuple):
    """A listed object. A name that ends in `/` is a directory or a directory marker.

    A version is `SIZE-ETAG`. The ETag may be a modification time, or empty. On disk a suffix
    follows a `|`, and may differ between machines or after a `chown` although the bytes do not.
    """

    name: str
    size: int
    version: str


def format_version(size: int | str, etag: object) -> str:
    """Spaces in a date are replaced, since a source appends its own part after the first space."""
    return f"{size}-" + str(etag).strip('"').replace(" ", "_")


def parse_version_size(version: str) -> int | None:
    """The size in a version, or None for text that is not a version."""
    size, separator, _ = version.partition("-")
    return int(size) if separator and size.isdecimal() else None


def get_portable_version(version: str) -> str:
    """The part of a version on which all machines agree."""
    return version.partition("|")[0]


class KeyRange(NamedTuple):
    """The names above `after`, up to and including `last`. An empty bound is open."""

    after: str = ""
    last: str = ""
    continuation_token: str | None = None


class Listing(NamedTuple):
    """The objects listed so far, and the disjoint ranges that contain all the others."""

    files: list[FileInfo]
    remaining: list[KeyRange]


class Blob(NamedTuple):
    """Some or all of an object's bytes, with the size and version of the whole object."""

    data: bytes
    size: int
    version: str


@dataclass(frozen=True)
class Location(ABC):
    """An object or a directory. Safe to pickle, to share between threads and to use after a fork.

    Any method may raise `StorageError`, after bounded retries. Reading may raise `ObjectError`.
    """

    path: str
    is_local: ClassVar[bool] = False

    @property
    @abstractmethod
    def uri(self) -> str:
        """An absolute path or a URI, free of credentials."""

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self._prefix + name)

    @property
    def _prefix(self) -> str:
        return self.path if self.path.endswith("/") or not self.path else self.path + "/"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    def get_relative_name(self, directory: "Location") -> str | None:
        """This location's name relative to `directory`: empty for itself, None outside it."""
        inner, outer = (
            location._get_canonical_uri().rstrip("/") + "/" for location in (self, directory)
        )
        return inner[len(outer) :].rstrip("/") if inner.startswith(outer) else None

    def copy_connection_state(self, others: Iterable["Location"]) -> Self:
        """This location, with the request history of those `others` that use the same server."""
        return self

    def with_short_retries(self) -> Self:
        """This location, with a retry timeout for one object rather than for an outage."""
        return self

    def _get_canonical_uri(self) -> str:
        return self.uri

    @abstractmethod
    def get(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        limit: int | None = None,
        listed_version: str = "",
    ) -> Blob:
        """Bytes `start` to `stop` in one request. A negative `start` gives that many last bytes.

        An object larger than `limit` is rejected without being read. Where a read does not return
        the version, `listed_version`, from an earlier listing, saves a request for it.
        """

    def read(self, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        """Like `get`, for the bytes alone. With `version`, any other version is an error."""
        blob = self.get(start, stop)
        if version is not None and get_portable_version(blob.version) != get_portable_version(
            version
        ):
            raise ObjectError("changed", f"{self} changed while it was being read")
        return blob.data

    def open(self, info: FileInfo | None = None, *, buffer: int = 1 << 16) -> io.BufferedReader:
        """A seekable file over one version of the object, read by range."""
        return io.BufferedReader(_RangeReader(self, info or self.stat()), buffer)

    @abstractmethod
    def stat(self) -> FileInfo:
        """The object's size and version. A directory is `ObjectNotFoundError`."""

    def exists(self) -> bool:
        """Whether an object, not a directory, exists at this location."""
        try:
            self.stat()
        except ObjectNotFoundError:
            return False
        return True

    @abstractmethod
    def list_pages(self, directory_filter: DirectoryFilter = bool) -> Iterator[list[FileInfo]]:
        """Stream everything below this directory, in any order, named relative to it.

        A missing directory is empty. Storage with real directories does not descend into one for
        which `directory_filter` is false, and lists it as `name/`. A directory that has several
        names through links is listed once for each value that `directory_filter` returns.
        """

    @property
    def supports_key_ranges(self) -> bool:
        return False

    def list_key_range(self, key_range: KeyRange, max_keys: int) -> Listing:
        """List about `max_keys` objects of `key_range`. Other processes can list the remainder."""
        raise NotImplementedError(f"{self} cannot be listed by key range")

    def walk(self) -> Iterator[FileInfo]:
        """Every object below this directory, in any order, without directory markers."""
        for page in self.list_pages():
            yield from (info for info in page if not info.name.endswith("/"))

    @abstractmethod
    def list_children(self) -> Iterator[FileInfo]:
        """The objects directly in this directory, and its directories as `name/`."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Store `data` atomically and durably, creating directories as needed."""

    @abstractmethod
    def upload_file(self, path: Path) -> None:
        """Like `write`, for the content of a local file of any size, in bounded memory."""

    @abstractmethod
    def compare_and_swap(self, old: bytes | None, new: bytes) -> bool:
        """Write `new` only if the object contains exactly `old`, or is absent for None."""

    def has_conditional_writes(self) -> bool:
        """Whether `compare_and_swap` is atomic in this directory. It may write a temporary file.

        Where it is not, it checks and then writes, so two concurrent writers may both succeed.
        """
        return False

    @abstractmethod
    def delete(self) -> None:
        """Remove the object if it exists."""

    def delete_all(self, names: Iterable[str]) -> None:
        """Remove the named objects below this directory."""
        for name in names:
            (self / name).delete()

    def _read_if_exists(self) -> bytes | None:
        try:
            return self.read()
        except ObjectNotFoundError:
            return None


class _RangeReader(io.RawIOBase):
    def __init__(self, location: Location, info: FileInfo) -> None:
        self._location, self._info, self._position = location, info, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._info.size)[whence] + offset, 0)
        return self._position

    def _read_bytes(self, count: int) -> bytes:
        stop = min(self._position + count, self._info.size)
        if stop <= self._position:
            return b""
        data = self._location.read(self._position, stop, version=self._info.version)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self._read_bytes(self._info.size)

    def readinto(self, buffer: Any) -> int:
        data = self._read_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)
